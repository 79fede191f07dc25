//! The decisions that are due in a model, and their options.

use std::sync::{Arc, OnceLock};

use super::model::{Inbox, Model, RequestId};
use super::past::Event;
use super::polls::Poll;
use super::post::{Member, Pattern, Post};
use crate::testing::LONG_LOOP;
use crate::world::matching::Observer;
use crate::world::waiting::ThreadId;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Decision {
    /// Which send this receive or probe takes.
    Match(RequestId),
    /// The answer to the question that this event asked.
    Answer(Event),
}

/// An option of a decision. Two are equal only if taking either leads to the same runs.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Choice {
    /// A poll fails, or a cancel comes too late.
    Fail,
    /// A receive or probe finds this send.
    Find(RequestId),
    /// A test or a `wait_any` sees that its request with this index has ended.
    See(usize),
    /// A post, a cancel or a give-back goes ahead, after this many of the decisions that conflict with it.
    After(usize),
}

/// What a thread asks before it does something whose result timing could change.
pub(crate) enum Question {
    Poll(Poll),
    WaitAny(Vec<RequestId>),
    Cancel(RequestId),
    /// When this receive may put its message back.
    GiveBack(RequestId),
    /// When this may be posted, among the calls of the rank's other threads.
    Post(Post),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Answer {
    No,
    Yes,
    /// The member whose send a `try_probe` finds.
    Sender(usize),
    /// The request that a `wait_any` returns.
    Index(usize),
    /// The poll can never succeed. Its thread must wait in it, so that diagnosis can report that.
    Block,
}

pub(super) struct Asked {
    pub(super) rank: usize,
    pub(super) thread: ThreadId,
    pub(super) question: Question,
    pub(super) answer: Arc<OnceLock<Answer>>,
}

/// The order in which decisions are made. Each kind is likely to give the later ones more options, and a
/// decision that has all of its options needs no branch for waiting.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Priority {
    NamedMatch,
    Post,
    WildcardMatch,
    Question,
    FailingPoll,
}

impl Model {
    pub(super) fn ask(&mut self, asked: Asked) {
        let event = self.next_event();
        self.asked.insert(event, asked);
    }

    /// The decisions that are due, in the order in which to make them.
    pub(super) fn decisions(&mut self) -> Vec<Decision> {
        // A failure resolves messages without the model.
        let is_open = |&id: &RequestId| {
            !self.requests[id].observer.as_deref().is_some_and(Observer::is_resolved)
        };
        for Inbox { sends, recvs, .. } in self.inboxes.values_mut() {
            sends.retain(is_open);
            recvs.retain(is_open);
        }
        let matches = self.inboxes.values().flat_map(|inbox| &inbox.recvs).copied();
        let answers = self.asked.keys().copied().map(Decision::Answer);
        let mut due = Vec::from_iter(matches.map(Decision::Match).chain(answers));
        due.sort_by_cached_key(|&decision| self.priority(decision));
        due
    }

    fn priority(&self, decision: Decision) -> Priority {
        match decision {
            Decision::Match(id) if self.envelope(id).1.sender.is_some() => Priority::NamedMatch,
            Decision::Match(_) => Priority::WildcardMatch,
            Decision::Answer(event) => match self.asked[&event].question {
                Question::Post(_) => Priority::Post,
                Question::Poll(poll) if self.news(poll).is_empty() => Priority::FailingPoll,
                _ => Priority::Question,
            },
        }
    }

