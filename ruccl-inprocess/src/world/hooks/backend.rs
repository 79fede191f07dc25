//! An endpoint whose calls are counted, recorded, scheduled and made to fail.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{fmt, io, thread};

use ruccl_core::backend::{
    Backend, Backlog, Brief, Call, Direction, Form, Line, Message, Operation, Outcome, Pending,
    Site, SpawnedThread, ThreadBody, ThreadEnding, poll_any,
};
use ruccl_core::observation::Observer;
use ruccl_core::{CollectiveStats, Error, ErrorKind, Result};

use super::Hooks;
use super::explorer::{Answer, Pattern, Poll, Post, Question};
use super::rank::{Begun, RankHooks};
use super::ticket::HookedTicket;
use crate::testing::{Entry, RecordedCall};
use crate::world::matching::{Endpoint, Sender, Spawned};

pub(crate) fn wrap(hooks: &Arc<Hooks>, endpoint: Endpoint) -> Arc<dyn Backend> {
    let hooks = RankHooks { hooks: Arc::clone(hooks), rank: endpoint.members()[endpoint.rank()] };
    Arc::new(Hooked { endpoint, hooks, failed_probes: AtomicUsize::new(0) })
}

struct Hooked {
    endpoint: Endpoint,
    hooks: RankHooks,
    /// How many probes in a row have found nothing.
    failed_probes: AtomicUsize,
}

impl Hooked {
    fn sibling(&self, endpoint: Endpoint) -> Arc<dyn Backend> {
        Arc::new(Self { endpoint, hooks: self.hooks.clone(), failed_probes: AtomicUsize::new(0) })
    }

    /// Begins a call. `entry` fills in its record.
    fn begin(
        &self,
        method: &'static str,
        call: (Brief, &dyn fmt::Display),
        entry: impl FnOnce(RecordedCall) -> Entry,
    ) -> Begun {
        self.failed_probes.store(0, Ordering::Relaxed);
        self.hooks.begin(self.endpoint.thread(), |number| {
            let members = Arc::clone(self.endpoint.group_facts().1);
            entry(RecordedCall::new(
                (self.hooks.rank, number),
                members,
                method,
                &call.0,
                call.1.to_string(),
            ))
        })
    }

    /// Tells the explorer about a collective, which orders it among the calls of the rank's threads.
    fn enter_collective(&self, begun: &mut Begun) {
        let (group, members, _) = self.endpoint.group_facts();
        let post = Post::Collective { place: (group, self.rank()), size: members.len() };
        let (rank, thread) = (self.hooks.rank, self.endpoint.thread());
        begun.request = self.hooks.explorer().map(|explorer| explorer.post(rank, thread, post));
    }

    fn begin_collective(&self, call: &Call<'_>) -> Begun {
        let (group, _, planner) = self.endpoint.group_facts();
        let entry = |entry| Entry::of_collective(entry, call, group, planner);
        let mut begun = self.begin(call.form.method, (call.into(), call), entry);
        self.enter_collective(&mut begun);
        begun
    }

    /// Makes a call that creates a group. It moves no data, so a fault inside it strikes before it.
    fn regroup<T>(
        &self,
        form: &Form<'static>,
        call: impl FnOnce(&mut Begun) -> Result<T>,
    ) -> Result<T> {
        let described = Call::new(form.clone());
        let mut begun =
            self.begin(form.method, ((&described).into(), &described), Entry::of_regrouping);
        begun.injected_error.iter().for_each(|cause| self.hooks.crash(cause));
        let result = call(&mut begun);
        self.hooks.end(self.endpoint.thread(), begun, result, |_| Some(Outcome::default()))
    }

    /// The member in whose inbox `message` waits, and the pattern that it matches.
    fn envelope(&self, message: &Message) -> ((usize, usize), Pattern) {
        let (group, tag) =
            (self.endpoint.group_facts().0, (!message.any_tag).then_some(message.tag));
        match message.peer {
            Some(peer) if message.direction == Direction::Send => {
                ((group, peer), Pattern { sender: Some(self.rank()), tag })
            }
            sender => ((group, self.rank()), Pattern { sender, tag }),
        }
    }

    /// Lets the seed pick one of the waiting senders for a wildcard receive.
    fn pick_sender(&self, Pattern { sender, tag }: Pattern) -> Sender {
        let picked = self.hooks.seeded().filter(|_| sender.is_none()).and_then(|scheduler| {
            let senders = self.endpoint.senders(tag);
            senders.get(scheduler.pick(senders.len().max(1))).copied()
        });
        picked.map_or(Sender::Oldest, Sender::Only)
    }
}

