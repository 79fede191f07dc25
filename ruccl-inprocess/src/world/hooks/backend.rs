//! An endpoint whose calls are counted, recorded, scheduled and made to fail.

use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::Duration;

use ruccl_core::backend::{Backend, Call, Direction, Message, Outcome, Pending, Site};
use ruccl_core::{CollectiveStats, Error, ErrorKind, Result};

use super::Hooks;
use crate::testing::{Entry, Event, Fault, RecordedCall};
use crate::world::diagnosis::Fate;
use crate::world::matching::{Endpoint, Ticket};
use crate::world::waiting::{Scheduler, ThreadId};

pub(crate) fn wrap(hooks: &Arc<Hooks>, endpoint: Endpoint) -> Arc<dyn Backend> {
    let (rank, thread) = (endpoint.members()[endpoint.rank()], endpoint.thread());
    Arc::new(Hooked { endpoint, tools: ThreadTools { hooks: Arc::clone(hooks), rank, thread } })
}

struct Hooked {
    endpoint: Endpoint,
    tools: ThreadTools,
}

/// The tools as one thread of one rank uses them.
#[derive(Clone)]
struct ThreadTools {
    hooks: Arc<Hooks>,
    rank: usize,
    thread: ThreadId,
}

/// A call that has begun.
struct Begun {
    /// Its place in the log.
    place: Option<usize>,
    /// The failure that is due inside it.
    doom: Option<Error>,
}

impl ThreadTools {
    fn scheduler(&self) -> Option<&Scheduler> {
        self.hooks.shared.waiting.scheduler.as_ref()
    }

    fn yield_now(&self) {
        self.scheduler().inspect(|scheduler| scheduler.yield_now(self.thread));
    }

    fn pause(&self, duration: Duration) {
        match self.scheduler() {
            Some(scheduler) => scheduler.pause(self.thread, duration),
            None => std::thread::sleep(duration),
        }
    }

    /// From now on this rank's calls are refused with `cause`.
    fn crash(&self, cause: &Error) {
        let monitor = &self.hooks.shared.monitor;
        if !monitor.is_gone(self.rank) {
            monitor.end(self.rank, Fate::Crashed(cause.clone()));
        }
    }

    /// Records how a call ended, and lets others run before the caller hears of it.
    fn end<T>(
        &self,
        begun: Begun,
        result: Result<T>,
        outcome: impl FnOnce(&T) -> Outcome,
    ) -> Result<T> {
        let result = begun.doom.map_or(result, Err);
        if let (Some(log), Some(place)) = (&self.hooks.log, begun.place) {
            log.end(self.rank, place, result.as_ref().map(outcome).map_err(Error::clone));
        }
        self.yield_now();
        result
    }
}

impl Hooked {
    fn wrap(&self, endpoint: Endpoint) -> Arc<dyn Backend> {
        wrap(&self.tools.hooks, endpoint)
    }

