//! What the explorer knows of a run: what has been posted, and what each event follows from.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::decision::{Asked, Loop, LoopKey};
use super::past::Past;
use crate::testing::Choices;
use crate::world::matching::Observer;
use crate::world::waiting::ThreadId;

pub(crate) type RequestId = usize;

/// A group, and one of its members.
pub(super) type Place = (usize, usize);

/// A sender and a tag. In a receive, either may be left open.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Pattern {
    pub(crate) sender: Option<usize>,
    pub(crate) tag: Option<u32>,
}

/// What a thread posts. A message's place is that of its receiver.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Part {
    Collective { place: Place, size: usize },
    Send(Place, Pattern),
    Recv(Place, Pattern),
    Probe(Place, Pattern),
}

/// A decision that has been made: its node in the walk, and its event in this run.
#[derive(Clone, Copy)]
pub(super) struct Made {
    pub(super) node: usize,
    pub(super) event: usize,
}

pub(super) struct Request {
    pub(super) part: Part,
    pub(super) observer: Option<Arc<Observer>>,
    pub(super) posted: usize,
    /// What its posting follows from, and once it is done, what its end does.
    pub(super) past: Past,
    pub(super) is_done: bool,
    /// The decisions that its end would have given another option.
    pub(super) watchers: Vec<Made>,
    /// The decision that matched it, and the event that posted its other half.
    pub(super) matched: Option<(Made, usize)>,
}

/// The unmatched messages of one receiver, oldest first.
#[derive(Default)]
pub(super) struct Inbox {
    pub(super) sends: Vec<RequestId>,
    pub(super) recvs: Vec<RequestId>,
    /// The decisions that a send with this pattern would have given another option, unless it is from
    /// one of the listed members.
    pub(super) want_sends: Vec<(Made, Pattern, Vec<usize>)>,
    pub(super) want_recvs: Vec<(Made, Pattern)>,
}

pub(crate) struct Model {
    pub(super) choices: Choices,
    events: usize,
    pub(super) pasts: HashMap<ThreadId, Past>,
    pub(super) requests: Vec<Request>,
    pub(super) inboxes: BTreeMap<Place, Inbox>,
    /// How many collectives each member has posted, and the postings of each that is incomplete.
    calls_made: HashMap<Place, usize>,
    collectives: HashMap<(usize, usize), Vec<RequestId>>,
    /// For each rank, how many spawned threads it has.
    spawned: HashMap<usize, usize>,
    /// The posts that had to wait for their place among their rank's threads, by that member.
    pub(super) ordered_posts: HashMap<Place, Vec<(Made, Part)>>,
    /// The questions that threads are waiting on, by the event that asked.
    pub(super) asked: BTreeMap<usize, Asked>,
    pub(super) loops: HashMap<ThreadId, HashMap<LoopKey, Loop>>,
}

impl Pattern {
    pub(super) fn overlaps(self, other: Self) -> bool {
        self.sender.zip(other.sender).is_none_or(|(own, other)| own == other)
            && self.tag.zip(other.tag).is_none_or(|(own, other)| own == other)
    }
}

impl Part {
    /// The member that posts it.
    pub(super) fn poster(self) -> Place {
        match self {
            Self::Send((group, _), pattern) => (group, pattern.sender.unwrap_or_default()),
            Self::Collective { place, .. } | Self::Recv(place, _) | Self::Probe(place, _) => place,
        }
    }

    /// For a message, where it waits and what it matches.
    pub(super) fn envelope(self) -> Option<(Place, Pattern)> {
        match self {
            Self::Send(at, it) | Self::Recv(at, it) | Self::Probe(at, it) => Some((at, it)),
            Self::Collective { .. } => None,
        }
    }

    /// Whether it matters which of the two a member posts first.
    pub(super) fn conflicts(self, other: Self) -> bool {
        match (self, other) {
            (Self::Collective { .. }, Self::Collective { .. }) => true,
            (Self::Send(own, _), Self::Send(other, _)) => own == other,
            (
                Self::Recv(_, own) | Self::Probe(_, own),
                Self::Recv(_, other) | Self::Probe(_, other),
            ) => own.overlaps(other),
            _ => false,
        }
    }
}

impl Model {
    pub(super) fn new(choices: Choices) -> Self {
        let (events, pasts, requests, inboxes, calls_made, collectives) = Default::default();
        let (spawned, ordered_posts, asked, loops) = Default::default();
        Self {
            choices,
            events,
            pasts,
            requests,
            inboxes,
            calls_made,
            collectives,
            spawned,
            ordered_posts,
            asked,
            loops,
        }
    }

