//! The locks outside ruccl that ranks hold during their calls, such as a framework's on its graph.

use std::collections::{BTreeMap, BTreeSet};

use ruccl_core::backend::RankList;

use crate::world::waiting::ThreadId;

/// Each lock, by the rank and thread that hold it.
#[derive(Default)]
pub(crate) struct Locks(BTreeMap<(usize, ThreadId), Lock>);

pub(crate) struct Lock {
    pub(crate) description: &'static str,
    /// Whether the holder's calls have a time limit that passes even while another rank is blocked.
    pub(crate) has_time_limit: bool,
}

impl Locks {
    pub(crate) fn note(&mut self, rank: usize, thread: ThreadId, lock: Option<Lock>) {
        match lock {
            Some(lock) => self.0.insert((rank, thread), lock),
            None => self.0.remove(&(rank, thread)),
        };
    }

    /// Whether every holder will give up by itself. That is so if there is none.
    pub(crate) fn have_time_limits(&self) -> bool {
        self.0.values().all(|lock| lock.has_time_limit)
    }

    pub(crate) fn is_holder(&self, rank: usize, thread: ThreadId) -> bool {
        self.0.contains_key(&(rank, thread))
    }

    /// A line of a report for each kind of lock, with the ranks that hold one.
    pub(crate) fn hints(&self) -> String {
        let mut holders = BTreeMap::<_, BTreeSet<_>>::new();
        for (&(rank, _), lock) in &self.0 {
            holders.entry(lock.description).or_default().insert(rank);
        }
        let hint = |(lock, ranks): (&str, BTreeSet<usize>)| {
            let verb = if ranks.len() == 1 { "holds" } else { "hold" };
            format!("\n  hint: {} {verb} {lock}", RankList(&Vec::from_iter(ranks)))
        };
        holders.into_iter().map(hint).collect()
    }
}
