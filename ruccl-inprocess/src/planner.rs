//! Keeping the plans of a group lowered.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use ruccl_core::backend::Call;
use ruccl_core::{Collective, CollectiveAlgorithm, Result};
use ruccl_plan::Plan;
use ruccl_plan::program::Program;
pub(crate) use ruccl_plan::selection::Choice;
use ruccl_plan::selection::{Selector, ranks_per_node};

use crate::settings::Settings;
use crate::sync::plain::Mutex;

/// For how many shapes of group the plans are kept after the last such group has gone.
const SHAPES_KEPT: usize = 8;

/// A plan, ready to run.
#[derive(Debug)]
pub(crate) struct Compiled {
    pub(crate) program: Program,
    pub(crate) algorithm: CollectiveAlgorithm,
}

/// How a group's members lie on nodes, which is all that its plans depend on.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Nodes {
    /// Each member's node, numbered in the order in which they appear.
    of_member: Vec<usize>,
    sizes: Vec<usize>,
}

impl Nodes {
    fn new(nodes: impl Iterator<Item = usize>) -> Self {
        let (mut numbers, mut sizes) = (HashMap::new(), Vec::new());
        let number = |node| {
            let number = *numbers.entry(node).or_insert(sizes.len());
            sizes.resize(numbers.len(), 0);
            sizes[number] += 1;
            number
        };
        Self { of_member: nodes.map(number).collect(), sizes }
    }

    /// The number of members.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.of_member.len()
    }

    #[inline]
    pub(crate) fn are_apart(&self, a: usize, b: usize) -> bool {
        self.of_member[a] != self.of_member[b]
    }

    /// How many members are on other nodes than `member`.
    pub(crate) fn remote_from(&self, member: usize) -> usize {
        self.len() - self.sizes[self.of_member[member]]
    }
}

/// What the groups of one shape share.
#[derive(Debug)]
struct Shape {
    nodes: Nodes,
    /// By choice and whether it is in place.
    compiled: Mutex<HashMap<(Choice, bool), Lowered>>,
}

/// None where a strategy cannot serve the group.
type Lowered = Option<Arc<Compiled>>;

/// The plans of one group.
#[derive(Debug)]
pub(crate) struct Planner {
    pub(crate) settings: Arc<Settings>,
    shape: Arc<Shape>,
    /// The shapes of the latest groups in its world, oldest first.
    known: Arc<Mutex<VecDeque<Arc<Shape>>>>,
    ranks_per_node: Option<usize>,
    pub(crate) world_size: usize,
}

impl Planner {
    /// `members` are ranks of a world of `world_size`.
    pub(crate) fn new(settings: Arc<Settings>, members: &[usize], world_size: usize) -> Self {
        Self::sharing(Arc::default(), settings, members, world_size)
    }

    /// The planner of another group in the same world. Groups of one shape share their plans.
    pub(crate) fn for_group(&self, members: &[usize]) -> Self {
        Self::sharing(Arc::clone(&self.known), Arc::clone(&self.settings), members, self.world_size)
    }

    fn sharing(
        known: Arc<Mutex<VecDeque<Arc<Shape>>>>,
        settings: Arc<Settings>,
        members: &[usize],
        world_size: usize,
    ) -> Self {
        let nodes = Nodes::new(members.iter().map(|&rank| settings.node_of(rank)));
        let (mut shapes, ranks_per_node) = (known.lock(), ranks_per_node(&nodes.of_member));
        let same = shapes.iter().position(|it| it.nodes == nodes).and_then(|at| shapes.remove(at));
        let shape = same.unwrap_or_else(|| Arc::new(Shape { nodes, compiled: Mutex::default() }));
        if shapes.len() == SHAPES_KEPT {
            shapes.pop_front();
        }
        shapes.push_back(Arc::clone(&shape));
        drop(shapes);
        Self { settings, shape, known, ranks_per_node, world_size }
    }

    #[inline]
    pub(crate) fn nodes(&self) -> &Nodes {
        &self.shape.nodes
    }

    #[inline]
    pub(crate) fn ranks(&self) -> usize {
        self.nodes().len()
    }

    pub(crate) fn message(&self, from: usize, to: usize) -> Choice {
        Choice::Message { between_nodes: self.nodes().are_apart(from, to) }
    }

    #[inline]
    fn selector(&self) -> Selector<'_> {
        Selector {
            preferences: &self.settings.preferences,
            ranks: self.ranks(),
            ranks_per_node: self.ranks_per_node,
            is_subgroup: self.ranks() != self.world_size,
        }
    }

    /// The plan for a call that all ranks agree on, or none if it moves nothing.
    #[inline]
    pub(crate) fn choose(&self, call: &Call<'_>, sharded: bool) -> Result<Option<Choice>> {
        let lower = |choice| Ok(self.compile(choice, call.in_place)?.program.folding());
        self.selector().choose(call, sharded, &lower)
    }

    /// The plan as steps, which a built-in one is not kept as.
    pub(crate) fn plan(&self, choice: Choice) -> Result<Plan> {
        Ok(self.selector().plan(choice)?)
    }

    /// The collective, if `choice` comes to the direct algorithm, which the host runs without a plan.
    pub(crate) fn direct(&self, choice: Choice, in_place: bool) -> Result<Option<Collective>> {
        Ok(match choice {
            Choice::Direct { collective, .. } => Some(collective),
            // The sender has only an input, and the receiver only an output.
            Choice::Message { .. } => Some(Collective::Broadcast { root: 0 }),
            Choice::Ring(collective) | Choice::Hierarchical(collective) => {
                self.lower(choice, in_place)?.is_none().then_some(collective)
            }
            _ => None,
        })
    }

    /// The plan, or the direct one if its strategy cannot serve the group.
    pub(crate) fn compile(&self, choice: Choice, in_place: bool) -> Result<Arc<Compiled>> {
        let direct = || choice.fallback(false).expect("only a strategy may fail to serve");
        self.lower(choice, in_place)?.map_or_else(|| self.compile(direct(), in_place), Ok)
    }

    fn lower(&self, choice: Choice, in_place: bool) -> Result<Lowered> {
        let mut cache = self.shape.compiled.lock();
        if let Some(known) = cache.get(&(choice, in_place)) {
            return Ok(known.clone());
        }
        let lowered = self.selector().lower(choice, in_place, &self.nodes().of_member)?;
        let lowered = lowered.map(|(program, algorithm)| Arc::new(Compiled { program, algorithm }));
        cache.insert((choice, in_place), lowered.clone());
        Ok(lowered)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_share_plans_when_they_lie_on_nodes_alike() {
        let settings = Settings { ranks_per_node: Some(2), ..Settings::new() };
        let world = Planner::new(Arc::new(settings), &[0, 1, 2, 3, 4, 5], 6);
        let ring = Choice::Ring(Collective::AllReduce);
        let [first, alike, other] = [[0, 1, 2], [5, 4, 0], [0, 2, 1]]
            .map(|members| world.for_group(&members).compile(ring, true).unwrap());
        assert!(Arc::ptr_eq(&first, &alike) && !Arc::ptr_eq(&first, &other));
    }
}
