//! From an [`Algo`] to a verified plan.

use std::collections::HashMap;

use ruccl_core::Collective;

use super::model::{Algo, Fifo, Gpu, Kind, Slot, Step, ThreadBlock, letter};
use crate::formats::check::{Block, BlockProgram, Op, OpId, Queue};
use crate::formats::{FormatError, Result, purpose};
use crate::layout::Layout;
use crate::{Area, Chunk, Plan, Schedule};

pub(super) fn import(algo: &Algo, expected: Option<Collective>) -> Result<Plan> {
    let mut frame = frame(algo, expected.or_else(|| algo.stated_collective()))?;
    // A file that offers itself for both kinds of call must be right for both.
    if frame.spec.in_place && algo.out_of_place == Some(true) {
        prove(algo, frame.clone())?;
        frame.spec.in_place = false;
    }
    prove(algo, frame)
}

/// Removes the `<copy>` elements if `plan`, which was read from `algo`, is the same without them.
pub(super) fn drop_needless_copies(algo: &mut Algo, plan: &Plan) {
    let layout = plan.layout();
    for (rank, gpu) in algo.gpus.iter_mut().enumerate() {
        let cell = |slot: Slot| layout.cell(Chunk::new(rank, slot.area, slot.offset as usize));
        gpu.copies.retain(|copy| cell(copy.source) != cell(copy.destination));
    }
    // Steps may repeat what the other copies do. Only a stated result can show that.
    let collective = plan.spec().goal.standard();
    if collective.is_some() && algo.gpus.iter().any(|gpu| !gpu.copies.is_empty()) {
        let copies: Vec<_> =
            algo.gpus.iter_mut().map(|it| std::mem::take(&mut it.copies)).collect();
        if import(algo, collective).is_err() {
            algo.gpus.iter_mut().zip(copies).for_each(|(gpu, copies)| gpu.copies = copies);
        }
    }
}

fn prove(algo: &Algo, frame: Schedule) -> Result<Plan> {
    let aliased = frame.spec.in_place;
    let proof = Translator::new(algo, frame)?.translate()?.prove(|steps| Ok(steps.verify()?));
    proof.map_err(|error| match aliased && names_both_buffers(algo) {
        true => error.noting("the file says inplace=\"1\", so input and output are one buffer"),
        false => error,
    })
}

fn slots(gpu: &Gpu) -> impl Iterator<Item = Slot> {
    let steps = gpu.blocks.iter().flat_map(|block| &block.steps);
    steps.flat_map(|step| step.reads().chain(step.writes()))
}

fn names_both_buffers(algo: &Algo) -> bool {
    [Area::Input, Area::Output]
        .iter()
        .all(|&it| algo.gpus.iter().flat_map(slots).any(|slot| slot.area == it))
}

fn frame(algo: &Algo, collective: Option<Collective>) -> Result<Schedule> {
    let ranks = algo.gpus.len();
    if let Some(stated) = algo.ranks.filter(|&stated| stated != ranks) {
        return Err(FormatError::invalid(format!(
            "ngpus is {stated}, but {ranks} gpus are listed"
        )));
    }
    let most = |area| algo.most_chunks(area);
    // A buffer that no step names is declared empty, so the counts are the last resort.
    let chunks = match algo.chunks_in_larger_buffer().filter(|_| collective.is_some()) {
        Some(larger) => [larger; 2],
        None => [most(Area::Input), most(Area::Output)],
    };
    let name = algo.name.as_deref().unwrap_or("unnamed");
    let mut frame = purpose::frame(name, collective, ranks, chunks)?;
    frame.scratch_chunks = most(Area::Scratch);
    let spec = &mut frame.spec;
    spec.in_place = algo.in_place.unwrap_or(false);
    spec.protocol = algo.protocol.unwrap_or_default();
    spec.ranks_per_node = algo.extras.ranks_per_node;
    spec.instances = algo.extras.instances.unwrap_or(1);
    spec.bytes = algo.sizes();
    Ok(frame)
}

struct Translator<'a> {
    algo: &'a Algo,
    layout: Layout,
    program: BlockProgram,
    /// Each FIFO's queue, and the blocks that send on it and receive from it.
    fifos: HashMap<Fifo, (usize, [Option<usize>; 2])>,
}

/// The gpu that is being translated.
#[derive(Clone, Copy)]
struct GpuContext<'a> {
    rank: usize,
    gpu: &'a Gpu,
    /// The program's number for its tb 0.
    first_block: usize,
    /// The operations that come before each block's step 0.
    preamble: usize,
    /// Early files could keep their scratch after the end of the output.
    scratch_follows_output: bool,
}

impl<'a> Translator<'a> {
    fn new(algo: &'a Algo, frame: Schedule) -> Result<Self> {
        let layout = Layout::of(&frame)?;
        Ok(Self { algo, layout, program: BlockProgram::new(frame, "step"), fifos: HashMap::new() })
    }

