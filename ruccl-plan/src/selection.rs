//! Choosing the plan for a call. Only ruccl's own back ends should use this module; it may change
//! in any release.

use std::collections::HashSet;
use std::sync::Arc;

use ruccl_core::backend::{Call, Operation, Shares};
use ruccl_core::{Collective, CollectiveAlgorithm, Error, ErrorKind, ReduceOp, Result};

use crate::algorithms::{self, Channels};
use crate::lanewise::Target;
use crate::program::{Folding, Program};
use crate::{
    CustomCollective, Goal, Part, Plan, PlanBuilder, PlanError, Query, Quoted, Registry, Strategy,
};

/// The user's settings for choosing plans.
#[derive(Clone, Debug, Default)]
pub struct Preferences {
    /// The family of algorithms.
    pub strategy: Strategy,
    /// Plans that must run when their collective is called. Later ones win.
    pub plans: Vec<Plan>,
    /// What [`Strategy::Auto`] chooses from.
    pub registry: Arc<Registry>,
}

/// Which plan a call gets. Working this out takes no lock and no allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Choice {
    /// The direct algorithm.
    Direct {
        /// What it computes.
        collective: Collective,
        /// Whether to split an all-reduce among the ranks. This helps on separate devices, but not
        /// in shared memory.
        sharded: bool,
    },
    /// The ring algorithm.
    Ring(Collective),
    /// The hierarchical algorithm.
    Hierarchical(Collective),
    /// A broadcast from this root in which the other ranks pass on a chunk each.
    RelayedBroadcast(usize),
    /// An index into [`Preferences::plans`].
    Required(usize),
    /// An index into the registry.
    Registered(usize),
    /// A send and its receive.
    Message {
        /// Whether the two ranks are on different nodes.
        between_nodes: bool,
    },
}

/// The size of the nodes, if they are all alike and each holds consecutive ranks.
pub fn ranks_per_node(nodes: &[usize]) -> Option<usize> {
    let runs: Vec<&[usize]> = nodes.chunk_by(usize::eq).collect();
    let distinct: HashSet<_> = nodes.iter().collect();
    let alike = runs.len() == distinct.len() && runs.iter().all(|run| run.len() == runs[0].len());
    runs.first().map(|run| run.len()).filter(|_| alike)
}

/// A callback that returns the [`Folding`] of a user's plan, lowering the plan if necessary.
pub type Lower<'a> = &'a dyn Fn(Choice) -> Result<Folding>;

/// Chooses the plans of one group.
#[derive(Clone, Copy, Debug)]
pub struct Selector<'a> {
    /// The user's settings.
    pub preferences: &'a Preferences,
    /// The size of the group.
    pub ranks: usize,
    /// See [`ranks_per_node`].
    pub ranks_per_node: Option<usize>,
    /// Whether the group is smaller than the world.
    pub is_subgroup: bool,
}

