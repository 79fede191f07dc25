//! Runs the blocks once, and records the ordering that every other run must also follow.
//!
//! The k-th take from a queue matches the k-th post, provided that the posts are totally ordered
//! and so are the takes. If they are not, the blocks run again under worst-case assumptions. Each
//! take is then treated as the first when deciding what it is ordered after, and as the last when
//! deciding whether it can proceed.

use std::collections::HashMap;

use super::deadlock;
use super::matching::{Traffic, of_block};
use super::order::{Event, Order, Timeline};
use super::{Barrier, BlockProgram, Op, OpId};
use crate::Chunk;
use crate::formats::{FormatError, FormatErrorKind, Result};
use crate::layout::Layout;

/// A finished run.
pub(super) struct Execution {
    pub(super) order: Order,
    /// Every operation, in the order in which it took effect.
    pub(super) done: Vec<(OpId, Event)>,
    /// For each rank, when it entered the call and when it left.
    pub(super) entry_and_exit: Vec<(Event, Event)>,
}

/// What a block is waiting for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Wait {
    Op(OpId),
    Queue(usize),
    Barrier { rank: usize, id: usize },
    Packet(Chunk),
}

pub(super) fn run(
    program: &BlockProgram,
    layout: &Layout,
    traffic: &[Traffic],
) -> Result<Execution> {
    let mut run = Run::new(program, layout, traffic, false);
    run.finish()?;
    if run.saw_contention {
        run = Run::new(program, layout, traffic, true);
        run.finish()?;
    }
    Ok(run.into_execution())
}

struct Run<'a> {
    program: &'a BlockProgram,
    layout: &'a Layout,
    traffic: &'a [Traffic],
    assume_worst: bool,
    saw_contention: bool,
    order: Order,
    entered: Vec<Event>,
    blocks: Vec<Progress>,
    runnable: Vec<usize>,
    sleepers: HashMap<Wait, Vec<usize>>,
    /// For each queue, its posts and its takes so far.
    queues: Vec<(Vec<Event>, Vec<Event>)>,
    meetings: HashMap<Wait, Meeting>,
    /// For each port, the blocks that have used it.
    ports: HashMap<usize, Vec<PortUse>>,
    /// The cells that hold packets, and who wrote them.
    packets: HashMap<usize, OpId>,
    done: Vec<(OpId, Event)>,
}

struct Progress {
    timeline: Timeline,
    /// When each operation so far took effect.
    effects: Vec<Event>,
    /// What the next operation has waited for so far.
    causes: Vec<Event>,
    packets_seen: usize,
    /// Whether it has arrived at its barrier, and whether that has opened.
    arrived: bool,
    released: bool,
    waiting: Option<Wait>,
}

#[derive(Default)]
struct Meeting {
    arrivals: Vec<(OpId, Event)>,
    /// When the barrier last opened, and one of the operations that met.
    opened: Option<(OpId, Event)>,
}

struct PortUse {
    block: usize,
    timeline: Timeline,
    asked: Event,
}

impl<'a> Run<'a> {
    fn new(
        program: &'a BlockProgram,
        layout: &'a Layout,
        traffic: &'a [Traffic],
        assume_worst: bool,
    ) -> Self {
        let mut order = Order::default();
        let entered: Vec<Event> = (0..layout.ranks).map(|_| lone_event(&mut order, [])).collect();
        let blocks = program.blocks.iter().map(|block| {
            let timeline = order.new_timeline();
            order.push(timeline, [entered[block.rank]]);
            Progress {
                timeline,
                effects: Vec::with_capacity(block.ops.len()),
                causes: Vec::new(),
                packets_seen: 0,
                arrived: false,
                released: false,
                waiting: None,
            }
        });
        Self {
            program,
            layout,
            traffic,
            assume_worst,
            saw_contention: false,
            blocks: blocks.collect(),
            order,
            entered,
            runnable: (0..program.blocks.len()).rev().collect(),
            sleepers: HashMap::new(),
            queues: vec![Default::default(); traffic.len()],
            meetings: HashMap::new(),
            ports: HashMap::new(),
            packets: HashMap::new(),
            done: Vec::new(),
        }
    }

    fn finish(&mut self) -> Result<()> {
        while let Some(block) = self.runnable.pop() {
            self.order.spend(1)?;
            self.advance(block)?;
        }
        let stuck = self.blocks.iter().map(|block| Some((block.effects.len(), block.waiting?)));
        deadlock::check(self.program, self.traffic, &stuck.collect::<Vec<_>>(), self.assume_worst)
    }

