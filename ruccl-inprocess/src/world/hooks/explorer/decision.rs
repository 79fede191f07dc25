//! The decisions that are due in a model: their options, and what follows from each.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::Effect;
use super::model::{Inbox, Made, Model, Part, Pattern, Place, RequestId};
use super::past::Past;
use crate::world::matching::Observer;
use crate::world::waiting::ThreadId;

/// A poll that is repeated from one line, with no call between, is a loop. Each loop is tried with its
/// poll succeeding as soon as it can, and with it failing for up to this many tries.
pub(super) const LONGEST_LOOP: usize = 100;

/// The option of a poll that fails, and of a cancel that comes too late.
const NO: usize = 0;
const YES: usize = 1;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Decision {
    /// Which send this receive or probe takes.
    Match(RequestId),
    /// The answer to the question that this event asked.
    Answer(usize),
}

/// A line is given by its `Line::place`.
pub(crate) enum Question {
    /// Answered with 1 if it has ended, and 0 if not.
    Test { request: RequestId, line: usize },
    /// Answered with one more than the member that sends, or with 0.
    TryProbe { place: Place, pattern: Pattern, line: usize },
    /// Answered with an index.
    WaitAny(Vec<RequestId>),
    /// Answered with 1 if it is withdrawn, and 0 if not.
    Cancel(RequestId),
    /// Answered when it may be posted.
    Post(Part),
}

pub(super) struct Asked {
    pub(super) rank: usize,
    pub(super) thread: ThreadId,
    pub(super) question: Question,
    pub(super) answer: Arc<AtomicUsize>,
}

#[derive(PartialEq, Eq, Hash)]
pub(super) enum LoopKey {
    Test(RequestId, usize),
    TryProbe(Place, Pattern, usize),
}

#[derive(Clone, Copy, Default)]
pub(super) struct Loop {
    failures: usize,
    /// Whether it has failed although it could have succeeded.
    is_held: bool,
}

impl Question {
    fn loop_key(&self) -> Option<LoopKey> {
        match *self {
            Self::Test { request, line } => Some(LoopKey::Test(request, line)),
            Self::TryProbe { place, pattern, line } => {
                Some(LoopKey::TryProbe(place, pattern, line))
            }
            _ => None,
        }
    }
}

impl Model {
    pub(super) fn ask(&mut self, asked: Asked) {
        let event = self.next_event();
        self.asked.insert(event, asked);
    }

    /// The decisions that are due. Those that seldom have a choice go first, which gives the others
    /// as many options as they can have.
    pub(super) fn decisions(&mut self) -> Vec<Decision> {
        let requests = &self.requests;
        let is_open =
            |&id: &RequestId| requests[id].observer.as_ref().is_some_and(|it| !it.is_resolved());
        let mut due = Vec::new();
        for Inbox { sends, recvs, .. } in self.inboxes.values_mut() {
            sends.retain(is_open);
            recvs.retain(is_open);
            let takes_any = |id: RequestId| {
                requests[id].part.envelope().is_some_and(|it| it.1.sender.is_none())
            };
            due.extend(
                recvs.iter().map(|&id| (if takes_any(id) { 2 } else { 0 }, Decision::Match(id))),
            );
        }
        let rank = |asked: &Asked| if matches!(asked.question, Question::Post(_)) { 1 } else { 3 };
        due.extend(self.asked.iter().map(|(&event, asked)| (rank(asked), Decision::Answer(event))));
        due.sort_by_key(|(rank, _)| *rank);
        due.into_iter().map(|(_, decision)| decision).collect()
    }

    fn pattern(&self, id: RequestId) -> Pattern {
        self.requests[id].part.envelope().expect("only messages are in an inbox").1
    }

    fn sender(&self, send: RequestId) -> usize {
        self.pattern(send).sender.expect("a send has a sender")
    }

    /// The sends that a receive posted as `id` may take: each sender's oldest that fits, unless an older
    /// receive fits that too. The flag says whether one has been left out for that reason.
    fn sends_for(&self, place: Place, pattern: Pattern, id: RequestId) -> (Vec<RequestId>, bool) {
        let Some(Inbox { sends, recvs, .. }) = self.inboxes.get(&place) else {
            return (Vec::new(), false);
        };
        let mut oldest =
            Vec::from_iter(sends.iter().copied().filter(|&it| self.pattern(it).overlaps(pattern)));
        oldest.sort_by_key(|&send| self.sender(send));
        oldest.dedup_by_key(|send| self.sender(*send));
        let older = || {
            recvs.iter().filter(|&&it| it < id && matches!(self.requests[it].part, Part::Recv(..)))
        };
        let fitting = oldest.len();
        oldest
            .retain(|&send| !older().any(|&recv| self.pattern(recv).overlaps(self.pattern(send))));
        let is_short = oldest.len() < fitting;
        (oldest, is_short)
    }

