//! The strict check that ranks start the collectives of different groups in one order.
//!
//! MPI allows any order, but NCCL can hang unless the program would also run with every start blocking.
//! That holds exactly when the graph of "this call was started before that one" has no cycle.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Write;

use ruccl_core::backend::Brief;
use ruccl_core::{Error, ErrorKind};

use crate::world::diagnosis::{GroupRef, Occasion};
use crate::world::rendezvous::group::CallId;
use crate::world::rendezvous::seats::shown_number;

/// A longer cycle is cut short in a report.
const STEPS_SHOWN: usize = 8;

/// The calls that could still become part of a cycle.
#[derive(Default)]
pub(super) struct StartOrder(BTreeMap<CallId, Node>);

struct Node {
    group: GroupRef,
    /// The call as its first member made it.
    call: Brief,
    /// How many members have yet to start it.
    missing: usize,
    /// How many calls of the graph come directly before it.
    earlier: usize,
    /// The calls that come directly after it, each with a rank that started them in that order.
    later: BTreeMap<CallId, usize>,
}

impl StartOrder {
    /// Notes that a thread of `rank` starts `call`, which is `number` of `group`, after its `previous`
    /// one. The error says that others have started them the other way round.
    pub(super) fn begin(
        &mut self,
        (rank, previous): (usize, Option<CallId>),
        (group, number): (&GroupRef, u64),
        call: Brief,
    ) -> Option<Error> {
        let (id, missing) = ((group.id, number), group.members.len());
        let new =
            || Node { group: group.clone(), call, missing, earlier: 0, later: BTreeMap::new() };
        let node = self.0.entry(id).or_insert_with(new);
        node.missing = node.missing.saturating_sub(1);
        let previous =
            previous.filter(|it| self.0.get(it).is_some_and(|it| !it.later.contains_key(&id)));
        let refusal = previous.and_then(|previous| self.link(previous, id, rank));
        self.prune(id);
        refusal
    }

    /// Notes that a call has ended on some member, so that no other can still start it in time.
    pub(super) fn end(&mut self, id: CallId) {
        self.0.entry(id).and_modify(|node| node.missing = 0);
        self.prune(id);
    }

    /// Adds that `rank` started `first` before `second`, unless that would close a cycle.
    fn link(&mut self, first: CallId, second: CallId, rank: usize) -> Option<Error> {
        if let Some(mut steps) = self.path(second, first) {
            steps.push((first, second, rank));
            return Some(self.report(&steps));
        }
        self.0.entry(first).and_modify(|node| _ = node.later.insert(second, rank));
        self.0.entry(second).and_modify(|node| node.earlier += 1);
        None
    }

    /// The edges of a shortest path, each with its rank.
    fn path(&self, from: CallId, to: CallId) -> Option<Vec<(CallId, CallId, usize)>> {
        let (mut reached, mut unvisited) = (BTreeMap::new(), VecDeque::from([from]));
        while !reached.contains_key(&to) {
            let id = unvisited.pop_front()?;
            for (&next, &rank) in &self.0[&id].later {
                reached.entry(next).or_insert_with(|| {
                    unvisited.push_back(next);
                    (id, next, rank)
                });
            }
        }
        let back = std::iter::successors(reached.get(&to), |(id, ..)| reached.get(id));
        Some(Vec::from_iter(back.copied()).into_iter().rev().collect())
    }

    /// Drops `id`, and then those after it, as far as all members have started them and nothing is earlier.
    fn prune(&mut self, id: CallId) {
        let mut unvisited = vec![id];
        while let Some(id) = unvisited.pop() {
            if self.0.get(&id).is_some_and(|node| node.missing == 0 && node.earlier == 0) {
                for next in self.0.remove(&id).into_iter().flat_map(|node| node.later.into_keys()) {
                    self.0.entry(next).and_modify(|node| node.earlier -= 1);
                    unvisited.push(next);
                }
            }
        }
    }

    fn report(&self, steps: &[(CallId, CallId, usize)]) -> Error {
        let describe = |id: CallId| {
            let Node { group, call, .. } = &self.0[&id];
            format!("{call}, {}", Occasion(group, shown_number(id.1)))
        };
        let mut report =
            "ranks start collectives of different groups in different orders, which can hang on NCCL".to_owned();
        let mut runs = Vec::from_iter(steps.chunk_by(|a, b| a.2 == b.2));
        runs.sort_by_key(|run| run[0].2);
        for run in runs.into_iter().take(STEPS_SHOWN) {
            let ((first, _, rank), (_, last, _)) = (run[0], run[run.len() - 1]);
            let _ = write!(
                report,
                "\n  rank {rank} starts {}\n    before {}",
                describe(first),
                describe(last)
            );
        }
        Error::new(ErrorKind::Mismatch, report)
    }
}
