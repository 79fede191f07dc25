//! The sends, or the receives, that wait in one mailbox, and the search for the oldest that fits.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::posting::Posting;

/// Up to this many halves are searched one by one. A longer queue has an index until it is empty.
const SHORT: usize = 16;

/// What decides which halves meet.
#[derive(Clone, Copy)]
pub(crate) struct Pattern {
    /// None for a receive from any member.
    pub(crate) sender: Option<usize>,
    /// None for a receive with any tag.
    pub(crate) tag: Option<u32>,
    /// Whether it meets nothing until it is withdrawn and posted again.
    pub(crate) is_held: bool,
}

impl Pattern {
    #[inline]
    pub(crate) fn fits(self, other: Self) -> bool {
        self.tag.zip(other.tag).is_none_or(|(own, other)| own == other)
            && self.sender.zip(other.sender).is_none_or(|(own, other)| own == other)
            && !(self.is_held || other.is_held)
    }

    /// As single words, the patterns of the receives that it fits, if it is a send's, and otherwise
    /// itself. A send and a receive fit when they have one of these in common.
    fn keys(self, is_send: bool) -> impl Iterator<Item = u64> {
        let sender = self.sender.map_or(0, |sender| (sender as u64 + 1) << 33);
        let tag = self.tag.map_or(0, |tag| u64::from(tag) + 1);
        let own = u64::from(self.is_held) << 63 | sender | tag;
        [own, sender, tag, 0].into_iter().take(if is_send { 4 } else { 1 })
    }
}

pub(crate) struct Half {
    pub(crate) pattern: Pattern,
    pub(crate) posting: Arc<Posting>,
}

pub(crate) struct Queue {
    holds_sends: bool,
    /// How many serial numbers have been given out.
    serials: usize,
    /// By serial number.
    halves: BTreeMap<usize, Half>,
    /// Each half's keys and serial number, or nothing.
    index: BTreeSet<(u64, usize)>,
}

impl Queue {
    pub(crate) fn new(holds_sends: bool) -> Self {
        Self { holds_sends, serials: 0, halves: BTreeMap::new(), index: BTreeSet::new() }
    }

    /// A serial number above all earlier ones. None is 0.
    #[inline]
    pub(crate) fn next_serial(&mut self) -> usize {
        self.serials += 1;
        self.serials
    }

    /// Adds `half` at the place that its `serial` number gives it.
    pub(crate) fn insert(&mut self, serial: usize, half: Half) {
        half.posting.serial.store(serial, Ordering::Relaxed);
        self.halves.insert(serial, half);
        if self.halves.len() > SHORT || !self.index.is_empty() {
            let unindexed = if self.index.is_empty() { 0..=usize::MAX } else { serial..=serial };
            for (&serial, half) in self.halves.range(unindexed) {
                self.index.extend(half.pattern.keys(self.holds_sends).map(|key| (key, serial)));
            }
        }
    }

    /// The oldest that fits a half of the other kind with this `pattern`, and its serial number.
    #[inline]
    pub(crate) fn find(&self, pattern: Pattern) -> Option<(usize, &Half)> {
        if self.index.is_empty() {
            return self
                .halves
                .iter()
                .find(|it| it.1.pattern.fits(pattern))
                .map(|it| (*it.0, it.1));
        }
        let oldest = |key| Some(self.index.range((key, 0)..=(key, usize::MAX)).next()?.1);
        let serial = pattern.keys(!self.holds_sends).filter_map(oldest).min()?;
        Some((serial, &self.halves[&serial]))
    }

    pub(crate) fn remove(&mut self, serial: usize) -> Option<Half> {
        let half = self.halves.remove(&serial)?;
        if !self.index.is_empty() {
            half.pattern
                .keys(self.holds_sends)
                .for_each(|key| _ = self.index.remove(&(key, serial)));
        }
        Some(half)
    }

    /// Takes `posting` out, if it is here.
    pub(crate) fn withdraw(&mut self, posting: &Posting) -> Option<Half> {
        let serial = posting.serial.load(Ordering::Relaxed);
        self.halves.get(&serial).filter(|half| std::ptr::eq(&*half.posting, posting))?;
        self.remove(serial)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Half> {
        self.halves.values()
    }

    /// Takes every half out.
    pub(crate) fn drain(&mut self) -> impl Iterator<Item = Half> + use<> {
        self.index.clear();
        std::mem::take(&mut self.halves).into_values()
    }
}