    fn into_execution(mut self) -> Execution {
        let mut ends: Vec<Vec<Event>> = self.entered.iter().map(|&entry| vec![entry]).collect();
        for (block, progress) in self.program.blocks.iter().zip(&self.blocks) {
            ends[block.rank].extend(self.order.latest(progress.timeline));
        }
        let left = ends.into_iter().map(|ends| lone_event(&mut self.order, ends));
        let entry_and_exit = self.entered.into_iter().zip(left).collect();
        Execution { order: self.order, done: self.done, entry_and_exit }
    }

    /// Runs a block until it ends or must wait.
    fn advance(&mut self, block: usize) -> Result<()> {
        let ops = &self.program.blocks[block].ops;
        for (index, op) in ops.iter().enumerate().skip(self.blocks[block].effects.len()) {
            let id = OpId { block, index };
            self.blocks[block].waiting = self.obstacle(id, op)?;
            if let Some(wait) = self.blocks[block].waiting {
                self.sleepers.entry(wait).or_default().push(block);
                break;
            }
            self.perform(id, op)?;
        }
        Ok(())
    }

    fn wake(&mut self, wait: Wait) {
        self.runnable.extend(self.sleepers.remove(&wait).into_iter().flatten());
    }

    fn effect(&self, id: OpId) -> Option<Event> {
        self.blocks[id.block].effects.get(id.index).copied()
    }

    fn obstacle(&mut self, id: OpId, op: &Op) -> Result<Option<Wait>> {
        if let Some(other) = op.after.filter(|&other| self.effect(other).is_none()) {
            return Ok(Some(Wait::Op(other)));
        }
        if let Some(queue) = op.take.filter(|&queue| !self.can_take(queue, id)) {
            return Ok(Some(Wait::Queue(queue)));
        }
        while let Some(chunk) = op.polled_chunk(self.blocks[id.block].packets_seen) {
            let writer = self.packets.get(&self.layout.cell(chunk));
            let Some(written) = writer.and_then(|&writer| self.effect(writer)) else {
                return Ok(Some(Wait::Packet(chunk)));
            };
            let progress = &mut self.blocks[id.block];
            progress.packets_seen += 1;
            if progress.causes.last() != Some(&written) {
                progress.causes.push(written);
            }
        }
        op.barrier.map_or(Ok(None), |barrier| self.meet(id, barrier))
    }

    fn perform(&mut self, id: OpId, op: &Op) -> Result<()> {
        let mut causes = std::mem::take(&mut self.blocks[id.block].causes);
        causes.extend(op.after.and_then(|other| self.effect(other)));
        let timeline = self.blocks[id.block].timeline;
        if let Some((queue, reached)) = op.take.zip(self.order.latest(timeline)) {
            // Judged before the take, since what it learns would hide that it could have been first.
            self.note_contention(self.queues[queue].1.last().copied(), reached)?;
            self.learn_from(queue, id, &mut causes)?;
        }
        let mut event = self.order.push(timeline, causes);
        if let Some(port) = op.port {
            event = self.hand_to_port(port, id.block, event)?;
            if op.flush {
                self.order.push(timeline, [event]);
            }
        }
        let progress = &mut self.blocks[id.block];
        progress.effects.push(event);
        (progress.packets_seen, progress.arrived, progress.released) = (0, false, false);
        self.done.push((id, event));

        if let Some(queue) = op.take {
            self.queues[queue].1.push(event);
        }
        if let Some(queue) = op.post {
            self.note_contention(self.queues[queue].0.last().copied(), event)?;
            self.queues[queue].0.push(event);
            self.wake(Wait::Queue(queue));
        }
        self.wake(Wait::Op(id));
        self.fill_packets(id, op)
    }

    fn note_contention(&mut self, previous: Option<Event>, next: Event) -> Result<()> {
        if let Some(previous) = previous.filter(|_| !self.saw_contention && !self.assume_worst) {
            self.saw_contention = !self.order.happens_before(previous, next)?;
        }
        Ok(())
    }

    /// The fewest and the most takes from `queue` that can come before `id`.
    fn takes_before(&self, queue: usize, id: OpId) -> (usize, usize) {
        if !self.assume_worst {
            return (self.queues[queue].1.len(), self.queues[queue].1.len());
        }
        let all = &self.traffic[queue].takes;
        let own = of_block(all, id.block);
        let earlier = own.partition_point(|take| take.index < id.index);
        (earlier, earlier + all.len() - own.len())
    }

