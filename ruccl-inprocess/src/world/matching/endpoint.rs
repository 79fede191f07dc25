//! A world as a back end.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ruccl_core::backend::{
    Backend, Backlog, Call, Form, Message, Outcome, Pending, Site, SpawnedThread, poll_any,
};
use ruccl_core::{CollectiveStats, Error, ErrorKind, Result};
use smallvec::SmallVec;

use super::caller::Caller;
use super::messages::Sender;
use super::shared::{Presence, Shared};
use super::spawned::Spawned;
use super::ticket::{Issuer, Ticket};
use super::{collectives, exchange, order, regroup};
use crate::planner::Planner;
use crate::sync::Mutex;
use crate::world::supervision::locks::Lock;
use crate::world::supervision::thread::Origin;
use crate::world::waiting::ThreadId;

/// What a handle holds.
pub(crate) struct Endpoint {
    issuer: Arc<Issuer>,
    /// None in what a request keeps.
    presence: Option<Arc<Presence>>,
    for_requests: OnceLock<Arc<Self>>,
}

impl Endpoint {
    /// The first thread of each rank.
    pub(crate) fn of_world(
        shared: &Arc<Shared>,
        time_limit: Option<Duration>,
    ) -> impl Iterator<Item = Self> {
        let group = shared.new_group((0..shared.ranks).collect(), None, 0);
        (0..shared.ranks).map(move |rank| {
            let owner = Arc::clone(&shared.monitor.roster().ranks[rank].first);
            let (shared, group, meetings) =
                (Arc::clone(shared), Arc::clone(&group), Mutex::default());
            Self::first_of_thread(Caller {
                shared,
                group,
                member: rank,
                rank,
                owner,
                time_limit,
                meetings,
            })
        })
    }

    fn new(issuer: Arc<Issuer>, presence: Option<Arc<Presence>>) -> Self {
        Self { issuer, presence, for_requests: OnceLock::new() }
    }

    fn first_of_thread(caller: Caller) -> Self {
        let presence = Presence::new(&caller.shared, caller.rank, &caller.owner);
        Self::new(Issuer::new(caller), Some(presence))
    }

    #[inline]
    fn caller(&self) -> &Caller {
        &self.issuer.caller
    }

    /// The same thread, as another caller.
    fn sibling(&self, caller: Caller) -> Self {
        Self::new(Issuer::new(caller), self.presence.clone())
    }

    /// The thread that is calling.
    pub(crate) fn thread(&self) -> ThreadId {
        self.caller().thread().id
    }

    /// The thread that its handle belongs to.
    pub(crate) fn owner(&self) -> ThreadId {
        self.caller().owner.id
    }

    /// The number of its group, its members and its planner.
    pub(crate) fn group_facts(&self) -> (usize, &Arc<[usize]>, &Planner) {
        let group = &self.caller().group;
        (group.name.id, &group.members, &group.planner)
    }

    /// The members whose sends with this tag are waiting for it.
    pub(crate) fn senders(&self, tag: Option<u32>) -> Vec<usize> {
        self.caller().group.mailboxes[self.caller().member].senders(tag)
    }

    /// [`Backend::start`], for a call that fails half-way if it has a `injected_error`.
    ///
    /// # Safety
    ///
    /// As for [`Backend::start`].
    pub(crate) unsafe fn start_with(
        &self,
        call: Call<'static>,
        injected_error: Option<Error>,
    ) -> Box<Ticket> {
        // SAFETY: the loans that made the call last until the ticket has been waited for.
        self.keep_rank(unsafe { self.issuer.start(call, injected_error) })
    }

    /// Like [`start_with`](Self::start_with). A receive takes the send of `sender`.
    ///
    /// # Safety
    ///
    /// As for [`Backend::post`].
    pub(crate) unsafe fn post_with(
        &self,
        message: Message,
        injected_error: Option<Error>,
        sender: Sender,
    ) -> Box<Ticket> {
        // SAFETY: the loans that made the message last until the ticket has been waited for.
        self.keep_rank(unsafe { self.issuer.post(message, injected_error, sender) })
    }

    /// A call keeps its rank from being gone. It does not keep a fork counted as running.
    fn keep_rank(&self, mut ticket: Box<Ticket>) -> Box<Ticket> {
        if self.caller().owner.origin == Origin::First {
            ticket.presence.clone_from(&self.presence);
        }
        ticket
    }

    pub(crate) fn try_probe_with(&self, probe: Message, sender: Sender) -> Result<Option<Outcome>> {
        self.issuer.try_probe(probe, sender)
    }

    pub(crate) fn split(
        &self,
        form: Form<'static>,
        color: Option<usize>,
        key: usize,
    ) -> Result<Option<Self>> {
        let joined = self.caller().conclude(regroup::split(self.caller(), form, color, key))?;
        Ok(joined.map(|caller| self.sibling(caller)))
    }

    pub(crate) fn group(&self, form: Form<'static>, members: &[usize]) -> Result<Self> {
        Ok(self.sibling(self.caller().conclude(regroup::list(self.caller(), form, members))?))
    }

    pub(crate) fn shrink(&self, site: Site) -> Result<Self> {
        Ok(self.sibling(self.caller().conclude(regroup::shrink(self.caller(), site))?))
    }

