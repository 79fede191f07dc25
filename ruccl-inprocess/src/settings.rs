//! What both interfaces can be told.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use ruccl_core::{Error, ErrorKind, MAX_RANKS, Result};
use ruccl_plan::{Plan, Registry};

use crate::machine::Machine;

/// The family of algorithms that calls use. It prints and parses as its name in lower case.
///
/// Where a strategy cannot serve a call, the direct algorithm does, and the call's statistics say
/// so: for scans, integer means, complex products, reductions of 8-bit floats, groups whose nodes
/// differ in size, and plans beyond the [limits](ruccl_plan::limits).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Strategy {
    /// The best match in the registry, if one was given, and otherwise direct.
    #[default]
    Auto,
    /// One step, folding in rank order, with `f16` and `bf16` rounded once. The bits of its result
    /// depend on nothing but the inputs.
    Direct,
    /// Each rank sends only to the next; see [`ring`](ruccl_plan::algorithms::ring).
    Ring,
    /// Inside nodes and across them; see [`hierarchical`](ruccl_plan::algorithms::hierarchical).
    Hierarchical,
}

impl Strategy {
    /// Every strategy.
    pub const ALL: &[Self] = &[Self::Auto, Self::Direct, Self::Ring, Self::Hierarchical];
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Strategy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|strategy| strategy.to_string() == text).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(Self::to_string).collect();
            invalid(format!("unknown strategy {text:?}; choose from {}", names.join(", ")))
        })
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) strategy: Strategy,
    pub(crate) ranks_per_node: Option<usize>,
    /// Plans that must run when their collective is called. Later ones win.
    pub(crate) plans: Vec<Plan>,
    pub(crate) registry: Arc<Registry>,
    pub(crate) window_bytes: Option<usize>,
    pub(crate) machine: Machine,
}

impl Settings {
    pub(crate) fn new() -> Self {
        Self {
            strategy: Strategy::default(),
            ranks_per_node: None,
            plans: Vec::new(),
            registry: Arc::default(),
            window_bytes: None,
            machine: Machine::detect(),
        }
    }

    /// Checks the settings against a world of `ranks`.
    pub(crate) fn check(&self, ranks: usize) -> Result<()> {
        check_size(ranks)?;
        if let Some(size) = self.ranks_per_node.filter(|&size| !ranks.is_multiple_of(size)) {
            return Err(invalid(format!("{ranks} ranks do not divide into nodes of {size}")));
        }
        if self.window_bytes == Some(0) {
            return Err(invalid("a window of 0 bytes holds nothing".to_owned()));
        }
        Ok(())
    }

    /// The node of a rank of the world.
    pub(crate) fn node_of(&self, rank: usize) -> usize {
        self.ranks_per_node.and_then(|size| rank.checked_div(size)).unwrap_or(0)
    }
}

pub(crate) fn check_size(ranks: usize) -> Result<()> {
    match ranks {
        0 => Err(invalid("a world needs at least one rank, and this has 0".to_owned())),
        1..=MAX_RANKS => Ok(()),
        _ => Err(Error::new(
            ErrorKind::TooLarge,
            format!("a world has at most {MAX_RANKS} ranks, and this has {ranks}"),
        )),
    }
}

pub(crate) fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

/// The builder methods of a type that has `fn configure(self, impl FnOnce(&mut Settings)) -> Self`.
macro_rules! setters {
    () => {
        /// Chooses the family of algorithms. The default is [`Strategy::Auto`](crate::Strategy).
        #[must_use]
        pub fn with_strategy(self, strategy: $crate::Strategy) -> Self {
            self.configure(|settings| settings.strategy = strategy)
        }

        /// Groups consecutive ranks into nodes, for the hierarchical strategy and the statistics.
        /// By default there is one node. A size that does not divide the world is an error when it
        /// is first used.
        #[must_use]
        pub fn with_ranks_per_node(self, ranks_per_node: usize) -> Self {
            self.configure(|settings| settings.ranks_per_node = Some(ranks_per_node))
        }

        /// Makes every call of this plan's collective run it, whatever the strategy, or fail. A
        /// subgroup of another size is exempt. Give one plan for each root that is used.
        ///
        /// A plan for a custom collective is called by its name, with `custom`.
        #[must_use]
        pub fn with_plan(self, plan: $crate::Plan) -> Self {
            self.configure(|settings| settings.plans.push(plan))
        }

        /// Gives [`Strategy::Auto`](crate::Strategy) plans to choose from.
        #[must_use]
        pub fn with_registry(self, registry: $crate::Registry) -> Self {
            self.configure(|settings| settings.registry = registry.into())
        }

        /// Sets how much of a chunk the CPU takes through a plan at a time, and shares out even
        /// the smallest calls. Results do not depend on it, and the default suits the caches: a
        /// tiny window is for tests, where it makes short buffers take the paths of long ones.
        #[must_use]
        pub fn with_window_bytes(self, bytes: usize) -> Self {
            self.configure(|settings| settings.window_bytes = Some(bytes))
        }
    };
}
pub(crate) use setters;