    pub(super) fn next_event(&mut self) -> usize {
        self.events += 1;
        self.events
    }

    pub(super) fn past_of(&mut self, thread: ThreadId) -> &mut Past {
        self.pasts.entry(thread).or_default()
    }

    /// Adds a branch if an event with this `past`, which concerns `decision`, does not follow from it.
    pub(super) fn race(&self, decision: Made, past: &Past) {
        if !past.contains(decision.event) {
            self.choices.allow_waiting(decision.node);
        }
    }

    pub(super) fn post(&mut self, thread: ThreadId, part: Part) -> RequestId {
        let (id, posted) = (self.requests.len(), self.next_event());
        self.loops.remove(&thread);
        self.past_of(thread).insert(posted);
        let past = self.past_of(thread).clone();
        let earlier = self.ordered_posts.get(&part.poster()).into_iter().flatten();
        earlier.filter(|it| it.1.conflicts(part)).for_each(|it| self.race(it.0, &past));
        if let Some((place, pattern)) = part.envelope() {
            let inbox = self.inboxes.entry(place).or_default();
            let racing: Vec<Made> = if let Part::Send(..) = part {
                inbox.sends.push(id);
                let is_new =
                    |known: &[usize]| pattern.sender.is_some_and(|it| !known.contains(&it));
                inbox
                    .want_sends
                    .iter()
                    .filter(|it| it.1.overlaps(pattern) && is_new(&it.2))
                    .map(|it| it.0)
                    .collect()
            } else {
                inbox.recvs.push(id);
                inbox.want_recvs.iter().filter(|it| it.1.overlaps(pattern)).map(|it| it.0).collect()
            };
            racing.into_iter().for_each(|decision| self.race(decision, &past));
        }
        let (observer, is_done, watchers, matched) = Default::default();
        self.requests.push(Request { part, observer, posted, past, is_done, watchers, matched });
        if let Part::Collective { place, size } = part {
            let number = *self.calls_made.entry(place).and_modify(|made| *made += 1).or_default();
            let posted = self.collectives.entry((place.0, number)).or_default();
            posted.push(id);
            if posted.len() == size {
                let all = self.collectives.remove(&(place.0, number)).unwrap_or_default();
                self.complete(&all, Past::default());
            }
        }
        id
    }

    pub(crate) fn observe(&mut self, id: RequestId, observer: Observer) {
        self.requests[id].observer = Some(Arc::new(observer));
    }

    /// Ends `requests`, which have met because of `past`.
    pub(super) fn complete(&mut self, requests: &[RequestId], mut past: Past) {
        requests.iter().for_each(|&id| past.include(&self.requests[id].past));
        for &id in requests {
            std::mem::take(&mut self.requests[id].watchers)
                .into_iter()
                .for_each(|it| self.race(it, &past));
            (self.requests[id].past, self.requests[id].is_done) = (past.clone(), true);
            self.dequeue(id);
        }
    }

    pub(super) fn dequeue(&mut self, id: RequestId) {
        let inbox = self.requests[id].part.envelope().and_then(|it| self.inboxes.get_mut(&it.0));
        if let Some(Inbox { sends, recvs, .. }) = inbox {
            sends.retain(|&other| other != id);
            recvs.retain(|&other| other != id);
        }
    }

    /// Notes that `thread` has seen the end of a request.
    pub(super) fn learn(&mut self, thread: ThreadId, id: RequestId) {
        self.pasts.entry(thread).or_default().include(&self.requests[id].past);
    }

    /// Notes that `thread` has waited for a request.
    pub(crate) fn finish(&mut self, thread: ThreadId, id: RequestId) {
        self.learn(thread, id);
        self.dequeue(id);
        (self.requests[id].observer, self.requests[id].past) = (None, Past::default());
    }

    /// The moment at which a failure strikes is not varied, so a walk that meets one is partial.
    pub(crate) fn note_failure(&self) {
        self.choices.note_partial();
    }

    pub(super) fn has_threads(&self, rank: usize) -> bool {
        self.spawned.get(&rank).is_some_and(|&threads| threads > 0)
    }

    pub(crate) fn spawn(&mut self, rank: usize, parent: ThreadId, child: ThreadId) {
        *self.spawned.entry(rank).or_default() += 1;
        let past = self.past_of(parent).clone();
        self.pasts.insert(child, past);
    }

    pub(crate) fn join(&mut self, rank: usize, joiner: ThreadId, child: ThreadId) {
        self.spawned.entry(rank).and_modify(|threads| *threads -= 1);
        let past = self.pasts.remove(&child).unwrap_or_default();
        self.past_of(joiner).include(&past);
    }
}
