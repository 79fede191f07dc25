//! The tree of choices that [`explore_all`](super::explore_all) walks, depth first, one path a run.

use std::collections::BTreeMap;
use std::sync::Arc;

use ruccl_core::Result;

use crate::settings::invalid;
use crate::sync::plain::Mutex;

/// Clones share the walk.
#[derive(Clone, Default)]
pub(crate) struct Choices(Arc<Mutex<Walk>>);

#[derive(Default)]
struct Walk {
    path: Vec<Node>,
    /// How many of its nodes the current test has reached.
    depth: usize,
    /// The depth at which each of that test's runs began.
    starts: Vec<usize>,
    /// Whether something has been met that the tree does not cover.
    is_partial: bool,
    /// The schedule that is being replayed, instead of a walk.
    replay: Option<Replay>,
}

struct Node {
    options: usize,
    /// `options` itself stands for waiting until there are others.
    chosen: usize,
    /// Whether a run has shown that there can be others.
    may_wait: bool,
}

struct Replay {
    /// For each run of the test, the choices that are not 0, by depth.
    runs: Result<Vec<BTreeMap<usize, usize>>>,
    begun: usize,
}

impl Choices {
    /// The choices that [`schedule`](Self::schedule) wrote as `text`.
    pub(crate) fn replaying(text: &str) -> Self {
        let choice = |choice: &str| {
            let (depth, chosen) = choice.trim().split_once(':')?;
            Some((depth.parse().ok()?, chosen.parse().ok()?))
        };
        let run =
            |run: &str| run.split(',').filter(|it| !it.trim().is_empty()).map(choice).collect();
        let runs: Option<_> = text.split('/').map(run).collect();
        let runs =
            runs.ok_or_else(|| invalid(format!("{text:?} is not a schedule, such as \"0:2,5:1\"")));
        let choices = Self::default();
        choices.0.lock().replay = Some(Replay { runs, begun: 0 });
        choices
    }

    /// The choices for a run that is beginning.
    pub(crate) fn begin_run(&self) -> Result<Self> {
        let walk = &mut *self.0.lock();
        let Some(Replay { runs, begun }) = &mut walk.replay else {
            walk.starts.push(walk.depth);
            return Ok(self.clone());
        };
        let runs = runs.as_ref().map_err(Clone::clone)?;
        let (own, run) = (Self::default(), runs[*begun % runs.len()].clone());
        *begun += 1;
        own.0.lock().replay = Some(Replay { runs: Ok(vec![run]), begun: 0 });
        Ok(own)
    }

    /// Reaches the next node, and returns its depth with one of its `options`, or with none if the
    /// choice is to wait for others.
    pub(crate) fn choose(&self, options: usize) -> (usize, Option<usize>) {
        let walk = &mut *self.0.lock();
        let depth = walk.depth;
        walk.depth += 1;
        let chosen = if let Some(Replay { runs: Ok(runs), .. }) = &walk.replay {
            runs[0].get(&depth).copied().unwrap_or(0)
        } else {
            if walk.path.get(depth).is_some_and(|node| node.options != options) {
                // The program depends on something other than the choices.
                walk.is_partial = true;
                walk.path.truncate(depth);
            }
            if depth == walk.path.len() {
                walk.path.push(Node { options, chosen: 0, may_wait: false });
            }
            walk.path[depth].chosen
        };
        (depth, Some(chosen).filter(|&chosen| chosen < options))
    }

    /// Notes that the node at `depth` could have had another option, had it waited.
    pub(crate) fn allow_waiting(&self, depth: usize) {
        if let Some(node) = self.0.lock().path.get_mut(depth) {
            node.may_wait = true;
        }
    }

    pub(crate) fn note_partial(&self) {
        self.0.lock().is_partial = true;
    }

    pub(super) fn is_partial(&self) -> bool {
        self.0.lock().is_partial
    }

    /// Moves to the next path, if there is one.
    pub(super) fn advance(&self) -> bool {
        let walk = &mut *self.0.lock();
        walk.is_partial |= walk.depth < walk.path.len();
        walk.path.truncate(std::mem::take(&mut walk.depth));
        walk.starts.clear();
        while walk
            .path
            .pop_if(|node| node.chosen + 1 >= node.options + usize::from(node.may_wait))
            .is_some()
        {}
        walk.path.last_mut().map(|node| node.chosen += 1).is_some()
    }

    /// The current path as text: for each run, the depth and the choice wherever that is not 0.
    pub(crate) fn schedule(&self) -> String {
        let Walk { path, depth, starts, .. } = &*self.0.lock();
        let ends = starts.iter().skip(1).chain([depth]);
        let runs = starts.iter().zip(ends).map(|(&start, &end)| {
            let choices = path[start..end].iter().enumerate().filter(|(_, node)| node.chosen > 0);
            Vec::from_iter(choices.map(|(depth, node)| format!("{depth}:{}", node.chosen)))
                .join(",")
        });
        Vec::from_iter(runs).join("/")
    }
}
