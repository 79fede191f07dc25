//! An endpoint whose calls are counted, recorded, scheduled and made to fail.

use std::fmt::{self, Display};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use ruccl_core::backend::{Backend, Call, Direction, Message, Outcome, Pending, Site};
use ruccl_core::{CollectiveStats, Error, ErrorKind, Result};

use super::failing::looks_injected;
use super::{Baton, Tools};
use crate::testing::{Entry, Event, Fault, GroupId, RecordedCall};
use crate::world::endpoint::Endpoint;
use crate::world::group::Group;

/// `endpoint`, which is in `group`, as a back end: itself, unless the world has tools.
pub(in crate::world) fn watch(group: Arc<Group>, endpoint: Endpoint) -> Arc<dyn Backend> {
    let Some(tools) = &group.world.tools else { return Arc::new(endpoint) };
    let (rank, id) = (group.members[endpoint.rank()], tools.name(&group));
    let members = group.members[..].into();
    Arc::new(Watched { endpoint, watcher: Watcher { group, rank }, id, members })
}

struct Watched {
    endpoint: Endpoint,
    watcher: Watcher,
    id: GroupId,
    members: Arc<[usize]>,
}

/// One rank's view of the tools.
#[derive(Clone)]
struct Watcher {
    group: Arc<Group>,
    rank: usize,
}

/// A call that has begun.
struct Begun {
    /// Its place in the log.
    place: Option<usize>,
    /// The failure that is due inside it.
    doom: Option<Error>,
}

impl Watcher {
    fn tools(&self) -> &Tools {
        self.group.world.tools.as_ref().expect("only a world with tools is watched")
    }

    fn baton(&self) -> Option<&Baton> {
        self.group.world.monitor.baton.as_ref()
    }

    fn pass(&self) {
        if let Some(baton) = self.baton() {
            baton.pass(self.rank);
        }
    }

    fn pause(&self, duration: Duration) {
        match self.baton() {
            Some(baton) => baton.rest(self.rank, duration),
            None => std::thread::sleep(duration),
        }
    }

    /// From now on the endpoints refuse this rank's calls with `cause`.
    fn crash(&self, cause: Error) {
        self.group.world.monitor.crash(self.rank, cause);
    }

    /// Records how a call ended, and lets others run before the caller hears of it.
    fn end<T>(
        &self,
        begun: Begun,
        result: Result<T>,
        outcome: impl FnOnce(&T) -> Outcome,
    ) -> Result<T> {
        let result = begun.doom.map_or(result, Err);
        if let (Some(log), Some(place)) = (&self.tools().log, begun.place) {
            log.end(self.rank, place, result.as_ref().map(outcome).map_err(Error::clone));
        }
        self.pass();
        result
    }
}

