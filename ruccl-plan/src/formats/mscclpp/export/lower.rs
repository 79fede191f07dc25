//! Converting transfers to sends, waits and local operations, in a valid sequential order.
//!
//! Each message goes to its own scratch space on the receiver, so a send never waits for room. No
//! rank accesses another rank's input or output. The runtime locates those correctly only if they
//! have the same offset within their allocation on every rank.

use super::nodes::Nodes;
use crate::formats::mscclpp::model::ChannelType;
use crate::formats::mscclpp::quirks::MAX_OPERANDS;
use crate::formats::step_order::{Phase, StepReads, Target};
use crate::layout::Layout;
use crate::{Area, Chunk, Plan, Transfer};

pub(super) struct Lowered {
    pub(super) instructions: Vec<Instruction>,
    pub(super) signals: usize,
    /// The chunks of scratch that hold plain data, and those after them that hold packets.
    pub(super) plain_chunks: usize,
    pub(super) packet_chunks: usize,
}

impl Lowered {
    /// Where `region` starts, as the file counts.
    pub(super) fn first_chunk(&self, region: Region) -> Chunk {
        region.first.offset(if region.is_packet { self.plain_chunks } else { 0 })
    }
}

pub(super) struct Instruction {
    pub(super) rank: usize,
    /// `None` for the barrier at the start.
    pub(super) lane: Option<Lane>,
    pub(super) count: usize,
    pub(super) action: Action,
}

/// Work that is best kept in one thread block.
#[derive(Clone, Copy)]
pub(super) struct Lane {
    pub(super) channel: u32,
    /// From the sender to the receiver. A ring is one lane, and all-pairs has one for each peer.
    pub(super) distance: usize,
}

pub(super) enum Action {
    /// Stores the sum of `sources`. Of several, the first is plain and the others are all alike.
    Fold { sources: Vec<Region>, destination: Region },
    /// Writes `data` from the first region to the second, and then gives a numbered signal.
    Send { peer: usize, data: Option<[Region; 2]>, signal: Option<usize> },
    /// Waits for a signal, which says that `data` is there.
    Wait { peer: usize, data: Option<Region>, signal: usize },
}

/// The start of a range. Packets are counted from the end of the plain scratch.
#[derive(Clone, Copy)]
pub(super) struct Region {
    pub(super) first: Chunk,
    pub(super) is_packet: bool,
}

impl From<Chunk> for Region {
    fn from(first: Chunk) -> Self {
        Self { first, is_packet: false }
    }
}

pub(super) fn lower(plan: &Plan, nodes: Nodes, uses_packets: bool, has_barrier: bool) -> Lowered {
    let (schedule, layout) = (plan.schedule(), plan.layout());
    let written = schedule.steps.iter().flatten().flat_map(|transfer| {
        let scratch = transfer.destinations.iter().filter(|first| first.area == Area::Scratch);
        scratch.map(|first| first.index + transfer.count)
    });
    let own_scratch = written.max().unwrap_or(0);
    let mut lowering = Lowering {
        reads: StepReads::new(layout.clone()),
        nodes,
        uses_packets,
        phases: Default::default(),
        signals: 0,
        own_scratch,
        scratch_used: vec![[own_scratch, 0]; layout.ranks],
        layout,
        count: 0,
        channel: 0,
    };
    let mut instructions = if has_barrier { lowering.barrier() } else { Vec::new() };
    for step in &schedule.steps {
        lowering.add_step(step);
        lowering.phases.iter_mut().for_each(|phase| instructions.append(phase));
    }
    let most = |kind: usize| lowering.scratch_used.iter().map(|it| it[kind]).max().unwrap_or(0);
    Lowered {
        instructions,
        signals: lowering.signals,
        plain_chunks: most(0),
        packet_chunks: most(1),
    }
}

struct Lowering {
    layout: Layout,
    reads: StepReads,
    nodes: Nodes,
    uses_packets: bool,
    phases: [Vec<Instruction>; 5],
    signals: usize,
    /// The scratch that the plan itself uses. All that follows it is written only once.
    own_scratch: usize,
    /// For each rank, its plain chunks so far, and its packets.
    scratch_used: Vec<[usize; 2]>,
    // Of the transfer that is being lowered.
    count: usize,
    channel: u32,
}

impl Lowering {
    /// Rounds of signals, after which each rank knows that all have left the previous call.
    fn barrier(&mut self) -> Vec<Instruction> {
        let mut instructions = Vec::new();
        let mut add =
            |rank, action| instructions.push(Instruction { rank, lane: None, count: 0, action });
        for distance in self.nodes.barrier_distances() {
            let pairs = (0..self.layout.ranks).map(|rank| (rank, self.nodes.ahead(rank, distance)));
            let pairs = pairs.zip(self.signals..);
            for ((from, peer), signal) in pairs.clone() {
                add(from, Action::Send { peer, data: None, signal: Some(signal) });
            }
            for ((peer, to), signal) in pairs {
                add(to, Action::Wait { peer, data: None, signal });
            }
            self.signals += self.layout.ranks;
        }
        instructions
    }

