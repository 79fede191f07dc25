//! The built-in algorithms.
//!
//! Costs are given for `N` ranks, in `M` nodes of `G`, each with an input of `L` bytes: the steps
//! in which bytes cross ranks, and the bytes that cross in all.

#[doc(hidden)]
pub mod accesses;
mod chain;
mod direct;
mod halving_doubling;
mod hierarchical;
mod relay;
mod ring;
mod tree;
mod two_step;

pub use direct::{direct, direct_in_shards};
pub use halving_doubling::halving_doubling;
pub use hierarchical::{Channels, hierarchical, hierarchical_all_reduce};
pub use ring::ring;
pub use tree::binomial_tree;
pub use two_step::two_step_all_to_all;
pub(crate) use {
    direct::write_direct, hierarchical::write_hierarchical, relay::write_relayed_broadcast,
    ring::write_ring,
};

use ruccl_core::Collective;

use crate::lanewise::Target;
use crate::layout::Layout;
use crate::limits::{MAX_ACCESSES, within};
use crate::{PlanBuilder, PlanError, Spec};

/// A builder for a plan named after its algorithm, or the reason why there can be no such plan.
fn start(
    algorithm: &str,
    collective: Collective,
    (ranks, ranks_per_node): (usize, Option<usize>),
    chunks_per_share: usize,
    accesses: impl FnOnce() -> usize,
    target: Target<'_>,
) -> Result<PlanBuilder, PlanError> {
    let mut spec = Spec::new(format!("{algorithm} {collective}"), collective, ranks);
    spec.ranks_per_node = ranks_per_node;
    // First, since the count of accesses assumes a valid number of ranks.
    Layout::new(&spec, chunks_per_share, 0)?;
    within("chunk accesses", accesses(), MAX_ACCESSES)?;
    PlanBuilder::for_target(spec, chunks_per_share, target)
}

fn unsupported(algorithm: &str, collective: Collective) -> PlanError {
    PlanError::Unsupported(format!("there is no {algorithm} algorithm for {collective}"))
}
