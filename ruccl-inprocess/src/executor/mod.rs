//! Binding a plan to the ranks' buffers, and running it on the host or handing it to a device.

mod device;
pub(crate) mod direct;
mod host;
mod scratch;
mod staging;
mod work_queue;

use std::sync::Arc;

pub(crate) use device::exit_engine;
use ruccl_core::CollectiveAlgorithm::Direct;
use ruccl_core::backend::{Call, Operation, Region, Shares};
use ruccl_core::engine::{Area, Fence};
use ruccl_core::kernel::{Kernel, Operands};
use ruccl_core::{Collective, CollectiveStats, ElementType, Error, ErrorKind, ReduceOp, Result};
use ruccl_plan::program::{Operand, Program};
use ruccl_plan::{Goal, Plan};
pub(crate) use work_queue::WorkQueue;

use crate::planner::{Choice, Compiled, Planner};

/// What is known once a call has been bound.
#[derive(Clone, Debug, Default)]
pub(crate) struct Bound {
    pub(crate) stats: CollectiveStats,
    /// If a device took the job, the point at which it is complete. Otherwise the host runs it.
    pub(crate) launched: Option<Fence>,
}

/// One call's plan and buffers.
///
/// It is reused from call to call. A repeat allocates nothing, works nothing out again, and writes
/// only what has changed, so that the job stays in every worker's cache.
#[derive(Debug)]
pub(crate) struct Job {
    /// The plans that it has run, the current one first. This spares repeats the planner's lock.
    recent: Vec<((Choice, bool), Arc<Compiled>)>,
    /// Present if the host runs the direct algorithm, and so no plan.
    direct: Option<Collective>,
    /// Each rank's input and output.
    regions: Vec<[Region; 2]>,
    /// Whether the call leaves the host nothing to do.
    is_idle: bool,
    /// What the fields below were worked out for, unless its shares were uneven.
    outline: Option<Outline>,
    element: ElementType,
    op: ReduceOp,
    kernel: Kernel,
    shares: ShareTable,
    /// Each lane's part of a share. Laid end to end, the parts number every byte of the job.
    spans: Vec<Span>,
    tuning: host::Tuning,
    stats: CollectiveStats,
    scratch: scratch::Pool,
}

/// A call, apart from the addresses of its buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Outline {
    choice: Choice,
    in_place: bool,
    on_device: bool,
    element: ElementType,
    op: ReduceOp,
    share_len: usize,
}

/// Who moves the data of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mover {
    Host,
    Engine,
    /// The engine's memory holds nothing. The job is laid out only for its statistics, as for the host.
    Nobody,
}

/// Copies host memory as a job would.
///
/// # Safety
///
/// As for [`std::ptr::copy_nonoverlapping`], and the source is initialised.
#[inline]
pub(crate) unsafe fn copy_bytes(from: *const u8, to: *mut u8, bytes: usize) {
    // Choosing a kernel would take longer than a short copy.
    if bytes <= 256 {
        // SAFETY: both are valid for this length, and apart.
        return unsafe { from.copy_to_nonoverlapping(to, bytes) };
    }
    let operands = Operands { sources: &[from], destinations: &[to], bytes, divisor: 1 };
    // SAFETY: both are valid for this length, and apart.
    unsafe { Kernel::new(ElementType::U8, ReduceOp::BitOr).run(&operands) };
}

/// Stores `value` only if that changes anything.
#[inline]
fn update<T: PartialEq>(place: &mut T, value: T) {
    if *place != value {
        *place = value;
    }
}

/// All in bytes.
#[derive(Clone, Copy, Debug)]
struct Span {
    /// Where the lane's part starts within its share.
    offset: usize,
    len: usize,
    /// The total length of this lane and those before it.
    end: usize,
}

/// Where the shares of each buffer start, in elements.
#[derive(Debug, Default)]
struct ShareTable {
    even_len: usize,
    /// For uneven shares, rows of running totals: one for all buffers, or one for each.
    starts: Vec<usize>,
    row_stride: usize,
}

impl ShareTable {
    #[inline]
    fn start(&self, rank: usize, area: Area, share: usize) -> usize {
        if self.starts.is_empty() {
            share * self.even_len
        } else {
            self.starts[(2 * rank + area as usize) * self.row_stride + share]
        }
    }

    /// The share of an all-to-all that holds the element at `index`.
    #[inline]
    fn share_at(&self, rank: usize, area: Area, index: usize) -> usize {
        if self.starts.is_empty() {
            return index / self.even_len;
        }
        let row = &self.starts[(2 * rank + area as usize) * self.row_stride..][..self.row_stride];
        row.partition_point(|&start| start <= index) - 1
    }

    fn fill<'a>(&mut self, even_len: usize, ranks: usize, calls: impl Fn(usize) -> &'a Call<'a>) {
        self.starts.clear();
        (self.even_len, self.row_stride) = (even_len, 0);
        if let Shares::Counts(counts) = &calls(0).form.shares {
            self.push_row(counts);
        }
        for rank in 0..ranks {
            let Shares::Pairwise { send, recv } = &calls(rank).form.shares else { break };
            self.row_stride = ranks + 1;
            self.starts.reserve(2 * (ranks - rank) * self.row_stride);
            self.push_row(send);
            self.push_row(recv);
        }
    }

    fn push_row(&mut self, counts: &[usize]) {
        let mut total = 0;
        self.starts.push(0);
        self.starts.extend(counts.iter().map(|count| {
            total += count;
            total
        }));
    }
}