    fn add_step(&mut self, step: &[Transfer]) {
        self.reads.begin(step);
        for (index, transfer) in step.iter().enumerate() {
            (self.count, self.channel) = (transfer.count, transfer.channel.unwrap_or(0));
            self.add_transfer(transfer, &self.reads.targets(step, index, 0..transfer.count));
        }
        self.reads.end(step);
    }

    fn add_transfer(&mut self, Transfer { rank, sources, .. }: &Transfer, targets: &[Target]) {
        let rank = *rank;
        let fetch = |&it: &Chunk| self.bring([Phase::SendSources, Phase::Fold], it.into(), rank);
        let terms: Vec<_> = sources.iter().map(fetch).collect();
        let sender = sources.iter().map(|source| source.rank).rfind(|&other| other != rank);
        let distance = self.nodes.distance(sender.unwrap_or(rank), rank);
        let result = match terms[..] {
            [only] => only,
            _ => {
                let own = targets.iter().find(|it| it.chunk.rank == rank && !it.is_still_read);
                let result =
                    own.map_or_else(|| self.new_scratch(rank, false), |it| it.chunk.into());
                self.sum(terms, result, distance);
                result
            }
        };
        for group in targets.chunk_by(|a, b| a.chunk.rank == b.chunk.rank) {
            let to = group[0].chunk.rank;
            let held = self.bring([Phase::SendResults, Phase::Store], result, to);
            let distance = if to == rank { distance } else { self.nodes.distance(rank, to) };
            group.iter().for_each(|&target| self.store(held, target, distance));
        }
    }

    /// Sends `source` to rank `to`, unless it is there, and returns where that rank has it.
    fn bring(&mut self, [sent, received]: [Phase; 2], mut source: Region, to: usize) -> Region {
        let from = source.first.rank;
        if from == to {
            return source;
        }
        let distance = self.nodes.distance(from, to);
        // A port cannot make packets. It also reads the caller's buffers from the start of their
        // allocation, wherever they really start.
        let suits_port =
            source.first.area == Area::Scratch && source.is_packet == self.uses_packets;
        if self.nodes.channel_type(from, to) == ChannelType::Port && !suits_port {
            let staged = self.new_scratch(from, self.uses_packets);
            self.fold(sent, distance, vec![source], staged);
            source = staged;
        }
        let arrival = self.new_scratch(to, self.uses_packets);
        // A packet announces itself.
        let signal = (!self.uses_packets).then_some(self.signals);
        self.push(
            sent,
            from,
            distance,
            Action::Send { peer: to, data: Some([source, arrival]), signal },
        );
        if let Some(signal) = signal {
            self.push(
                received,
                to,
                distance,
                Action::Wait { peer: from, data: Some(arrival), signal },
            );
            self.signals += 1;
        }
        arrival
    }

    /// Adds two or more `terms` in as few operations as the runtime allows.
    fn sum(&mut self, mut terms: Vec<Region>, result: Region, distance: usize) {
        terms.sort_by_key(|term| term.is_packet);
        let alike = terms[1..].chunk_by(|a, b| a.is_packet == b.is_packet);
        let runs: Vec<_> = alike.flat_map(|run| run.chunks(MAX_OPERANDS - 1)).collect();
        let is_read_later = terms[1 + runs[0].len()..].iter().any(|&it| self.is_same(it, result));
        let partial =
            if is_read_later { self.new_scratch(result.first.rank, false) } else { result };
        let mut total = terms[0];
        if total.is_packet {
            self.fold(Phase::Fold, distance, vec![total], partial);
            total = partial;
        }
        for (index, run) in runs.iter().enumerate() {
            let sum = if index + 1 == runs.len() { result } else { partial };
            self.fold(Phase::Fold, distance, [&[total], *run].concat(), sum);
            total = sum;
        }
    }

    fn store(&mut self, mut held: Region, target: Target, distance: usize) {
        if self.is_same(held, target.chunk.into()) {
            return;
        }
        let Region { first, is_packet } = held;
        let is_written_once =
            is_packet || first.area == Area::Scratch && first.index >= self.own_scratch;
        // The plan's own chunks may be overwritten before the step ends.
        if target.is_still_read && !is_written_once {
            let aside = self.new_scratch(first.rank, self.uses_packets);
            self.fold(Phase::Store, distance, vec![held], aside);
            held = aside;
        }
        let phase = if target.is_still_read { Phase::Commit } else { Phase::Store };
        self.fold(phase, distance, vec![held], target.chunk.into());
    }

    fn fold(&mut self, phase: Phase, distance: usize, sources: Vec<Region>, destination: Region) {
        self.push(phase, destination.first.rank, distance, Action::Fold { sources, destination });
    }

    fn push(&mut self, phase: Phase, rank: usize, distance: usize, action: Action) {
        let lane = Some(Lane { channel: self.channel, distance });
        self.phases[phase as usize].push(Instruction { rank, lane, count: self.count, action });
    }

    fn is_same(&self, a: Region, b: Region) -> bool {
        let place = |it: Region| (it.first.rank, it.is_packet, self.layout.local_cell(it.first));
        place(a) == place(b)
    }

    fn new_scratch(&mut self, rank: usize, is_packet: bool) -> Region {
        let used = &mut self.scratch_used[rank][usize::from(is_packet)];
        let first = Chunk::new(rank, Area::Scratch, *used);
        *used += self.count;
        Region { first, is_packet }
    }
}