    /// Counts and records a call, after whatever is due before it.
    fn begin(
        &self,
        name: (&'static str, Site),
        text: &dyn Display,
        entry: impl FnOnce(RecordedCall) -> Entry,
    ) -> Begun {
        let tools @ ThreadTools { hooks, rank, .. } = &self.tools;
        tools.yield_now();
        let (number, faults) = hooks.injector.count(*rank, Event::Call);
        let mut doom = None;
        for fault in faults {
            match fault {
                Fault::Delay { duration, .. } => tools.pause(duration),
                Fault::InsideCall { .. } => doom = Some(fault.error()),
                _ => tools.crash(&fault.error()),
            }
        }
        let place = hooks.log.as_ref().map(|log| {
            let members = Arc::clone(self.endpoint.group().1);
            log.begin(entry(RecordedCall::new((*rank, number), members, name, text.to_string())))
        });
        Begun { place, doom }
    }

    fn begin_collective(&self, call: &Call<'_>) -> Begun {
        let (group, _, planner) = self.endpoint.group();
        let entry = |entry| Entry::of_collective(entry, call, group, planner);
        self.begin((call.form.method, call.form.site), call, entry)
    }

    /// Follows a call that has been posted. If it is doomed its peers still find it, but the rank is
    /// lost.
    fn follow(&self, begun: Begun, ticket: Box<Ticket>) -> Box<dyn Pending> {
        begun.doom.iter().for_each(|cause| self.tools.crash(cause));
        Box::new(HookedTicket { ticket, begun, tools: self.tools.clone(), has_succeeded: false })
    }

    /// Makes a call that has no data, and so no inside to fail in.
    fn regroup<T>(
        &self,
        (method, site): (&'static str, Site),
        call: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let text = format_args!("{method}() at {}:{}", site.file(), site.line()).to_string();
        let begun = self.begin((method, site), &text, Entry::of_regrouping);
        begun.doom.iter().for_each(|cause| self.tools.crash(cause));
        self.tools.end(begun, call(), |_| Outcome::default())
    }
}

impl Backend for Hooked {
    fn rank(&self) -> usize {
        self.endpoint.rank()
    }

    fn members(&self) -> &[usize] {
        self.endpoint.members()
    }

    unsafe fn run(&self, call: &Call<'_>) -> Result<CollectiveStats> {
        let begun = self.begin_collective(call);
        if begun.doom.is_some() {
            // SAFETY: the call is lent until this returns, and it is waited for here.
            let ticket =
                unsafe { self.endpoint.start_with(call.clone().into_owned(), begun.doom.clone()) };
            return Ok(self.follow(begun, ticket).wait()?.stats);
        }
        // SAFETY: the endpoint has this rank and group, and the call is passed on as it came.
        self.tools.end(begun, unsafe { self.endpoint.run(call) }, |stats| {
            let mut outcome = Outcome::default();
            outcome.stats = stats.clone();
            outcome
        })
    }

    unsafe fn start(&self, call: Call<'static>) -> Box<dyn Pending> {
        let begun = self.begin_collective(&call);
        // SAFETY: waiting for the result waits for the ticket.
        let ticket = unsafe { self.endpoint.start_with(call, begun.doom.clone()) };
        self.follow(begun, ticket)
    }

    unsafe fn post(&self, message: Message) -> Box<dyn Pending> {
        let method = match message.direction {
            Direction::Send => "send",
            Direction::Recv => "recv",
            Direction::Probe => "probe",
        };
        let begun =
            self.begin((method, message.site), &message, |it| Entry::of_message(it, &message));
        let sender =
            self.tools.scheduler().filter(|_| message.peer.is_none()).and_then(|scheduler| {
                let senders = self.endpoint.senders(message.tag);
                senders.get(scheduler.pick(senders.len().max(1))).copied()
            });
        // SAFETY: waiting for the result waits for the ticket.
        let ticket = unsafe { self.endpoint.post_with(message, begun.doom.clone(), sender) };
        self.follow(begun, ticket)
    }

    fn split(
        &self,
        color: Option<usize>,
        key: usize,
        site: Site,
    ) -> Result<Option<Arc<dyn Backend>>> {
        let joined = self.regroup(("split", site), || self.endpoint.split(color, key, site))?;
        Ok(joined.map(|endpoint| self.wrap(endpoint)))
    }

    fn fork(&self) -> Arc<dyn Backend> {
        if self.tools.scheduler().is_some() {
            let rank = self.tools.rank;
            let problem = format!("rank {rank} forked, and a seeded world cannot schedule a fork");
            self.tools.crash(&Error::new(ErrorKind::Unsupported, problem).with_ranks([rank]));
        }
        self.wrap(self.endpoint.fork())
    }

    fn with_time_limit(&self, limit: Duration) -> Arc<dyn Backend> {
        self.wrap(self.endpoint.with_time_limit(limit))
    }

    fn abort(&self, reason: &str, site: Site) {
        self.tools.yield_now();
        // A rank that has been lost can do nothing to the survivors.
        if !self.tools.hooks.shared.monitor.is_gone(self.tools.rank) {
            self.endpoint.abort(reason, site);
        }
    }

    fn shrink(&self, site: Site) -> Result<Arc<dyn Backend>> {
        Ok(self.wrap(self.regroup(("shrink", site), || self.endpoint.shrink(site))?))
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

struct HookedTicket {
    ticket: Box<Ticket>,
    begun: Begun,
    tools: ThreadTools,
    has_succeeded: bool,
}

impl Pending for HookedTicket {
    fn test(&mut self) -> bool {
        self.tools.yield_now();
        let is_noticed = || self.tools.scheduler().is_none_or(|scheduler| scheduler.pick(2) == 0);
        self.has_succeeded = self.has_succeeded || self.ticket.test() && is_noticed();
        self.has_succeeded
    }

    fn wait(self: Box<Self>) -> Result<Outcome> {
        self.tools.end(self.begun, self.ticket.wait(), Outcome::clone)
    }
}
