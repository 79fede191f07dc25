//! From a file to a program for the checker.

use std::collections::HashMap;
use std::ops::Range;

use super::model::{ChannelType, File, Operand, Operation, ThreadBlock};
use super::operations::{Effect, OperandType, Operands};
use super::scope::{ChannelEnd, RankScope, Scope};
use super::subdivision::Subdivision;
use crate::formats::check::{Barrier, Block, BlockProgram, Label, Op, Queue, Threads};
use crate::formats::{FormatError, Result};
use crate::layout::Layout;
use crate::limits::{MAX_ACCESSES, MAX_ELEMENTS, within};
use crate::{Area, Chunk, Protocol, Schedule};

const WHOLE: Range<usize> = 0..usize::MAX;

/// `frame` counts in the file's chunks, and the program in cells of `subdivision`.
pub(super) fn translate(
    file: &File,
    frame: &Schedule,
    subdivision: Subdivision,
) -> Result<BlockProgram> {
    let mut translator = Translator::new(file, frame, subdivision)?;
    for (rank, gpu) in file.gpus.iter().enumerate() {
        let misplaced =
            gpu.threadblocks.iter().enumerate().find(|(place, block)| *place != block.id);
        if gpu.id != rank {
            return Err(FormatError::invalid(format!(
                "entry {rank} of gpus has the id {}",
                gpu.id
            )));
        } else if let Some((place, ThreadBlock { id, .. })) = misplaced {
            return Err(FormatError::invalid(format!(
                "thread block {place} of gpu {rank} has the id {id}"
            )));
        }
        let rank_scope = RankScope::new(gpu);
        for block in &gpu.threadblocks {
            translator.add_block(&Scope::new(&rank_scope, block), block)?;
        }
    }
    check_packets_apart(&translator.program)?;
    Ok(translator.program)
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Counter {
    Signals(ChannelEnd),
    Semaphore { rank: usize, id: usize },
}

struct Translator<'a> {
    file: &'a File,
    /// In the file's chunks.
    layout: Layout,
    subdivision: Subdivision,
    program: BlockProgram,
    queues: HashMap<Counter, usize>,
    ports: HashMap<ChannelEnd, usize>,
    ops_made: usize,
    operands_made: usize,
}

/// One pass of one operation.
struct OperationPass<'a> {
    scope: &'a Scope<'a>,
    operation: &'a Operation,
    label: Label,
    window: Range<usize>,
}

type TypedOperand<'a> = (&'a Operand, OperandType);

impl<'a> Translator<'a> {
    fn new(file: &'a File, frame: &Schedule, subdivision: Subdivision) -> Result<Self> {
        let mut program = BlockProgram::new(frame.clone(), "op");
        program.cuts = subdivision.cuts;
        program.frame.chunks_per_share = frame.chunks_per_share.saturating_mul(subdivision.cuts);
        program.frame.scratch_chunks = frame.scratch_chunks.saturating_mul(subdivision.cuts);
        if file.operations().any(Operation::uses_packets) {
            program.first_packet = program.frame.scratch_chunks;
            program.frame.scratch_chunks = program.first_packet.saturating_mul(2);
        }
        Layout::of(&program.frame)?;
        let (queues, ports) = (HashMap::new(), HashMap::new());
        Ok(Self {
            file,
            layout: Layout::of(frame)?,
            subdivision,
            program,
            queues,
            ports,
            ops_made: 0,
            operands_made: 0,
        })
    }

    fn add_block(&mut self, scope: &Scope, block: &ThreadBlock) -> Result<()> {
        let rank = scope.rank.gpu.id;
        self.program.blocks.push(Block {
            rank,
            name: block.name(rank),
            channel: None,
            ops: Vec::new(),
        });
        for (number, outer) in block.ops.iter().enumerate() {
            let pipeline =
                outer.iter_context.filter(|it| outer.name == "pipeline" && it.unit_size > 0);
            let Some(pipeline) = pipeline else {
                self.add(OperationPass {
                    scope,
                    operation: outer,
                    label: outer.label(number, None),
                    window: WHOLE,
                })?;
                continue;
            };
            let windows = self.subdivision.windows(pipeline);
            within("operations", windows.len().saturating_mul(outer.ops.len()), MAX_ELEMENTS)?;
            for window in windows.take_while(|_| !outer.ops.is_empty()) {
                for (inner, operation) in outer.ops.iter().enumerate() {
                    let window = if operation.uses_packets() { WHOLE } else { window.clone() };
                    self.add(OperationPass {
                        scope,
                        operation,
                        label: operation.label(number, Some(inner)),
                        window,
                    })?;
                }
            }
        }
        Ok(())
    }

