//! For authors of back ends: the few type-erased calls that a [`Communicator`] is made of.
//!
//! [`Communicator`]'s typed methods borrow the buffers, check the arguments that one rank can check
//! alone, and hand a [`Call`] or a [`Message`] to a [`Backend`]. [`Comm::new`](crate::Comm::new)
//! makes a communicator of one.
//!
//! [`Communicator`]: crate::Communicator

mod agreement;
mod brief;
mod call;
mod encoding;
mod lending;
mod message;
mod ranks;
mod summary;
mod unwind;

use std::fmt::Debug;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

pub use agreement::{agree, judge, table};
pub use brief::Brief;
pub use call::{Call, Form, Operation, Shares};
pub use encoding::Encode;
pub use lending::{Entered, Seat};
pub use message::{Direction, Message};
pub use ranks::RankList;
pub use summary::Summary;
pub(crate) use unwind::abort_on_unwind;
pub use unwind::{catch_panic, panic_message};

pub use crate::buffer::{Loans, Region};
use crate::{CollectiveStats, Error, Result};

/// The `file:line` of a call in the user's program.
pub type Site = &'static Location<'static>;

/// One rank's connection to one group.
///
/// A call or message with a `refusal` must still meet its peers where it can, and fail on all.
/// No method may return while anything still uses regions that are about to expire. If one that
/// has been lent memory panics, or its [`Pending`] does, the process is aborted.
pub trait Backend: Debug + Send + Sync + 'static {
    /// This rank's number in the group.
    fn rank(&self) -> usize;

    /// The group's members, as ranks of the world that it descends from.
    fn members(&self) -> &[usize];

    /// Runs a collective to its end.
    ///
    /// # Safety
    ///
    /// The call is as [`Loans`] made it for this rank and group, and those loans last until
    /// this returns.
    unsafe fn run(&self, call: &Call<'_>) -> Result<CollectiveStats>;

    /// Starts a collective without waiting for it.
    ///
    /// # Safety
    ///
    /// As for [`run`](Self::run), but the loans last until [`Pending::wait`] has returned.
    unsafe fn start(&self, call: Call<'static>) -> Box<dyn Pending>;

    /// Posts a send, a receive or a probe without waiting for it.
    ///
    /// # Safety
    ///
    /// As for [`start`](Self::start).
    unsafe fn post(&self, message: Message) -> Box<dyn Pending>;

    /// Joins the members that give the same `color`, ordered by `key` and then by rank. It returns
    /// a group exactly when there is a color.
    fn split(
        &self,
        color: Option<usize>,
        key: usize,
        site: Site,
    ) -> Result<Option<Arc<dyn Backend>>>;

    /// A connection for another thread of this rank.
    fn fork(&self) -> Arc<dyn Backend>;

    /// A connection whose waits fail after `limit`.
    fn with_time_limit(&self, limit: Duration) -> Arc<dyn Backend>;

    /// Ends every wait in the world.
    fn abort(&self, reason: &str, site: Site);

    /// Joins the members that are left.
    fn shrink(&self, site: Site) -> Result<Arc<dyn Backend>>;

    /// Learns that this rank's device failed after a call had finished.
    fn device_failed(&self, error: &Error) {
        let _ = error;
    }
}

/// A call or message that has been started.
pub trait Pending: Send {
    /// Whether [`wait`](Self::wait) would return at once.
    fn test(&mut self) -> bool;

    /// Blocks until nothing uses the regions any more. It is called once, perhaps while unwinding.
    fn wait(self: Box<Self>) -> Result<Outcome>;
}

/// A call that finished as soon as it started.
impl Pending for Result<Outcome> {
    fn test(&mut self) -> bool {
        true
    }

    fn wait(self: Box<Self>) -> Result<Outcome> {
        *self
    }
}

/// What a finished call or message reports.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Outcome {
    /// The traffic.
    pub stats: CollectiveStats,
    /// For a receive or a probe, the rank that sends.
    pub sender: usize,
    /// For a probe, the number of elements that are being sent.
    pub len: usize,
}
