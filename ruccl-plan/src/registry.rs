//! A set of plans, from which the best for a call is chosen.

use ruccl_core::Collective;

use crate::{Goal, Plan, PlanError, Quoted};

/// The properties of a call that a [`Registry`] matches plans against.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Query {
    /// The operation.
    pub collective: Collective,
    /// The size of the group.
    pub ranks: usize,
    /// The number of ranks per node, if all nodes have the same size.
    pub ranks_per_node: Option<usize>,
    /// Whether the input and output are the same memory.
    pub in_place: bool,
    /// The bytes in a rank's input or output, whichever is larger.
    pub bytes: u64,
}

impl Query {
    /// An out-of-place call within one node.
    pub fn new(collective: Collective, ranks: usize, bytes: u64) -> Self {
        Self { collective, ranks, ranks_per_node: Some(ranks), in_place: false, bytes }
    }
}

/// A set of uniquely named plans, from which the best one for a call is selected.
///
/// Calls with uneven shares, such as `all_to_all_v`, do not use a registry.
///
/// ```
/// use ruccl_plan::{Collective, Query, Registry, algorithms};
///
/// let mut registry = Registry::new();
/// registry.insert(algorithms::ring(Collective::AllReduce, 4)?);
/// assert!(registry.best(&Query::new(Collective::AllReduce, 4, 1024)).is_some());
/// assert!(registry.best(&Query::new(Collective::AllReduce, 5, 1024)).is_none());
/// # Ok::<(), ruccl_plan::PlanError>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Registry {
    plans: Vec<Plan>,
}

impl Registry {
    /// A registry with no plans.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds `plan`. If a plan of the same name was present, it is replaced and returned.
    pub fn insert(&mut self, plan: Plan) -> Option<Plan> {
        match self.position(&plan.spec().name) {
            Ok(index) => Some(std::mem::replace(&mut self.plans[index], plan)),
            Err(index) => {
                self.plans.insert(index, plan);
                None
            }
        }
    }

    /// The plans, ordered by name.
    pub fn plans(&self) -> &[Plan] {
        &self.plans
    }

    /// The plan called `name`.
    pub fn get(&self, name: &str) -> Result<&Plan, PlanError> {
        self.position(name).map(|index| &self.plans[index]).map_err(|_| {
            let names: Vec<_> = self.plans.iter().map(|plan| Quoted(&plan.spec().name)).collect();
            PlanError::Invalid(format!(
                "there is no plan called {}; there are {names:?}",
                Quoted(name)
            ))
        })
    }

    /// Returns the most specific plan that matches the call.
    ///
    /// The collective, rank count and message size must match, and so must the node size if the
    /// plan states one. An in-place plan matches only an in-place call.
    ///
    /// Among the matches, the order of preference is:
    ///
    /// 1. a plan that states a node size;
    /// 2. an in-place plan;
    /// 3. the plan with the narrowest range of message sizes;
    /// 4. the first plan by name.
    pub fn best(&self, query: &Query) -> Option<&Plan> {
        let fits = |plan: &&Plan| {
            let spec = plan.spec();
            spec.goal == Goal::Standard(query.collective)
                && spec.ranks == query.ranks
                && spec.ranks_per_node.is_none_or(|size| Some(size) == query.ranks_per_node)
                && (query.in_place || !spec.in_place)
                && spec.bytes.contains(&query.bytes)
        };
        self.plans.iter().filter(fits).min_by_key(|plan| {
            let spec = plan.spec();
            let width = spec.bytes.end() - spec.bytes.start();
            (spec.ranks_per_node.is_none(), !spec.in_place, width)
        })
    }

    fn position(&self, name: &str) -> Result<usize, usize> {
        self.plans.binary_search_by(|plan| plan.spec().name.as_str().cmp(name))
    }
}

impl FromIterator<Plan> for Registry {
    fn from_iter<I: IntoIterator<Item = Plan>>(plans: I) -> Self {
        let mut registry = Self::new();
        for plan in plans {
            registry.insert(plan);
        }
        registry
    }
}