    fn add(&mut self, pass: OperationPass) -> Result<()> {
        let ops = self.ops(&pass);
        within("chunk accesses", self.operands_made, MAX_ACCESSES)?;
        let block = self.program.blocks.last_mut().expect("a block is added before its operations");
        let ops = ops.map_err(|problem| {
            FormatError::invalid(format!("{} {problem}", pass.label.within(&block.name, "op")))
        })?;
        self.ops_made = within("operations", self.ops_made + ops.len().max(1), MAX_ELEMENTS)?;
        let threads = |nth, op: &Op| match pass.operation.effect() {
            Some(Effect::Nop | Effect::Barrier) => Threads::Meeting,
            // Thread k looks after the operation's k-th channel or semaphore.
            _ if op.take.or(op.post).or(op.port).is_some() || op.flush => Threads::One(nth),
            _ => Threads::All,
        };
        let finish = |(nth, op)| Op { label: pass.label, threads: threads(nth, &op), ..op };
        block.ops.extend(ops.into_iter().enumerate().map(finish));
        Ok(())
    }

    fn ops(&mut self, pass: &OperationPass) -> Result<Vec<Op>, String> {
        let operation = pass.operation;
        let unknown =
            || format!("is {:?}, which is not an operation that the runtime loads", operation.name);
        if operation.uses_packets() && self.program.frame.spec.protocol == Protocol::Simple {
            return Err("uses packets, which need the protocol LL".to_owned());
        }
        match operation.effect().ok_or_else(unknown)? {
            Effect::Fold(sources, destinations) => self.fold(pass, sources, destinations),
            Effect::Pairs(source, destination) => self.pairs(pass, source, destination),
            effect @ (Effect::Signal | Effect::Wait | Effect::Flush) => {
                let channels = operation
                    .channel_ids
                    .iter()
                    .map(|&id| pass.scope.channel(operation.channel_type(), id));
                channels.map(|channel| Ok(self.on_channel(effect, channel?))).collect()
            }
            effect @ (Effect::Acquire | Effect::Release) => operation
                .semaphore_ids
                .iter()
                .map(|&id| self.on_semaphore(pass.scope, effect, id))
                .collect(),
            Effect::Barrier => match operation.barrier_id.zip(operation.num_threadblocks) {
                Some((id, blocks @ 1..)) => {
                    Ok(vec![Op { barrier: Some(Barrier { id, blocks }), ..Op::default() }])
                }
                _ => Err("needs a barrier_id and a positive num_threadblocks".to_owned()),
            },
            Effect::Nop => Ok(vec![Op::default()]),
            Effect::Pipeline => {
                Err("needs a positive unit_size, and must not be inside another".to_owned())
            }
            Effect::Refused => Err(unknown()),
        }
    }

    fn on_channel(&mut self, effect: Effect, channel: ChannelEnd) -> Op {
        match effect {
            Effect::Wait => Op { take: Some(self.signals(channel.reversed())), ..Op::default() },
            Effect::Flush => Op { port: self.port(channel), flush: true, ..Op::default() },
            _ => {
                Op { port: self.port(channel), post: Some(self.signals(channel)), ..Op::default() }
            }
        }
    }