    /// The unmatched halves that fit `id`, whether or not others come first.
    fn other_halves(&self, id: RequestId) -> Vec<RequestId> {
        let Some((place, pattern)) = self.requests[id].part.envelope() else { return Vec::new() };
        let Inbox { sends, recvs, .. } = &self.inboxes[&place];
        let others = if matches!(self.requests[id].part, Part::Send(..)) { recvs } else { sends };
        others.iter().copied().filter(|&other| self.pattern(other).overlaps(pattern)).collect()
    }

    /// Whether `id` could be matched at once with a half that `past` knows to have been posted.
    fn is_surely_matched(&self, id: RequestId, past: &Past) -> bool {
        self.other_halves(id).into_iter().any(|other| {
            let [send, recv] = if matches!(self.requests[id].part, Part::Send(..)) {
                [id, other]
            } else {
                [other, id]
            };
            matches!(self.requests[recv].part, Part::Recv(..))
                && past.contains(self.requests[other].posted)
                && self.options(Decision::Match(recv)).contains(&send)
        })
    }

    fn observer(&self, id: RequestId) -> Option<&Observer> {
        self.requests[id].observer.as_deref()
    }

    fn loop_of(&self, asked: &Asked) -> Option<Loop> {
        self.loops.get(&asked.thread)?.get(&asked.question.loop_key()?).copied()
    }

    /// The ways in which a poll could succeed now.
    fn successes(&self, question: &Question) -> Vec<usize> {
        match *question {
            Question::Test { request, .. } => Vec::from_iter(
                self.observer(request).is_none_or(Observer::would_end).then_some(YES),
            ),
            Question::TryProbe { place, pattern, .. } => self
                .sends_for(place, pattern, usize::MAX)
                .0
                .into_iter()
                .map(|it| self.sender(it) + 1)
                .collect(),
            _ => Vec::new(),
        }
    }

    /// An option keeps its number for as long as it means the same.
    pub(super) fn options(&self, decision: Decision) -> Vec<usize> {
        let asked = match decision {
            Decision::Answer(event) => &self.asked[&event],
            Decision::Match(id) => {
                let (place, pattern) = self.requests[id].part.envelope().expect("it is a message");
                return self.sends_for(place, pattern, id).0;
            }
        };
        let is_resolved = |id| self.observer(id).is_none_or(Observer::is_resolved);
        match &asked.question {
            Question::WaitAny(requests) => {
                (0..requests.len()).filter(|&at| is_resolved(requests[at])).collect()
            }
            &Question::Cancel(id) if is_resolved(id) => vec![NO],
            &Question::Cancel(id)
                if self
                    .pasts
                    .get(&asked.thread)
                    .is_some_and(|it| self.is_surely_matched(id, it)) =>
            {
                vec![]
            }
            Question::Cancel(_) => vec![YES],
            Question::Post(part) => {
                let earlier = self.ordered_posts.get(&part.poster()).into_iter().flatten();
                vec![earlier.filter(|it| it.1.conflicts(*part)).count()]
            }
            poll => {
                let mut options = self.successes(poll);
                match self.loop_of(asked) {
                    Some(Loop { is_held: true, failures }) if failures < LONGEST_LOOP => {
                        options.clear()
                    }
                    Some(Loop { is_held, .. }) if is_held || options.is_empty() => {}
                    _ => options.push(NO),
                }
                options
            }
        }
    }

    /// Fails the poll of a loop once more, the one that has failed least, if that is under `limit`.
    pub(super) fn repeat_a_poll(&mut self, limit: usize) -> Option<Effect> {
        let loops = self
            .asked
            .iter()
            .filter_map(|(&event, asked)| Some((self.loop_of(asked)?.failures, event)));
        let loops = loops.filter(|&(failures, event)| {
            failures < limit && self.options(Decision::Answer(event)).is_empty()
        });
        let asked = self.asked.remove(&loops.min()?.1)?;
        self.loops.get_mut(&asked.thread)?.get_mut(&asked.question.loop_key()?)?.failures += 1;
        asked.answer.store(NO, Ordering::Relaxed);
        Some(Effect::Wake(asked.rank))
    }

