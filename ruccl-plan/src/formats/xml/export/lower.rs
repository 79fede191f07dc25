//! Converting transfers to sends, receives and local steps, in a valid sequential order.
//!
//! Transfers read the values from before their step. If a result would overwrite a chunk that
//! another transfer of the step reads, it goes to scratch space, and is copied into place when the
//! step ends. No receive then waits for a send of its own step, so the plan runs with FIFOs of any
//! length.

use std::ops::Range;

use super::channels::{Channels, Connection};
use crate::formats::step_order::{Phase, StepReads, Target};
use crate::formats::xml::model::{Fifo, Kind};
use crate::formats::xml::runtime::MAX_COUNT;
use crate::layout::Layout;
use crate::{Area, Chunk, Plan, Transfer};

pub(super) struct Lowered {
    pub(super) instructions: Vec<Instruction>,
    pub(super) connections: Vec<Connection>,
    pub(super) scratch_chunks: usize,
    pub(super) may_fuse: bool,
}

/// A step of the file. The ranges that its kind does not use are the peer's.
#[derive(Clone, Copy)]
pub(super) struct Instruction {
    pub(super) kind: Kind,
    pub(super) source: Chunk,
    pub(super) destination: Chunk,
    pub(super) count: usize,
    pub(super) route: Route,
}

#[derive(Clone, Copy)]
pub(super) enum Route {
    /// A send goes in the block that sends on it, and anything else in the one that receives.
    Connection(usize),
    Local {
        channel: u32,
    },
}

impl Instruction {
    fn cells(&self, first: Chunk, layout: &Layout) -> Range<usize> {
        layout.cell(first)..layout.cell(first) + self.count
    }

    pub(super) fn reads(&self, layout: &Layout) -> impl Iterator<Item = Range<usize>> + use<> {
        let total = (self.kind == Kind::Reduce).then(|| self.cells(self.destination, layout));
        total.into_iter().chain(self.kind.reads_source().then(|| self.cells(self.source, layout)))
    }

    pub(super) fn writes(&self, layout: &Layout) -> Option<Range<usize>> {
        self.kind.stores().then(|| self.cells(self.destination, layout))
    }
}

/// Unless `may_fuse`, a receive only stores.
pub(super) fn lower(plan: &Plan, load: usize, may_fuse: bool) -> Lowered {
    let (schedule, layout) = (plan.schedule(), plan.layout());
    let mut lowering = Lowering {
        channels: Channels::new(schedule, load),
        phases: Default::default(),
        reads: StepReads::new(layout.clone()),
        may_fuse,
        scratch_used: vec![0; layout.ranks],
        scratch_chunks: schedule.scratch_chunks,
        layout,
        count: 0,
        channel: 0,
    };
    let mut instructions = Vec::new();
    for step in &schedule.steps {
        lowering.add_step(step);
        lowering.phases.iter_mut().for_each(|phase| instructions.append(phase));
    }
    let Lowering { channels, scratch_chunks, .. } = lowering;
    Lowered { instructions, connections: channels.connections, scratch_chunks, may_fuse }
}

struct Lowering {
    layout: Layout,
    channels: Channels,
    phases: [Vec<Instruction>; 5],
    reads: StepReads,
    may_fuse: bool,
    /// For each rank, the extra scratch that the current step has taken.
    scratch_used: Vec<usize>,
    scratch_chunks: usize,
    // Of the piece that is being lowered.
    count: usize,
    channel: u32,
}

impl Lowering {
    fn add_step(&mut self, step: &[Transfer]) {
        self.reads.begin(step);
        for (index, transfer) in step.iter().enumerate() {
            self.channel = transfer.channel.unwrap_or(0);
            for start in (0..transfer.count).step_by(MAX_COUNT) {
                self.count = MAX_COUNT.min(transfer.count - start);
                let piece = transfer.with_chunks(|first| first.offset(start));
                let targets = self.reads.targets(step, index, start..start + self.count);
                self.add_piece(piece.rank, &piece.sources, &targets);
            }
        }
        self.reads.end(step);
        let chunks = step
            .iter()
            .flat_map(|it| it.destinations.iter().map(|chunk| chunk.rank).chain([it.rank]));
        chunks.for_each(|rank| self.scratch_used[rank] = 0);
    }

