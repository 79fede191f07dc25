//! The locks outside ruccl that ranks hold during their calls, such as a framework's on its graph.

use std::collections::{BTreeMap, BTreeSet};

use ruccl_core::backend::RankList;

use crate::world::waiting::ThreadId;

/// The description of each lock, by the rank and thread that hold it.
#[derive(Default)]
pub(crate) struct Locks(BTreeMap<(usize, ThreadId), &'static str>);

impl Locks {
    pub(crate) fn note(&mut self, rank: usize, thread: ThreadId, lock: Option<&'static str>) {
        match lock {
            Some(lock) => self.0.insert((rank, thread), lock),
            None => self.0.remove(&(rank, thread)),
        };
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn has_holder(&self, rank: usize) -> bool {
        self.0.range((rank, ThreadId(0))..).next().is_some_and(|((holder, _), _)| *holder == rank)
    }

    /// A line of a report for each kind of lock, with the ranks that hold one.
    pub(crate) fn hints(&self) -> String {
        let mut holders = BTreeMap::<_, BTreeSet<_>>::new();
        for (&(rank, _), &lock) in &self.0 {
            holders.entry(lock).or_default().insert(rank);
        }
        let hint = |(lock, ranks): (&str, BTreeSet<usize>)| {
            let verb = if ranks.len() == 1 { "holds" } else { "hold" };
            format!("\n  hint: {} {verb} {lock}", RankList(&Vec::from_iter(ranks)))
        };
        holders.into_iter().map(hint).collect()
    }
}