    /// The requests that threads are testing.
    pub(super) fn tested(&self) -> Vec<Arc<Observer>> {
        let tested = self.asked.values().filter_map(|asked| match asked.question {
            Question::Test { request, .. } => self.requests[request].observer.clone(),
            _ => None,
        });
        tested.collect()
    }

    /// Makes `decision` at `node` with `chosen`, which is one of `options`, and notes what it races with.
    pub(super) fn apply(
        &mut self,
        decision: Decision,
        chosen: usize,
        options: &[usize],
        node: usize,
    ) -> Effect {
        let made = Made { node, event: self.next_event() };
        let asked = match decision {
            Decision::Match(recv) => return self.pair(made, chosen, recv),
            Decision::Answer(event) => self.asked.remove(&event).expect("it is due"),
        };
        let thread = asked.thread;
        self.past_of(thread).insert(made.event);
        match asked.question {
            Question::Test { request, .. } if chosen == YES => self.learn(thread, request),
            Question::Test { request, .. } => self.watch(made, &[request]),
            Question::TryProbe { place, pattern, .. } => {
                let sends = self.await_senders(made, place, pattern, usize::MAX);
                let found = sends.into_iter().find(|&send| self.sender(send) + 1 == chosen);
                found.into_iter().for_each(|send| self.learn(thread, send));
            }
            Question::WaitAny(ref requests) => {
                self.learn(thread, requests[chosen]);
                self.watch(made, requests);
            }
            Question::Cancel(id) if chosen == NO => {
                // It could have come before the match, unless it comes after the other half was posted.
                let past = &self.pasts[&thread];
                let matched = self.requests[id].matched.filter(|(_, other)| !past.contains(*other));
                matched.inspect(|(decision, _)| self.race(*decision, past));
                self.learn(thread, id);
            }
            Question::Cancel(id) => self.withdraw(made, id),
            Question::Post(part) => {
                self.ordered_posts.entry(part.poster()).or_default().push((made, part))
            }
        }
        if let Some(key) = asked.question.loop_key() {
            let loops = self.loops.entry(thread).or_default();
            let failures = loops.remove(&key).unwrap_or_default().failures + 1;
            loops.extend(
                (chosen == NO).then_some((key, Loop { failures, is_held: options.len() > 1 })),
            );
        }
        asked.answer.store(chosen, Ordering::Relaxed);
        Effect::Wake(asked.rank)
    }

    fn watch(&mut self, made: Made, requests: &[RequestId]) {
        for &id in requests {
            let request = &mut self.requests[id];
            request.watchers.extend((!request.is_done).then_some(made));
        }
    }

    /// Notes that a send from another member would have been an option too, and returns those that are.
    fn await_senders(
        &mut self,
        made: Made,
        place: Place,
        pattern: Pattern,
        id: RequestId,
    ) -> Vec<RequestId> {
        let (sends, is_short) = self.sends_for(place, pattern, id);
        if is_short {
            self.choices.allow_waiting(made.node);
        }
        if pattern.sender.is_none() || sends.is_empty() {
            let known = sends.iter().map(|&send| self.sender(send)).collect();
            self.inboxes.entry(place).or_default().want_sends.push((made, pattern, known));
        }
        sends
    }

    fn pair(&mut self, made: Made, send: RequestId, recv: RequestId) -> Effect {
        let (place, pattern) = self.requests[recv].part.envelope().expect("it is a message");
        self.await_senders(made, place, pattern, recv);
        let mut past = self.requests[send].past.clone();
        past.insert(made.event);
        self.requests[recv].matched = Some((made, self.requests[send].posted));
        if let Part::Probe(..) = self.requests[recv].part {
            self.complete(&[recv], past);
        } else {
            self.requests[send].matched = Some((made, self.requests[recv].posted));
            self.complete(&[send, recv], past);
        }
        let receive = self.requests[recv].observer.clone().expect("it is open");
        Effect::Release(receive, self.sender(send))
    }

    fn withdraw(&mut self, made: Made, id: RequestId) {
        let Some((place, pattern)) = self.requests[id].part.envelope() else { return };
        // Had it waited, a half that is there might have come to take it.
        if !self.other_halves(id).is_empty() {
            self.choices.allow_waiting(made.node);
        }
        self.dequeue(id);
        let inbox = self.inboxes.entry(place).or_default();
        match self.requests[id].part {
            Part::Send(..) => inbox.want_recvs.push((made, pattern)),
            _ => inbox.want_sends.push((made, pattern, Vec::new())),
        }
    }
}
