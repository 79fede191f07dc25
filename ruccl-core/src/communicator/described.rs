//! Calls that a library on top of ruccl describes in its own terms.

use crate::backend::{Description, Outcome};
use crate::{Comm, InProcessDevice, Result};

impl<D: InProcessDevice> Comm<D> {
    /// Returns a handle that attaches `description` to its calls. They match only calls whose
    /// descriptions have the same terms.
    ///
    /// ```
    /// # use std::panic::Location;
    /// # use ruccl_core::{Comm, Communicator, ReduceOp, Result};
    /// use ruccl_core::backend::Description;
    ///
    /// /// Reports show this as `add_lengths(in "km")`, and ranks with other units get a mismatch.
    /// #[track_caller]
    /// fn add_lengths(comm: &Comm, lengths: &mut [f64], unit: &str) -> Result<()> {
    ///     let description = Description::new(format!("in {unit:?}")).with("unit", unit);
    ///     let comm = comm.in_method("add_lengths", Location::caller()).with_description(description);
    ///     comm.all_reduce(lengths, ReduceOp::Sum).map(drop)
    /// }
    /// ```
    #[must_use]
    pub fn with_description(&self, description: Description) -> Self {
        self.sibling(self.backend.clone(), self.context.with_description(description))
    }

    /// Waits for the next send from `peer` with this tag, and reserves it.
    ///
    /// The outcome has the send's header and a claim. Only a receive whose description
    /// [has that claim](Description::with_claim) can then take the send.
    #[track_caller]
    pub fn claim(&self, peer: usize, tag: u32) -> Result<Outcome> {
        let link = self.link();
        let probe = link.probe::<u8>(Some(peer), tag);
        link.exchange([probe.map(|it| it.claiming().of_method("recv"))])
    }
}
