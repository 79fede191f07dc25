//! What the explorer knows of a run: what has been posted, and what each event follows from.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::decision::Asked;
use super::past::{Event, Past};
use super::polls::Polls;
use super::post::{Member, Pattern, Post};
use super::races::{Made, Races};
use crate::testing::{Choices, Incomplete};
use crate::world::matching::Observer;
use crate::world::waiting::ThreadId;

/// Requests are numbered as they are posted.
pub(crate) type RequestId = usize;

pub(super) struct Request {
    pub(super) post: Post,
    /// None for a message that was given back, and once the request has been waited for.
    pub(super) observer: Option<Arc<Observer>>,
    /// Its place in its inbox. That is its own number, unless it was given back.
    order: RequestId,
    /// The event that put it in the mailbox. None if a free-running world may keep it in a channel.
    arrival: Option<Event>,
    /// What its posting follows from. Once it is done, what its end follows from.
    pub(super) past: Past,
    pub(super) is_done: bool,
    /// The decisions that its end would have given another option.
    pub(super) watchers: Vec<Made>,
    /// The decisions that could have paired it, each with the other half, unless that was a `try_probe`.
    pub(super) pairings: Vec<(Made, Option<RequestId>)>,
    /// For a send, how many probes have found it.
    pub(super) times_found: usize,
    /// For a receive, the event that matched it, and its send.
    pub(super) matched: Option<(Event, RequestId)>,
}

/// The unmatched messages of one receiver, oldest first, and the decisions that depended on them.
#[derive(Default)]
pub(super) struct Inbox {
    pub(super) sends: Vec<RequestId>,
    /// Receives and probes.
    pub(super) recvs: Vec<RequestId>,
    /// The decisions that a send with this pattern would have given another option, unless it is from
    /// one of the listed members.
    pub(super) want_sends: Vec<(Made, Pattern, Vec<usize>)>,
    /// The decisions that a receive or probe with this pattern would have given another option.
    pub(super) want_recvs: Vec<(Made, Pattern)>,
    /// The decisions in which a receive or probe with this pattern found a send.
    pub(super) finds: Vec<(Made, Pattern)>,
}

#[derive(Default)]
pub(crate) struct Model {
    pub(super) choices: Choices,
    pub(super) last_event: Event,
    pub(super) pasts: HashMap<ThreadId, Past>,
    pub(super) requests: Vec<Request>,
    pub(super) inboxes: BTreeMap<Member, Inbox>,
    /// How many collectives each member has posted.
    calls_made: HashMap<Member, usize>,
    /// The requests of each collective that lacks a member, by its group and number.
    collectives: HashMap<(usize, usize), Vec<RequestId>>,
    /// For each rank, its spawned threads that have not been joined.
    spawned: HashMap<usize, Vec<ThreadId>>,
    /// The decisions that put a member's calls from different threads in order.
    pub(super) ordered_posts: HashMap<Member, Vec<(Made, Post)>>,
    /// The failed tests that would have succeeded, had all of these ranks returned.
    pub(super) want_returns: Vec<(Made, Vec<usize>)>,
    /// The questions that threads are waiting on, by the event that asked.
    pub(super) asked: BTreeMap<Event, Asked>,
    pub(super) polls: Polls,
    pub(super) races: Races,
    /// Whether the moment at which a rank fails could matter, even if no call of this run fails. It does
    /// to the rank's other threads, and to a peer's `try_probe`.
    pub(super) can_race_with_crash: bool,
}

impl Inbox {
    /// The decisions that a receive or probe with `pattern` would have given another option.
    pub(super) fn wanting_recv(&self, pattern: Pattern) -> impl Iterator<Item = Made> {
        self.want_recvs.iter().filter(move |it| it.1.overlaps(pattern)).map(|it| it.0)
    }
}

impl Model {
    pub(super) fn new(choices: Choices) -> Self {
        Self { choices, ..Self::default() }
    }

    pub(super) fn next_event(&mut self) -> Event {
        self.last_event += 1;
        self.last_event
    }

    pub(super) fn past_of(&mut self, thread: ThreadId) -> &mut Past {
        self.pasts.entry(thread).or_default()
    }

    /// Where the message `id` waits, and what it matches.
    pub(super) fn envelope(&self, id: RequestId) -> (Member, Pattern) {
        self.requests[id].post.envelope().expect("it is a message")
    }

    /// Whether `past` proves that the message `id` has reached the mailbox.
    pub(super) fn has_arrived(&self, id: RequestId, past: &Past) -> bool {
        self.requests[id].arrival.is_some_and(|event| past.contains(event))
    }

    fn add_request(&mut self, thread: ThreadId, post: Post) -> RequestId {
        let (id, event) = (self.requests.len(), self.next_event());
        self.past_of(thread).insert(event);
        self.requests.push(Request {
            post,
            observer: None,
            order: id,
            arrival: Some(event),
            past: self.pasts[&thread].clone(),
            is_done: false,
            watchers: Vec::new(),
            pairings: Vec::new(),
            times_found: 0,
            matched: None,
        });
        id
    }

    /// The ordered posts of the same member that conflict with `post`.
    pub(super) fn conflicting_posts(&self, post: Post) -> Vec<Made> {
        let earlier = self.ordered_posts.get(&post.poster()).into_iter().flatten();
        earlier.filter(|it| it.1.conflicts(post)).map(|it| it.0).collect()
    }