    fn can_take(&self, queue: usize, id: OpId) -> bool {
        let available =
            self.program.queues[queue].initial.saturating_add(self.queues[queue].0.len());
        self.takes_before(queue, id).1 < available
    }

    /// Adds the posts that must have happened by the time that `id` takes from `queue`.
    fn learn_from(&mut self, queue: usize, id: OpId, causes: &mut Vec<Event>) -> Result<()> {
        let Some(nth) =
            self.takes_before(queue, id).0.checked_sub(self.program.queues[queue].initial)
        else {
            return Ok(());
        };
        let traffic = &self.traffic[queue];
        if !(self.assume_worst && traffic.is_shared()) {
            causes.push(self.queues[queue].0[nth]);
            return Ok(());
        }
        self.order.spend(traffic.posts.len())?;
        for posts in traffic.posts.chunk_by(|a, b| a.block == b.block) {
            let needed = nth.checked_sub(traffic.posts.len() - posts.len());
            causes.extend(needed.and_then(|needed| self.effect(posts[needed])));
        }
        Ok(())
    }

    /// Returns when the port does what `block` has just `asked` of it.
    fn hand_to_port(&mut self, port: usize, block: usize, asked: Event) -> Result<Event> {
        let users = self.ports.entry(port).or_default();
        self.order.spend(users.len())?;
        let mut causes = vec![asked];
        for other in users.iter().filter(|user| user.block != block) {
            if self.order.happens_before(other.asked, asked)? {
                causes.extend(self.order.latest(other.timeline));
            }
        }
        let own = users.iter().position(|user| user.block == block).unwrap_or_else(|| {
            users.push(PortUse { block, timeline: self.order.new_timeline(), asked });
            users.len() - 1
        });
        users[own].asked = asked;
        Ok(self.order.push(users[own].timeline, causes))
    }

    fn meet(&mut self, id: OpId, barrier: Barrier) -> Result<Option<Wait>> {
        let wait = Wait::Barrier { rank: self.program.blocks[id.block].rank, id: barrier.id };
        if !std::mem::replace(&mut self.blocks[id.block].arrived, true) {
            self.arrive(id, barrier, wait)?;
        }
        Ok((!self.blocks[id.block].released).then_some(wait))
    }

    fn arrive(&mut self, id: OpId, barrier: Barrier, wait: Wait) -> Result<()> {
        let arrival = self.order.push(self.blocks[id.block].timeline, []);
        let meeting = self.meetings.entry(wait).or_default();
        let clash = |other, problem| {
            let (first, second) = (self.program.place(other), self.program.place(id));
            let message =
                format!("race: {first} and {second} use barrier {} {problem}", barrier.id);
            Err(FormatError::new(FormatErrorKind::Race, message))
        };
        if let Some((other, opened)) = meeting.opened
            && !self.order.happens_before(opened, arrival)?
        {
            return clash(other, "in different meetings, and nothing orders them");
        }
        if let Some(&(other, _)) = meeting.arrivals.first()
            && self.program.op(other).barrier != Some(barrier)
        {
            return clash(other, "with different numbers of blocks");
        }
        meeting.arrivals.push((id, arrival));
        if meeting.arrivals.len() == barrier.blocks {
            let opened = lone_event(&mut self.order, meeting.arrivals.iter().map(|it| it.1));
            meeting.opened = Some((id, opened));
            for (member, _) in meeting.arrivals.drain(..) {
                self.blocks[member.block].released = true;
                self.blocks[member.block].causes.push(opened);
            }
            self.wake(wait);
        }
        Ok(())
    }

    fn fill_packets(&mut self, id: OpId, op: &Op) -> Result<()> {
        let ranges = op.writes.iter().filter(|&&first| self.program.is_packet(first));
        for chunk in ranges.flat_map(|first| (0..op.count).map(|part| first.offset(part))) {
            if let Some(other) = self.packets.insert(self.layout.cell(chunk), id) {
                let message = format!(
                    "race on {}: {} and {} both write them, and a reader takes whichever is there",
                    self.program.describe(chunk),
                    self.program.place(other),
                    self.program.place(id),
                );
                return Err(FormatError::new(FormatErrorKind::Race, message));
            }
            self.wake(Wait::Packet(chunk));
        }
        Ok(())
    }
}

/// An event that belongs to no block.
fn lone_event(order: &mut Order, causes: impl IntoIterator<Item = Event>) -> Event {
    let timeline = order.new_timeline();
    order.push(timeline, causes)
}
