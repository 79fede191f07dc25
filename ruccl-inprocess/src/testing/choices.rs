//! Where an explored world gets its choices: from a search, or from a schedule that is replayed.

use std::collections::BTreeMap;
use std::sync::Arc;

use ruccl_core::Result;

use super::Incomplete;
use super::tree::Tree;
use crate::settings::invalid;
use crate::sync::plain::Mutex;

/// Clones share their state.
#[derive(Clone, Default)]
pub(crate) struct Choices(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    tree: Tree,
    /// A test may run several worlds in turn. This is the depth at which each began.
    starts: Vec<usize>,
    /// The first reason found why the tree does not hold every schedule.
    incomplete: Option<Incomplete>,
    has_bounded_polls: bool,
    /// If present, it is used in place of the tree.
    replay: Option<Replay>,
}

struct Replay {
    /// For each world that the test runs, the choices that are not 0, by depth.
    worlds: Result<Vec<BTreeMap<usize, usize>>>,
    worlds_begun: usize,
    depth: usize,
}

impl Choices {
    /// The choices that [`schedule`](Self::schedule) wrote as `text`.
    pub(crate) fn replaying(text: &str) -> Self {
        let choice = |choice: &str| {
            let (depth, chosen) = choice.trim().split_once(':')?;
            Some((depth.parse().ok()?, chosen.parse().ok()?))
        };
        let world =
            |world: &str| world.split(',').filter(|it| !it.trim().is_empty()).map(choice).collect();
        let worlds: Option<_> = text.split('/').map(world).collect();
        let problem = || invalid(format!("{text:?} is not a schedule, such as \"0:2,5:1\""));
        Self::of_replay(worlds.ok_or_else(problem))
    }

    fn of_replay(worlds: Result<Vec<BTreeMap<usize, usize>>>) -> Self {
        let choices = Self::default();
        choices.0.lock().replay = Some(Replay { worlds, worlds_begun: 0, depth: 0 });
        choices
    }

    /// The choices for a world that is starting to run.
    pub(crate) fn begin_run(&self) -> Result<Self> {
        let state = &mut *self.0.lock();
        let Some(Replay { worlds, worlds_begun, .. }) = &mut state.replay else {
            state.starts.push(state.tree.depth());
            return Ok(self.clone());
        };
        let worlds = worlds.as_ref().map_err(Clone::clone)?;
        let world = worlds[*worlds_begun % worlds.len()].clone();
        *worlds_begun += 1;
        Ok(Self::of_replay(Ok(vec![world])))
    }

    /// Reaches the next node, and returns its depth with one of `0..options`, or with none if the
    /// choice is to wait for other options.
    pub(crate) fn choose(&self, options: usize) -> (usize, Option<usize>) {
        let State { tree, replay, .. } = &mut *self.0.lock();
        let (depth, chosen) = match replay {
            Some(Replay { worlds: Ok(worlds), depth, .. }) => {
                let depth = std::mem::replace(depth, *depth + 1);
                (depth, worlds[0].get(&depth).copied().unwrap_or(0))
            }
            _ => (tree.depth(), tree.choose(options)),
        };
        (depth, Some(chosen).filter(|&chosen| chosen < options))
    }

    /// Notes that the node at `depth` could have had another option, had it waited.
    pub(crate) fn allow_waiting(&self, depth: usize) {
        self.0.lock().tree.allow_waiting(depth);
    }

    pub(crate) fn note_incomplete(&self, reason: Incomplete) {
        self.0.lock().incomplete.get_or_insert(reason);
    }

    /// Notes that a loop of polls is not being tried with every count of failures.
    pub(crate) fn note_bounded_polls(&self) {
        self.0.lock().has_bounded_polls = true;
    }

    pub(super) fn incomplete(&self) -> Option<Incomplete> {
        let state = self.0.lock();
        state.tree.has_diverged().then_some(Incomplete::Unrepeatable).or(state.incomplete)
    }

    pub(super) fn has_bounded_polls(&self) -> bool {
        self.0.lock().has_bounded_polls
    }

    /// Moves to the next path, and returns whether there is one. At most `runs_left` more will be run.
    pub(super) fn advance(&self, runs_left: usize) -> bool {
        let state = &mut *self.0.lock();
        state.starts.clear();
        state.tree.advance(runs_left)
    }

    /// The current path as text: for each world, the depth and the choice wherever that is not 0.
    pub(crate) fn schedule(&self) -> String {
        let State { tree, starts, .. } = &*self.0.lock();
        let ends = starts.iter().copied().skip(1).chain([tree.depth()]);
        let worlds = starts.iter().zip(ends).map(|(&start, end)| {
            let text = |(depth, chosen)| format!("{}:{chosen}", depth - start);
            Vec::from_iter(tree.choices(start..end).map(text)).join(",")
        });
        Vec::from_iter(worlds).join("/")
    }
}