impl Default for Job {
    fn default() -> Self {
        let (element, op) = (ElementType::U8, ReduceOp::Sum);
        Self {
            recent: Vec::new(),
            direct: None,
            is_idle: true,
            outline: None,
            stats: CollectiveStats::default(),
            element,
            op,
            kernel: Kernel::new(element, op),
            regions: Vec::new(),
            shares: ShareTable::default(),
            spans: Vec::new(),
            tuning: host::Tuning::default(),
            scratch: scratch::Pool::default(),
        }
    }
}

impl Job {
    /// Binds the calls of every rank of the planner's group, and launches them if they use device
    /// memory. What is left for the host is [`items`](Self::items).
    ///
    /// # Safety
    ///
    /// The calls agree, and their regions stay lent until the job is complete and, if it was
    /// launched, until each rank has exited its engine.
    #[inline]
    pub(crate) unsafe fn bind<'a>(
        &mut self,
        planner: &Planner,
        calls: impl Fn(usize) -> &'a Call<'a>,
        background: bool,
    ) -> Result<Bound> {
        let (in_place, mover) = self.take_regions(planner.ranks(), &calls);
        let first = calls(0);
        let Some(choice) = planner.choose(first, mover != Mover::Host)? else {
            update(&mut self.is_idle, true);
            return Ok(Bound::default());
        };
        let share_len = match first.form.operation {
            Operation::Custom(_) => custom_share_len(&planner.plan(choice)?, &self.regions)?,
            _ => first.len,
        };
        self.lay_out(planner, (choice, in_place, mover == Mover::Engine), share_len, &calls)?;
        // SAFETY: the calls agree and stay lent, and the job has been laid out for them.
        unsafe { self.place(calls, mover, background) }
    }

    /// Like [`bind`](Self::bind), for a send and its receive, which members `from` and `to` made.
    ///
    /// # Safety
    ///
    /// As for [`bind`](Self::bind).
    pub(crate) unsafe fn bind_message<'a>(
        &mut self,
        planner: &Planner,
        calls: &'a [Call<'a>; 2],
        [from, to]: [usize; 2],
        background: bool,
    ) -> Result<Bound> {
        let calls = |side: usize| &calls[side];
        let (_, mover) = self.take_regions(2, &calls);
        let on_device = mover == Mover::Engine;
        self.lay_out(planner, (planner.message(from, to), false, on_device), calls(0).len, &calls)?;
        // SAFETY: the halves agree and stay lent, and the job has been laid out for them.
        let mut bound = unsafe { self.place(calls, mover, background) }?;
        if from == to {
            bound.stats = CollectiveStats::default();
        }
        Ok(bound)
    }

    /// Binds a direct call on the host, and runs one of so many equal stripes of it. Threads with jobs of their
    /// own can run the others.
    ///
    /// # Safety
    ///
    /// The ranks have made calls that agree with `call`, which has even shares, on these `regions`. Those
    /// are lent, and no other thread runs this stripe.
    pub(crate) unsafe fn run_stripe(
        &mut self,
        planner: &Planner,
        call: &Call<'_>,
        regions: impl Fn(usize) -> [Region; 2],
        (stripe, stripes): (usize, usize),
    ) {
        self.regions.clear();
        self.regions.extend((0..planner.ranks()).map(regions));
        let collective = call.form.collective().expect("only collectives have buffers");
        let outline = (Choice::Direct { collective, sharded: false }, call.in_place, false);
        self.lay_out(planner, outline, call.len, &|_| call).expect("it needs no plan");
        // SAFETY: the regions are lent, and the stripes' ranges are apart.
        unsafe { self.run_ranges([self.range_of(stripe, stripes)].into_iter()) };
    }

    /// Returns whether any call is in place, and who moves the data.
    #[inline]
    fn take_regions<'a>(
        &mut self,
        ranks: usize,
        calls: &impl Fn(usize) -> &'a Call<'a>,
    ) -> (bool, Mover) {
        if self.regions.len() != ranks {
            self.regions.resize(ranks, [Region::EMPTY; 2]);
        }
        let (mut in_place, mut on_device) = (false, false);
        for (rank, regions) in self.regions.iter_mut().enumerate() {
            let call = calls(rank);
            in_place |= call.in_place;
            on_device |= call.input.on_device() | call.output.on_device();
            update(regions, [call.input, call.output]);
        }
        let moves_data = || calls(0).entered.as_ref().is_none_or(|it| it.engine.moves_data());
        let mover = match on_device {
            false => Mover::Host,
            true if moves_data() => Mover::Engine,
            true => Mover::Nobody,
        };
        (in_place, mover)
    }

    /// Works out everything that does not depend on addresses, unless the last call did.
    #[inline]
    fn lay_out<'a>(
        &mut self,
        planner: &Planner,
        (choice, in_place, on_device): (Choice, bool, bool),
        share_len: usize,
        calls: &impl Fn(usize) -> &'a Call<'a>,
    ) -> Result<()> {
        let first = calls(0);
        let (element, op) = (first.element, first.form.op.unwrap_or(ReduceOp::Sum));
        let outline = matches!(first.form.shares, Shares::Even).then_some(Outline {
            choice,
            in_place,
            on_device,
            element,
            op,
            share_len,
        });
        if outline.is_some() && outline == self.outline {
            return Ok(());
        }
        let key = (choice, in_place);
        let known = self.recent.iter().position(|(known, _)| *known == key);
        let direct = match known {
            Some(index) if on_device || self.recent[index].1.algorithm != Direct => {
                self.recent.swap(0, index);
                None
            }
            _ => {
                let direct = planner.direct(choice, in_place)?.filter(|_| !on_device);
                if direct.is_none() {
                    self.recent.insert(0, (key, planner.compile(choice, in_place)?));
                }
                direct
            }
        };
        (self.direct, self.outline, self.element, self.op) = (direct, outline, element, op);
        self.shares.fill(share_len, self.regions.len(), calls);
        if let Some(collective) = direct {
            self.measure_direct_lanes(collective);
            self.stats = match choice {
                Choice::Message { between_nodes } => {
                    direct::stats_of([1, between_nodes.into()].map(|it| it * self.spans[0].len))
                }
                _ => self.direct_stats(collective, planner.nodes()),
            };
        } else {
            self.measure_lanes();
            self.stats = self.program().stats(|lane| self.spans[lane].len);
            self.stats.algorithm = self.compiled().algorithm.clone();
        }
        self.tuning = self.tune(planner, in_place);
        let kernel = Kernel::new(element, op);
        self.kernel = if self.tuning.streams { kernel.streaming() } else { kernel };
        Ok(())
    }

    /// Hands the job to the device, or leaves it for the host.
    ///
    /// # Safety
    ///
    /// As for [`bind`](Self::bind).
    #[inline]
    unsafe fn place<'a>(
        &mut self,
        calls: impl Fn(usize) -> &'a Call<'a>,
        mover: Mover,
        background: bool,
    ) -> Result<Bound> {
        let on_device = mover != Mover::Host;
        update(&mut self.is_idle, on_device);
        // SAFETY: the regions stay lent until each rank has exited its engine.
        let launched =
            on_device.then(|| unsafe { self.launch(calls, mover, background) }).transpose()?;
        Ok(Bound { stats: self.stats.clone(), launched })
    }

    fn measure_lanes(&mut self) {
        let (program, size) = (&self.recent[0].1.program, self.element.size());
        let (shares, regions) = (&self.shares, &self.regions);
        let mut end = 0;
        self.spans.clear();
        self.spans.extend(program.lanes().iter().map(|lane| {
            let (rank, share) = lane.source();
            let share_len = match regions[rank][0].len() {
                _ if shares.starts.is_empty() => shares.even_len,
                // An input of one share, as in a gather, has no row in the table.
                whole if !program.splits_inputs() => whole,
                _ => {
                    shares.start(rank, Area::Input, share + 1)
                        - shares.start(rank, Area::Input, share)
                }
            };
            let part = program.part(lane, share_len);
            end += part.len() * size;
            Span { offset: part.start * size, len: part.len() * size, end }
        }));
    }

    /// The current plan. There is one unless the job is [`direct`](Self::direct).
    #[inline]
    fn compiled(&self) -> &Compiled {
        &self.recent[0].1
    }

    #[inline]
    fn program(&self) -> &Program {
        &self.compiled().program
    }

    /// The element at which the share that an operand names starts, in its input or output.
    #[inline]
    fn share_start(&self, operand: Operand) -> usize {
        self.shares.start(operand.rank(), operand.area(), operand.slot())
    }
}

/// The length of a share, when `plan` is called by name on these regions.
fn custom_share_len(plan: &Plan, regions: &[[Region; 2]]) -> Result<usize> {
    let (spec, ranks) = (plan.spec(), regions.len());
    let shares = |rank| match &spec.goal {
        Goal::Standard(collective) => {
            let root = collective.root().unwrap_or(rank);
            (collective.input_shares(root, ranks), collective.output_shares(rank, ranks))
        }
        Goal::Custom(custom) => (custom.input_shares, custom.output_shares),
        _ => (1, usize::MAX),
    };
    // The ranks have agreed on the length of the input.
    let len = regions[0][0].len() / shares(0).0;
    for (rank, [input, output]) in regions.iter().enumerate() {
        let (inputs, outputs) = shares(rank);
        if input.len() != len * inputs
            || outputs > 0 && len.checked_mul(outputs) != Some(output.len())
        {
            let problem = format!(
                "plan {:?} needs an input of {inputs} equal shares and an output of {outputs}, \
                 but rank {rank} of the group has {} and {} elements",
                spec.name,
                input.len(),
                output.len()
            );
            return Err(Error::new(ErrorKind::InvalidLength, problem));
        }
    }
    Ok(len)
}
