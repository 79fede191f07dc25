//! Handing a job to a device's engine.

use std::collections::{BTreeMap, HashMap};

use ruccl_core::backend::{Call, Entered, catch_panic};
use ruccl_core::engine::{self, Area, Fence, Member, Place, Transfer};
use ruccl_core::{Error, ErrorKind, ReduceOp, Result};
use ruccl_plan::program::Operand;

use super::{Job, Mover};

/// Slots of scratch start at multiples of this many elements, so that they allow wide accesses.
const SCRATCH_ALIGNMENT: usize = 16;

/// Exits the engine that a rank entered. Its panic is an error, since other ranks have yet to exit.
pub(crate) fn exit_engine(entered: &Entered, done: &Fence) -> Result<()> {
    let exited = catch_panic(|| entered.engine.exit(done));
    exited.unwrap_or_else(|panic| Err(Error::device(format!("it panicked: {panic}"))))
}

impl Job {
    /// # Safety
    ///
    /// As for [`bind`](Self::bind).
    pub(super) unsafe fn launch<'a>(
        &mut self,
        calls: impl Fn(usize) -> &'a Call<'a>,
        mover: Mover,
        background: bool,
    ) -> Result<Fence> {
        let entered = |rank| {
            calls(rank).entered.as_ref().ok_or_else(|| {
                let problem =
                    format!("rank {rank} of the group cannot reach the others' device memory");
                Error::new(ErrorKind::WrongDevice, problem)
            })
        };
        // An engine is given a basic type wherever that gives the same result.
        let reduces = mover == Mover::Engine && self.program().reduces();
        let element =
            if reduces { self.op.folded_type(self.element) } else { self.element.basic() };
        let mut job = engine::Job::new(element, self.op, background);
        let (mut has_fold, mut applies_weightings) = (true, true);
        for (rank, regions) in self.regions.iter().enumerate() {
            let [input, output] = regions.map(|region| region.cast(self.element, element));
            let Entered { engine, fence } = entered(rank)?;
            has_fold &= engine.has_fold(element, self.op);
            applies_weightings &= engine.applies_weightings();
            job.members.push(Member { entered: fence.clone(), input, output, scratch_len: 0 });
        }
        let engine = &*entered(0)?.engine;
        if mover == Mover::Engine {
            self.write_steps(&mut job);
            has_fold &= applies_weightings || job.weightings.is_empty();
            if !has_fold && !only_copies_basic_elements(&job) {
                // SAFETY: the members are those of the calls, which the caller keeps lent.
                return unsafe { self.run_staged(engine, &job.members, background) };
            }
        }
        // SAFETY: each call's regions were lent for the engine that it entered, and the caller
        // keeps them lent. The program stays within the shares, and the scratch is counted here.
        unsafe { engine.launch(&job) }
    }

    fn write_steps(&self, job: &mut engine::Job) {
        let (program, size) = (self.program(), job.element.size());
        let lanes = program.lanes().iter().zip(&self.spans);
        let mut steps = BTreeMap::<usize, Vec<_>>::new();
        for (lane, span) in lanes.filter(|(_, span)| span.len > 0) {
            let len = span.len / size;
            let mut slots = HashMap::new();
            for step in program.moves(lane) {
                let mut place = |&operand: &Operand| {
                    let (member, area) = (operand.rank(), operand.area());
                    let offset = if area == Area::Scratch {
                        *slots.entry((member, operand.slot())).or_insert_with(|| {
                            let used = &mut job.members[member].scratch_len;
                            std::mem::replace(used, *used + len.next_multiple_of(SCRATCH_ALIGNMENT))
                        })
                    } else {
                        (self.share_start(operand) * self.element.size() + span.offset) / size
                    };
                    Place { member, area, offset }
                };
                let (reads, writes) = program.operands(step);
                let sources: Vec<Place> = reads.iter().map(&mut place).collect();
                let mut destinations: Vec<Place> = writes.iter().map(&mut place).collect();
                if let &[source] = &sources[..] {
                    destinations.retain(|&destination| !is_same_memory(job, source, destination));
                }
                if destinations.is_empty() {
                    continue;
                }
                let (divisor, weighting) = match self.op {
                    ReduceOp::Mean => (step.divisor(), program.weighting(step)),
                    _ => (1, None),
                };
                let transfer =
                    Transfer { member: step.rank(), len, divisor, sources, destinations };
                steps.entry(step.step()).or_default().push((transfer, weighting));
            }
        }
        for (step, transfers) in steps.into_values().enumerate() {
            let (transfers, weightings): (_, Vec<_>) = transfers.into_iter().unzip();
            job.steps.push(transfers);
            let weightings = weightings.into_iter().enumerate();
            job.weightings.extend(weightings.filter_map(|(index, it)| Some(((step, index), it?))));
        }
    }
}

/// Whether a copy would go from a rank's input onto itself, in a call that is in place.
fn is_same_memory(job: &engine::Job, from: Place, to: Place) -> bool {
    let locate = |place: Place| {
        let Member { input, output, .. } = job.members[place.member];
        [input, output].get(place.area as usize)?.slice(place.offset..place.offset, job.element)
    };
    from.member == to.member && locate(from).is_some_and(|source| Some(source) == locate(to))
}

/// Whether every engine can run `job`.
fn only_copies_basic_elements(job: &engine::Job) -> bool {
    job.element.is_basic() && job.steps.iter().flatten().all(|it| it.sources.len() == 1)
}