    /// `targets` are grouped by rank, and those that can be written at once come first.
    fn add_piece(&mut self, rank: usize, sources: &[Chunk], targets: &[Target]) {
        let own = targets.iter().find(|target| target.chunk.rank == rank).copied();
        let result = match sources {
            &[source] if source.rank == rank => source,
            _ => {
                let result = self.arrival_place(rank, own);
                self.fold(sources, result);
                result
            }
        };
        for group in targets.chunk_by(|a, b| a.chunk.rank == b.chunk.rank) {
            let mut held = result;
            if group[0].chunk.rank != rank {
                held = self.arrival_place(group[0].chunk.rank, Some(group[0]));
                self.message([Phase::SendResults, Phase::Store], result, None, held);
            }
            group.iter().for_each(|&target| self.store(held, target));
        }
    }

    /// Where a value first arrives on `rank`.
    fn arrival_place(&mut self, rank: usize, target: Option<Target>) -> Chunk {
        match target {
            Some(Target { chunk, is_still_read: false }) => chunk,
            _ => self.extra_scratch(rank),
        }
    }

    fn store(&mut self, mut held: Chunk, target: Target) {
        if self.is_same(held, target.chunk) {
            return;
        }
        if !target.is_still_read {
            return self.local(Phase::Store, Kind::Copy, held, target.chunk);
        }
        // The plan's own chunks may be overwritten before the step ends.
        if held.index < self.layout.len(held.area) {
            let aside = self.extra_scratch(held.rank);
            self.local(Phase::Store, Kind::Copy, held, aside);
            held = aside;
        }
        self.local(Phase::Commit, Kind::Copy, held, target.chunk);
    }

    /// Folds `sources` in their order. Partial sums stay in scratch if `result` is a later source.
    fn fold(&mut self, sources: &[Chunk], result: Chunk) {
        let rank = result.rank;
        let is_needed = sources.iter().skip(2).any(|&source| self.is_same(source, result));
        let partial = if is_needed { self.extra_scratch(rank) } else { result };
        let mut sources = sources.to_vec();
        // The first two may change places without changing a bit of their sum.
        if let [first, second, ..] = &mut sources[..]
            && second.rank == rank
            && (first.rank != rank || self.is_same(*second, partial))
        {
            std::mem::swap(first, second);
        }
        let mut total = sources[0];
        if total.rank != rank {
            self.message([Phase::SendSources, Phase::Fold], total, None, partial);
            total = partial;
        }
        for &source in &sources[1..] {
            if source.rank == rank {
                self.local(Phase::Fold, Kind::Copy, total, partial);
                self.local(Phase::Fold, Kind::Reduce, source, partial);
            } else {
                self.message([Phase::SendSources, Phase::Fold], source, Some(total), partial);
            }
            total = partial;
        }
        self.local(Phase::Fold, Kind::Copy, total, result);
    }

    /// Sends `from` to the rank of `to`, which stores it there, added to `addend` if there is one.
    fn message(
        &mut self,
        [sent, received]: [Phase; 2],
        from: Chunk,
        addend: Option<Chunk>,
        to: Chunk,
    ) {
        let fifo = Fifo { from: from.rank, to: to.rank, channel: self.channel };
        let route = Route::Connection(self.channels.assign(fifo, self.count));
        let send = Instruction {
            kind: Kind::Send,
            source: from,
            destination: to,
            count: self.count,
            route,
        };
        self.phases[sent as usize].push(send);
        let step = |kind, source, destination| Instruction { kind, source, destination, ..send };
        let (first, second) = match addend {
            None => (step(Kind::Receive, from, to), None),
            Some(addend) if self.may_fuse => (step(Kind::ReceiveReduceCopy, addend, to), None),
            // Adding the two the other way round does not change a bit of their sum.
            Some(addend) if !self.is_same(addend, to) => {
                (step(Kind::Receive, from, to), Some(step(Kind::Reduce, addend, to)))
            }
            Some(_) => {
                let aside = self.extra_scratch(to.rank);
                (step(Kind::Receive, from, aside), Some(step(Kind::Reduce, aside, to)))
            }
        };
        self.phases[received as usize].extend([first].into_iter().chain(second));
    }

    fn local(&mut self, phase: Phase, kind: Kind, source: Chunk, destination: Chunk) {
        if kind != Kind::Copy || !self.is_same(source, destination) {
            let (count, route) = (self.count, Route::Local { channel: self.channel });
            self.phases[phase as usize].push(Instruction {
                kind,
                source,
                destination,
                count,
                route,
            });
        }
    }

    fn is_same(&self, a: Chunk, b: Chunk) -> bool {
        a.rank == b.rank && self.layout.local_cell(a) == self.layout.local_cell(b)
    }

    fn extra_scratch(&mut self, rank: usize) -> Chunk {
        let start = self.layout.len(Area::Scratch) + self.scratch_used[rank];
        self.scratch_used[rank] += self.count;
        self.scratch_chunks = self.scratch_chunks.max(start + self.count);
        Chunk::new(rank, Area::Scratch, start)
    }
}