impl Selector<'_> {
    /// Chooses the plan for a call that all ranks agree on. Returns `None` if the call needs no
    /// plan.
    #[inline]
    pub fn choose(
        &self,
        call: &Call<'_>,
        sharded: bool,
        lower: Lower<'_>,
    ) -> Result<Option<Choice>> {
        let collective = match &call.form.operation {
            Operation::Standard(collective) => *collective,
            Operation::Custom(name) => return self.named(name, call, lower).map(Some),
            _ => return Ok(None),
        };
        if !self.preferences.plans.is_empty()
            && let Some(required) = self.required(collective, call, lower)?
        {
            return Ok(Some(required));
        }
        let direct = Choice::Direct { collective, sharded };
        Ok(Some(match self.preferences.strategy {
            Strategy::Direct => direct,
            // An 8-bit float that was rounded at every step would keep few of its digits.
            _ if is_integer_mean(call) || has_own_fold(call) => direct,
            Strategy::Auto if self.preferences.registry.plans().is_empty() => direct,
            Strategy::Auto => self.registered(collective, call, lower).unwrap_or(direct),
            Strategy::Ring => Choice::Ring(collective),
            Strategy::Hierarchical => Choice::Hierarchical(collective),
        }))
    }

    fn required(
        &self,
        collective: Collective,
        call: &Call<'_>,
        lower: Lower<'_>,
    ) -> Result<Option<Choice>> {
        let plans = &self.preferences.plans;
        let applies = |plan: &Plan| {
            matches!(plan.spec().goal, Goal::Standard(its) if its.with_root(0) == collective.with_root(0))
                && (!self.is_subgroup || plan.spec().ranks == self.ranks)
        };
        let fits = |plan: &Plan| {
            plan.spec().goal == Goal::Standard(collective) && plan.spec().ranks == self.ranks
        };
        match (plans.iter().rposition(fits), plans.iter().rfind(|plan| applies(plan))) {
            (Some(index), _) => self.usable(Choice::Required(index), call, lower).map(Some),
            (None, Some(plan)) => Err(self.misfit(plan, &Goal::Standard(collective))),
            (None, None) => Ok(None),
        }
    }

    fn named(&self, name: &str, call: &Call<'_>, lower: Lower<'_>) -> Result<Choice> {
        let (required, registered) = (&self.preferences.plans, self.preferences.registry.plans());
        let is_named = |plan: &Plan| plan.spec().name == name;
        let (choice, plan) = if let Some(index) = required.iter().rposition(is_named) {
            (Choice::Required(index), &required[index])
        } else if let Some(index) = registered.iter().position(is_named) {
            (Choice::Registered(index), &registered[index])
        } else {
            let names: Vec<_> =
                required.iter().chain(registered).map(|p| Quoted(&p.spec().name)).collect();
            let problem = format!("there is no plan called {}; there are {names:?}", Quoted(name));
            return Err(Error::new(ErrorKind::Plan, problem));
        };
        if plan.spec().ranks != self.ranks {
            return Err(self.misfit(plan, &plan.spec().goal));
        }
        self.usable(choice, call, lower)
    }

    fn registered(
        &self,
        collective: Collective,
        call: &Call<'_>,
        lower: Lower<'_>,
    ) -> Option<Choice> {
        if call.form.shares != Shares::Even {
            return None;
        }
        let (root, ranks) = (collective.root().unwrap_or(0), self.ranks);
        let shares =
            collective.input_shares(root, ranks).max(collective.output_shares(root, ranks));
        let bytes = ((call.len * call.element.size()) as u64).saturating_mul(shares as u64);
        let mut query = Query::new(collective, ranks, bytes);
        (query.ranks_per_node, query.in_place) = (self.ranks_per_node, call.in_place);
        let registry = &self.preferences.registry;
        let best = registry.best(&query)?;
        let index = registry.plans().iter().position(|plan| std::ptr::eq(plan, best))?;
        self.usable(Choice::Registered(index), call, lower).ok()
    }

    /// Checks that one of the caller's plans can apply the call's operator.
    fn usable(&self, choice: Choice, call: &Call<'_>, lower: Lower<'_>) -> Result<Choice> {
        if call.form.op != Some(ReduceOp::Mean) {
            return Ok(choice);
        }
        let (plan, folding) = (self.plan(choice)?, lower(choice)?);
        let reason = if folding.reduces && is_integer_mean(call) {
            "an integer mean needs the exact sum, which only the direct algorithm keeps"
        } else if !folding.can_average {
            "it adds one of its results into another"
        } else {
            return Ok(choice);
        };
        let (name, element) = (&plan.spec().name, call.element);
        let problem =
            format!("plan {} cannot compute the mean of {element}: {reason}", Quoted(name));
        Err(Error::new(ErrorKind::Plan, problem))
    }

    fn misfit(&self, plan: &Plan, wanted: &Goal) -> Error {
        let spec = plan.spec();
        let problem = format!(
            "plan {} is for {} on {} ranks, but the call is for {wanted} on {}",
            Quoted(&spec.name),
            spec.goal,
            spec.ranks,
            self.ranks
        );
        Error::new(ErrorKind::Plan, problem)
    }

    /// Returns the chosen plan, or the direct plan if the strategy cannot handle this group.
    pub fn plan(&self, choice: Choice) -> Result<Plan, PlanError> {
        match self.given(choice) {
            Some(plan) => Ok(plan.clone()),
            None => self.built_in_or_direct(choice, Target::Plan, &|plan, _| plan.build()),
        }
    }

    /// The plan, lowered for ranks that sit on `nodes`, unless its strategy cannot serve the group.
    pub fn lower(
        &self,
        choice: Choice,
        in_place: bool,
        nodes: &[usize],
    ) -> Result<Option<(Program, CollectiveAlgorithm)>, PlanError> {
        if let Choice::Message { between_nodes } = choice {
            let program = Program::new(&self.plan(choice)?, false, &[0, between_nodes.into()])?;
            return Ok(Some((program, CollectiveAlgorithm::Direct)));
        } else if let Some(plan) = self.given(choice) {
            let algorithm = CollectiveAlgorithm::Plan(plan.spec().name.as_str().into());
            return Ok(Some((Program::new(plan, in_place, nodes)?, algorithm)));
        }
        self.built_in(choice, Target::Program { in_place, nodes }, &|plan, algorithm| {
            Ok((plan.finish_lanes()?.into_program(), algorithm))
        })
    }

    /// The part of `rank` in the [`plan`](Self::plan), which is for a collective.
    pub fn part(&self, choice: Choice, rank: usize, nodes: &[usize]) -> Result<Part, PlanError> {
        match self.given(choice) {
            Some(plan) => Part::new(plan, rank, nodes),
            None => {
                self.built_in_or_direct(choice, Target::Part { rank, nodes }, &|plan, algorithm| {
                    plan.finish_lanes()?.into_part(algorithm)
                })
            }
        }
    }

    fn given(&self, choice: Choice) -> Option<&Plan> {
        match choice {
            Choice::Required(index) => Some(&self.preferences.plans[index]),
            Choice::Registered(index) => Some(&self.preferences.registry.plans()[index]),
            _ => None,
        }
    }

    fn built_in_or_direct<T>(
        &self,
        choice: Choice,
        target: Target<'_>,
        finish: Finish<'_, T>,
    ) -> Result<T, PlanError> {
        if let Some(finished) = self.built_in(choice, target, finish)? {
            return Ok(finished);
        }
        let direct = choice.fallback(matches!(target, Target::Part { .. }));
        self.built_in_or_direct(direct.expect("only a strategy may fail to serve"), target, finish)
    }

    /// None if its strategy cannot serve the group.
    fn built_in<T>(
        &self,
        choice: Choice,
        target: Target<'_>,
        finish: Finish<'_, T>,
    ) -> Result<Option<T>, PlanError> {
        let ranks = self.ranks;
        let (plan, algorithm) = match choice {
            Choice::Direct { collective, sharded } => {
                let shards = if sharded { ranks } else { 1 };
                let plan = algorithms::write_direct(collective, ranks, shards, target);
                (plan, CollectiveAlgorithm::Direct)
            }
            Choice::Ring(collective) => {
                (algorithms::write_ring(collective, ranks, target), CollectiveAlgorithm::Ring)
            }
            Choice::Hierarchical(collective) => {
                let Some(size) = self.ranks_per_node else { return Ok(None) };
                let nodes = ranks / size;
                let plan =
                    algorithms::write_hierarchical(collective, nodes, size, Channels::Auto, target);
                (plan, CollectiveAlgorithm::Hierarchical)
            }
            Choice::RelayedBroadcast(root) => (
                algorithms::write_relayed_broadcast(root, ranks, target),
                CollectiveAlgorithm::Direct,
            ),
            Choice::Message { .. } => (Ok(message_plan()), CollectiveAlgorithm::Direct),
            Choice::Required(_) | Choice::Registered(_) => unreachable!("it is given"),
        };
        match plan.and_then(|plan| finish(plan, algorithm)) {
            Err(PlanError::Unsupported(_) | PlanError::TooLarge { .. })
                if choice.fallback(false).is_some() =>
            {
                Ok(None)
            }
            finished => finished.map(Some),
        }
    }
}

