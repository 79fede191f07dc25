//! A world as a back end.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ruccl_core::backend::{Backend, Call, Message, Pending, Site};
use ruccl_core::{CollectiveStats, Error, ErrorKind, Result};

use super::caller::{Caller, Line, Ticket};
use super::group::Group;
use super::monitor::LineId;
use super::state::WorldState;
use super::tools;

/// What a handle holds.
pub(super) struct Endpoint {
    caller: Caller,
    presence: Arc<Presence>,
}

/// Keeps a line of control alive. Tickets do not hold one, since they can make no further call.
struct Presence {
    world: Arc<WorldState>,
    rank: usize,
    line: LineId,
}

impl Drop for Presence {
    fn drop(&mut self) {
        self.world.monitor.end_line(self.rank, self.line);
    }
}

impl Endpoint {
    /// A new line of control for `member`.
    pub(super) fn new(group: Arc<Group>, member: usize) -> Self {
        let (world, rank) = (Arc::clone(&group.world), group.members[member]);
        let line = world.monitor.begin_line(rank);
        Self {
            caller: Caller { group, member, line: Line::new(line), time_limit: None },
            presence: Arc::new(Presence { world, rank, line }),
        }
    }

    pub(super) fn into_backend(self) -> Arc<dyn Backend> {
        tools::watch(Arc::clone(&self.caller.group), self)
    }

    /// The same line of control, as another caller.
    fn sibling(&self, caller: Caller) -> Arc<dyn Backend> {
        Self { caller, presence: Arc::clone(&self.presence) }.into_backend()
    }

    fn pending(&self, ticket: Result<Ticket>) -> Box<dyn Pending> {
        Box::new(ticket.unwrap_or_else(|error| Ticket::failed(self.caller.clone(), error)))
    }
}

impl Backend for Endpoint {
    fn rank(&self) -> usize {
        self.caller.member
    }

    fn members(&self) -> &[usize] {
        &self.caller.group.members
    }

    unsafe fn run(&self, call: &Call<'_>) -> Result<CollectiveStats> {
        // SAFETY: the caller's promise, and `own` is this member's.
        let outcome = self.caller.with_own(call, |own| unsafe { self.caller.sit(own, call) })?;
        Ok(outcome.stats)
    }

    unsafe fn start(&self, call: Call<'static>) -> Box<dyn Pending> {
        self.pending(self.caller.with_own(&call, |own| {
            // SAFETY: the caller's promise, and the number is new.
            Ok(unsafe { self.caller.post_on_board(own.next_number(), call.clone(), true) })
        }))
    }

    unsafe fn post(&self, message: Message) -> Box<dyn Pending> {
        // SAFETY: the caller's promise.
        self.pending(
            self.caller
                .alone(&message, || Ok(unsafe { self.caller.post_in_mailbox(message.clone()) })),
        )
    }

    fn split(
        &self,
        color: Option<usize>,
        key: usize,
        site: Site,
    ) -> Result<Option<Arc<dyn Backend>>> {
        Ok(self.caller.split(color, key, site)?.map(|caller| self.sibling(caller)))
    }

    fn fork(&self) -> Arc<dyn Backend> {
        let mut fork = Self::new(Arc::clone(&self.caller.group), self.caller.member);
        fork.caller.time_limit = self.caller.time_limit;
        fork.into_backend()
    }

    fn with_time_limit(&self, limit: Duration) -> Arc<dyn Backend> {
        self.sibling(Caller { time_limit: Some(limit), ..self.caller.clone() })
    }

    fn abort(&self, reason: &str, site: Site) {
        let rank = self.caller.rank();
        let report = format!("rank {rank} aborted at {}:{}: {reason}", site.file(), site.line());
        self.caller.group.world.abort(&Error::new(ErrorKind::Aborted, report).with_ranks([rank]));
    }

    fn shrink(&self, site: Site) -> Result<Arc<dyn Backend>> {
        Ok(self.sibling(self.caller.shrink(site)?))
    }

    fn device_failed(&self, error: &Error) {
        self.caller.group.fail(error);
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}", self.caller.member, self.caller.group)
    }
}
