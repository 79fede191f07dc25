//! A rank's handle on something that it has posted.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Waker;
use std::time::Duration;

use ruccl_core::backend::{Call, Direction, Dropped, Message, Outcome, Pending};
use ruccl_core::{Error, ErrorKind, Result};

use super::caller::Caller;
use super::messages::Sender;
use super::shared::{Checks, Presence, Shared};
use super::{collectives, messages, order};
use crate::sync::plain::Mutex;
use crate::world::diagnosis::Occasion;
use crate::world::rendezvous::posting::{Content, Posting};
use crate::world::rendezvous::seats::{Turn, shown_number};
use crate::world::supervision::thread::{Origin, Probing};
use crate::world::supervision::wait::{Target, Wait};
use crate::world::waiting::{ThreadId, is_unwinding};

/// How many finished tickets are kept, so that a repeated call allocates nothing.
const SPARE_TICKETS: usize = 64;

/// A caller, and its finished tickets, oldest first.
pub(super) struct Issuer {
    pub(super) caller: Caller,
    spares: Mutex<VecDeque<Box<Ticket>>>,
}

#[derive(Default)]
pub(crate) struct Ticket {
    /// None while it is a spare.
    issuer: Option<Arc<Issuer>>,
    posting: Arc<Posting>,
    /// Keeps its rank from being gone until it has ended.
    pub(super) presence: Option<Arc<Presence>>,
    /// The number of its call, if it is a collective.
    number: Option<u64>,
    /// How many fatal errors its rank had been given when it was issued.
    fatal_errors_seen: usize,
    polling: Polling,
    /// Whether its end says nothing about its peers, as that of a cancelled message or a poll does not.
    is_idle: bool,
}

/// What testing and awaiting a ticket have left with the world.
#[derive(Default)]
struct Polling {
    /// Its serial number among the roster's polled waits, and when it was first tested.
    listed: Option<(usize, Duration)>,
    is_awaited: bool,
    /// When its task is to be woken, to look at its time limit.
    alarm: Option<Duration>,
}

impl Issuer {
    pub(super) fn new(caller: Caller) -> Arc<Self> {
        Arc::new(Self { caller, spares: Mutex::default() })
    }

    fn issue(self: &Arc<Self>, content: Content, injected_error: Option<Error>) -> Box<Ticket> {
        // A peer may hold the latest spare's posting for a moment longer.
        let mut spares = self.spares.lock();
        let is_free = spares.front().is_some_and(|it| Arc::strong_count(&it.posting) == 1);
        let spare = is_free.then(|| spares.pop_front()).flatten();
        drop(spares);
        let mut ticket = spare.unwrap_or_default();
        Posting::renew(&mut ticket.posting, self.caller.member, content, injected_error);
        ticket.issuer = Some(Arc::clone(self));
        ticket.fatal_errors_seen = self.caller.shared.unseen.fatal_errors_seen(self.caller.rank);
        (ticket.number, ticket.is_idle) = (None, false);
        ticket.open_requests().map(|count| count.fetch_add(1, Ordering::Relaxed));
        ticket
    }

    /// # Safety
    ///
    /// The call was lent for this member, and stays so until the ticket has been waited for.
    pub(super) unsafe fn start(
        self: &Arc<Self>,
        mut call: Call<'static>,
        injected_error: Option<Error>,
    ) -> Box<Ticket> {
        if self.caller.shared.checks == Checks::Strict {
            self.caller.shared.check_order_from_now();
        }
        if order::is_checked(&self.caller) {
            let begin = |turn: &mut Turn| {
                Ok(order::begin(&self.caller, turn.upcoming_number(&call), &call))
            };
            let refusal = collectives::with_turn(&self.caller, &call, begin).unwrap_or_else(Some);
            call.refusal = call.refusal.or(refusal);
        }
        let mut ticket = self.issue(Content::Call(call), injected_error);
        let (caller, posting) = (&self.caller, &ticket.posting);
        let number = collectives::with_turn(caller, posting.call(), |turn| {
            let number = turn.next_number(posting.call());
            caller.shared.monitor.history.record(caller.rank, posting.call(), || ());
            // SAFETY: the number is new, and waiting for the ticket is waiting for the posting.
            unsafe { collectives::post(caller, number, posting, true) };
            Ok(number)
        });
        ticket.number = number.map_err(|refusal| posting.fail(refusal)).ok();
        ticket
    }