fn form_at(method: &'static str, site: Site) -> Form<'static> {
    let mut form = Form::new(method, Operation::Split);
    form.site = site;
    form
}

impl Backend for Hooked {
    fn rank(&self) -> usize {
        self.endpoint.rank()
    }

    fn members(&self) -> &[usize] {
        self.endpoint.members()
    }

    unsafe fn run(&self, call: &Call<'_>) -> Result<CollectiveStats> {
        if !self.hooks.hooks.has_tools {
            // SAFETY: the endpoint has this rank and group, and the call is passed on as it came.
            return unsafe { self.endpoint.run(call) };
        }
        let begun = self.begin_collective(call);
        if begun.injected_error.is_some() {
            let call = call.clone().into_owned();
            // SAFETY: the call is lent until this returns, and it is waited for here.
            let ticket = unsafe { self.endpoint.start_with(call, begun.injected_error.clone()) };
            return Ok(HookedTicket::new(&self.hooks, begun, ticket).wait()?.stats);
        }
        // SAFETY: the endpoint has this rank and group, and the call is passed on as it came.
        let result = unsafe { self.endpoint.run(call) };
        self.hooks.end(self.endpoint.thread(), begun, result, |stats| {
            let mut outcome = Outcome::default();
            outcome.stats = stats.clone();
            Some(outcome)
        })
    }

    unsafe fn start(&self, call: Call<'static>) -> Box<dyn Pending> {
        let begun = self.begin_collective(&call);
        // SAFETY: waiting for the result waits for the ticket.
        let ticket = unsafe { self.endpoint.start_with(call, begun.injected_error.clone()) };
        HookedTicket::new(&self.hooks, begun, ticket)
    }

    unsafe fn post(&self, message: Message) -> Box<dyn Pending> {
        let (place, pattern) = self.envelope(&message);
        let (method, post) = match message.direction {
            Direction::Send => ("send", Post::Send(place, pattern)),
            Direction::Recv => ("recv", Post::Recv(place, pattern)),
            // A claiming probe takes its send, so the explorer treats it as a receive.
            Direction::Probe if message.claims => ("probe", Post::Recv(place, pattern)),
            Direction::Probe => ("probe", Post::Probe(place, pattern)),
        };
        let mut begun =
            self.begin(method, ((&message).into(), &message), |it| Entry::of_message(it, &message));
        let thread = self.endpoint.thread();
        let explorer = self.hooks.explorer().filter(|_| message.claimed.is_none());
        begun.request = explorer.map(|explorer| explorer.post(self.hooks.rank, thread, post));
        let sender = begun.request.map_or_else(|| self.pick_sender(pattern), |_| Sender::Undecided);
        // SAFETY: waiting for the result waits for the ticket.
        let ticket =
            unsafe { self.endpoint.post_with(message, begun.injected_error.clone(), sender) };
        HookedTicket::new(&self.hooks, begun, ticket)
    }

    fn observer(&self) -> Option<&dyn Observer> {
        Some(self.hooks.hooks.observer.as_deref()?)
    }

    fn verifies_replicas(&self) -> bool {
        self.observer().is_some() || self.endpoint.verifies_replicas()
    }

    fn note_lock(&self, lock: Option<&'static str>) {
        self.endpoint.note_lock(lock);
    }

    fn last_collective(&self) -> Option<u64> {
        self.endpoint.last_collective()
    }

    fn has_wildcards(&self) -> bool {
        true
    }

    /// A poll is neither counted nor recorded, since how often a program polls depends on timing.
    fn try_probe(&self, probe: Message) -> Result<Option<Outcome>> {
        let ((place, pattern), thread) = (self.envelope(&probe), self.endpoint.thread());
        self.hooks.yield_to_poll(thread, self.failed_probes.fetch_add(1, Ordering::Relaxed));
        let line = Line::of(probe.site, &probe.names).place();
        let question = Question::Poll(Poll::TryProbe { place, pattern, line });
        let answer = self.hooks.explorer().and_then(|it| it.ask(self.hooks.rank, thread, question));
        let sender = match answer {
            Some(Answer::Sender(member)) => Sender::Only(member),
            Some(_) => Sender::Undecided,
            None if self.hooks.seeded().is_some_and(|it| it.pick(2) == 0) => Sender::Undecided,
            None => self.pick_sender(pattern),
        };
        let result = if answer == Some(Answer::Block) && probe.direction == Direction::Probe {
            // SAFETY: a probe lends nothing.
            unsafe { self.endpoint.post_with(probe, None, sender) }.wait().map(Some)
        } else {
            self.endpoint.try_probe_with(probe, sender)
        };
        self.hooks.end(thread, Begun::default(), result, Option::clone)
    }

    fn wait_any(&self, pending: &mut [&mut dyn Pending]) -> usize {
        let hooked = pending.iter_mut().map(|it| it.as_any()?.downcast_mut::<HookedTicket>());
        let ended =
            hooked.collect::<Option<Vec<_>>>().and_then(|mut all| HookedTicket::wait_any(&mut all));
        ended.unwrap_or_else(|| poll_any(pending))
    }

    fn split(
        &self,
        form: Form<'static>,
        color: Option<usize>,
        key: usize,
    ) -> Result<Option<Arc<dyn Backend>>> {
        let joined = self.regroup(&form, |begun| {
            self.enter_collective(begun);
            self.endpoint.split(form.clone(), color, key)
        })?;
        Ok(joined.map(|endpoint| self.sibling(endpoint)))
    }

    fn group(&self, form: Form<'static>, ranks: &[usize]) -> Result<Arc<dyn Backend>> {
        Ok(self.sibling(self.regroup(&form, |_| self.endpoint.group(form.clone(), ranks))?))
    }

    fn shrink(&self, site: Site) -> Result<Arc<dyn Backend>> {
        Ok(self.sibling(self.regroup(&form_at("shrink", site), |_| self.endpoint.shrink(site))?))
    }

    fn fork(&self) -> Arc<dyn Backend> {
        if self.hooks.hooks.shared.waiting.scheduler.is_some() {
            let rank = self.hooks.rank;
            let problem = format!(
                "rank {rank} forked, and a world with a seed or coroutines cannot schedule a fork; use `spawn`"
            );
            self.hooks.crash(&Error::new(ErrorKind::Unsupported, problem).with_ranks([rank]));
        }
        self.sibling(self.endpoint.fork())
    }

    fn begin_thread(&self, _: Site) -> (Arc<dyn Backend>, Option<Arc<dyn SpawnedThread>>) {
        let (endpoint, spawned) = self.endpoint.begin_thread();
        let (parent, child) = (self.endpoint.thread(), endpoint.owner());
        self.hooks
            .explorer()
            .inspect(|it| it.with_model(|model| model.spawn(self.hooks.rank, parent, child)));
        (self.sibling(endpoint), Some(Arc::new(HookedThread(spawned, self.hooks.clone()))))
    }

    fn for_requests(&self) -> Option<Arc<dyn Backend>> {
        Some(self.sibling(self.endpoint.for_requests()))
    }

    fn with_time_limit(&self, limit: Duration) -> Arc<dyn Backend> {
        self.sibling(self.endpoint.with_time_limit(limit))
    }

    fn abort(&self, reason: &str, site: Site) {
        self.hooks.yield_now(self.endpoint.thread());
        self.hooks.explorer().inspect(|explorer| explorer.with_model(|model| model.note_failure()));
        // A rank that has been lost must not abort the survivors.
        if !self.hooks.hooks.shared.monitor.is_gone(self.hooks.rank) {
            self.endpoint.abort(reason, site);
        }
    }

    fn backlog(&self) -> Option<Arc<Backlog>> {
        self.endpoint.backlog()
    }

    fn device_failed(&self, error: &Error) {
        self.endpoint.device_failed(error);
    }
}

impl fmt::Debug for Hooked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.endpoint.fmt(f)
    }
}

struct HookedThread(Spawned, RankHooks);

impl SpawnedThread for HookedThread {
    fn start(
        &self,
        builder: thread::Builder,
        body: ThreadBody,
    ) -> io::Result<Option<thread::JoinHandle<()>>> {
        self.0.start(builder, body)
    }

    fn enter(&self) {
        self.0.enter();
    }

    fn exit(&self, ending: ThreadEnding<'_>) {
        self.0.exit(ending);
    }

    fn join(&self, site: Site) -> Result<()> {
        let (Self(spawned, hooks), (child, joiner)) = (self, self.0.ids());
        hooks.yield_now(joiner);
        spawned.join(site)?;
        hooks.explorer().inspect(|it| it.with_model(|model| model.join(hooks.rank, joiner, child)));
        Ok(())
    }
}
