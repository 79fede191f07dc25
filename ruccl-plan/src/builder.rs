//! Building a plan from transfers in program order.

use std::ops::Range;
use std::panic::Location;

use crate::lanewise::{Lanewise, Target};
use crate::layout::Layout;
use crate::limits::{MAX_ACCESSES, within};
use crate::memory::{self, TryGrow};
use crate::table::Table;
use crate::{Area, Chunk, Goal, Origin, Plan, PlanError, Quoted, Schedule, Spec, Transfer};

/// A buffer that every rank has: the input, the output, or a named part of the scratch space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PlanBuffer {
    area: Area,
    // For scratch, which of the builder's parts it is.
    part: usize,
}

impl PlanBuffer {
    /// One chunk of this buffer on `rank`.
    pub fn chunk(self, rank: usize, index: usize) -> Chunks {
        self.chunks(rank, index..index.saturating_add(1))
    }

    /// A range of chunks of this buffer on `rank`.
    pub fn chunks(self, rank: usize, range: Range<usize>) -> Chunks {
        Chunks { buffer: self, rank, start: range.start, count: range.len() }
    }
}

/// A range of chunks of one rank's [`PlanBuffer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunks {
    buffer: PlanBuffer,
    rank: usize,
    start: usize,
    count: usize,
}

impl Chunks {
    /// The rank that holds these chunks.
    pub fn rank(self) -> usize {
        self.rank
    }

    /// A part of this range, counted from its start.
    pub(crate) fn slice(self, part: Range<usize>) -> Self {
        Self { start: self.start + part.start, count: part.len(), ..self }
    }
}

/// Builds a [`Plan`] from transfers written in program order.
///
/// Each transfer goes into the earliest step that its dependencies allow. The methods that add
/// transfers return no errors. The builder records the first error, with the caller's `file:line`,
/// and [`build`](Self::build) returns it.
///
/// A plan may write to its inputs. If the caller's input is read-only, the executor uses scratch
/// space instead.
///
/// ```
/// use ruccl_plan::{Collective, PlanBuilder};
///
/// let mut plan = PlanBuilder::new("chain", Collective::Broadcast { root: 0 }, 4, 1);
/// let mut data = plan.input().chunk(0, 0);
/// for rank in 0..4 {
///     data = plan.copy(data, plan.output().chunk(rank, 0));
/// }
/// plan.build()?;
/// # Ok::<(), ruccl_plan::PlanError>(())
/// ```
#[derive(Debug)]
pub struct PlanBuilder {
    schedule: Schedule,
    scratch: Vec<(String, Range<usize>)>,
    channel: Option<u32>,
    layout: Result<Layout, PlanError>,
    /// Indexed by cell and then by rank, so that adding scratch does not move existing entries.
    earliest: Table<Earliest>,
    first_open_step: usize,
    simultaneous: Option<Vec<Transfer>>,
    accesses: usize,
    /// A reusable buffer for collecting a transfer's operands, so that each transfer gets vectors
    /// of the exact size.
    operands: Vec<Chunk>,
    /// Operand vectors from finished lanes, kept for reuse.
    spare: Vec<Vec<Chunk>>,
    /// If set, the steps are handed to it whenever lanes end.
    lanewise: Option<Box<Lanewise>>,
}

/// The first step in which a cell may be read, and the first in which it may be written.
#[derive(Clone, Copy, Debug, Default)]
struct Earliest {
    read: u32,
    write: u32,
}

impl PlanBuilder {
    /// Starts an out-of-place plan in which each share of a buffer has `chunks_per_share` chunks.
    pub fn new(
        name: impl Into<String>,
        goal: impl Into<Goal>,
        ranks: usize,
        chunks_per_share: usize,
    ) -> Self {
        Self::from_spec(Spec::new(name, goal, ranks), chunks_per_share)
    }

    /// Starts a plan from a full [`Spec`]. Use this for an in-place plan, or to set a node size,
    /// message sizes, protocol or tags.
    ///
    /// Write the transfers of one instance. [`build`](Self::build) replicates them `spec.instances`
    /// times.
    pub fn from_spec(spec: Spec, chunks_per_share: usize) -> Self {
        Self {
            earliest: Table::new(Earliest::default()),
            layout: Layout::new(&spec, chunks_per_share, 0),
            schedule: Schedule::new(spec, chunks_per_share),
            scratch: Vec::new(),
            channel: None,
            first_open_step: 0,
            simultaneous: None,
            accesses: 0,
            operands: Vec::new(),
            spare: Vec::new(),
            lanewise: None,
        }
    }

    /// The input buffer.
    pub fn input(&self) -> PlanBuffer {
        PlanBuffer { area: Area::Input, part: 0 }
    }

    /// The output buffer.
    pub fn output(&self) -> PlanBuffer {
        PlanBuffer { area: Area::Output, part: 0 }
    }

