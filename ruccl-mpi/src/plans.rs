//! Choosing the plan for a call, as threads do, and keeping this rank's part of it.

use std::hash::{Hash, Hasher};
use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use ruccl_core::backend::Call;
use ruccl_core::{Collective, Result};
use ruccl_plan::selection::{Choice, Preferences, Selector, ranks_per_node};
use ruccl_plan::{Part, Plan, Strategy};

use crate::process::Process;
use crate::progress::lock;

/// From this many bytes on, the other ranks help the root to broadcast.
const RELAY_FROM: usize = 64 << 10;

/// The plans of one group.
pub(crate) struct Plans {
    preferences: Arc<Preferences>,
    rank: usize,
    /// For each member, a number that it shares with those on its machine.
    pub(crate) nodes: Vec<usize>,
    ranks_per_node: Option<usize>,
    is_subgroup: bool,
    parts: Mutex<HashMap<Choice, Arc<Part>>>,
}

impl Plans {
    pub(crate) fn new(process: &Process, rank: usize, members: &[usize]) -> Self {
        let nodes = Vec::from_iter(members.iter().map(|&member| process.nodes[member]));
        Self {
            preferences: Arc::clone(&process.preferences),
            rank,
            ranks_per_node: ranks_per_node(&nodes),
            is_subgroup: nodes.len() != process.nodes.len(),
            nodes,
            parts: Mutex::default(),
        }
    }

    #[inline]
    fn selector(&self) -> Selector<'_> {
        let Self { ref preferences, ranks_per_node, is_subgroup, .. } = *self;
        Selector { preferences, ranks: self.nodes.len(), ranks_per_node, is_subgroup }
    }

    /// The part for a call that has no refusal, or none if it moves nothing.
    #[inline]
    pub(crate) fn choose(&self, call: &Call<'_>) -> Result<Option<Arc<Part>>> {
        let folding = |choice| Ok(self.part(choice)?.folding());
        self.selector().choose(call, true, &folding)?.map(|choice| self.part(choice)).transpose()
    }

    /// Whether a call that is in place can get another plan than one that is not.
    #[inline]
    pub(crate) fn depend_on_placement(&self) -> bool {
        self.preferences.strategy == Strategy::Auto && !self.preferences.registry.plans().is_empty()
    }

    /// What runs in place of a direct plan that would have the root send a long buffer many times.
    pub(crate) fn relay(&self, call: &Call<'_>) -> Result<Option<Arc<Part>>> {
        let Some(Collective::Broadcast { root }) = call.form.collective() else { return Ok(None) };
        let pays = call.len * call.element.size() >= RELAY_FROM && self.nodes.len() > 2;
        let is_free_to = self.preferences.strategy != Strategy::Direct;
        (pays && is_free_to).then(|| self.part(Choice::RelayedBroadcast(root))).transpose()
    }

    #[inline]
    fn part(&self, choice: Choice) -> Result<Arc<Part>> {
        let mut parts = lock(&self.parts);
        if let Some(part) = parts.get(&choice) {
            return Ok(Arc::clone(part));
        }
        let part = Arc::new(self.selector().part(choice, self.rank, &self.nodes)?);
        Ok(Arc::clone(parts.entry(choice).or_insert(part)))
    }
}

/// Hashes all that decides which messages a call sends.
pub(crate) struct Contents<'a>(pub(crate) &'a Preferences);

impl Hash for Contents<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let Preferences { strategy, plans, registry } = self.0;
        (strategy, plans.len()).hash(state);
        for plan in plans.iter().chain(registry.plans()).map(Plan::schedule) {
            (format!("{:?}", plan.spec), plan.chunks_per_share, plan.scratch_chunks).hash(state);
            for (step, transfers) in plan.steps.iter().enumerate() {
                for it in transfers {
                    (step, it.rank, it.count, &it.sources, &it.destinations).hash(state);
                }
            }
        }
    }
}