    /// # Safety
    ///
    /// The message was lent for this member, and stays so until the ticket has been waited for.
    pub(super) unsafe fn post(
        self: &Arc<Self>,
        message: Message,
        injected_error: Option<Error>,
        sender: Sender,
    ) -> Box<Ticket> {
        let ticket = self.issue(Content::Message(message), injected_error);
        order::post(&self.caller);
        match self.caller.admit(ticket.posting.message()) {
            // SAFETY: waiting for the ticket is waiting for the posting.
            Ok(()) => unsafe { messages::post(&self.caller, &ticket.posting, sender) },
            Err(refusal) => ticket.posting.fail(refusal),
        }
        ticket
    }

    /// Posts a message that has been admitted and recorded.
    ///
    /// # Safety
    ///
    /// As for [`post`](Self::post).
    pub(super) unsafe fn post_admitted(self: &Arc<Self>, message: Message) -> Box<Ticket> {
        let ticket = self.issue(Content::Message(message), None);
        // SAFETY: waiting for the ticket is waiting for the posting.
        unsafe { messages::post(&self.caller, &ticket.posting, Sender::Oldest) };
        ticket
    }

    /// Posts `probe`, and withdraws it unless it ends at once.
    pub(super) fn try_probe(
        self: &Arc<Self>,
        probe: Message,
        sender: Sender,
    ) -> Result<Option<Outcome>> {
        let Caller { shared, rank, .. } = &self.caller;
        if probe.direction != Direction::Probe {
            return Err(Error::new(ErrorKind::InvalidArgument, format!("{probe} is not a probe")));
        }
        // It is not recorded, since a loop of them would crowd out the calls that a report needs.
        self.caller.deliver(self.caller.check_admission(&probe))?;
        let mut ticket = self.issue(Content::Message(probe), None);
        // SAFETY: a probe lends nothing.
        unsafe { messages::post(&self.caller, &ticket.posting, sender) };
        let peer =
            ticket.posting.message().peer.and_then(|peer| self.caller.group.members.get(peer));
        if peer.is_some_and(|&peer| {
            shared.monitor.is_gone(peer) && shared.monitor.roster().ranks[peer].has_crashed()
        }) {
            shared.monitor.review(&[ticket.to_wait(false)]);
        }
        if ticket.posting.resolution().is_none() {
            let (calls, thread) = (shared.monitor.history.count(*rank), self.caller.thread());
            let earlier = thread.probing.lock().take().filter(|it| it.calls == calls);
            let since = earlier.map_or_else(|| shared.waiting.now(), |it| it.since);
            *thread.probing.lock() = Some(Probing { calls, since, latest: ticket.posting.brief() });
            ticket.check_time(since, false);
        }
        let is_withdrawn = ticket.cancel();
        ticket.is_idle = true;
        let found = ticket.wait().map(|outcome| (!is_withdrawn).then_some(outcome));
        if let Ok(Some(outcome)) = &found {
            order::meet(&self.caller, outcome.sender);
        }
        found
    }
}

impl Ticket {
    fn caller(&self) -> &Caller {
        &self.issuer.as_ref().expect("a ticket in use has an issuer").caller
    }

    /// The count that it is part of, if forgetting it could lose a result or an error.
    #[inline]
    fn open_requests(&self) -> Option<&AtomicUsize> {
        let is_counted = match &self.posting.content {
            Content::Message(message) => message.background && message.direction == Direction::Recv,
            _ => true,
        };
        is_counted.then(|| self.caller().shared.unseen.open_requests(self.caller().rank))
    }

