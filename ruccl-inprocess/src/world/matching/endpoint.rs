//! A world as a back end.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ruccl_core::backend::{Backend, Call, Message, Pending, Site};
use ruccl_core::{CollectiveStats, Error, ErrorKind, Result};

use super::caller::{Caller, RankThread};
use super::shared::Shared;
use super::ticket::{Issuer, Ticket};
use super::{collectives, regroup};
use crate::planner::Planner;
use crate::sync::Mutex;
use crate::world::waiting::ThreadId;

/// What a handle holds.
pub(crate) struct Endpoint {
    issuer: Arc<Issuer>,
    presence: Arc<Presence>,
}

/// Keeps a thread on the roster. Tickets do not hold one, since they can make no further call.
struct Presence(Arc<Shared>, usize, ThreadId);

impl Drop for Presence {
    fn drop(&mut self) {
        self.0.monitor.end_thread(self.1, self.2);
    }
}

impl Endpoint {
    /// The first thread of each rank.
    pub(crate) fn of_world(shared: &Arc<Shared>) -> impl Iterator<Item = Self> {
        let group = shared.new_group((0..shared.ranks).collect(), None, 0);
        (0..shared.ranks).map(move |rank| {
            let (shared, group) = (Arc::clone(shared), Arc::clone(&group));
            let (thread, meetings) = (RankThread::new(ThreadId(rank)), Mutex::default());
            Self::new(Caller {
                shared,
                group,
                member: rank,
                rank,
                thread,
                time_limit: None,
                meetings,
            })
        })
    }

    fn new(caller: Caller) -> Self {
        let presence = Presence(Arc::clone(&caller.shared), caller.rank, caller.thread.id);
        Self { issuer: Issuer::new(caller), presence: Arc::new(presence) }
    }

    #[inline]
    fn caller(&self) -> &Caller {
        &self.issuer.caller
    }

    /// A copy of its caller.
    fn twin(&self) -> Caller {
        self.caller().in_group(Arc::clone(&self.caller().group), self.caller().member)
    }

    /// The same thread, as another caller.
    fn sibling(&self, caller: Caller) -> Self {
        Self { issuer: Issuer::new(caller), presence: Arc::clone(&self.presence) }
    }

    pub(crate) fn thread(&self) -> ThreadId {
        self.caller().thread.id
    }

    /// The number of its group, its members and its planner.
    pub(crate) fn group(&self) -> (usize, &Arc<[usize]>, &Planner) {
        let group = &self.caller().group;
        (group.name.id, &group.members, &group.planner)
    }

    /// The members whose sends with this tag are waiting for it.
    pub(crate) fn senders(&self, tag: u32) -> Vec<usize> {
        self.caller().group.mailboxes[self.caller().member].senders(tag)
    }

    /// [`Backend::start`], for a call that fails half-way if it has a `doom`.
    ///
    /// # Safety
    ///
    /// As for [`Backend::start`].
    pub(crate) unsafe fn start_with(
        &self,
        call: Call<'static>,
        doom: Option<Error>,
    ) -> Box<Ticket> {
        // SAFETY: the loans that made the call last until the ticket has been waited for.
        unsafe { self.issuer.start(call, doom) }
    }

    /// Like [`start_with`](Self::start_with). A receive from any takes `sender`, if there is one.
    ///
    /// # Safety
    ///
    /// As for [`Backend::post`].
    pub(crate) unsafe fn post_with(
        &self,
        message: Message,
        doom: Option<Error>,
        sender: Option<usize>,
    ) -> Box<Ticket> {
        // SAFETY: the loans that made the message last until the ticket has been waited for.
        unsafe { self.issuer.post(message, doom, sender) }
    }

    pub(crate) fn split(
        &self,
        color: Option<usize>,
        key: usize,
        site: Site,
    ) -> Result<Option<Self>> {
        let joined = self.caller().deliver(regroup::split(self.caller(), color, key, site))?;
        Ok(joined.map(|caller| self.sibling(caller)))
    }

    pub(crate) fn shrink(&self, site: Site) -> Result<Self> {
        Ok(self.sibling(self.caller().deliver(regroup::shrink(self.caller(), site))?))
    }

    pub(crate) fn fork(&self) -> Self {
        let id = self.caller().shared.monitor.begin_thread(self.caller().rank);
        Self::new(Caller { thread: RankThread::new(id), ..self.twin() })
    }

    pub(crate) fn with_time_limit(&self, limit: Duration) -> Self {
        self.sibling(Caller { time_limit: Some(limit), ..self.twin() })
    }
}

impl Backend for Endpoint {
    fn rank(&self) -> usize {
        self.caller().member
    }

    fn members(&self) -> &[usize] {
        &self.caller().group.members
    }

    unsafe fn run(&self, call: &Call<'_>) -> Result<CollectiveStats> {
        let caller = self.caller();
        // SAFETY: the loans that made the call last until this returns, and the turn is the caller's.
        let run = |turn: &mut _| unsafe { collectives::run(caller, turn, call) };
        Ok(caller.deliver(collectives::with_turn(caller, call, run))?.stats)
    }

    unsafe fn start(&self, call: Call<'static>) -> Box<dyn Pending> {
        // SAFETY: the two methods have one contract.
        unsafe { self.start_with(call, None) }
    }

    unsafe fn post(&self, message: Message) -> Box<dyn Pending> {
        // SAFETY: the two methods have one contract.
        unsafe { self.post_with(message, None, None) }
    }

    fn split(
        &self,
        color: Option<usize>,
        key: usize,
        site: Site,
    ) -> Result<Option<Arc<dyn Backend>>> {
        Ok(Self::split(self, color, key, site)?.map(|endpoint| Arc::new(endpoint) as _))
    }

    fn fork(&self) -> Arc<dyn Backend> {
        Arc::new(Self::fork(self))
    }

    fn with_time_limit(&self, limit: Duration) -> Arc<dyn Backend> {
        Arc::new(Self::with_time_limit(self, limit))
    }

    fn abort(&self, reason: &str, site: Site) {
        let Caller { shared, rank, .. } = self.caller();
        let report = format!("rank {rank} aborted at {}:{}: {reason}", site.file(), site.line());
        shared.abort(&Error::new(ErrorKind::Aborted, report).with_ranks([*rank]));
    }

    fn shrink(&self, site: Site) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(Self::shrink(self, site)?))
    }

    fn device_failed(&self, error: &Error) {
        self.caller().close_group(error);
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}", self.caller().member, self.caller().group.name)
    }
}
