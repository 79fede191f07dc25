//! Sends that the program does not wait for: those that are buffered, and those whose requests were freed.

use std::collections::BTreeMap;
use std::sync::Arc;

use ruccl_inprocess::{Error, Result};
use ruccl_mpi_sys::MPI_BSEND_OVERHEAD;

use super::description::Description;
use super::transfer::Transfer;

/// Sends are left alone until they hold this much, since a wait for one tells a search for schedules
/// that the rank knows more than it does.
const KEPT_BYTES: usize = 16 << 20;

/// About what a send costs beyond its data.
const REQUEST_BYTES: usize = 1 << 10;

/// What a buffered send needs beyond its data in MPICH, which asks less than Open MPI or the ABI.
const LEAST_OVERHEAD: usize = 96;

/// A rank's detached sends, by their requests.
#[derive(Default)]
pub(super) struct Detached {
    sends: BTreeMap<usize, (Arc<Description>, Transfer)>,
    /// The cost of those that were left at the last sweep, and of those that have been added since.
    costs: [usize; 2],
}

impl Detached {
    /// Keeps a send until it has been received.
    pub(super) fn add(
        &mut self,
        request: usize,
        description: Arc<Description>,
        send: Transfer,
    ) -> Result<()> {
        let cost = |send: &Transfer| send.input_len() + REQUEST_BYTES;
        self.costs[1] += cost(&send);
        self.sends.insert(request, (description, send));
        if self.costs[1] > KEPT_BYTES.max(self.costs[0]) {
            let (ended, open): (BTreeMap<_, _>, _) = std::mem::take(&mut self.sends)
                .into_iter()
                .partition(|(_, send)| send.0.is_matched());
            self.costs = [open.values().map(|(_, send)| cost(send)).sum(), 0];
            self.sends = open;
            ended.into_values().try_for_each(|(_, send)| send.wait().map(drop))?;
        }
        Ok(())
    }

    /// Withdraws the send of `request`, and returns whether it could.
    pub(super) fn cancel(&mut self, request: usize) -> Result<bool> {
        let is_withdrawn =
            self.sends.get_mut(&request).is_some_and(|(_, send)| send.pending().cancel());
        let withdrawn = is_withdrawn.then(|| self.sends.remove(&request)).flatten();
        withdrawn.map_or(Ok(false), |(_, send)| send.wait().map(|_| true))
    }

    /// Waits until all have been received.
    pub(super) fn finish(self) -> Result<()> {
        let context = |error: Error| error.context("a message is left over at finalize");
        self.sends.into_values().try_for_each(|(_, send)| send.wait().map(drop).map_err(context))
    }
}

/// The use of the buffer from `MPI_Buffer_attach`.
#[derive(Default)]
pub(super) struct Attached {
    /// None if there is no buffer.
    size: Option<usize>,
    /// The sends that may still be in it, and the sum of their sizes.
    sends: Vec<(usize, Arc<Description>)>,
    used: usize,
}

impl Attached {
    pub(super) fn new(size: Option<usize>) -> Self {
        Self { size, ..Self::default() }
    }

    /// Takes room for a `send` of so many `bytes`.
    pub(super) fn reserve(
        &mut self,
        send: &Arc<Description>,
        bytes: usize,
        is_strict: bool,
    ) -> Result<()> {
        let size = self.size.ok_or_else(|| send.refuse("no buffer is attached"))?;
        let bytes = bytes + if is_strict { MPI_BSEND_OVERHEAD as usize } else { LEAST_OVERHEAD };
        if self.used + bytes > size || self.sends.len() == self.sends.capacity() {
            self.sends.retain(|(_, send)| !send.is_matched());
            self.sends.reserve(self.sends.len());
            self.used = self.sends.iter().map(|(bytes, _)| bytes).sum();
        }
        if self.used + bytes > size {
            let used = self.used;
            return Err(send.refuse(format_args!(
                "{bytes} bytes, with overhead, do not fit in the attached buffer of {size}, where {used} wait to be received"
            )));
        }
        self.sends.push((bytes, Arc::clone(send)));
        self.used += bytes;
        Ok(())
    }
}