    fn to_wait(&self, is_dropped: bool) -> Wait {
        let posting = Arc::clone(&self.posting);
        let target = match self.number {
            Some(number) => Target::Board(number, posting),
            None => Target::Mailbox(posting),
        };
        Wait { is_dropped, ..self.caller().wait(target, self.posting.brief()) }
    }

    /// The thread that is calling.
    pub(crate) fn thread(&self) -> ThreadId {
        self.caller().thread().id
    }

    pub(crate) fn is_message(&self) -> bool {
        self.number.is_none()
    }

    pub(crate) fn is_done(&self) -> bool {
        self.posting.is_done()
    }

    /// Another view of its posting, for whoever decides when that is matched.
    pub(crate) fn observer(&self) -> Observer {
        let (issuer, posting) = (self.issuer.clone(), Arc::clone(&self.posting));
        Observer(Self { issuer, posting, number: self.number, ..Self::default() })
    }

    /// Whether a wait would end at once, if only to say that a message's peers are gone. That is not
    /// failed before the wait, since the program may be about to cancel it.
    fn would_end(&self) -> bool {
        let Caller { shared, group, member, .. } = self.caller();
        let is_gone = |peer: usize| peer != *member && shared.monitor.is_gone(group.members[peer]);
        let is_forsaken = || match self.posting.message().peer {
            Some(peer) => is_gone(peer),
            None => {
                group.members.len() > 1
                    && (0..group.members.len()).all(|it| it == *member || is_gone(it))
            }
        };
        let is_open = self.posting.resolution().is_none();
        if is_open { self.number.is_none() && is_forsaken() } else { self.posting.is_done() }
    }

    /// For a wait that has been polled `since` then: fails what time has settled, and returns how soon its
    /// time limit needs another look. `is_listed` says whether it is among the roster's polled waits.
    fn check_time(&self, since: Duration, is_listed: bool) -> Option<Duration> {
        let Caller { shared, time_limit, .. } = self.caller();
        // The watchdog does this for a world that runs in real time.
        if shared.waiting.scheduler.is_some() {
            shared.monitor.fail_overdue();
        }
        let limit = (*time_limit)?;
        let next_look = shared.monitor.activity.next_look(&shared.waiting, since, limit);
        if next_look.is_none() {
            let wait = self.to_wait(false);
            shared.monitor.time_out(&wait, limit, (!is_listed).then_some(&wait));
        }
        next_look
    }

    /// Notes a test of a posting that is still open. Returns how soon its time limit needs another look.
    fn note_test(&mut self) -> Option<Duration> {
        let (Caller { shared, rank, .. }, listed) = (self.caller(), self.polling.listed);
        shared.monitor.resume(*rank);
        // Its own arrival may have been the last that a deadlock among the others was lacking.
        if self.number.is_some() && (listed.is_none() || shared.monitor.has_departures()) {
            shared.monitor.examine_tested(&self.to_wait(false));
        }
        let (serial, since) = listed.unwrap_or_else(|| {
            let (wait, mut roster) = (self.to_wait(false), shared.monitor.roster());
            let serial = roster.next_serial();
            roster.polled.insert(serial, wait);
            (serial, shared.waiting.now())
        });
        self.polling.listed = Some((serial, since));
        self.check_time(since, true)
    }

    /// Waits until one of `tickets`, which are one rank's, has ended, and returns its index.
    pub(crate) fn wait_any(tickets: &[&Self]) -> usize {
        let is_resolved = |ticket: &&Self| ticket.posting.resolution().is_some();
        // The wait with the shortest limit goes first, where it is the one that times out.
        let hastiest =
            tickets.iter().min_by_key(|it| it.caller().time_limit.unwrap_or(Duration::MAX));
        let hastiest = *hastiest.expect("there is at least one");
        let others = tickets.iter().copied().filter(|&it| !std::ptr::eq(it, hastiest));
        let waits =
            || Vec::from_iter([hastiest].into_iter().chain(others).map(|it| it.to_wait(false)));
        let caller = hastiest.caller();
        caller.shared.monitor.resume(caller.rank);
        caller.wait_for_peers(0, |_| true, || tickets.iter().any(is_resolved), waits);
        let done = tickets.iter().position(|ticket| ticket.posting.is_done());
        let index =
            done.or_else(|| tickets.iter().position(is_resolved)).expect("it was waited for");
        let _ = tickets[index].caller().complete(&tickets[index].posting);
        index
    }