    pub(super) fn post(&mut self, thread: ThreadId, post: Post) -> RequestId {
        let id = self.add_request(thread, post);
        let mut affected = self.conflicting_posts(post);
        match post {
            Post::Send(place, pattern) => {
                let inbox = self.inboxes.entry(place).or_default();
                inbox.sends.push(id);
                let wanting = inbox.want_sends.iter().filter(|(_, wanted, senders)| {
                    wanted.overlaps(pattern) && !senders.contains(&post.poster().1)
                });
                affected.extend(wanting.map(|it| it.0));
            }
            Post::Recv(place, pattern) | Post::Probe(place, pattern) => {
                let inbox = self.inboxes.entry(place).or_default();
                inbox.recvs.push(id);
                affected.extend(inbox.wanting_recv(pattern));
            }
            Post::Collective { place, size } => self.join_collective(id, place, size),
        }
        self.races.check(affected, &self.pasts[&thread]);
        id
    }

    fn join_collective(&mut self, id: RequestId, place: Member, size: usize) {
        let number = *self.calls_made.entry(place).and_modify(|made| *made += 1).or_default();
        let posted = self.collectives.entry((place.0, number)).or_default();
        posted.push(id);
        if posted.len() == size {
            let all = self.collectives.remove(&(place.0, number)).unwrap_or_default();
            self.complete(&all, Past::default());
        }
    }

    pub(crate) fn observe(&mut self, id: RequestId, observer: Observer) {
        let request = &mut self.requests[id];
        request.arrival.take_if(|_| observer.fits_a_channel());
        request.observer = Some(Arc::new(observer));
    }

    /// The decisions since `recv` was matched that found another send, and might have found its own.
    pub(super) fn overtakers(&self, recv: RequestId) -> Vec<Made> {
        let Some((matched, send)) = self.requests[recv].matched else { return Vec::new() };
        let (place, pattern) = self.envelope(send);
        let later = self.inboxes[&place].finds.iter().rev().take_while(|it| it.0.event > matched);
        later.filter(|it| it.1.overlaps(pattern)).map(|it| it.0).collect()
    }

    /// Notes that `thread` has put the message that `recv` took back in its old place.
    pub(crate) fn give_back(&mut self, thread: ThreadId, recv: RequestId) {
        let Some((_, send)) = self.requests[recv].matched else { return };
        let ((place, pattern), order) = (self.envelope(send), self.requests[send].order);
        let (id, mut affected) =
            (self.add_request(thread, Post::Send(place, pattern)), self.overtakers(recv));
        self.requests[id].order = order;
        let Inbox { sends, want_sends, .. } = self.inboxes.entry(place).or_default();
        sends.insert(sends.partition_point(|&other| self.requests[other].order < order), id);
        // It comes before its sender's other messages, so it is a new option even where those were.
        affected.extend(want_sends.iter().filter(|it| it.1.overlaps(pattern)).map(|it| it.0));
        self.races.check(affected, &self.pasts[&thread]);
    }

    /// Ends `requests`, which have met because of `past`.
    pub(super) fn complete(&mut self, requests: &[RequestId], mut past: Past) {
        requests.iter().for_each(|&id| past.include(&self.requests[id].past));
        for &id in requests {
            let request = &mut self.requests[id];
            self.races.check(request.watchers.drain(..), &past);
            (request.past, request.is_done) = (past.clone(), true);
            self.dequeue(id);
        }
    }

    pub(super) fn dequeue(&mut self, id: RequestId) {
        let inbox = self.requests[id].post.envelope().and_then(|it| self.inboxes.get_mut(&it.0));
        if let Some(Inbox { sends, recvs, .. }) = inbox {
            sends.retain(|&other| other != id);
            recvs.retain(|&other| other != id);
        }
    }

    /// Adds the past of a request to that of `thread`, which has seen it.
    pub(super) fn learn(&mut self, thread: ThreadId, id: RequestId) {
        self.pasts.entry(thread).or_default().include(&self.requests[id].past);
    }

    /// Notes that `thread` has waited for a request.
    pub(crate) fn finish(&mut self, thread: ThreadId, id: RequestId) {
        self.learn(thread, id);
        self.dequeue(id);
        (self.requests[id].observer, self.requests[id].past) = (None, Past::default());
    }

    /// The moment at which a failure strikes is not varied, so a search that meets one is incomplete.
    pub(crate) fn note_failure(&self) {
        self.choices.note_incomplete(Incomplete::FatalError);
    }

    pub(super) fn has_threads(&self, rank: usize) -> bool {
        self.spawned.get(&rank).is_some_and(|threads| !threads.is_empty())
    }

    pub(crate) fn spawn(&mut self, rank: usize, parent: ThreadId, child: ThreadId) {
        self.spawned.entry(rank).or_default().push(child);
        let past = self.past_of(parent).clone();
        self.pasts.insert(child, past);
        self.can_race_with_crash = true;
    }

    pub(crate) fn join(&mut self, rank: usize, joiner: ThreadId, child: ThreadId) {
        self.spawned.entry(rank).or_default().retain(|&thread| thread != child);
        let past = self.pasts.remove(&child).unwrap_or_default();
        self.past_of(joiner).include(&past);
    }

    /// Tells the search what this run has shown, once every thread has ended.
    pub(super) fn conclude(&mut self, has_crashes: bool) {
        for (test, ranks) in &self.want_returns {
            let spawned = ranks.iter().filter_map(|rank| self.spawned.get(rank)).flatten();
            let threads = ranks.iter().map(|&rank| ThreadId(rank)).chain(spawned.copied());
            let mut past = Past::default();
            threads.filter_map(|it| self.pasts.get(&it)).for_each(|it| past.include(it));
            self.races.check([*test], &past);
        }
        if has_crashes && self.can_race_with_crash {
            self.note_failure();
        }
        if self.races.has_stalled {
            self.choices.note_incomplete(Incomplete::LongRace);
        }
        if self.polls.bound(&mut self.races) {
            self.choices.note_bounded_polls();
        }
        self.races.nodes.iter().for_each(|&node| self.choices.allow_waiting(node));
    }
}
