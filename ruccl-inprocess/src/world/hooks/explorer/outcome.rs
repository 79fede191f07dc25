//! Making a decision: what it changes in the model, and what it could race with.

use std::sync::Arc;

use super::decision::{Answer, Asked, Choice, Decision, Question};
use super::model::{Inbox, Model, RequestId};
use super::polls::Poll;
use super::post::{Member, Pattern, Post};
use super::races::Made;
use crate::world::matching::Observer;
use crate::world::waiting::ThreadId;

/// What a decision needs done in the world, once the model is unlocked.
pub(super) enum Effect {
    /// Let this receive take the send of this member.
    Release(Arc<Observer>, usize),
    /// Wake this rank, whose question has been answered.
    Wake(usize),
}

impl Asked {
    fn reply(self, answer: Answer) -> Effect {
        self.answer.get_or_init(|| answer);
        Effect::Wake(self.rank)
    }
}

impl Model {
    /// Makes `decision`, which is at `node` in the tree of choices, with one of its options.
    pub(super) fn apply(
        &mut self,
        decision: Decision,
        choice: Choice,
        node: Option<usize>,
    ) -> Effect {
        let made = Made { node, event: self.next_event() };
        let asked = match (decision, choice) {
            (Decision::Match(recv), Choice::Find(send)) => return self.pair(made, send, recv),
            (Decision::Match(_), _) => unreachable!("the options of a match are sends"),
            (Decision::Answer(event), _) => self.asked.remove(&event).expect("it is due"),
        };
        let thread = asked.thread;
        self.past_of(thread).insert(made.event);
        let answer = match (&asked.question, choice) {
            (&Question::Poll(poll), _) => self.poll(made, thread, poll, choice),
            (Question::WaitAny(requests), Choice::See(index)) => {
                self.learn(thread, requests[index]);
                requests.iter().for_each(|&id| self.watch(made, id));
                Answer::Index(index)
            }
            (Question::WaitAny(_), _) => {
                unreachable!("the options of a `wait_any` are its requests")
            }
            (&Question::Cancel(id), _) => self.cancel(made, thread, id, choice),
            (&Question::GiveBack(recv), _) => {
                // Had it waited, another receive might have taken a later send first.
                self.requests[recv].matched.inspect(|&(_, send)| self.want_other_half(made, send));
                Answer::Yes
            }
            (&Question::Post(post), _) => {
                self.order_post(made, post);
                Answer::Yes
            }
        };
        asked.reply(answer)
    }

    /// Answers the oldest poll, although it has no option, since nothing else can happen. The answer is
    /// to block if it `is_endless`.
    pub(super) fn force_a_poll(&mut self, is_endless: bool) -> Option<Effect> {
        let (event, poll) = self.asked.iter().find_map(|(&event, asked)| match asked.question {
            Question::Poll(poll) => Some((event, poll)),
            _ => None,
        })?;
        let asked = self.asked.remove(&event)?;
        self.past_of(asked.thread).stalled_after = self.last_event;
        let answer = match self.successes(poll).first() {
            _ if is_endless => Answer::Block,
            Some(&Choice::Find(send)) => Answer::Sender(self.sender(send)),
            _ => Answer::No,
        };
        Some(asked.reply(answer))
    }

    fn watch(&mut self, made: Made, id: RequestId) {
        let request = &mut self.requests[id];
        request.watchers.extend((!request.is_done).then_some(made));
    }

    fn order_post(&mut self, made: Made, post: Post) {
        self.ordered_posts.entry(post.poster()).or_default().push((made, post));
    }

    fn poll(&mut self, made: Made, thread: ThreadId, poll: Poll, choice: Choice) -> Answer {
        let news = self.news(poll);
        if news != self.successes(poll) {
            self.choices.note_bounded_polls();
        }
        if choice == Choice::Fail {
            if !news.is_empty() && self.polls.defers_success(thread, poll) {
                self.races.insert(made);
            }
            self.polls.fail(thread, poll, made, !news.is_empty());
        } else {
            self.polls.succeed(thread, poll);
        }
        match poll {
            Poll::TryProbe { place, pattern, .. } => {
                self.try_probe(made, thread, (place, pattern), choice)
            }
            Poll::Test { request, .. } | Poll::Future(request) if choice != Choice::Fail => {
                self.learn(thread, request);
                Answer::Yes
            }
            Poll::Test { request, .. } | Poll::Future(request) => {
                if news.is_empty() {
                    self.watch(made, request);
                    let peers = self.observer(request).map(Observer::peers);
                    self.want_returns
                        .extend(peers.filter(|it| !it.is_empty()).map(|it| (made, it)));
                }
                Answer::No
            }
        }
    }

