//! What the runtimes refuse to load, or carry out wrongly.

pub(super) mod merging;
mod profile;
pub(super) mod stall;

use std::collections::BTreeMap;

pub(super) use profile::Profile;

use super::header::Dialect;
use super::model::{Algo, Gpu, Kind, Step, ThreadBlock, letter};
use super::print::Escaped;
use crate::Area;

/// The most chunks in one step.
pub(super) const MAX_COUNT: usize = 71;

/// The most blocks of a gpu that send on one channel, and the most that receive.
pub(super) const MAX_BLOCKS_PER_CHANNEL: usize = 32;

/// The most elements that a parser keeps. It needs one more slot to read the closing tags into.
const MAX_ELEMENTS: usize = 4095;

/// Judges one of the steps of a block.
type StepRule = fn(&Gpu, &[Step], usize) -> Option<String>;

/// The first breach of each rule. The plan must be right, and its needless copies dropped.
pub(super) fn objections(algo: &Algo, profile: &Profile) -> Vec<String> {
    let (is_msccl, protocol) =
        (profile.dialect == Dialect::Msccl, algo.protocol.unwrap_or_default());
    let on_gpus = |rule: &dyn Fn(&Gpu) -> Option<String>| {
        let mut gpus = algo.gpus.iter().enumerate();
        gpus.find_map(|(rank, gpu)| Some(format!("gpu {rank} {}", rule(gpu)?)))
    };
    let on_steps = |rule: StepRule| {
        algo.blocks().find_map(|(rank, id, ThreadBlock { steps, .. })| {
            (0..steps.len()).find_map(|number| {
                let problem = rule(&algo.gpus[rank], steps, number)?;
                Some(format!("{} {problem}", steps[number].place(rank, id, number)))
            })
        })
    };
    let mut objections = header(algo, profile);
    objections.extend(silent_faults(algo));
    objections.extend(
        [
            on_steps(|_, steps, at| fused(&steps[at])).filter(|_| !profile.has_fused_steps),
            on_gpus(&|gpu| over(gpu.blocks.len(), "thread blocks", profile.blocks)),
            on_gpus(&|gpu| gpu.blocks.is_empty().then(|| "has no block to launch".to_owned())),
            on_gpus(&crowded_channel),
            on_gpus(&|gpu| over(elements(algo, gpu), "elements to load", MAX_ELEMENTS)),
            algo.blocks().find_map(|(rank, id, block)| {
                let problem = over(block.steps.len(), "steps", profile.steps)?;
                Some(format!("{} {problem}", ThreadBlock::name(rank, id)))
            }),
            on_steps(|_, steps, at| over(steps[at].count, "chunks", MAX_COUNT)),
            on_steps(|gpu, steps, at| offset_out_of_reach(gpu, &steps[at])),
            on_steps(|_, steps, at| dependency_out_of_reach(&steps[at])),
            on_steps(|_, steps, at| idle_nop(steps, at)),
            algo.blocks().find_map(|(rank, id, ThreadBlock { steps, .. })| {
                let (number, problem) = merging::first_fault(steps, profile, protocol)?;
                Some(format!("{} {problem}", steps[number].place(rank, id, number)))
            }),
            on_gpus(&|gpu| declared_sizes(algo, gpu)).filter(|_| is_msccl),
            stall::find(algo, profile),
        ]
        .into_iter()
        .flatten(),
    );
    objections
}

/// What makes a right plan give a wrong result, with no error, on every runtime that loads it.
pub(super) fn silent_faults(algo: &Algo) -> impl Iterator<Item = String> {
    let skipped =
        algo.gpus.iter().position(|gpu| !gpu.copies.is_empty()).map(|rank| {
            format!("gpu {rank} needs its <copy> elements, which today's runtimes skip")
        });
    let partial = (algo.counts_one_share() == Some(false)).then(|| {
        format!(
            "nchunksperloop counts the larger buffer, but for a gather or scatter rccl takes it to \
             count one share, and would move 1/{} of the data",
            algo.gpus.len()
        )
    });
    skipped.into_iter().chain(partial)
}

fn over(found: usize, what: &str, limit: usize) -> Option<String> {
    (found > limit).then(|| format!("has {found} {what}, and the limit is {limit}"))
}

