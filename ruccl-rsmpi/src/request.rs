//! A call from when it starts until it is completed. A blocking call is completed at once.

use std::ffi::c_int;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use crate::argument::Arg;
use crate::collective::Fold;
use crate::communicator::Communicator;
use crate::description::{Data, Description};
use crate::handles::Handle;
use crate::launch::Options;
use crate::memory::Span;
use crate::rank::Rank;
use crate::stack::Stack;
use crate::sys::{MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_PROC_NULL, MPI_Request, MPI_Status};
use crate::transfer::{Transfer, Transferred};
use crate::{Result, invalid};

pub(crate) struct Request {
    pub(crate) description: Arc<Description>,
    /// None if it had nothing to wait for.
    transfer: Option<Transfer>,
    /// What it sent, if the program could change that before completing it.
    watched: Vec<Span>,
    writes: Vec<Span>,
    ending: Ending,
    first_test: Option<Instant>,
}

/// What completing a request does with the bytes that came.
pub(crate) enum Ending {
    /// Stores any, and reports this.
    Report(Status),
    /// Stores those of a message, and reports its envelope.
    Receive(Rc<Communicator>),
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
    pub(crate) fn ended(description: Arc<Description>, status: Status) -> Self {
        let (watched, writes, ending) = (Vec::new(), Vec::new(), Ending::Report(status));
        Self { description, transfer: None, watched, writes, ending, first_test: None }
    }

    /// The program's memory is the call's from now on: it `reads` some, and `writes` other.
    pub(crate) fn prepare(
        description: Arc<Description>,
        [reads, writes]: [&[Span]; 2],
        ending: Ending,
    ) -> Result<Self> {
        let rank = Rank::current()?;
        let claims = &mut *rank.claims.borrow_mut();
        writes.iter().try_for_each(|span| claims.claim_write(span, &description))?;
        reads.iter().try_for_each(|span| claims.check_read(span, &description))?;
        let (watched, writes) = (reads.to_vec(), writes.to_vec());
        Ok(Self { description, transfer: None, watched, writes, ending, first_test: None })
    }

    pub(crate) fn with_transfer(self, transfer: Transfer) -> Self {
        Self { transfer: Some(transfer), ..self }
    }

    /// Hands it to the program.
    pub(crate) fn issue(self, handle: Arg<*mut MPI_Request>) -> Result<()> {
        let rank = Rank::current()?;
        self.watched
            .iter()
            .for_each(|span| rank.claims.borrow_mut().reads.add(span, &self.description));
        handle.set(rank.requests.borrow_mut().add(self))
    }

    /// Completes a request that the program never held.
    pub(crate) fn finish(mut self) -> Result<Status> {
        self.watched.clear();
        self.complete()
    }

    fn complete(self) -> Result<Status> {
        let Self { description, transfer, watched, writes, ending, .. } = self;
        let transferred = transfer.map(Transfer::wait).transpose()?;
        let rank = Rank::current()?;
        rank.claims.borrow_mut().reads.remove(&watched, &description);
        rank.claims.borrow_mut().writes.remove(&writes, &description);
        let (Transferred { input, output, outcome }, ending) = match (transferred, ending) {
            (_, Ending::Report(status @ Status { is_cancelled: true, .. }))
            | (None, Ending::Report(status)) => return Ok(status),
            (transferred, ending) => {
                (transferred.expect("only a report needs no transfer"), ending)
            }
        };
        if !input.are_in(&watched) {
            return Err(invalid(format!(
                "the buffer of {description} changed before it was complete"
            )));
        }
        let store = |bytes: &[u8]| _ = writes.iter().fold(bytes, |rest, span| span.unpack(rest));
        match ending {
            Ending::Report(status) => {
                store(&output);
                Ok(status)
            }
            Ending::Receive(comm) => {
                store(&output[..outcome.len]);
                Ok(comm.status_of(&outcome))
            }
            Ending::Fold(fold) => fold.apply(output, store).map(|()| Status::EMPTY),
        }
    }

    /// Whether completing it would not wait.
    fn test(&mut self, place: usize) -> bool {
        let Some(transfer) = &mut self.transfer else { return true };
        let since = *self.first_test.get_or_insert_with(Instant::now);
        // The world also says yes if the peer has ended, but the program may yet cancel the message.
        transfer.pending().test(place)
            && (!self.is_unmatched()
                || Options::get().time_limit.is_some_and(|limit| since.elapsed() > limit))
    }

    /// Whether it is a message that still needs its other half.
    pub(crate) fn is_unmatched(&self) -> bool {
        matches!(self.description.data, Data::Send { .. } | Data::Receive(_))
            && self.transfer.is_some()
            && !matches!(self.ending, Ending::Report(Status { is_cancelled: true, .. }))
            && !self.description.is_matched()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.transfer.as_ref().map_or(0, Transfer::bytes)
    }