    /// The options of `decision`. It `has_waited` if it has passed over earlier options.
    pub(super) fn options(&self, decision: Decision, has_waited: bool) -> Vec<Choice> {
        let &Asked { thread, ref question, .. } = match decision {
            Decision::Answer(event) => &self.asked[&event],
            Decision::Match(id) => {
                let (place, pattern) = self.envelope(id);
                return self.sends_for(place, pattern, Some(id)).map(Choice::Find).collect();
            }
        };
        let is_resolved = |id| self.observer(id).is_none_or(Observer::is_resolved);
        match *question {
            Question::Poll(poll) => {
                let mut options = self.news(poll);
                let may_fail = self.polls.may_fail(thread, poll, !options.is_empty());
                if self.polls.defers_success(thread, poll) && !has_waited {
                    options.clear();
                }
                options.extend(may_fail.then_some(Choice::Fail));
                options
            }
            Question::WaitAny(ref requests) => (0..requests.len())
                .filter(|&at| is_resolved(requests[at]))
                .map(Choice::See)
                .collect(),
            Question::Cancel(id) if is_resolved(id) => vec![Choice::Fail],
            Question::Cancel(id) | Question::GiveBack(id) if self.is_match_overdue(thread, id) => {
                Vec::new()
            }
            Question::Cancel(id) => vec![Choice::After(self.requests[id].times_found)],
            Question::GiveBack(id) => vec![Choice::After(self.overtakers(id).len())],
            Question::Post(post) => vec![Choice::After(self.conflicting_posts(post).len())],
        }
    }

    pub(super) fn observer(&self, id: RequestId) -> Option<&Observer> {
        self.requests[id].observer.as_deref()
    }

    pub(super) fn sender(&self, send: RequestId) -> usize {
        self.requests[send].post.poster().1
    }

    /// Each sender's oldest send that fits `pattern`.
    pub(super) fn oldest_sends(&self, place: Member, pattern: Pattern) -> Vec<RequestId> {
        let sends = self.inboxes.get(&place).into_iter().flat_map(|inbox| &inbox.sends).copied();
        let mut oldest = Vec::from_iter(sends.filter(|&it| self.envelope(it).1.overlaps(pattern)));
        oldest.sort_by_key(|&send| self.sender(send));
        oldest.dedup_by_key(|send| self.sender(*send));
        oldest
    }

    /// The sends that `recv`, or else a `try_probe`, may find. An older receive or probe goes first.
    pub(super) fn sends_for(
        &self,
        place: Member,
        pattern: Pattern,
        recv: Option<RequestId>,
    ) -> impl Iterator<Item = RequestId> {
        self.oldest_sends(place, pattern).into_iter().filter(move |&send| {
            let mut older = self.inboxes[&place].recvs.iter().take_while(|&&it| Some(it) != recv);
            !older.any(|&it| self.fit(send, it))
        })
    }

    pub(super) fn fit(&self, one: RequestId, other: RequestId) -> bool {
        self.envelope(one).1.overlaps(self.envelope(other).1)
    }

    /// Whether the inbox of `id` holds two halves that fit, and that `thread` knows to have arrived. A real
    /// mailbox has matched one of them by now, so `thread` must not change the inbox until the model has.
    fn is_match_overdue(&self, thread: ThreadId, id: RequestId) -> bool {
        let Some(past) = self.pasts.get(&thread) else { return false };
        let Inbox { sends, recvs, .. } = &self.inboxes[&self.envelope(id).0];
        let has_arrived = |&&half: &&RequestId| self.has_arrived(half, past);
        let mut sends = sends.iter().filter(has_arrived);
        sends.any(|&send| recvs.iter().filter(has_arrived).any(|&recv| self.fit(send, recv)))
    }

    /// The ways in which `poll` could succeed now.
    pub(super) fn successes(&self, poll: Poll) -> Vec<Choice> {
        match poll {
            Poll::Test { request, .. } | Poll::Future(request) => {
                let would_end = self.observer(request).is_none_or(Observer::would_end);
                Vec::from_iter(would_end.then_some(Choice::See(0)))
            }
            Poll::TryProbe { place, pattern, .. } => {
                self.sends_for(place, pattern, None).map(Choice::Find).collect()
            }
        }
    }

    /// The successes of `poll`, without the sends that a loop finds again and again and never receives.
    pub(super) fn news(&self, poll: Poll) -> Vec<Choice> {
        let mut news = self.successes(poll);
        news.retain(|&choice| match choice {
            Choice::Find(send) => self.requests[send].times_found < LONG_LOOP,
            _ => true,
        });
        news
    }

    /// The requests that threads are testing.
    pub(super) fn tested(&self) -> Vec<Arc<Observer>> {
        let tested = self.asked.values().filter_map(|asked| match asked.question {
            Question::Poll(poll) => self.requests[poll.request()?].observer.clone(),
            _ => None,
        });
        tested.collect()
    }
}