    fn try_probe(
        &mut self,
        made: Made,
        thread: ThreadId,
        (place, pattern): (Member, Pattern),
        choice: Choice,
    ) -> Answer {
        self.can_race_with_crash = true;
        self.look(made, place, pattern, None);
        // It might have come before a cancel, a give-back, or a receive on another thread.
        let post = Post::Probe(place, pattern);
        let mut affected = self.conflicting_posts(post);
        affected.extend(self.inboxes[&place].wanting_recv(pattern));
        self.races.check(affected, &self.pasts[&thread]);

        let Choice::Find(send) = choice else { return Answer::No };
        self.order_post(made, post);
        self.inboxes.entry(place).or_default().finds.push((made, pattern));
        self.requests[send].times_found += 1;
        self.learn(thread, send);
        Answer::Sender(self.sender(send))
    }

    /// Notes which sends `recv`, or else a `try_probe`, had to choose from, and which it lacked.
    fn look(&mut self, made: Made, place: Member, pattern: Pattern, recv: Option<RequestId>) {
        let sends = Vec::from_iter(self.sends_for(place, pattern, recv));
        // A send that an older receive holds back becomes an option if that takes another.
        if sends.len() < self.oldest_sends(place, pattern).len() {
            self.races.insert(made);
        }
        sends.iter().for_each(|&send| self.requests[send].pairings.push((made, recv)));
        let senders = Vec::from_iter(sends.iter().map(|&send| self.sender(send)));
        let inbox = self.inboxes.entry(place).or_default();
        if pattern.sender.is_none() || senders.is_empty() {
            inbox.want_sends.push((made, pattern, senders));
        }
    }

    fn pair(&mut self, made: Made, send: RequestId, recv: RequestId) -> Effect {
        let (place, pattern) = self.envelope(recv);
        self.look(made, place, pattern, Some(recv));
        self.inboxes.entry(place).or_default().finds.push((made, pattern));
        self.requests[recv].pairings.push((made, Some(send)));
        let mut past = self.requests[send].past.clone();
        past.insert(made.event);
        if let Post::Probe(..) = self.requests[recv].post {
            self.requests[send].times_found += 1;
            self.complete(&[recv], past);
        } else {
            self.requests[recv].matched = Some((made.event, send));
            self.complete(&[send, recv], past);
        }
        let observer = self.requests[recv].observer.clone().expect("it is open");
        Effect::Release(observer, self.sender(send))
    }

    fn cancel(&mut self, made: Made, thread: ThreadId, id: RequestId, choice: Choice) -> Answer {
        // It might have come before any pairing, unless it knows that both halves had arrived.
        let past = &self.pasts[&thread];
        let is_sure = |other| self.has_arrived(id, past) && self.has_arrived(other, past);
        let unsure = self.requests[id].pairings.iter().filter(|it| !it.1.is_some_and(is_sure));
        let affected = Vec::from_iter(unsure.map(|it| it.0));
        self.races.check(affected, past);
        if choice == Choice::Fail {
            self.learn(thread, id);
            return Answer::No;
        }
        self.dequeue(id);
        self.want_other_half(made, id);
        Answer::Yes
    }

    /// Notes that `made` races with every send or receive that could match `id`, posted or not.
    fn want_other_half(&mut self, made: Made, id: RequestId) {
        let (place, pattern) = self.envelope(id);
        let is_send = matches!(self.requests[id].post, Post::Send(..));
        let Inbox { sends, recvs, .. } = &self.inboxes[&place];
        if (if is_send { recvs } else { sends }).iter().any(|&other| self.fit(id, other)) {
            self.races.insert(made);
        }
        let inbox = self.inboxes.entry(place).or_default();
        if is_send {
            inbox.want_recvs.push((made, pattern));
        } else {
            inbox.want_sends.push((made, pattern, Vec::new()));
        }
    }
}