    /// Whether it was issued to the same rank of the same run.
    pub(crate) fn is_beside(&self, other: &Self) -> bool {
        let (own, other) = (self.caller(), other.caller());
        Arc::ptr_eq(&own.shared, &other.shared) && own.rank == other.rank
    }

    /// Closes the group, whose other members may be waiting for a call that will now never be made.
    #[cold]
    fn report_panic(&self) {
        let Caller { rank, group, .. } = self.caller();
        let place = self.number.map(|it| format!(", {}", Occasion(&group.name, shown_number(it))));
        let (call, place) = (self.posting.brief(), place.unwrap_or_default());
        let report = format!("rank {rank} panicked\n  it left unfinished {call}{place}");
        self.caller().close_group(&Error::new(ErrorKind::RankLost, report).with_ranks([*rank]));
    }

    /// Notes what is lost with a request that the program dropped.
    #[cold]
    fn report_loss(&self, dropped: Dropped, result: &Result<Outcome>) {
        let Caller { shared, rank, .. } = self.caller();
        if is_unwinding() || shared.unseen.fatal_errors_seen(*rank) != self.fatal_errors_seen {
            return;
        }
        match result {
            Err(error) if dropped.loses_error => {
                shared.unseen.note(&shared.monitor, *rank, error, "dropped a request that failed");
            }
            Ok(_) if dropped.loses_result && shared.checks != Checks::Relaxed => {
                let call = self.posting.brief();
                let problem = format!(
                    "{call} owns its buffer; lend it with `&mut` in a scope, or take it back with `wait`"
                );
                let error = Error::new(ErrorKind::InvalidArgument, problem).with_ranks([*rank]);
                shared.unseen.note(&shared.monitor, *rank, &error, "never took a result");
            }
            _ => {}
        }
    }

    /// Takes back what testing and awaiting it have left with the world.
    #[cold]
    fn stop_polling(&mut self) {
        let (Polling { listed, is_awaited, alarm }, caller) =
            (std::mem::take(&mut self.polling), self.caller());
        if let Some((serial, _)) = listed {
            let polled = caller.shared.monitor.roster().polled.remove(&serial);
            drop(polled);
        }
        if is_awaited {
            caller.shared.waiting.unwatch(caller.rank, &*self.posting, alarm);
        }
    }

    fn end(mut self: Box<Self>, dropped: Option<Dropped>) -> Result<Outcome> {
        // A spawned thread keeps the rank present, and must not leave the first counted as running.
        let _presence =
            self.presence.take().filter(|_| self.caller().thread().origin != Origin::Spawned);
        if self.polling.listed.is_some() || self.polling.is_awaited {
            self.stop_polling();
        }
        self.open_requests().map(|count| count.fetch_sub(1, Ordering::Relaxed));
        let (caller, is_dropped) = (self.caller(), dropped.is_some_and(|it| it.loses_error));
        if self.posting.resolution().is_none() && is_unwinding() {
            self.report_panic();
        } else if !is_dropped {
            caller.shared.monitor.resume(caller.rank);
        }
        let result = caller.finish(&self.posting, || self.to_wait(is_dropped));
        match (self.number, &self.posting.content, &result) {
            (Some(number), ..) => order::end(caller, number, false),
            (_, Content::Message(message), Ok(outcome)) if !self.is_idle => {
                order::meet(caller, message.peer.unwrap_or(outcome.sender));
            }
            _ => {}
        }
        if result.is_ok() && !self.is_idle {
            caller.shared.note_activity();
        }
        dropped.inspect(|&dropped| self.report_loss(dropped, &result));
        let result = if is_dropped { result } else { caller.deliver(result) };

        let issuer = self.issuer.take().expect("a ticket in use has an issuer");
        if let Some(posting) = Arc::get_mut(&mut self.posting) {
            posting.clear();
        }
        let mut spares = issuer.spares.lock();
        if spares.len() < SPARE_TICKETS {
            spares.push_back(self);
        }
        result
    }
}

