//! A call from when it starts until it is completed. A blocking call is completed at once.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::argument::Arg;
use crate::claims::CLAIMS;
use crate::collective::Fold;
use crate::communicator::Communicator;
use crate::handles::lock;
use crate::heading::Heading;
use crate::memory::{self, Span};
use crate::sys::{MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_PROC_NULL, MPI_Status};
use crate::wire::{self, Bytes, Ended};
use crate::{Result, link, mistake};

pub(crate) struct Request {
    pub(crate) heading: Arc<Heading>,
    reads: Vec<Span>,
    writes: Vec<Span>,
    /// What its buffers held when the program went on, which is only after a call that does not block.
    snapshots: Option<[Bytes; 2]>,
    ending: Ending,
    /// Whether no message can come for it, since it has been cancelled or has no peer.
    pub(crate) is_void: bool,
}

/// What completing a request does with what came.
pub(crate) enum Ending {
    Send,
    /// Stores a message, and reports its envelope.
    Receive(Arc<Communicator>),
    /// Stores the parts of a collective.
    Store,
    /// Stores their reduction.
    Fold(Fold),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Status {
    pub(crate) source: c_int,
    pub(crate) tag: c_int,
    pub(crate) bytes: usize,
    pub(crate) is_cancelled: bool,
}

impl Request {
    /// The program's memory is the call's from now on: it `reads` some, and `writes` other.
    pub(crate) fn prepare(
        heading: Heading,
        [reads, writes]: [Vec<Span>; 2],
        ending: Ending,
    ) -> Result<Self> {
        let (heading, claims) = (Arc::new(heading), &mut *lock(&CLAIMS));
        writes.iter().try_for_each(|span| claims.claim_write(span, &heading))?;
        reads.iter().try_for_each(|span| claims.check_read(span, &heading))?;
        Ok(Self { heading, reads, writes, snapshots: None, ending, is_void: false })
    }

    /// The data that it sends.
    pub(crate) fn pack(&self) -> Bytes {
        memory::pack(&self.reads)
    }

    /// Notes that the program goes on while it is under way, and must leave its buffers alone.
    pub(crate) fn watched(self) -> Self {
        self.reads.iter().for_each(|span| lock(&CLAIMS).reads.add(span, &self.heading));
        Self { snapshots: Some([&self.reads, &self.writes].map(|it| memory::pack(it))), ..self }
    }

    /// Waits for it, and stores what came.
    pub(crate) fn finish(self) -> Result<Status> {
        let ended: Ended = link::ask(wire::Request::Wait { request: self.heading.request })?;
        self.release()?;
        let store = |bytes: &[u8]| _ = self.writes.iter().fold(bytes, |rest, it| it.unpack(rest));
        match self.ending {
            _ if ended.is_cancelled => return Ok(Status { is_cancelled: true, ..Status::EMPTY }),
            Ending::Send => {}
            Ending::Receive(comm) => {
                store(&ended.data);
                return Ok(comm.status_of(&ended));
            }
            Ending::Store => store(&ended.data),
            Ending::Fold(fold) => fold.apply(ended.data, store)?,
        }
        Ok(Status::EMPTY)
    }

    /// Gives the buffers back to the program, which must not have changed them.
    fn release(&self) -> Result<()> {
        let claims = &mut *lock(&CLAIMS);
        claims.reads.remove(&self.reads, &self.heading);
        claims.writes.remove(&self.writes, &self.heading);
        let is_shared = self.heading.shares_buffer.load(Ordering::Relaxed);
        let Some([sent, room]) = self.snapshots.as_ref().filter(|_| !is_shared) else {
            return Ok(());
        };
        let heading = &self.heading;
        if !memory::still_holds(&self.reads, sent) {
            Err(mistake(format!("the buffer of {heading} changed before it was complete")))
        } else if !memory::still_holds(&self.writes, room) {
            Err(mistake(format!(
                "the program wrote to the buffer that {heading} was receiving into"
            )))
        } else {
            Ok(())
        }
    }

    pub(crate) fn is_message(&self) -> bool {
        matches!(self.ending, Ending::Send | Ending::Receive(_))
    }

    /// Lets a send finish by itself.
    pub(crate) fn free(self) -> Result<()> {
        if self.is_void {
            return self.finish().map(drop);
        } else if !matches!(self.ending, Ending::Send) {
            return Err(mistake(format!("nothing could tell when {} is complete", self.heading)));
        }
        self.release()?;
        link::tell(wire::Request::Detach { request: self.heading.request })
    }
}

impl Status {
    pub(crate) const EMPTY: Self =
        Self { source: MPI_ANY_SOURCE, tag: MPI_ANY_TAG, bytes: 0, is_cancelled: false };
    pub(crate) const OF_NOBODY: Self = Self { source: MPI_PROC_NULL, ..Self::EMPTY };
}

impl Arg<*mut MPI_Status> {
    /// Stores `status`, unless this is `MPI_STATUS_IGNORE`.
    pub(crate) fn report(self, Status { source, tag, bytes, is_cancelled }: Status) -> Result<()> {
        if self.value().is_null() {
            return Ok(());
        }
        let [low, high] = [0, 32].map(|shift| (bytes as u64 >> shift) as c_int);
        self.set(MPI_Status {
            MPI_SOURCE: source,
            MPI_TAG: tag,
            MPI_ERROR: 0,
            MPI_internal: [low, high, is_cancelled.into(), 0, 0],
        })
    }
}

impl From<MPI_Status> for Status {
    fn from(status: MPI_Status) -> Self {
        let [low, high, is_cancelled, ..] = status.MPI_internal.map(|it| u64::from(it as u32));
        Self {
            source: status.MPI_SOURCE,
            tag: status.MPI_TAG,
            bytes: (high << 32 | low) as usize,
            is_cancelled: is_cancelled != 0,
        }
    }
}
