//! The built-in algorithms.
//!
//! Each function documents its cost. `N` is the number of ranks, `M` the number of nodes, `G` the
//! ranks per node, and `L` the bytes in a rank's input. *Steps* counts the steps that move data
//! between ranks. *Bytes* is the total moved between ranks.
//!
//! A plan that would exceed the [`limits`](crate::limits) fails with [`PlanError::TooLarge`] before
//! it is built.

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