    pub(crate) fn fork(&self) -> Self {
        let caller = self.caller();
        caller.thread();
        let fork = caller.shared.monitor.begin_thread(caller.rank, Origin::Fork);
        order::begin_thread(caller, &fork);
        Self::first_of_thread(caller.on_thread(fork))
    }

    pub(crate) fn begin_thread(&self) -> (Self, Spawned) {
        let (spawned, caller, presence) = Spawned::new(self.caller());
        (Self::new(Issuer::new(caller), Some(presence)), spawned)
    }

    /// A request can make no further call, so it must not keep a thread counted as running.
    pub(crate) fn for_requests(&self) -> Self {
        Self::new(Arc::clone(&self.issuer), None)
    }

    pub(crate) fn with_time_limit(&self, limit: Duration) -> Self {
        let twin = self.caller().on_thread(Arc::clone(&self.caller().owner));
        self.sibling(Caller { time_limit: Some(limit), ..twin })
    }
}

impl Backend for Endpoint {
    fn rank(&self) -> usize {
        let Caller { member, .. } = self.caller();
        *member
    }

    fn members(&self) -> &[usize] {
        &self.caller().group.members
    }

    unsafe fn run(&self, call: &Call<'_>) -> Result<CollectiveStats> {
        let caller = self.caller();
        // SAFETY: the loans that made the call last until this returns, and the turn is the caller's.
        let run = |turn: &mut _| unsafe { collectives::run(caller, turn, call) };
        let result = collectives::with_turn(caller, call, run);
        caller.note_conclusion(&result);
        result
    }

    unsafe fn start(&self, call: Call<'static>) -> Box<dyn Pending> {
        // SAFETY: the loans that made it last until the ticket has been waited for.
        unsafe { self.start_with(call, None) }
    }

    unsafe fn post(&self, message: Message) -> Box<dyn Pending> {
        // SAFETY: the loans that made it last until the ticket has been waited for.
        unsafe { self.post_with(message, None, Sender::Oldest) }
    }

    unsafe fn exchange(&self, messages: &[&Message]) -> Option<Result<Outcome>> {
        // SAFETY: they are simple, and the loans that made them last until this returns.
        unsafe { exchange::run(&self.issuer, messages) }
    }

    fn split(
        &self,
        form: Form<'static>,
        color: Option<usize>,
        key: usize,
    ) -> Result<Option<Arc<dyn Backend>>> {
        Ok(Self::split(self, form, color, key)?.map(|endpoint| Arc::new(endpoint) as _))
    }

    fn group(&self, form: Form<'static>, ranks: &[usize]) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(Self::group(self, form, ranks)?))
    }

    fn verifies_replicas(&self) -> bool {
        self.caller().shared.checks == super::Checks::Strict
    }

    fn note_lock(&self, lock: Option<&'static str>) {
        let (Caller { shared, rank, time_limit, .. }, thread) = (self.caller(), self.thread());
        // A thread that blocks during its turn stops the simulated clock.
        let has_time_limit = time_limit.is_some() && shared.waiting.scheduler.is_none();
        let lock = lock.map(|description| Lock { description, has_time_limit });
        shared.monitor.roster().locks.note(*rank, thread, lock);
    }

    fn last_collective(&self) -> Option<u64> {
        let Caller { group, member, .. } = self.caller();
        group.seats.with_turn(*member, |turn| Ok(turn.number), |error| error).ok()
    }

    fn has_wildcards(&self) -> bool {
        true
    }

    fn try_probe(&self, probe: Message) -> Result<Option<Outcome>> {
        self.try_probe_with(probe, Sender::Oldest)
    }

    fn wait_any(&self, pending: &mut [&mut dyn Pending]) -> usize {
        let tickets = pending.iter_mut().map(|it| Some(&*it.as_any()?.downcast_mut::<Ticket>()?));
        let tickets = tickets.collect::<Option<SmallVec<[_; 8]>>>();
        let ended = tickets
            .filter(|all| all.iter().all(|it| it.is_beside(all[0])))
            .map(|it| Ticket::wait_any(&it));
        ended.unwrap_or_else(|| poll_any(pending))
    }

    fn begin_thread(&self, _: Site) -> (Arc<dyn Backend>, Option<Arc<dyn SpawnedThread>>) {
        let (endpoint, spawned) = Self::begin_thread(self);
        (Arc::new(endpoint), Some(Arc::new(spawned)))
    }

    fn for_requests(&self) -> Option<Arc<dyn Backend>> {
        Some(Arc::clone(self.for_requests.get_or_init(|| Arc::new(Self::for_requests(self)))) as _)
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
        let error = Error::new(ErrorKind::Aborted, report).with_ranks([*rank]);
        shared.monitor.roster().ranks[*rank].abort.get_or_insert_with(|| error.clone());
        shared.abort(&error);
    }

    fn shrink(&self, site: Site) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(Self::shrink(self, site)?))
    }

    fn backlog(&self) -> Option<Arc<Backlog>> {
        Some(Arc::clone(&self.caller().shared.backlogs[self.caller().rank]))
    }

    fn device_failed(&self, error: &Error) {
        let Caller { shared, group, rank, .. } = self.caller();
        shared.monitor.tell(*rank, group.name.id, error);
        self.caller().close_group(error);
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}", self.caller().member, self.caller().group.name)
    }
}