    fn on_semaphore(&mut self, scope: &Scope, effect: Effect, id: usize) -> Result<Op, String> {
        let (rank, semaphores) = (scope.rank.gpu.id, &scope.rank.gpu.semaphores);
        let Some(semaphore) = semaphores.get(id) else {
            return Err(format!("uses semaphore {id}, but its gpu has {}", semaphores.len()));
        };
        let name = || format!("semaphore {id} of gpu {rank}");
        let queue = Some(self.queue(Counter::Semaphore { rank, id }, name, semaphore.init_value));
        Ok(match effect {
            Effect::Acquire => Op { take: queue, ..Op::default() },
            _ => Op { post: queue, ..Op::default() },
        })
    }

    fn signals(&mut self, channel: ChannelEnd) -> usize {
        let ChannelEnd { kind, from, to, nth } = channel;
        self.queue(
            Counter::Signals(channel),
            || format!("{kind} channel {nth} from gpu {from} to gpu {to}"),
            0,
        )
    }

    fn queue(&mut self, counter: Counter, name: impl FnOnce() -> String, initial: usize) -> usize {
        *self.queues.entry(counter).or_insert_with(|| {
            self.program.queues.push(Queue { name: name(), initial, carries_data: false });
            self.program.queues.len() - 1
        })
    }

    fn port(&mut self, channel: ChannelEnd) -> Option<usize> {
        let next = self.ports.len();
        (channel.kind == ChannelType::Port).then(|| *self.ports.entry(channel).or_insert(next))
    }

    fn fold(
        &mut self,
        pass: &OperationPass,
        sources: Operands,
        destinations: Operands,
    ) -> Result<Vec<Op>, String> {
        let operation = pass.operation;
        let sources = typed(&operation.src_buff, sources, "src_buff")?;
        let destinations = typed(&operation.dst_buff, destinations, "dst_buff")?;
        let polled = sources.iter().filter(|source| source.1.is_packet).count();
        if operation.channel_type() != ChannelType::Port {
            return Ok(vec![Op { polled, ..self.access(pass, &sources, &destinations)? }]);
        } else if operation.name != "rppkt" {
            return Err("cannot go through a port channel".to_owned());
        }
        let forward = |(nth, &destination)| {
            let op = Op { polled, ..self.access(pass, &sources, &[destination])? };
            self.through_port(pass, nth, op)
        };
        destinations.iter().enumerate().map(forward).collect()
    }

    fn pairs(
        &mut self,
        pass: &OperationPass,
        source: OperandType,
        destination: OperandType,
    ) -> Result<Vec<Op>, String> {
        let Operation { name, src_buff, dst_buff, .. } = pass.operation;
        let is_port = pass.operation.channel_type() == ChannelType::Port;
        if src_buff.len() != dst_buff.len() {
            return Err(format!(
                "has {} sources for {} destinations",
                src_buff.len(),
                dst_buff.len()
            ));
        } else if name.starts_with("pws") && !is_port {
            return Err("needs a port channel; on any other the runtime sends no signal".to_owned());
        }
        let pair = |(nth, (from, to))| {
            let op = self.access(pass, &[(from, source)], &[(to, destination)])?;
            if is_port { self.through_port(pass, nth, op) } else { Ok(op) }
        };
        src_buff.iter().zip(dst_buff).enumerate().map(pair).collect()
    }

    /// Hands `op`, the write to the operation's `nth` destination, to the port that leads there.
    fn through_port(&mut self, pass: &OperationPass, nth: usize, op: Op) -> Result<Op, String> {
        let Operation { name, channel_ids, .. } = pass.operation;
        let id = *channel_ids.get(nth).ok_or("needs a channel id for each destination")?;
        let (channel, owner) = (pass.scope.channel(ChannelType::Port, id)?, op.writes[0].rank);
        if channel.to != owner {
            return Err(format!(
                "writes to gpu {owner} through a channel that leads to gpu {}",
                channel.to
            ));
        }
        let post = name.starts_with("pws").then(|| self.signals(channel));
        Ok(Op { port: self.port(channel), post, flush: name == "pwsf", ..op })
    }