    /// Allocates `chunks` more chunks of scratch space on every rank. Errors refer to it as `name`.
    pub fn scratch(&mut self, name: impl Into<String>, chunks: usize) -> PlanBuffer {
        let start = self.schedule.scratch_chunks;
        self.schedule.scratch_chunks = start.saturating_add(chunks);
        self.scratch.push((name.into(), start..self.schedule.scratch_chunks));
        if self.layout.is_ok() {
            self.layout = Layout::of(&self.schedule);
        }
        PlanBuffer { area: Area::Scratch, part: self.scratch.len() - 1 }
    }

    /// Sets the GPU runtime's channel for later transfers. With `None`, the file writer chooses.
    pub fn set_channel(&mut self, channel: Option<u32>) {
        self.channel = channel;
    }

    /// Copies `from` to `to`, and returns `to`.
    #[track_caller]
    pub fn copy(&mut self, from: Chunks, to: Chunks) -> Chunks {
        self.transfer(to.rank, [from], [to]);
        to
    }

    /// Reduces `from` into `into`, and returns `into`.
    #[track_caller]
    pub fn reduce(&mut self, from: Chunks, into: Chunks) -> Chunks {
        self.transfer(into.rank, [into, from], [into]);
        into
    }

    /// Adds a transfer that runs on `rank`. It reduces `sources` in order, and writes the result to
    /// every destination.
    #[track_caller]
    pub fn transfer(
        &mut self,
        rank: usize,
        sources: impl IntoIterator<Item = Chunks>,
        destinations: impl IntoIterator<Item = Chunks>,
    ) {
        if self.layout.is_err() {
            return;
        }
        let origin = Origin::Code(Location::caller());
        let added =
            self.resolve(rank, sources, destinations, origin).and_then(|transfer| match &mut self
                .simultaneous
            {
                Some(group) => group.try_push(transfer),
                None => self.place([transfer]),
            });
        if let Err(error) = added {
            self.fail(error);
        }
    }

    /// Puts all the transfers that `write` adds into one step, so that none sees another's writes.
    /// Use this to swap chunks between two ranks.
    pub fn simultaneously(&mut self, write: impl FnOnce(&mut Self)) {
        if self.simultaneous.is_some() {
            return write(self);
        }
        self.simultaneous = Some(Vec::new());
        write(self);
        let group = self.simultaneous.take().unwrap_or_default();
        if let Err(error) = self.place(group) {
            self.fail(error);
        }
    }

    /// Makes every later transfer start after every earlier one has finished.
    pub fn end_phase(&mut self) {
        self.first_open_step = self.schedule.steps.len();
    }

    /// Verifies and returns the plan, or returns the first error. See [`Schedule::verify`].
    pub fn build(mut self) -> Result<Plan, PlanError> {
        self.layout?;
        drop(self.earliest);
        let instances = std::mem::replace(&mut self.schedule.spec.instances, 1);
        self.schedule.verify()?.replicate(instances)
    }

    /// Keeps the error for `build`, and frees the steps, since the caller may need the memory.
    fn fail(&mut self, error: PlanError) {
        self.layout = Err(error);
        (self.schedule.steps, self.simultaneous, self.lanewise) = Default::default();
        self.earliest = Table::new(Earliest::default());
    }

    fn resolve(
        &mut self,
        rank: usize,
        sources: impl IntoIterator<Item = Chunks>,
        destinations: impl IntoIterator<Item = Chunks>,
        origin: Origin,
    ) -> Result<Transfer, PlanError> {
        let mut sources = sources.into_iter().peekable();
        let count = sources.peek().map_or(0, |first| first.count);
        let sources = self.locate_all(sources, count, &origin)?;
        let destinations = self.locate_all(destinations, count, &origin)?;
        let (channel, origin) = (self.channel, Some(origin));
        let transfer = Transfer { rank, count, sources, destinations, channel, origin };
        let accesses = self.accesses.saturating_add(transfer.accesses());
        self.accesses = within("chunk accesses", accesses, MAX_ACCESSES)?;
        Ok(transfer)
    }

    fn locate_all(
        &mut self,
        ranges: impl IntoIterator<Item = Chunks>,
        count: usize,
        origin: &Origin,
    ) -> Result<Vec<Chunk>, PlanError> {
        self.operands.clear();
        for range in ranges {
            let invalid = |problem| PlanError::Invalid(format!("{origin}: {problem}"));
            let first = self.locate(range, count).map_err(invalid)?;
            self.operands.try_push(first)?;
        }
        let mut located = self.spare.pop().unwrap_or_default();
        located.clear();
        located.try_reserve_exact(self.operands.len()).map_err(memory::exhausted)?;
        located.extend_from_slice(&self.operands);
        Ok(located)
    }

    /// The first chunk of `range`, if it is in bounds and `count` chunks long.
    #[inline]
    fn locate(&self, range: Chunks, count: usize) -> Result<Chunk, String> {
        let layout = self.layout.as_ref().map_err(PlanError::to_string)?;
        let Chunks { buffer: PlanBuffer { area, part }, rank, start, .. } = range;
        let (name, extent) = match area {
            Area::Scratch => {
                let part = self.scratch.get(part).ok_or("this scratch is another builder's")?;
                (Some(&part.0), part.1.clone())
            }
            _ => (None, 0..layout.len(area)),
        };
        let end = start + range.count;
        let problem = if rank >= layout.ranks {
            format!("there are {} ranks", layout.ranks)
        } else if end > extent.len() {
            format!("that buffer has {} chunks", extent.len())
        } else if range.count != count {
            format!("the transfer's first source has {count} chunks")
        } else {
            return Ok(Chunk::new(rank, area, extent.start + start));
        };
        let name = name.map(|name| format!(" {}", Quoted(name))).unwrap_or_default();
        Err(format!("cannot use rank {rank} {area}{name}[{start}..{end}]: {problem}"))
    }

