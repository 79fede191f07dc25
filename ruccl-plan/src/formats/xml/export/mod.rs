//! From a plan to an [`Algo`].
//!
//! Transfers become sends, receives and local steps in one global order (`lower`), on connections
//! (`channels`). Connections are paired into thread blocks, and a receive is fused with the send
//! that forwards it (`blocks`). Last come the dependencies between blocks (`steps`).

mod blocks;
mod channels;
mod lower;
mod steps;

use super::header::Dialect;
use super::import;
use super::model::{Algo, Gpu, ThreadBlock};
use super::runtime::{self, Profile, merging, stall};
use crate::formats::{Result, purpose};
use crate::layout::Layout;
use crate::{Area, Plan};

/// The file that `plan` was read from, with its own header or a new one, if `target` can run that.
/// Without a `target`, any runtime will do.
pub(super) fn keep(mut original: Algo, plan: &Plan, target: Option<&Profile>) -> Option<Algo> {
    let can_run = |algo: &Algo| {
        let mut profiles = target.map_or(Profile::ALL, std::slice::from_ref).iter();
        let is_same = |again: Plan| again.spec().goal == plan.spec().goal;
        profiles.any(|profile| runtime::objections(algo, profile).is_empty())
            && import::import(algo, None).is_ok_and(is_same)
    };
    import::drop_needless_copies(&mut original, plan);
    original.oddities.clear();
    original.describe(plan);
    if can_run(&original) {
        return Some(original);
    }
    let mut algo = Algo { gpus: original.gpus, ..Algo::header_for(plan, target) };
    finish_header(&mut algo, target);
    can_run(&algo).then_some(algo)
}

/// New thread blocks for `plan`, within the limits of `target` if a way is found.
pub(super) fn export(plan: &Plan, target: Option<&Profile>) -> Result<Algo> {
    purpose::check_message_count(plan)?;
    let profile = target.unwrap_or(&Profile::MSCCL);
    let steps_fit = |algo: &Algo| algo.blocks().all(|(.., it)| it.steps.len() <= profile.steps);
    let blocks_fit = |algo: &Algo| algo.gpus.iter().all(|it| it.blocks.len() <= profile.blocks);
    // How many steps a block needs is known only at the end. If it overflows, spread the work wider.
    let mut load = profile.steps / 2;
    let mut algo = with_load(plan, target, load)?;
    while !steps_fit(&algo) && load > profile.steps / 8 {
        load /= 2;
        algo = with_load(plan, target, load)?;
    }
    if !blocks_fit(&algo) && load == profile.steps / 2 {
        let dense = with_load(plan, target, profile.steps)?;
        if steps_fit(&dense) {
            return Ok(dense);
        }
    }
    Ok(algo)
}

/// The file with at most `load` messages on a connection, and `load` steps in a local block.
fn with_load(plan: &Plan, target: Option<&Profile>, load: usize) -> Result<Algo> {
    let profile = target.unwrap_or(&Profile::MSCCL);
    let lowered = lower::lower(plan, load, profile.has_fused_steps);
    let layout =
        Layout::new(plan.spec(), plan.schedule().chunks_per_share, lowered.scratch_chunks)?;
    let mut algo = Algo::header_for(plan, target);
    // MSCCL's custom collective has two buffers of one size, which overlap wholly or not at all.
    let is_widened = algo.extras.collective.is_some() && !plan.spec().in_place;
    let larger = layout.len(Area::Input).max(layout.len(Area::Output));
    let declared = |area| if is_widened { larger } else { layout.len(area) };
    let gpu = |mut blocks: Vec<ThreadBlock>| {
        // A kernel cannot be launched with no block.
        blocks.resize_with(blocks.len().max(1), ThreadBlock::default);
        for block in &mut blocks {
            merging::cut_passes(&mut block.steps, profile, plan.spec().protocol);
        }
        Gpu {
            input_chunks: declared(Area::Input),
            output_chunks: declared(Area::Output),
            scratch_chunks: lowered.scratch_chunks,
            copies: Vec::new(),
            blocks,
        }
    };
    // A block that both sends and receives is fastest, but can stall in a short FIFO if its messages
    // are long. Blocks with one connection each never do.
    for longest_shared in [usize::MAX, 1, 0] {
        let placement = blocks::place(&lowered, &layout, longest_shared, load);
        algo.gpus = steps::fill_blocks(placement, &layout).into_iter().map(gpu).collect();
        // RCCL has the smallest pieces, so what cannot stall there cannot stall anywhere.
        if stall::find(&algo, &Profile::RCCL).is_none() {
            break;
        }
    }
    finish_header(&mut algo, target);
    Ok(algo)
}

/// Sets the attributes that depend on the gpus.
fn finish_header(algo: &mut Algo, target: Option<&Profile>) {
    let channels = algo.blocks().map(|(.., block)| (block.channel as usize).saturating_add(1));
    algo.channels = Some(channels.max().unwrap_or(1));
    if target.is_some_and(|it| it.dialect == Dialect::Msccl) && algo.has_impossible_scratch() {
        algo.use_default_max_bytes();
    }
}
