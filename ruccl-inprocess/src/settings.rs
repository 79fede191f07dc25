//! What both interfaces can be told.

use ruccl_core::{Error, ErrorKind, Result};
use ruccl_plan::selection::Preferences;

use crate::machine::Machine;

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) preferences: Preferences,
    pub(crate) ranks_per_node: Option<usize>,
    pub(crate) window_bytes: Option<usize>,
    pub(crate) machine: Machine,
}

impl Settings {
    pub(crate) fn new() -> Self {
        Self {
            preferences: Preferences::default(),
            ranks_per_node: None,
            window_bytes: None,
            machine: Machine::detect(),
        }
    }

    /// Checks the settings against a world of `ranks`, which may have up to `limit`.
    pub(crate) fn check(&self, ranks: usize, limit: usize) -> Result<()> {
        check_size(ranks, limit)?;
        if let Some(size) = self.ranks_per_node.filter(|&size| !ranks.is_multiple_of(size)) {
            return Err(invalid(format!("{ranks} ranks do not divide into nodes of {size}")));
        }
        if self.window_bytes == Some(0) {
            return Err(invalid("a window of 0 bytes holds nothing".to_owned()));
        }
        Ok(())
    }

    /// Whether ranks should share out work that reads and writes `bytes`. Less is done before a second
    /// core has heard of it.
    #[inline]
    pub(crate) fn is_worth_sharing(&self, bytes: usize) -> bool {
        self.window_bytes.is_some() || bytes > 2 * self.machine.l1
    }

    /// Whether a call on buffers of so many `bytes` in all gains more by a leader's finer items, which even
    /// out cores of unequal speed, than it loses by waiting for one.
    pub(crate) fn is_worth_a_leader(&self, bytes: usize) -> bool {
        bytes > 2 * self.machine.l2
    }

    /// Whether to wake a thread for work that reads and writes `bytes`. Less is done before that has woken.
    #[inline]
    pub(crate) fn is_worth_a_thread(&self, bytes: usize) -> bool {
        self.window_bytes.is_some() || bytes > self.machine.l2
    }

    /// The node of a rank of the world.
    pub(crate) fn node_of(&self, rank: usize) -> usize {
        self.ranks_per_node.and_then(|size| rank.checked_div(size)).unwrap_or(0)
    }
}

pub(crate) fn check_size(ranks: usize, limit: usize) -> Result<()> {
    match ranks {
        0 => Err(invalid("a world needs at least one rank, and this has 0".to_owned())),
        _ if ranks <= limit => Ok(()),
        _ => Err(Error::new(
            ErrorKind::TooLarge,
            format!("a world has at most {limit} ranks, and this has {ranks}"),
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
            self.configure(|settings| settings.preferences.strategy = strategy)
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
            self.configure(|settings| settings.preferences.plans.push(plan))
        }

        /// Gives [`Strategy::Auto`](crate::Strategy) plans to choose from.
        #[must_use]
        pub fn with_registry(self, registry: $crate::Registry) -> Self {
            self.configure(|settings| settings.preferences.registry = registry.into())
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