    /// Puts `group` into the earliest step that suits all of its transfers.
    fn place(
        &mut self,
        group: impl AsRef<[Transfer]> + IntoIterator<Item = Transfer>,
    ) -> Result<(), PlanError> {
        let (Ok(layout), [_, ..]) = (&self.layout, group.as_ref()) else { return Ok(()) };
        let cells = group.as_ref().iter().flat_map(|transfer| {
            let reads = transfer.sources.iter().map(|first| (first, false));
            let writes = transfer.destinations.iter().map(|first| (first, true));
            reads.chain(writes).flat_map(move |(&first, is_write)| {
                let start = layout.local_cell(first);
                let index = move |cell| (cell * layout.ranks + first.rank, is_write);
                (start..start + transfer.count).map(index)
            })
        });
        let step = cells.clone().fold(self.first_open_step as u32, |step, (cell, is_write)| {
            let cell = self.earliest.get(cell);
            step.max(if is_write { cell.write } else { cell.read })
        });
        cells.clone().try_for_each(|(cell, is_write)| {
            let cell = self.earliest.get_mut(cell)?;
            // A chunk may be overwritten in the very step that reads it.
            cell.write = cell.write.max(step + u32::from(is_write));
            cell.read = if is_write { step + 1 } else { cell.read };
            Ok::<(), PlanError>(())
        })?;
        drop(cells);
        let (steps, step) = (&mut self.schedule.steps, step as usize);
        steps.try_grow_to(step + 1)?;
        group.into_iter().try_for_each(|transfer| steps[step].try_push(transfer))
    }
}

/// Support for lowering a built-in algorithm while it is being built.
impl PlanBuilder {
    pub(crate) fn for_target(
        spec: Spec,
        chunks_per_share: usize,
        target: Target<'_>,
    ) -> Result<Self, PlanError> {
        let mut plan = Self::from_spec(spec, chunks_per_share);
        if let Ok(layout) = &plan.layout
            && let Some(lanewise) = Lanewise::new(target, layout)?
        {
            plan.earliest = Table::sparse(0, Earliest::default())?;
            plan.lanewise = Some(Box::new(lanewise));
        }
        Ok(plan)
    }

    /// Whether transfers should each carry one lane, so that lanes can end early.
    pub(crate) fn is_lanewise(&self) -> bool {
        self.lanewise.is_some()
    }

    /// Puts the transfers that follow into `step` or a later one.
    pub(crate) fn start_at(&mut self, step: usize) {
        self.first_open_step = step;
    }

    /// Marks the lanes added so far as complete. Lanes must be added in numerical order.
    pub(crate) fn end_lanes(&mut self) {
        self.hand_over(Lanewise::add);
    }

    /// Writes all of a plan whose lanes are the same for each of `owners`, but for a rotation of the nodes
    /// and of the ranks inside them. The owners come in the order of their lanes.
    ///
    /// `write` adds the lanes of one owner. For a whole plan it is called with each. Otherwise it is called
    /// only with the first, whose lanes are proved and then rotated.
    pub(crate) fn rotate_lanes(
        &mut self,
        mut owners: impl Iterator<Item = usize>,
        write: impl Fn(&mut Self, usize),
    ) {
        if !self.is_lanewise() {
            owners.for_each(|owner| write(self, owner));
        } else if let Some(first) = owners.next() {
            write(self, first);
            self.hand_over(|to, lanes, layout| to.add_rotations(lanes, layout, first, owners));
        }
    }

    /// Gives the steps so far to `add`, and forgets them.
    fn hand_over(
        &mut self,
        add: impl FnOnce(&mut Lanewise, &Schedule, &Layout) -> Result<(), PlanError>,
    ) {
        let (Ok(layout), Some(lanewise)) = (&self.layout, &mut self.lanewise) else { return };
        let added = add(lanewise, &self.schedule, layout).and_then(|()| {
            self.schedule.steps.iter_mut().flat_map(|step| step.drain(..)).try_for_each(|it| {
                self.spare.try_push(it.sources)?;
                self.spare.try_push(it.destinations)
            })
        });
        self.earliest.clear();
        if let Err(error) = added {
            self.fail(error);
        }
    }

    /// Like [`build`](Self::build), for targets other than a whole plan.
    pub(crate) fn finish_lanes(mut self) -> Result<Lanewise, PlanError> {
        self.end_lanes();
        let (layout, lanewise) = (self.layout?, self.lanewise.expect("the target is not a plan"));
        lanewise.check_complete(&layout).map(|()| *lanewise)
    }
}