/// Makes something of a built-in plan that has been written.
type Finish<'a, T> = &'a dyn Fn(PlanBuilder, CollectiveAlgorithm) -> Result<T, PlanError>;

impl Choice {
    /// The choice to fall back on if this choice's strategy cannot handle the group.
    pub fn fallback(self, sharded: bool) -> Option<Self> {
        match self {
            Self::Ring(collective) | Self::Hierarchical(collective) => {
                Some(Self::Direct { collective, sharded })
            }
            _ => None,
        }
    }
}

#[inline]
fn is_integer_mean(call: &Call<'_>) -> bool {
    call.form.op == Some(ReduceOp::Mean) && !ReduceOp::Mean.folded_type(call.element).is_float()
}

/// Whether the call reduces 8-bit floats, or multiplies complex numbers.
fn has_own_fold(call: &Call<'_>) -> bool {
    call.form.op.is_some_and(|op| !op.folded_type(call.element).is_basic())
}

/// A message is a collective of two, in which the second rank gets the first one's input.
fn message_plan() -> PlanBuilder {
    let goal = CustomCollective::new("send", 1, 1).with_result(1, 0, [(0, 0)]);
    let mut plan = PlanBuilder::new("send", goal, 2, 1);
    plan.copy(plan.input().chunk(0, 0), plan.output().chunk(1, 0));
    plan
}