    fn translate(mut self) -> Result<BlockProgram> {
        for (rank, gpu) in self.algo.gpus.iter().enumerate() {
            let preamble = usize::from(!gpu.copies.is_empty());
            let context = GpuContext {
                rank,
                gpu,
                first_block: self.program.blocks.len() + preamble,
                preamble,
                scratch_follows_output: self.algo.coll.is_none()
                    && slots(gpu).all(|slot| slot.area != Area::Scratch),
            };
            let mut start = Vec::new();
            if let Some(index) = gpu.copies.len().checked_sub(1) {
                let after = Some(OpId { block: self.program.blocks.len(), index });
                start.push(Op { after, ..Op::default() });
                let copies = ThreadBlock { steps: gpu.copies.clone(), ..ThreadBlock::default() };
                self.add_block(context, format!("gpu {rank} <copy>"), 0, &copies, Vec::new())?;
            }
            for (id, block) in gpu.blocks.iter().enumerate() {
                self.add_block(context, ThreadBlock::name(rank, id), id, block, start.clone())?;
            }
        }
        Ok(self.program)
    }

    fn add_block(
        &mut self,
        context: GpuContext,
        name: String,
        id: usize,
        block: &ThreadBlock,
        mut ops: Vec<Op>,
    ) -> Result<()> {
        let invalid = |place: &str, problem| FormatError::invalid(format!("{place} {problem}"));
        let queues =
            self.connect(context.rank, id, block).map_err(|problem| invalid(&name, problem))?;
        ops.reserve_exact(block.steps.len());
        for (number, step) in block.steps.iter().enumerate() {
            let label = step.label(number);
            let op = self
                .op(context, step, queues)
                .map_err(|it| invalid(&label.within(&name, "step"), it))?;
            ops.push(Op { label, ..op });
        }
        self.program.blocks.push(Block {
            rank: context.rank,
            name,
            channel: Some(block.channel),
            ops,
        });
        Ok(())
    }

    /// The queues that a block sends on and receives from.
    fn connect(
        &mut self,
        rank: usize,
        id: usize,
        block: &ThreadBlock,
    ) -> Result<[Option<usize>; 2], String> {
        let ranks = self.layout.ranks;
        if let Some(peer) =
            block.send.into_iter().chain(block.recv).find(|&it| it == rank || it >= ranks)
        {
            return Err(format!(
                "has gpu {peer} as a peer, which is not another of the {ranks} gpus"
            ));
        }
        if let Some(channels) = self.algo.channels.filter(|&it| block.channel as usize >= it) {
            return Err(format!("is on channel {}, but nchannels is {channels}", block.channel));
        }
        let mut queues = [None; 2];
        for (end, fifo) in [block.outgoing(rank), block.incoming(rank)].into_iter().enumerate() {
            let Some(fifo) = fifo else { continue };
            let (queue, owners) = self.fifos.entry(fifo).or_insert_with(|| {
                self.program.queues.push(Queue {
                    name: fifo.to_string(),
                    initial: 0,
                    carries_data: true,
                });
                (self.program.queues.len() - 1, [None; 2])
            });
            if let Some(other) = owners[end].replace(id) {
                return Err(format!("and tb {other} both use {fifo}; one block owns each end"));
            }
            queues[end] = Some(*queue);
        }
        Ok(queues)
    }

    fn op(
        &self,
        context: GpuContext,
        step: &Step,
        [outgoing, incoming]: [Option<usize>; 2],
    ) -> Result<Op, String> {
        if step.count == 0 && step.kind != Kind::Nop {
            return Err("has cnt 0".to_owned());
        }
        let queue = |used: bool, queue: Option<usize>, attribute| {
            used.then(|| queue.ok_or_else(|| format!("is in a block with {attribute}=\"-1\"")))
                .transpose()
        };
        let locate = |slot| self.locate(context, slot, step.count);
        Ok(Op {
            after: step.dependency.map(|it| dependency(context, it)).transpose()?,
            take: queue(step.kind.receives(), incoming, "recv")?,
            post: queue(step.kind.sends(), outgoing, "send")?,
            count: step.count,
            reads: step.reads().map(locate).collect::<Result<_, _>>()?,
            writes: step.writes().into_iter().map(locate).collect::<Result<_, _>>()?,
            ..Op::default()
        })
    }

    fn locate(&self, context: GpuContext, slot: Slot, count: usize) -> Result<Chunk, String> {
        let len = |area| match area {
            Area::Scratch => context.gpu.scratch_chunks,
            _ => self.layout.len(area),
        };
        let (mut area, mut index) = (slot.area, usize::try_from(slot.offset).unwrap_or(usize::MAX));
        if context.scratch_follows_output
            && area == Area::Output
            && index >= context.gpu.output_chunks
        {
            (area, index) = (Area::Scratch, index - context.gpu.output_chunks);
        }
        if index.checked_add(count).is_some_and(|end| end <= len(area)) {
            return Ok(Chunk::new(context.rank, area, index));
        }
        let (buffer, offset) = (letter(slot.area), slot.offset);
        Err(format!(
            "uses {buffer}[{offset}] with cnt {count}, but the {area} has {} chunks",
            len(area)
        ))
    }
}

fn dependency(context: GpuContext, (block, number): (usize, usize)) -> Result<OpId, String> {
    let problem = match context.gpu.blocks.get(block).and_then(|it| it.steps.get(number)) {
        None => "does not exist",
        Some(Step { kind: Kind::Nop, .. }) => "is a nop, and so never announces itself",
        Some(Step { announces: false, .. }) => "has hasdep=\"0\", and so never announces itself",
        Some(_) => {
            return Ok(OpId {
                block: context.first_block + block,
                index: context.preamble + number,
            });
        }
    };
    Err(format!("depends on tb {block} step {number}, which {problem}"))
}