    pub(crate) fn cancel(&mut self) -> Result<()> {
        if let Data::Parts { .. } = self.description.data {
            return Err(invalid(format!("a collective cannot be cancelled: {}", self.description)));
        }
        if self.transfer.as_mut().is_some_and(|transfer| transfer.pending().cancel()) {
            self.ending = Ending::Report(Status { is_cancelled: true, ..Status::EMPTY });
        }
        Ok(())
    }

    /// Lets a send finish by itself.
    pub(crate) fn free(self) -> Result<()> {
        let rank = Rank::current()?;
        rank.claims.borrow_mut().reads.remove(&self.watched, &self.description);
        match (&self.description.data, &self.ending) {
            (Data::Send { .. }, _) => rank.detach(self),
            (Data::Receive(_), Ending::Report(_)) => self.finish().map(drop),
            _ => Err(invalid(format!("nothing could tell when {} is complete", self.description))),
        }
    }
}

/// The requests that a call is given, without those that are null.
pub(crate) struct Requests {
    rank: Rc<Rank>,
    array: Arg<*mut MPI_Request>,
    /// Each with its index in the array.
    active: Vec<(usize, Arg<MPI_Request>)>,
}

impl Requests {
    pub(crate) fn of(array: Arg<*mut MPI_Request>, count: usize) -> Result<Self> {
        let handles = array.as_const().list(count)?.into_iter().enumerate();
        let active = handles.filter(|(_, handle)| handle.value() != MPI_Request::NULL).collect();
        Ok(Self { rank: Rank::current()?, array, active })
    }

    /// How many are not null.
    pub(crate) fn active(&self) -> usize {
        self.active.len()
    }

    /// The indices of those that pass `test`, found one at a time.
    fn select(
        &self,
        mut test: impl FnMut(&mut Request) -> bool,
    ) -> impl Iterator<Item = Result<usize>> {
        self.active.iter().filter_map(move |&(index, handle)| {
            let passes = self.rank.requests.borrow_mut().get(handle).map(&mut test);
            passes.map(|passes| passes.then_some(index)).transpose()
        })
    }

    /// The indices of those that have ended.
    pub(crate) fn test(&self) -> impl Iterator<Item = Result<usize>> {
        let place = Stack::capture().place();
        self.select(move |request| request.test(place))
    }

    /// The indices of some that have ended. A test would start the clock of their time limits, but only
    /// that lets a search try both answers.
    pub(crate) fn some_ended(&self) -> impl Iterator<Item = Result<usize>> {
        let place = Options::get().is_searching().then(|| Stack::capture().place());
        self.select(move |request| match place {
            Some(place) => request.test(place),
            None => request.transfer.is_none() || request.description.is_matched(),
        })
    }

    /// Waits until one has ended, and returns its index. None if all are null.
    pub(crate) fn wait_any(&self) -> Result<Option<usize>> {
        let ended = self.select(|request| request.transfer.is_none()).next().transpose()?;
        if ended.is_some() || self.active.is_empty() {
            return Ok(ended);
        }
        let table = &mut *self.rank.requests.borrow_mut();
        let taken = self.active.iter().map(|&(_, handle)| table.take(handle));
        let mut taken = taken.collect::<Result<Vec<_>>>()?;
        let transfers = taken.iter_mut().filter_map(|request| request.transfer.as_mut());
        let first = self.rank.world.wait_any(&mut Vec::from_iter(transfers.map(Transfer::pending)));
        self.active.iter().zip(taken).for_each(|(it, request)| table.define(it.1.value(), request));
        Ok(Some(self.active[first].0))
    }

    /// Waits for the one at `index`, and makes it null.
    pub(crate) fn complete(&self, index: usize) -> Result<Status> {
        if self.array.at(index).get()?.value() == MPI_Request::NULL {
            return Ok(Status::EMPTY);
        }
        let request = self.rank.requests.borrow_mut().free(self.array.at(index))?;
        request.complete()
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
        let [low, high] = bytemuck::cast(bytes as u64);
        let internal = [low, high, is_cancelled.into(), 0, 0];
        self.set(MPI_Status {
            MPI_SOURCE: source,
            MPI_TAG: tag,
            MPI_ERROR: 0,
            MPI_internal: internal,
        })
    }
}

impl From<MPI_Status> for Status {
    fn from(status: MPI_Status) -> Self {
        let [low, high, is_cancelled, ..] = status.MPI_internal;
        let bytes = bytemuck::cast::<_, u64>([low, high]) as usize;
        Self {
            source: status.MPI_SOURCE,
            tag: status.MPI_TAG,
            bytes,
            is_cancelled: is_cancelled != 0,
        }
    }
}
