//! From a plan to an [`Algo`].
//!
//! Transfers become sends, receives and local steps in one global order (`lower`), on connections
//! (`channels`). Connections are paired into thread blocks, and a receive is fused with the send
//! that forwards it (`blocks`). Last come the dependencies between blocks (`dependencies`).

mod blocks;
mod channels;
mod dependencies;
mod lower;

use super::import::UNLIMITED_BYTES;
use super::model::{Algo, Extras, Gpu};
use super::runtime::Limits;
use super::stall;
use crate::formats::{Result, Runtime};
use crate::layout::Layout;
use crate::{Area, Goal, Plan};

/// Without a `runtime`, the file follows MSCCL where the two differ and carries what both need.
pub(super) fn export(plan: &Plan, runtime: Option<Runtime>) -> Result<Algo> {
    let most_steps = Limits::of(runtime.unwrap_or(Runtime::Msccl)).steps;
    let mut algo = header(plan, runtime);
    // How many nops a block needs is known only at the end. If it overflows, spread the work wider.
    for share in [2, 4, 8] {
        fill(&mut algo, plan, most_steps / share)?;
        if algo.blocks().all(|(.., block)| block.steps.len() <= most_steps) {
            break;
        }
    }
    let channels = algo.blocks().map(|(.., block)| (block.channel as usize).saturating_add(1));
    algo.channels = Some(channels.max().unwrap_or(1));
    Ok(algo)
}

/// Makes the gpus, with at most `load` messages on a connection.
fn fill(algo: &mut Algo, plan: &Plan, load: usize) -> Result<()> {
    let lowered = lower::lower(plan, load);
    let layout =
        Layout::new(plan.spec(), plan.schedule().chunks_per_share, lowered.scratch_chunks)?;
    let gpu = |blocks| Gpu {
        input_chunks: layout.len(Area::Input),
        output_chunks: layout.len(Area::Output),
        scratch_chunks: lowered.scratch_chunks,
        copies: Vec::new(),
        blocks,
    };
    // A block that both sends and receives is fastest, but can stall in a short FIFO if its messages
    // are long. Blocks with one connection each never do.
    for longest_shared in [usize::MAX, 1, 0] {
        let placement = blocks::place(&lowered, &layout, longest_shared, load);
        algo.gpus = dependencies::add(placement, &layout).into_iter().map(gpu).collect();
        if stall::find(algo).is_none() {
            break;
        }
    }
    Ok(())
}

fn header(plan: &Plan, runtime: Option<Runtime>) -> Algo {
    let (spec, layout) = (plan.spec(), plan.layout());
    let collective = match spec.goal {
        Goal::Standard(collective) => Some(collective),
        Goal::Custom(_) => None,
    };
    let coll = collective.and_then(|it| Limits::of(runtime.unwrap_or(Runtime::Msccl)).name_of(it));
    let only_msccl = runtime == Some(Runtime::Msccl);
    let max_bytes = spec.bytes.end().saturating_add(only_msccl.into());
    Algo {
        name: spec.name.clone(),
        protocol: Some(spec.protocol),
        chunks_per_loop: Some(layout.len(Area::Input).max(layout.len(Area::Output))),
        ranks: Some(spec.ranks),
        coll: Some(coll.unwrap_or("custom").to_owned()),
        in_place: Some(spec.in_place),
        out_of_place: (!only_msccl).then_some(!spec.in_place),
        min_bytes: Some(UNLIMITED_BYTES.min(*spec.bytes.start())),
        max_bytes: Some(max_bytes.clamp(1, UNLIMITED_BYTES)),
        extras: Extras {
            collective: collective.filter(|_| coll.is_none()),
            root: collective.and_then(|it| it.root()),
            ranks_per_node: spec.ranks_per_node,
            instances: Some(spec.instances).filter(|&instances| instances > 1),
        },
        ..Algo::default()
    }
}

/// Warnings about what the file cannot say.
pub(super) fn losses(plan: &Plan, algo: &Algo) -> Vec<String> {
    let spec = plan.spec();
    let has_own_result = matches!(spec.goal, Goal::Custom(_)) && spec.goal.has_result();
    let losses = [
        has_own_result.then(|| format!("XML cannot state the result of {}", spec.goal)),
        algo.extras
            .root
            .map(|root| format!("the runtimes do not know that it is only for root {root}")),
        (!spec.tags.is_empty()).then(|| "XML has no place for the plan's tags".to_owned()),
    ];
    losses.into_iter().flatten().collect()
}