    fn access(
        &mut self,
        pass: &OperationPass,
        sources: &[TypedOperand],
        destinations: &[TypedOperand],
    ) -> Result<Op, String> {
        let size = sources[0].0.size;
        if let Some((other, _)) = sources.iter().chain(destinations).find(|it| it.0.size != size) {
            return Err(format!("has operands of {size} and of {} chunks", other.size));
        }
        let group = pass.operation.tbg_info;
        if let Some(group) = group.filter(|group| group.tb_id >= group.tbg_size) {
            return Err(format!("is block {} of a group of {}", group.tb_id, group.tbg_size));
        }
        let (mut reads, mut writes) =
            (self.locate(pass, sources)?, self.locate(pass, destinations)?);
        let part = self.subdivision.part(size, group, &pass.window);
        reads.iter_mut().chain(&mut writes).for_each(|first| *first = first.offset(part.start));
        Ok(Op { count: part.len(), reads, writes, ..Op::default() })
    }

    /// The first cell of each range that `operands` name.
    fn locate(
        &mut self,
        pass: &OperationPass,
        operands: &[TypedOperand],
    ) -> Result<Vec<Chunk>, String> {
        let mut firsts = Vec::new();
        for &(operand, operand_type) in operands {
            let (area, ranks) = pass.scope.buffers(
                operand,
                operand_type.locality,
                pass.operation.channel_type(),
            )?;
            if operand_type.is_packet && area != Area::Scratch {
                return Err(format!("has packets in the {area}, but they belong in the scratch"));
            }
            self.operands_made += ranks.len();
            if self.operands_made > MAX_ACCESSES {
                return Err("has too many operands".to_owned());
            }
            let base = if operand_type.is_packet { self.program.first_packet } else { 0 };
            for &rank in ranks {
                self.check_bounds(Chunk::new(rank, area, operand.index), operand.size)?;
                firsts.push(Chunk::new(rank, area, base + operand.index * self.subdivision.cuts));
            }
        }
        Ok(firsts)
    }

    fn check_bounds(&self, first: Chunk, size: usize) -> Result<(), String> {
        let Some(gpu) = self.file.gpus.get(first.rank) else {
            return Err(format!("reaches gpu {}, but there are {}", first.rank, self.layout.ranks));
        };
        let len = match first.area {
            Area::Scratch => gpu.chunks(Area::Scratch),
            area => self.layout.len(area),
        };
        if first.offset(size).index > len {
            return Err(format!("uses {first} with size {size}, but that buffer has {len} chunks"));
        }
        Ok(())
    }
}

fn typed<'a>(
    operands: &'a [Operand],
    shape: Operands,
    key: &str,
) -> Result<Vec<TypedOperand<'a>>, String> {
    let types = shape.types(operands.len());
    let types = types.ok_or_else(|| format!("cannot take {} operands in {key}", operands.len()))?;
    Ok(operands.iter().zip(types).collect())
}

/// The program keeps packets apart from plain scratch. The runtime keeps both in the same bytes,
/// packets at twice their index and twice as long.
fn check_packets_apart(program: &BlockProgram) -> Result<()> {
    let first_packet = program.first_packet;
    let scratch = || {
        let ops = program.blocks.iter().flat_map(|block| &block.ops);
        let ranges =
            ops.flat_map(|op| op.reads.iter().chain(&op.writes).map(|&first| (first, op.count)));
        ranges.filter(|&(first, count)| first.area == Area::Scratch && count > 0)
    };
    let bytes = scratch().map(|(first, count)| match first.index.checked_sub(first_packet) {
        Some(index) => (Chunk { index: 2 * index, ..first }, 2 * count, true),
        None => (first, count, false),
    });
    let mut bytes: Vec<_> = bytes.collect();
    bytes.sort_unstable();
    // How far the ranges so far reach: plain ones, and packets.
    let mut ends = [None; 2];
    for (first, count, is_packet) in bytes {
        if ends[usize::from(!is_packet)] > Some(first) {
            let chunk = Chunk { index: first.index / program.cuts, ..first };
            return Err(FormatError::invalid(format!(
                "{chunk} holds plain data and also packets, which lie at twice their index"
            )));
        }
        ends[usize::from(is_packet)] = ends[usize::from(is_packet)].max(Some(first.offset(count)));
    }
    Ok(())
}
