//! For authors of back ends: the type-erased interface beneath a [`Communicator`].
//!
//! The typed methods of [`Communicator`] borrow the buffers, make the checks that one rank can make
//! alone, and pass a [`Call`] or a [`Message`] to a [`Backend`]. [`Comm::new`](crate::Comm::new)
//! wraps a back end in a communicator. `docs/backends.md` goes through a whole back end.
//!
//! [`Communicator`]: crate::Communicator

mod agreement;
mod axes;
mod backlog;
mod brief;
mod call;
mod claim;
mod description;
mod encoding;
mod entered;
mod key;
mod lending;
mod line;
mod message;
mod names;
mod operation;
mod original;
mod pending;
mod phased;
mod ranks;
mod returned;
mod staging;
mod summary;
mod table;
mod unwind;

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

pub use agreement::{agree, judge};
pub use backlog::Backlog;
pub(crate) use backlog::Detached;
pub use brief::Brief;
pub use call::{Call, Form};
pub use claim::Claim;
pub use description::{Description, Header};
pub use encoding::Encode;
pub use entered::Entered;
pub use key::{Counts, Key};
pub use lending::Participant;
pub(crate) use lending::outside_group;
pub use line::{Line, Site, different_lines};
pub use message::{Direction, Message};
pub use names::Names;
pub use operation::{Operation, Shares};
pub use original::{Conflict, Mistake, Original};
pub use pending::{Dropped, Outcome, Pending, SpawnedThread, ThreadBody, ThreadEnding, poll_any};
pub use phased::{Operator, PhasedReduction};
pub use ranks::RankList;
pub use returned::Returned;
pub use staging::Staging;
pub(crate) use staging::download;
pub use summary::Summary;
pub use table::{position, table};
pub use unwind::{abort_on_unwind, catch_panic, panic_message};

pub use crate::buffer::{Loans, Region};
use crate::observation::Observer;
use crate::{CollectiveStats, Error, ErrorKind, Result};

