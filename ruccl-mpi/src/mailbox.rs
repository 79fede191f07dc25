//! Matching the offers of sends with receives.
//!
//! An offer goes to the oldest posted receive that fits it. If there is none, the offer stays here
//! until a receive or a probe takes it. A blocking receive is never posted; it searches the mailbox
//! in each pass.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use ruccl_core::Result;
use ruccl_core::backend::{Encode, Header, Returned};

use crate::packet::{GroupId, Offer, Packet};
use crate::schedule::TaskId;

/// To look at this many receives is quicker than to look up each pattern of an offer.
const FEW: usize = 8;

/// The offers that a receive or a probe fits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Pattern {
    pub(crate) group: GroupId,
    /// A rank of the world, or none for any.
    pub(crate) from: Option<usize>,
    pub(crate) tag: Option<u32>,
}

/// An offer, and how it came here.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub(crate) offer: Offer,
    pub(crate) group: GroupId,
    /// The sender's rank in the world.
    pub(crate) from: usize,
    /// Its place among all the offers that this process has received.
    arrival: u64,
}

impl Entry {
    /// Every pattern that fits it.
    #[inline]
    fn patterns(&self) -> [Pattern; 4] {
        let (group, from, tag) = (self.group, Some(self.from), Some(self.offer.tag));
        [(from, tag), (from, None), (None, tag), (None, None)].map(|(from, tag)| Pattern {
            group,
            from,
            tag,
        })
    }

    #[inline]
    fn fits(&self, Pattern { group, from, tag }: Pattern) -> bool {
        group == self.group
            && from.is_none_or(|from| from == self.from)
            && tag.is_none_or(|tag| tag == self.offer.tag)
    }
}

/// A message that no receive has.
pub(crate) struct Offered {
    pub(crate) entry: Entry,
    pub(crate) source: Source,
}

pub(crate) enum Source {
    /// Its sender waits for an answer to this packet.
    Sender(Box<Packet>),
    /// Its send has ended, and a dropped future has given its data back.
    Returned(Box<Returned>),
}

#[derive(Default)]
pub(crate) struct Mailbox {
    arrivals: u64,
    /// The last to arrive. It is usually taken at once, and then never enters the index.
    latest: Option<Offered>,
    /// The earlier ones, by their ids.
    offers: HashMap<u64, Offered>,
    /// The id of each of those, under each of its patterns and its arrival.
    index: BTreeMap<(Pattern, u64), u64>,
    /// The offers that probes have claimed, by their ids.
    claimed: HashMap<u64, Offered>,
    posted: BTreeSet<(Pattern, TaskId)>,
    /// The offers that posted receives have been given, until their tasks are polled.
    matched: HashMap<TaskId, Offered>,
}

impl Mailbox {
    /// Adds the offer in `packet`, and returns the task of the receive that gets it.
    #[inline]
    pub(crate) fn add(&mut self, packet: Box<Packet>) -> Result<Option<TaskId>> {
        self.arrivals += 1;
        let (group, from) = (packet.header.envelope.group, packet.from);
        let entry = Entry { offer: packet.decode()?, group, from, arrival: self.arrivals };
        Ok(self.match_or_keep(Offered { entry, source: Source::Sender(packet) }))
    }

    /// Puts a message back in the place that it had, and returns the task of the receive that gets it.
    pub(crate) fn give_back(&mut self, entry: Entry, data: Returned) -> Option<TaskId> {
        let task = self.match_or_keep(Offered { entry, source: Source::Returned(Box::new(data)) });
        // It need not be the latest to have arrived.
        self.index_latest();
        task
    }

    #[inline]
    fn match_or_keep(&mut self, offered: Offered) -> Option<TaskId> {
        if !self.posted.is_empty()
            && let Some(receive @ (_, task)) = self.oldest_receive(&offered.entry)
        {
            self.posted.remove(&receive);
            self.matched.insert(task, offered);
            return Some(task);
        }
        if self.latest.is_some() {
            self.index_latest();
        }
        self.latest = Some(offered);
        None
    }

    fn oldest_receive(&self, entry: &Entry) -> Option<(Pattern, TaskId)> {
        if self.posted.len() <= FEW {
            let fitting = self.posted.iter().filter(|(pattern, _)| entry.fits(*pattern));
            return fitting.min_by_key(|(_, task)| task).copied();
        }
        let first = |pattern| {
            self.posted.range((pattern, TaskId(0))..).next().filter(|it| it.0 == pattern).copied()
        };
        entry.patterns().into_iter().filter_map(first).min_by_key(|&(_, task)| task)
    }