impl Pending for Ticket {
    fn test(&mut self, _: usize) -> bool {
        if self.posting.resolution().is_none() {
            self.note_test();
        }
        self.would_end()
    }

    fn poll(&mut self, waker: &Waker) -> bool {
        let next_look = self.posting.resolution().is_none().then(|| self.note_test()).flatten();
        if self.would_end() {
            return true;
        }
        let Caller { shared, rank, .. } = self.caller();
        let alarm = next_look.and_then(|pause| shared.waiting.now().checked_add(pause));
        shared.waiting.watch(
            *rank,
            Arc::clone(&self.posting) as _,
            waker,
            [self.polling.alarm, alarm],
        );
        (self.polling.is_awaited, self.polling.alarm) = (true, alarm);
        self.test(0)
    }

    fn cancel(&mut self) -> bool {
        let (group, posting) = (&self.caller().group, &self.posting);
        let is_open = self.number.is_none() && posting.resolution().is_none();
        let is_withdrawn = is_open && group.mailbox_of(posting).withdraw(posting);
        if is_withdrawn {
            posting.resolve(Outcome::default().into());
            self.is_idle = true;
        }
        is_withdrawn
    }

    fn has_succeeded(&mut self) -> bool {
        self.posting.has_succeeded()
    }

    fn give_back(&mut self) -> bool {
        let is_receive = matches!(&self.posting.content, Content::Message(it) if it.direction == Direction::Recv);
        // SAFETY: one that cannot be withdrawn has been matched, and it is lent until it is waited for.
        is_receive
            && (self.cancel()
                || unsafe { messages::give_back(self.caller(), &self.posting) }.is_ok())
    }

    fn detach(&mut self) {
        self.stop_polling();
        self.presence = None;
    }

    fn wait(self: Box<Self>) -> Result<Outcome> {
        self.end(None)
    }

    fn wait_dropped(self: Box<Self>, dropped: Dropped) -> Result<Outcome> {
        self.end(Some(dropped))
    }

    fn as_any(&mut self) -> Option<&mut dyn Any> {
        Some(self)
    }
}

/// A posting as the explorer of schedules sees it.
pub(crate) struct Observer(Ticket);

impl Observer {
    pub(crate) fn is_resolved(&self) -> bool {
        self.0.posting.resolution().is_some()
    }

    pub(crate) fn would_end(&self) -> bool {
        self.0.would_end()
    }

    /// Whether it is a message that would try a channel before the mailbox, in a world without hooks.
    pub(crate) fn fits_a_channel(&self) -> bool {
        matches!(&self.0.posting.content, Content::Message(it) if it.is_simple() && !it.background)
    }

    /// For a message, the other ranks that could match it. It tests as ended once they are all gone.
    pub(crate) fn peers(&self) -> Vec<usize> {
        let Caller { group, rank, .. } = self.0.caller();
        let peers = if self.0.is_message() { self.0.posting.peers(&group.members) } else { &[] };
        peers.iter().copied().filter(|peer| peer != rank).collect()
    }

    /// Lets a receive that was held take the send of `sender`.
    pub(crate) fn release(&self, sender: usize) {
        let (caller, posting) = (self.0.caller(), &self.0.posting);
        if caller.group.mailbox_of(posting).withdraw(posting) {
            // SAFETY: it was in the mailbox and has not been resolved, so its owner keeps it lent.
            unsafe { messages::post(caller, posting, Sender::Only(sender)) };
            caller.shared.waiting.wake(&[caller.rank]);
        }
    }

    /// Fails the waits in its world that can never end, counting the collectives among `tested`.
    pub(crate) fn review(shared: &Shared, tested: &[&Self]) {
        let tested = tested.iter().filter(|it| it.0.number.is_some()).map(|it| it.0.to_wait(false));
        shared.monitor.review(&Vec::from_iter(tested));
    }
}
