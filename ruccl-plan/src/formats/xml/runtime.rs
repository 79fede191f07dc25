//! What MSCCL and RCCL refuse to load, or carry out wrongly.

use std::collections::BTreeMap;

use ruccl_core::Collective;

use super::model::{Algo, Gpu, Kind, Step, ThreadBlock, letter};
use crate::Area;
use crate::formats::Runtime;

/// The most chunks in one step.
pub(super) const MAX_COUNT: usize = 71;

/// The most blocks of a gpu that send on one channel, and the most that receive.
pub(super) const MAX_BLOCKS_PER_CHANNEL: usize = 32;

/// The limits that differ between the runtimes.
pub(super) struct Limits {
    pub(super) steps: usize,
    blocks: usize,
    channels: usize,
    collectives: &'static [&'static str],
}

impl Limits {
    pub(super) fn of(runtime: Runtime) -> Self {
        match runtime {
            Runtime::Msccl => Self {
                steps: 256,
                blocks: 216,
                channels: 32,
                collectives: &[
                    "allreduce",
                    "allgather",
                    "reduce_scatter",
                    "alltoall",
                    "broadcast",
                    "reduce",
                    "custom",
                ],
            },
            Runtime::Rccl => Self {
                steps: 64,
                blocks: 64,
                // It depends on how RCCL was built.
                channels: usize::MAX,
                collectives: &[
                    "allreduce",
                    "allgather",
                    "reducescatter",
                    "alltoall",
                    "broadcast",
                    "reduce",
                    "gather",
                    "scatter",
                    "send",
                    "recv",
                    "alltoallv",
                ],
            },
        }
    }

    /// This runtime's name for `collective`, if it has one.
    pub(super) fn name_of(&self, collective: Collective) -> Option<&'static str> {
        let called = crate::formats::purpose::collective_called;
        self.collectives.iter().copied().find(|name| called(name) == Some(collective.with_root(0)))
    }
}

/// Judges one of the steps of a block.
type StepRule = fn(&Gpu, &[Step], usize) -> Option<String>;

/// The first breach of each rule.
pub(super) fn objections(algo: &Algo, runtime: Runtime) -> Vec<String> {
    let limits = Limits::of(runtime);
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
    let mut objections = header(algo, runtime, &limits);
    objections.extend(
        [
            on_gpus(&|gpu| over(gpu.blocks.len(), "thread blocks", limits.blocks)),
            on_gpus(&crowded_channel),
            on_gpus(&|gpu| over(elements(gpu) + algo.gpus.len() + 1, "elements to load", 4096)),
            algo.blocks().find_map(|(rank, id, block)| {
                let problem = over(block.steps.len(), "steps", limits.steps)?;
                Some(format!("{} {problem}", ThreadBlock::name(rank, id)))
            }),
            on_steps(|_, steps, at| over(steps[at].count, "chunks", MAX_COUNT)),
            on_steps(|gpu, steps, at| offset_out_of_reach(gpu, &steps[at])),
            on_steps(|_, steps, at| dependency_out_of_reach(&steps[at])),
            on_steps(|_, steps, at| idle_nop(steps, at)),
            on_steps(|_, steps, at| wrongly_merged(steps, at)),
            on_gpus(&|gpu| declared_sizes(algo, gpu)).filter(|_| runtime == Runtime::Msccl),
        ]
        .into_iter()
        .flatten(),
    );
    objections
}

fn over(found: usize, what: &str, limit: usize) -> Option<String> {
    (found > limit).then(|| format!("has {found} {what}, and the limit is {limit}"))
}

fn header(algo: &Algo, runtime: Runtime, limits: &Limits) -> Vec<String> {
    let is_rccl = runtime == Runtime::Rccl;
    let lacking = [
        ("proto", algo.protocol.is_none()),
        ("nchannels", algo.channels.is_none()),
        ("nchunksperloop", algo.chunks_per_loop.is_none()),
        ("ngpus", algo.ranks.is_none()),
        ("coll", algo.coll.is_none()),
        ("inplace", algo.in_place.is_none()),
        ("outofplace", is_rccl && algo.out_of_place.is_none()),
        ("minBytes", is_rccl && algo.min_bytes.is_none()),
        ("maxBytes", is_rccl && algo.max_bytes.is_none()),
    ];
    let lacking: Vec<_> = lacking.iter().filter(|it| it.1).map(|it| it.0).collect();
    let unknown = algo.coll.as_deref().filter(|coll| !limits.collectives.contains(coll));
    let problems = [
        (!lacking.is_empty()).then(|| format!("lacks {}", lacking.join(", "))),
        unknown.map(|coll| format!("has coll={coll:?}, which {runtime} does not know")),
        over(algo.channels.unwrap_or(0), "channels", limits.channels),
        over(algo.name.len(), "bytes in its name", 255),
        algo.threads
            .filter(|it| it % 32 != 0)
            .map(|it| format!("has nthreads {it}, no multiple of 32")),
    ];
    let problems = problems.into_iter().flatten().map(|problem| format!("<algo> {problem}"));
    problems.chain(algo.oddities.iter().map(|it| format!("its parser cannot read {it}"))).collect()
}

/// A runtime keeps the blocks and steps of its own gpu only.
fn elements(gpu: &Gpu) -> usize {
    gpu.blocks.iter().map(|block| 1 + block.steps.len()).sum()
}

fn crowded_channel(gpu: &Gpu) -> Option<String> {
    let mut crowds = BTreeMap::new();
    for block in &gpu.blocks {
        for (role, peer) in [("sending", block.send), ("receiving", block.recv)] {
            *crowds.entry((block.channel, role)).or_default() += usize::from(peer.is_some());
        }
    }
    crowds.into_iter().find_map(|((channel, role), blocks)| {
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

/// The runtimes make one pass of adjacent `re` steps, without comparing their lengths.
fn wrongly_merged(steps: &[Step], at: usize) -> Option<String> {
    let (before, step) = (steps[at.checked_sub(1)?], steps[at]);
    let shape = |step: Step| (step.kind, step.destination, step.source.area);
    let is_merged =
        step.kind == Kind::Reduce && step.dependency.is_none() && shape(before) == shape(step);
    (is_merged && before.count != step.count)
        .then(|| "would be merged with the step before, although their cnt differs".to_owned())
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
                    "has {}_chunks {declared}, and the loader requires {expected}",
                    letter(area)
                )
            })
        },
    )
}