impl Watched {
    /// Counts and records a call, after whatever is due before it.
    fn begin(
        &self,
        name: (&'static str, Site),
        text: &dyn Display,
        entry: impl FnOnce(RecordedCall) -> Entry,
    ) -> Begun {
        let Self { watcher, members, .. } = self;
        let tools = watcher.tools();
        watcher.pass();
        let (number, faults) = tools.injector.count(watcher.rank, Event::Call);
        let mut doom = None;
        for fault in faults {
            match fault {
                Fault::Delay { duration, .. } => watcher.pause(duration),
                Fault::InsideCall { .. } => doom = Some(fault.error()),
                _ => watcher.crash(fault.error()),
            }
        }
        let place = tools.log.as_ref().map(|log| {
            let who = (watcher.rank, number);
            log.begin(entry(RecordedCall::new(who, Arc::clone(members), name, text.to_string())))
        });
        Begun { place, doom }
    }

    fn begin_collective(&self, call: &Call<'_>) -> Begun {
        self.note_refusal(&call.refusal);
        let planner = &self.watcher.group.planner;
        self.begin((call.form.method, call.form.site), call, |entry| {
            Entry::of_collective(entry, call, self.id, planner)
        })
    }

    fn note_refusal(&self, refusal: &Option<Error>) {
        if refusal.as_ref().is_some_and(looks_injected) {
            // Posting the call publishes this to its leader.
            self.watcher.tools().has_impostor.store(true, Ordering::Relaxed);
        }
    }

    /// Starts a call that has begun. If it is doomed, its peers still find it, but the rank is lost.
    ///
    /// # Safety
    ///
    /// As for [`Backend::start`].
    unsafe fn start_begun(&self, begun: Begun, mut call: Call<'static>) -> Box<dyn Pending> {
        call.refusal = call.refusal.or_else(|| begun.doom.clone());
        // SAFETY: the caller's promise.
        self.follow(begun, unsafe { self.endpoint.start(call) })
    }

    fn follow(&self, begun: Begun, pending: Box<dyn Pending>) -> Box<dyn Pending> {
        if let Some(cause) = &begun.doom {
            self.watcher.crash(cause.clone());
        }
        Box::new(Followed { pending, begun, watcher: self.watcher.clone(), has_succeeded: false })
    }

    /// Makes a call that has no data, and so no inside to fail in.
    fn regroup<T>(
        &self,
        (method, site): (&'static str, Site),
        call: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let text = format!("{method}() at {}:{}", site.file(), site.line());
        let begun = self.begin((method, site), &text, Entry::of_regrouping);
        if let Some(cause) = &begun.doom {
            self.watcher.crash(cause.clone());
        }
        self.watcher.end(begun, call(), |_| Outcome::default())
    }
}

impl Backend for Watched {
    fn rank(&self) -> usize {
        self.endpoint.rank()
    }

    fn members(&self) -> &[usize] {
        &self.members
    }

    unsafe fn run(&self, call: &Call<'_>) -> Result<CollectiveStats> {
        let begun = self.begin_collective(call);
        if begun.doom.is_some() {
            // SAFETY: the caller's promise, and the call is waited for here.
            let pending = unsafe { self.start_begun(begun, call.clone().into_owned()) };
            return pending.wait().map(|outcome| outcome.stats);
        }
        // SAFETY: the caller's promise.
        self.watcher.end(begun, unsafe { self.endpoint.run(call) }, |stats| {
            let mut outcome = Outcome::default();
            outcome.stats = stats.clone();
            outcome
        })
    }

    unsafe fn start(&self, call: Call<'static>) -> Box<dyn Pending> {
        // SAFETY: the caller's promise.
        unsafe { self.start_begun(self.begin_collective(&call), call) }
    }

    unsafe fn post(&self, mut message: Message) -> Box<dyn Pending> {
        self.note_refusal(&message.refusal);
        let method = match message.direction {
            Direction::Send => "send",
            Direction::Recv => "recv",
            Direction::Probe => "probe",
        };
        let begun = self
            .begin((method, message.site), &message, |entry| Entry::of_message(entry, &message));
        message.refusal = message.refusal.or_else(|| begun.doom.clone());
        // SAFETY: the caller's promise.
        self.follow(begun, unsafe { self.endpoint.post(message) })
    }

    fn split(
        &self,
        color: Option<usize>,
        key: usize,
        site: Site,
    ) -> Result<Option<Arc<dyn Backend>>> {
        self.regroup(("split", site), || self.endpoint.split(color, key, site))
    }

    fn fork(&self) -> Arc<dyn Backend> {
        if self.watcher.baton().is_some() {
            let rank = self.watcher.rank;
            let problem = format!("rank {rank} forked, and a seeded world cannot schedule a fork");
            self.watcher.crash(Error::new(ErrorKind::Unsupported, problem).with_ranks([rank]));
        }
        self.endpoint.fork()
    }

    fn with_time_limit(&self, limit: Duration) -> Arc<dyn Backend> {
        self.endpoint.with_time_limit(limit)
    }

    fn abort(&self, reason: &str, site: Site) {
        self.watcher.pass();
        // A rank that has been lost can do nothing to the survivors.
        if !self.watcher.group.world.monitor.is_gone(self.watcher.rank) {
            self.endpoint.abort(reason, site);
        }
    }

    fn shrink(&self, site: Site) -> Result<Arc<dyn Backend>> {
        self.regroup(("shrink", site), || self.endpoint.shrink(site))
    }

    fn device_failed(&self, error: &Error) {
        self.endpoint.device_failed(error);
    }
}

impl fmt::Debug for Watched {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.endpoint.fmt(f)
    }
}

/// A watched call that is under way.
struct Followed {
    pending: Box<dyn Pending>,
    begun: Begun,
    watcher: Watcher,
    has_succeeded: bool,
}

impl Pending for Followed {
    fn test(&mut self) -> bool {
        self.watcher.pass();
        let is_noticed = || self.watcher.baton().is_none_or(|baton| baton.pick(2) == 0);
        self.has_succeeded = self.has_succeeded || self.pending.test() && is_noticed();
        self.has_succeeded
    }

    fn wait(self: Box<Self>) -> Result<Outcome> {
        self.watcher.end(self.begun, self.pending.wait(), Outcome::clone)
    }
}