    fn index_latest(&mut self) {
        let Some(offered @ Offered { entry, .. }) = self.latest.take() else { return };
        self.index.extend(entry.patterns().map(|it| ((it, entry.arrival), entry.offer.id)));
        self.offers.insert(entry.offer.id, offered);
    }

    /// The earliest offer that fits.
    #[inline]
    pub(crate) fn find(&self, pattern: Pattern) -> Option<Offer> {
        if !self.offers.is_empty()
            && let Some((_, id)) =
                self.index.range((pattern, 0)..).next().filter(|(key, _)| key.0 == pattern)
        {
            return Some(self.offers[id].entry.offer);
        }
        self.latest.as_ref().filter(|it| it.entry.fits(pattern)).map(|it| it.entry.offer)
    }

    /// The header of an `offer` that [`find`](Self::find) has just given.
    pub(crate) fn header(&self, offer: Offer) -> Result<Option<Header>> {
        let offered = self.offers.get(&offer.id).or(self.latest.as_ref());
        Ok(match offered.map(|it| &it.source) {
            Some(Source::Sender(packet)) if offer.header_bytes > 0 => {
                Some(Vec::decode(&mut &packet.payload()[Offer::LEN..])?.into())
            }
            Some(Source::Returned(returned)) => returned.send().names.header().cloned(),
            _ => None,
        })
    }

    #[inline]
    fn remove(&mut self, id: u64) -> Option<Offered> {
        self.latest.take_if(|it| it.entry.offer.id == id).or_else(|| {
            let offered @ Offered { entry, .. } = self.offers.remove(&id)?;
            entry.patterns().into_iter().for_each(|it| _ = self.index.remove(&(it, entry.arrival)));
            Some(offered)
        })
    }

    /// Takes the offer for a receive. If there is none, a receive that has a `task` is posted.
    #[inline]
    pub(crate) fn take(&mut self, pattern: Pattern, task: Option<TaskId>) -> Option<Offered> {
        let matched = task.and_then(|task| self.matched.remove(&task));
        let taken = matched.or_else(|| self.remove(self.find(pattern)?.id));
        if let (None, Some(task)) = (&taken, task) {
            self.posted.insert((pattern, task));
        }
        taken
    }

    /// Forgets a receive that has ended without an offer.
    pub(crate) fn unpost(&mut self, pattern: Pattern, task: Option<TaskId>) {
        task.map(|task| self.posted.remove(&(pattern, task)));
    }

    /// Hides an offer from every call but [`take_claimed`](Self::take_claimed).
    pub(crate) fn claim(&mut self, id: u64) {
        let offered = self.remove(id);
        self.claimed.extend(offered.map(|it| (id, it)));
    }

    pub(crate) fn take_claimed(&mut self, id: u64) -> Option<Offered> {
        self.claimed.remove(&id)
    }

    /// Removes an offer for its sender, unless a receive or a probe has had it. Returns whether it did.
    pub(crate) fn withdraw(&mut self, id: u64) -> bool {
        let latest = self.latest.as_ref().filter(|it| it.entry.offer.id == id);
        let is_open = |it: &Offered| matches!(it.source, Source::Sender(_));
        latest.or(self.offers.get(&id)).is_some_and(is_open) && self.remove(id).is_some()
    }

    /// The earliest message that was given back and is still here.
    pub(crate) fn first_returned(&self) -> Option<(Entry, &Returned)> {
        let returned = self.offers.values().filter_map(|it| match &it.source {
            Source::Returned(data) => Some((it.entry, &**data)),
            Source::Sender(_) => None,
        });
        returned.min_by_key(|(entry, _)| entry.arrival)
    }

    /// Drops the offers of the groups that are `unwanted`.
    pub(crate) fn discard(&mut self, unwanted: impl Fn(GroupId) -> bool) {
        self.latest.take_if(|it| unwanted(it.entry.group));
        self.offers.retain(|_, it| !unwanted(it.entry.group));
        self.index.retain(|(pattern, _), _| !unwanted(pattern.group));
        self.claimed.retain(|_, it| !unwanted(it.entry.group));
    }
}
