//! A posted call in a world with test tools, which decide and record how it is tested, awaited and cancelled.

use std::any::Any;
use std::task::Waker;

use ruccl_core::Result;
use ruccl_core::backend::{Dropped, Outcome, Pending};

use super::explorer::{Answer, Poll, Question, RequestId};
use super::rank::{Begun, RankHooks};
use crate::world::matching::Ticket;

pub(super) struct HookedTicket {
    ticket: Box<Ticket>,
    begun: Begun,
    hooks: RankHooks,
    failed_tests: usize,
    /// Whether the program has been told that it has ended.
    has_ended: bool,
    is_cancelled: bool,
}

impl HookedTicket {
    /// If a fault strikes inside the call, the rank is lost here. Its peers still meet the posted call.
    pub(super) fn new(hooks: &RankHooks, begun: Begun, ticket: Box<Ticket>) -> Box<Self> {
        if let Some((explorer, request)) = hooks.explorer().zip(begun.request) {
            explorer.with_model(|model| model.observe(request, ticket.observer()));
        }
        begun.injected_error.iter().for_each(|cause| hooks.crash(cause));
        Box::new(Self {
            ticket,
            begun,
            hooks: hooks.clone(),
            failed_tests: 0,
            has_ended: false,
            is_cancelled: false,
        })
    }

    /// The explorer's answer, if there is an explorer.
    fn ask(&self, question: impl FnOnce(RequestId) -> Question) -> Option<Answer> {
        let question = question(self.begun.request?);
        self.hooks.explorer()?.ask(self.hooks.rank, self.ticket.thread(), question)
    }

    /// Tests it. A seed or the explorer may make the test fail although the call has ended.
    fn test_as(&mut self, poll: impl FnOnce(RequestId) -> Poll) -> bool {
        self.hooks.yield_to_poll(self.ticket.thread(), self.failed_tests);
        if !self.has_ended {
            let answer = self.ask(|request| Question::Poll(poll(request)));
            if answer == Some(Answer::Block) {
                Ticket::wait_any(&[&self.ticket]);
            }
            let is_allowed = answer != Some(Answer::No);
            let is_noticed = || self.hooks.seeded().map_or(is_allowed, |it| it.pick(2) == 0);
            self.has_ended = self.ticket.test(0) && is_noticed();
            self.failed_tests += usize::from(!self.has_ended);
        }
        self.has_ended
    }

    /// Waits until one of `all` has ended, and returns its index. Returns `None` if they belong to several ranks.
    pub(super) fn wait_any(all: &mut [&mut Self]) -> Option<usize> {
        let tickets = Vec::from_iter(all.iter().map(|hooked| &*hooked.ticket));
        tickets.iter().all(|ticket| ticket.is_beside(tickets[0])).then_some(())?;
        let (hooks, thread) = (&all[0].hooks, tickets[0].thread());
        hooks.yield_now(thread);
        let first = Ticket::wait_any(&tickets);
        hooks.yield_now(thread);
        let picked = hooks.seeded().map(|scheduler| {
            let ended = Vec::from_iter((0..all.len()).filter(|&at| tickets[at].is_done()));
            ended[scheduler.pick(ended.len())]
        });
        let requests = || all.iter().filter_map(|hooked| hooked.begun.request).collect();
        let index = match all[0].ask(|_| Question::WaitAny(requests())) {
            Some(Answer::Index(index)) => index,
            _ => picked.unwrap_or(first),
        };
        all[index].has_ended = true;
        Some(index)
    }

    fn end(self, wait: impl FnOnce(Box<Ticket>) -> Result<Outcome>) -> Result<Outcome> {
        let (thread, is_cancelled) = (self.ticket.thread(), self.is_cancelled);
        self.hooks
            .end(thread, self.begun, wait(self.ticket), |it| (!is_cancelled).then(|| it.clone()))
    }
}

impl Pending for HookedTicket {
    fn test(&mut self, place: usize) -> bool {
        self.test_as(|request| Poll::Test { request, line: place })
    }

    fn poll(&mut self, waker: &Waker) -> bool {
        if self.hooks.hooks.shared.waiting.scheduler.is_none() {
            return self.ticket.poll(waker);
        }
        // A sleeping executor would keep the scheduler's turn, so the task is woken to poll again.
        self.test_as(Poll::Future) || {
            waker.wake_by_ref();
            false
        }
    }

    fn cancel(&mut self) -> bool {
        self.hooks.yield_now(self.ticket.thread());
        let may_withdraw =
            self.ticket.is_message() && self.ask(Question::Cancel) != Some(Answer::No);
        self.is_cancelled = may_withdraw && self.ticket.cancel();
        self.is_cancelled
    }

    /// Always false under the explorer. The thread that asks would otherwise finish the call, and seem to
    /// have waited for its peers.
    fn has_succeeded(&mut self) -> bool {
        self.hooks.explorer().is_none() && self.ticket.has_succeeded()
    }

    fn give_back(&mut self) -> bool {
        let thread = self.ticket.thread();
        self.hooks.yield_now(thread);
        self.ask(Question::GiveBack);
        self.is_cancelled = self.ticket.give_back();
        if self.is_cancelled
            && let Some((explorer, request)) = self.hooks.explorer().zip(self.begun.request)
        {
            explorer.with_model(|model| model.give_back(thread, request));
        }
        self.is_cancelled
    }

    fn detach(&mut self) {
        self.ticket.detach();
    }

    fn wait(self: Box<Self>) -> Result<Outcome> {
        self.end(Pending::wait)
    }

    fn wait_dropped(self: Box<Self>, dropped: Dropped) -> Result<Outcome> {
        self.end(|ticket| ticket.wait_dropped(dropped))
    }

    fn as_any(&mut self) -> Option<&mut dyn Any> {
        Some(self)
    }
}