/// One rank's connection to one group, which carries its collectives and messages.
///
/// The required methods serve blocking collectives and messages. Non-blocking collectives, new
/// groups, `shrink`, wildcards and `try_probe` are unsupported unless you implement their methods.
///
/// An implementation must follow these rules:
///
/// - A call or message with a `refusal` must still meet its peers where it can, so that it fails on
///   every rank.
/// - A method must not return while anything still uses regions whose loans end with it.
/// - A method that has been lent memory must not panic, nor may its [`Pending`]. Such a panic
///   aborts the process.
pub trait Backend: Debug + Send + Sync + 'static {
    /// This rank's number in the group.
    fn rank(&self) -> usize;

    /// Maps each rank of the group to its rank in the world.
    fn members(&self) -> &[usize];

    /// Runs a collective, and waits until it has ended.
    ///
    /// # Safety
    ///
    /// The call is as [`Loans`] made it for this rank and group, and those loans last until
    /// this returns.
    unsafe fn run(&self, call: &Call<'_>) -> Result<CollectiveStats>;

    /// Starts a collective without waiting for it. By default that is unsupported.
    ///
    /// # Safety
    ///
    /// As for [`run`](Self::run), but the loans last until [`Pending::wait`] has returned.
    unsafe fn start(&self, call: Call<'static>) -> Box<dyn Pending> {
        let problem =
            format!("this back end has only blocking collectives, and cannot start {call}");
        Box::new(Err(Error::new(ErrorKind::Unsupported, problem)))
    }

    /// Posts a send, a receive or a probe without waiting for it.
    ///
    /// # Safety
    ///
    /// As for [`start`](Self::start).
    unsafe fn post(&self, message: Message) -> Box<dyn Pending>;

    /// Makes a group of the members that give the same `color`, ordered by `key` and then by rank.
    ///
    /// Returns `None` exactly when `color` is `None`. The ranks' forms must agree, as in any call.
    /// By default this is unsupported.
    fn split(
        &self,
        form: Form<'static>,
        color: Option<usize>,
        key: usize,
    ) -> Result<Option<Arc<dyn Backend>>> {
        let _ = (form, color, key);
        Err(Error::new(ErrorKind::Unsupported, "this back end cannot split a group"))
    }

    /// Returns a connection for another thread of this rank.
    fn fork(&self) -> Arc<dyn Backend>;

    /// Returns a connection whose waits fail after `limit`.
    fn with_time_limit(&self, limit: Duration) -> Arc<dyn Backend>;

    /// Ends every wait in the world.
    fn abort(&self, reason: &str, site: Site);

    /// Makes a group of the members that have not left. By default this is unsupported.
    fn shrink(&self, site: Site) -> Result<Arc<dyn Backend>> {
        let _ = site;
        Err(Error::new(ErrorKind::Unsupported, "this back end cannot shrink a group"))
    }

    /// Tells the back end that this rank's device failed after a call had finished.
    fn device_failed(&self, error: &Error) {
        let _ = error;
    }

    /// Makes a group of `ranks`, in that order. By default this is unsupported.
    ///
    /// Only the listed ranks call this. They are distinct members of this group, and include this
    /// rank. Ranks whose lists or labels differ must get an error.
    fn group(&self, form: Form<'static>, ranks: &[usize]) -> Result<Arc<dyn Backend>> {
        let _ = (form, ranks);
        Err(Error::new(
            ErrorKind::Unsupported,
            "this back end cannot make a group from a list; use `split`",
        ))
    }

    /// Whether the back end honours [`Message::any_tag`] and [`Message::may_be_shorter`], and fills
    /// in [`Outcome::tag`] and [`Outcome::len`] for them. If not, it is never given such a message.
    fn has_wildcards(&self) -> bool {
        false
    }

    /// Probes without waiting. Returns `None` if no matching send has arrived.
    fn try_probe(&self, probe: Message) -> Result<Option<Outcome>> {
        let _ = probe;
        Err(Error::new(ErrorKind::Unsupported, "this back end cannot probe without waiting"))
    }

    /// Waits until one of `pending` has ended, and returns its index. `pending` is not empty, and
    /// its requests may come from any back end. The default tests them in turn.
    fn wait_any(&self, pending: &mut [&mut dyn Pending]) -> usize {
        poll_any(pending)
    }

    /// Prepares for a thread that is about to be spawned at `site`. Returns the thread's
    /// connection, and optionally hooks that track the thread.
    ///
    /// The default returns a [`fork`](Self::fork) and no hooks. A panic of the thread then aborts
    /// the world.
    fn begin_thread(&self, site: Site) -> (Arc<dyn Backend>, Option<Arc<dyn SpawnedThread>>) {
        let _ = site;
        (self.fork(), None)
    }

    /// Runs [simple](Message::is_simple) messages as if each were posted and then waited for. Returns `None`
    /// if the back end has no faster path for them. Otherwise it returns the first error, or the last
    /// message's outcome with the traffic of all.
    ///
    /// # Safety
    ///
    /// As for [`run`](Self::run).
    #[doc(hidden)]
    unsafe fn exchange(&self, messages: &[&Message]) -> Option<Result<Outcome>> {
        let _ = messages;
        None
    }

    /// Returns a connection to the same rank and group, for a request to keep. A back end needs
    /// this if it counts each connection as a running thread. By default a request keeps this
    /// connection.
    fn for_requests(&self) -> Option<Arc<dyn Backend>> {
        None
    }

    /// Returns the receiver of this rank's observations, if the run is part of a comparison. By
    /// default there is none.
    fn observer(&self) -> Option<&dyn Observer> {
        None
    }

    /// Whether calls on tensors should verify their assumptions about replicas, at the cost of
    /// extra calls. The answer must be the same on all ranks, and is false by default.
    fn verifies_replicas(&self) -> bool {
        false
    }

    /// Says that this rank holds a lock during its next calls, or with `None` that it no longer does.
    ///
    /// A rank that blocks on the lock never arrives, and no call can see why. `lock` is a noun phrase for
    /// reports, which says which ranks it blocks. By default this does nothing, since ranks that are
    /// processes share no locks.
    fn note_lock(&self, lock: Option<&'static str>) {
        let _ = lock;
    }

    /// Returns an identifier for the last collective that this rank started on the group.
    ///
    /// The identifier is the same on all members, and differs between calls. By default there is
    /// none, so a call on a tensor with a gradient broadcasts one.
    fn last_collective(&self) -> Option<u64> {
        None
    }

    /// Returns a queue that all of this rank's connections share, so that one thread can finish
    /// every call whose future was dropped. By default there is none, and each such call takes its
    /// own thread.
    fn backlog(&self) -> Option<Arc<Backlog>> {
        None
    }
}
