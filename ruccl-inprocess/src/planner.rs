//! Keeping the plans of a group lowered.

use std::collections::HashMap;
use std::sync::Arc;

use ruccl_core::backend::Call;
use ruccl_core::{CollectiveAlgorithm, Result};
use ruccl_plan::Plan;
use ruccl_plan::program::Program;
pub(crate) use ruccl_plan::selection::Choice;
use ruccl_plan::selection::{Selector, ranks_per_node};

use crate::settings::Settings;
use crate::sync::Mutex;

/// A plan, ready to run.
#[derive(Debug)]
pub(crate) struct Compiled {
    pub(crate) program: Program,
    pub(crate) algorithm: CollectiveAlgorithm,
}

/// The plans of one group.
#[derive(Debug)]
pub(crate) struct Planner {
    pub(crate) settings: Arc<Settings>,
    nodes: Vec<usize>,
    /// The size of the nodes, if they are all alike and each holds consecutive ranks.
    ranks_per_node: Option<usize>,
    is_subgroup: bool,
    compiled: Mutex<HashMap<(Choice, bool), Arc<Compiled>>>,
}

impl Planner {
    /// `members` are ranks of a world of `world_size`.
    pub(crate) fn new(settings: Arc<Settings>, members: &[usize], world_size: usize) -> Self {
        let nodes: Vec<usize> = members.iter().map(|&rank| settings.node_of(rank)).collect();
        Self {
            ranks_per_node: ranks_per_node(&nodes),
            is_subgroup: members.len() != world_size,
            settings,
            nodes,
            compiled: Mutex::default(),
        }
    }

    #[inline]
    pub(crate) fn ranks(&self) -> usize {
        self.nodes.len()
    }

    pub(crate) fn message(&self, from: usize, to: usize) -> Choice {
        Choice::Message { between_nodes: self.nodes[from] != self.nodes[to] }
    }

    #[inline]
    fn selector(&self) -> Selector<'_> {
        Selector {
            preferences: &self.settings.preferences,
            ranks: self.ranks(),
            ranks_per_node: self.ranks_per_node,
            is_subgroup: self.is_subgroup,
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

    pub(crate) fn compile(&self, choice: Choice, in_place: bool) -> Result<Arc<Compiled>> {
        let mut cache = self.compiled.lock();
        if let Some(compiled) = cache.get(&(choice, in_place)) {
            return Ok(Arc::clone(compiled));
        }
        let (program, algorithm) = self.selector().lower(choice, in_place, &self.nodes)?;
        let compiled = Arc::new(Compiled { program, algorithm });
        cache.insert((choice, in_place), Arc::clone(&compiled));
        Ok(compiled)
    }
}