fn header(algo: &Algo, profile: &Profile) -> Vec<String> {
    let (is_msccl, runtime) = (profile.dialect == Dialect::Msccl, profile.runtime);
    let lacking = [
        ("name", is_msccl && algo.name.is_none()),
        ("proto", algo.protocol.is_none()),
        ("nchannels", algo.channels.is_none()),
        ("nchunksperloop", algo.chunks_per_loop.is_none()),
        ("ngpus", algo.ranks.is_none()),
        ("coll", algo.coll.is_none()),
        ("inplace", algo.in_place.is_none()),
        ("outofplace", !is_msccl && algo.out_of_place.is_none()),
        ("minBytes", !is_msccl && algo.min_bytes.is_none()),
        ("maxBytes", !is_msccl && algo.max_bytes.is_none()),
    ];
    let lacking: Vec<_> = lacking.iter().filter(|it| it.1).map(|it| it.0).collect();
    let unknown = algo.coll.as_deref().filter(|coll| !profile.collectives.contains(coll));
    let problems = [
        (!lacking.is_empty()).then(|| format!("lacks {}", lacking.join(", "))),
        unknown.map(|coll| format!("has coll={coll:?}, which no call of {runtime} selects")),
        over(algo.channels.unwrap_or(0), "channels", profile.channels),
        over(algo.gpus.len(), "gpus", 1024),
        over(
            algo.name.as_deref().map_or(0, |it| Escaped(it).to_string().len()),
            "bytes in its name",
            255,
        ),
        algo.threads
            .filter(|it| is_msccl && it % 32 != 0)
            .map(|it| format!("has nthreads {it}, no multiple of 32")),
        algo.largest_selected(profile.dialect)
            .is_none()
            .then(|| "has no size between minBytes and maxBytes".to_owned()),
        (is_msccl && algo.has_impossible_scratch()).then(|| {
            format!("has so high a maxBytes that {runtime} cannot allocate the scratch for it")
        }),
    ];
    let problems = problems.into_iter().flatten().map(|problem| format!("<algo> {problem}"));
    problems.chain(algo.oddities.iter().map(|it| format!("its parser cannot read {it}"))).collect()
}

/// A runtime keeps the blocks and steps of its own gpu only.
fn elements(algo: &Algo, gpu: &Gpu) -> usize {
    1 + algo.gpus.len() + gpu.blocks.iter().map(|block| 1 + block.steps.len()).sum::<usize>()
}

fn fused(step: &Step) -> Option<String> {
    let problem = "makes every call fail, as do all rcs, rrs, rrc and rrcs steps";
    step.kind.is_fused().then(|| problem.to_owned())
}

fn crowded_channel(gpu: &Gpu) -> Option<String> {
    let mut per_channel = BTreeMap::new();
    for block in &gpu.blocks {
        for (role, peer) in [("sending", block.send), ("receiving", block.recv)] {
            *per_channel.entry((block.channel, role)).or_default() += usize::from(peer.is_some());
        }
    }
    per_channel.into_iter().find_map(|((channel, role), blocks)| {
        over(blocks, &format!("{role} blocks on channel {channel}"), MAX_BLOCKS_PER_CHANNEL)
    })
}

fn offset_out_of_reach(gpu: &Gpu, step: &Step) -> Option<String> {
    step.reads().chain(step.writes()).find_map(|slot| {
        let (buffer, declared) = (letter(slot.area), gpu.chunks(slot.area));
        let reason = if i16::try_from(slot.offset).is_err() {
            "offsets are held in 16 signed bits".to_owned()
        } else if slot.offset as usize >= declared && step.kind != Kind::ReceiveReduceCopy {
            format!("{buffer}_chunks is {declared}")
        } else {
            return None;
        };
        Some(format!("uses {buffer}[{}], but {reason}", slot.offset))
    })
}

fn dependency_out_of_reach(step: &Step) -> Option<String> {
    let (block, _) = step.dependency.filter(|&(block, _)| i8::try_from(block).is_err())?;
    Some(format!("depends on tb {block}, but depid is held in a signed byte"))
}

/// The runtimes fold a run of nops into the dependencies of the step that ends it.
fn idle_nop(steps: &[Step], at: usize) -> Option<String> {
    let is_nop = |at: usize| steps[at].kind == Kind::Nop;
    let needs_one = is_nop(at) || at.checked_sub(1).is_some_and(is_nop);
    (needs_one && steps[at].dependency.is_none())
        .then(|| "has no dependency, which every nop and the step after it must have".to_owned())
}

/// MSCCL insists that each buffer that is declared at all has the size that `coll` implies.
fn declared_sizes(algo: &Algo, gpu: &Gpu) -> Option<String> {
    let (larger, coll) = (algo.chunks_per_loop?, algo.coll.as_deref()?);
    [(Area::Input, "allgather"), (Area::Output, "reduce_scatter")].into_iter().find_map(
        |(area, small_in)| {
            let expected = if coll == small_in { larger / algo.gpus.len() } else { larger };
            let declared = gpu.chunks(area);
            (declared != 0 && declared != expected).then(|| {
                format!(
                    "has {}_chunks {declared}, and the loader requires {expected} for coll={coll:?}",
                    letter(area)
                )
            })
        },
    )
}
