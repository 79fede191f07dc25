//! Adding up the gradients of one step, over backward passes and over ranks.
//!
//! A sum is linear, so it may be made in two rounds. The first runs during the step's last backward pass. Its
//! buckets follow the order in which gradients came in the step before, so all ranks start them in one order.
//! The second round takes whatever came late or for the first time.

use std::collections::BTreeSet;
use std::fmt;

use ruccl_core::observation::{Origin, observe};
use ruccl_core::{
    Comm, Communicator, Error, ErrorKind, InProcessDevice, Placement, ReduceOp, Request, Result,
};

use super::{Arithmetic, Declaration, Entry, Groups, Model, Piece};
use crate::averaging::fill_buckets;
use crate::call::verifies_replicas;
use crate::observation::snapshot;
use crate::{Loss, Operation, TensorCall, TensorType};

const SUM: Operation = Operation::AllReduce { op: ReduceOp::Sum, loss: Loss::PerRank };

/// One backward pass of a step.
#[derive(Clone, Copy, Debug)]
pub struct Pass {
    /// The number of items that the loss is a mean over. The adapter has multiplied the loss by it.
    /// With 0 the pass's gradients are discarded.
    pub weight: usize,
    /// The loss, on the last stage.
    pub loss: Option<f64>,
    /// Whether it is the step's last, during which gradients may be sent.
    pub is_last: bool,
}

/// What a step has computed. `T` is the framework's tensor.
#[derive(Debug)]
#[non_exhaustive]
pub struct Reduced<T> {
    /// For each of the model's entries, this rank's piece of the gradient of the mean loss. It is absent if
    /// no rank used the parameter.
    pub gradients: Vec<Option<T>>,
    /// The mean loss over all ranks and passes. It is 0 if no pass had a weight.
    pub loss: f64,
}

/// The gradients of a [`Model`] on their way to the optimiser.
pub struct Reduction<F: Arithmetic> {
    bucket_bytes: usize,
    /// The buckets of the first round. Each parameter comes with how many gradients it got in one pass.
    plan: Vec<Vec<(usize, u32)>>,
    step: Step<F::Tensor>,
}

struct Step<T> {
    pass: Option<Pass>,
    slots: Vec<Slot<T>>,
    arrivals: u32,
    /// The sharded parameters whose gradients are scattered at the end of each pass.
    held_whole: BTreeSet<usize>,
    /// The sum of the weights, and that of the losses times their weights.
    totals: [f64; 2],
    started: Vec<(Vec<usize>, Request<'static, Vec<T>>)>,
}

#[derive(Clone)]
struct Slot<T> {
    /// The gradient of what the rank's layers compute with, until it is scattered on the `shard` axis.
    whole: Option<T>,
    /// The gradient of the rank's piece, until it is sent on the `data` axis.
    piece: Option<T>,
    is_used: bool,
    /// How many gradients it has got in this pass, and when it got the last.
    count: u32,
    last_arrival: u32,
}

impl<T> Default for Step<T> {
    fn default() -> Self {
        let (slots, held_whole, started) = Default::default();
        Self { pass: None, slots, arrivals: 0, held_whole, totals: [0.0; 2], started }
    }
}

fn add_to<F: Arithmetic>(sum: &mut Option<F::Tensor>, term: F::Tensor) -> Result<()> {
    *sum = Some(sum.take().map_or(Ok(term.clone()), |sum| F::add(&sum, &term))?);
    Ok(())
}

impl<F: Arithmetic> Reduction<F> {
    /// Gradients travel on the `data` axis in buckets of up to this size.
    pub fn new(bucket_bytes: usize) -> Self {
        Self { bucket_bytes, plan: Vec::new(), step: Step::default() }
    }

    fn make_slots(&mut self, model: &Model<F, impl InProcessDevice>) {
        let empty = Slot { whole: None, piece: None, is_used: false, count: 0, last_arrival: 0 };
        self.step.slots.resize(model.entries.len(), empty);
    }

    /// Begins a backward pass.
    pub fn begin(&mut self, model: &Model<F, impl InProcessDevice>, pass: Pass) {
        self.make_slots(model);
        let Step { slots, totals, .. } = &mut self.step;
        slots.iter_mut().for_each(|slot| slot.count = 0);
        if let Some(loss) = pass.loss.filter(|_| pass.weight > 0 && model.groups.tensor.rank() == 0)
        {
            *totals = [totals[0] + pass.weight as f64, totals[1] + loss * pass.weight as f64];
        }
        self.step.pass = Some(pass);
    }

    /// Notes sharded parameters that no layer will [`scatter`](Self::scatter).
    pub fn hold_whole(&mut self, indices: &[usize]) {
        self.step.held_whole.extend(indices);
    }

    /// Takes a `gradient` of what the rank's layers compute with, for the parameter `index`.
    pub fn receive<D: InProcessDevice>(
        &mut self,
        (model, call): (&Model<F, D>, &TensorCall<F, D>),
        index: usize,
        gradient: F::Tensor,
    ) -> Result<()> {
        let pass = self.pass()?;
        let slot = &mut self.step.slots[index];
        if pass.weight > 0 {
            slot.is_used = true;
            add_to::<F>(
                if model.is_sharded() { &mut slot.whole } else { &mut slot.piece },
                gradient,
            )?;
        }
        if model.is_sharded() { Ok(()) } else { self.note_arrivals((model, call), &[index]) }
    }

    /// The pass that is under way.
    pub fn pass(&self) -> Result<Pass> {
        let problem = "these weights get their gradients only from `Parameters::backward`, \
                       `accumulate` and `pipeline`, and not from the tensor's own `backward`";
        self.step.pass.ok_or_else(|| Error::new(ErrorKind::InvalidArgument, problem))
    }

    /// Adds up the gradients of these sharded parameters on the `shard` axis, and keeps this rank's pieces.
    pub fn scatter<D: InProcessDevice>(
        &mut self,
        (model, call): (&Model<F, D>, &TensorCall<F, D>),
        indices: &[usize],
    ) -> Result<()> {
        let whole = indices.iter().map(|&index| {
            let entry = &model.entries[index];
            self.step.slots[index]
                .whole
                .take()
                .map_or_else(|| zeros(call, &entry.values, &entry.used), Ok)
        });
        let pieces =
            model.across_shards(call, indices, whole.collect::<Result<_>>()?, |counts| {
                Operation::ReduceScatter { dim: 0, counts: Some(counts), op: ReduceOp::Sum }
            })?;
        for (&index, piece) in indices.iter().zip(pieces) {
            add_to::<F>(&mut self.step.slots[index].piece, piece)?;
        }
        self.note_arrivals((model, call), indices)
    }

    /// Starts every bucket that these gradients complete, if this is the last pass.
    fn note_arrivals<D: InProcessDevice>(
        &mut self,
        (model, call): (&Model<F, D>, &TensorCall<F, D>),
        indices: &[usize],
    ) -> Result<()> {
        for &index in indices {
            self.step.arrivals += 1;
            let slot = &mut self.step.slots[index];
            (slot.count, slot.last_arrival) = (slot.count + 1, self.step.arrivals);
        }
        while self.pass()?.is_last
            && let Some(next) = self.plan.get(self.step.started.len())
            && next.iter().all(|&(index, count)| self.step.slots[index].count >= count)
        {
            self.start((model, call), next.iter().map(|it| it.0).collect())?;
        }
        Ok(())
    }

    /// Starts to add up a bucket on the `data` axis.
    fn start<D: InProcessDevice>(
        &mut self,
        (model, call): (&Model<F, D>, &TensorCall<F, D>),
        bucket: Vec<usize>,
    ) -> Result<()> {
        let terms = bucket.iter().map(|&index| self.take_piece((model, call), index));
        let terms = terms.collect::<Result<Vec<_>>>()?;
        let call = on_group(call, &model.groups.data, &model.entries[bucket[0]].declaration.name);
        let request = call.start_together(&Vec::from_iter(terms.iter().map(|term| (SUM, term))));
        self.step.started.push((bucket, request));
        Ok(())
    }

    fn take_piece<D: InProcessDevice>(
        &mut self,
        (model, call): (&Model<F, D>, &TensorCall<F, D>),
        index: usize,
    ) -> Result<F::Tensor> {
        let entry = &model.entries[index];
        self.step.slots[index]
            .piece
            .take()
            .map_or_else(|| zeros(call, &entry.values, &entry.piece), Ok)
    }

    /// Ends a backward pass.
    pub fn end<D: InProcessDevice>(
        &mut self,
        model: (&Model<F, D>, &TensorCall<F, D>),
    ) -> Result<()> {
        let held_whole = Vec::from_iter(self.step.held_whole.iter().copied());
        self.scatter(model, &held_whole)?;
        self.step.pass = None;
        Ok(())
    }

    /// Forgets the step after a failure. Calls that it has started end in the background.
    pub fn abandon(&mut self) {
        let started = std::mem::take(&mut self.step).started;
        started.into_iter().for_each(|(_, request)| drop(request.into_future()));
    }

    /// Ends the step. Every rank of the grid must call this, even one that has made no pass.
    #[track_caller]
    pub fn finish<D: InProcessDevice>(
        &mut self,
        (model, call): (&Model<F, D>, &TensorCall<F, D>),
    ) -> Result<Reduced<F::Tensor>> {
        self.make_slots(model);
        let (groups, entries) = (&model.groups, &model.entries);
        while let Some(next) = self.plan.get(self.step.started.len()) {
            self.start((model, call), next.iter().map(|it| it.0).collect())?;
        }
        let all = on_group(call, &groups.all, "gradients").attributed();
        let mut facts = vec![[0u32; 4]; model.total.unwrap_or_default()];
        for (entry, slot) in entries.iter().zip(&self.step.slots) {
            let Slot { is_used, count, last_arrival, .. } = *slot;
            facts[entry.number] =
                [is_used.into(), slot.piece.is_some().into(), count, last_arrival];
        }
        all.all_reduce(facts.as_flattened_mut(), ReduceOp::Max)?;
        all.all_reduce(&mut self.step.totals, ReduceOp::Sum)?;
        let [weight, loss] = self.step.totals;
        let fact = |which: usize| {
            let facts = &facts;
            move |index: usize| facts[entries[index].number][which]
        };
        let [is_used, is_late, count, last_arrival] = [0, 1, 2, 3].map(fact);

        let mut used = Vec::from_iter((0..entries.len()).filter(|&index| is_used(index) > 0));
        used.sort_by_key(|&index| (last_arrival(index), entries[index].number));
        if groups.data.world_size() > 1 {
            let limit = self.bucket_bytes;
            let buckets = |indices: &[usize]| {
                fill_buckets(indices, |index| F::tensor_type(&entries[index].values), limit)
            };
            let late = Vec::from_iter(used.iter().copied().filter(|&index| is_late(index) > 0));
            buckets(&late).into_iter().try_for_each(|bucket| self.start((model, call), bucket))?;
            let with_counts =
                |bucket: Vec<usize>| bucket.into_iter().map(|it| (it, count(it))).collect();
            self.plan = buckets(&used).into_iter().map(with_counts).collect();
        }
        self.step.started.reverse();
        while let Some((bucket, request)) = self.step.started.pop() {
            for (index, sum) in bucket.into_iter().zip(request.finish()?) {
                add_to::<F>(&mut self.step.slots[index].piece, sum)?;
            }
        }
        for (index, stages) in model.tied.iter().filter(|(index, _)| is_used(*index) > 0) {
            let call = on_group(call, stages, &entries[*index].declaration.name);
            self.step.slots[*index].piece =
                Some(call.run(SUM, &self.take_piece((model, &call), *index)?)?);
        }

        let mut gradients = vec![None; entries.len()];
        for index in used {
            gradients[index] =
                Some(F::scale(&self.take_piece((model, call), index)?, 1.0 / weight.max(1.0))?);
        }
        self.step = Step::default();
        let reduced = Reduced { gradients, loss: loss / weight.max(1.0) };
        reduced.check((model, call)).map(|()| reduced)
    }
}

impl<T> Reduced<T> {
    /// Observes the step, and verifies that replicas have the same weights and will keep them so.
    #[track_caller]
    fn check<F: Arithmetic<Tensor = T>, D: InProcessDevice>(
        &self,
        (model, call): (&Model<F, D>, &TensorCall<F, D>),
    ) -> Result<()> {
        let entries = model.entries.iter().zip(&self.gradients);
        let mut used =
            Vec::from_iter(entries.filter_map(|(entry, it)| Some((entry, it.as_ref()?))));
        used.sort_by_key(|(entry, _)| entry.number);
        let Groups { data, tensor, .. } = &model.groups;
        for (Entry { declaration: Declaration { name, cut, .. }, values, .. }, gradient) in &used {
            if verifies_replicas(data) {
                on_group(call, data, name).check_replicated(values)?;
            }
            if verifies_replicas(tensor) && cut.is_none() {
                let hint = "\n  hint: a whole weight that meets a rank's share of the work needs `fan_out`";
                TensorCall::<F, D>::check_bits(
                    &on_group(call, tensor, name).attributed(),
                    gradient,
                    hint,
                )?;
            }
        }
        observe_number(&model.groups.all, "loss", self.loss)?;
        let named = used.into_iter().map(|(entry, gradient)| {
            (format!("{}.gradient", entry.declaration.name), gradient, Model::<F, D>::layout(entry))
        });
        observe(&model.groups, Origin::Library, named, snapshot::<F>)
    }
}

/// Observes a `value` that all ranks have. It is computed from tensors, so it counts as an `f32`.
#[track_caller]
pub(super) fn observe_number(
    comm: &Comm<impl InProcessDevice>,
    name: &str,
    value: f64,
) -> Result<()> {
    observe(comm, Origin::Library, [(name, value as f32, Placement::Replicated)], |value| {
        ruccl_core::observation::Snapshot::of_buffer(comm.device(), &value)
    })
}

/// A call of the reduction on `group`. Ranks reach it from different methods and lines, so it has a label.
fn on_group<F: Arithmetic, D: InProcessDevice>(
    call: &TensorCall<F, D>,
    group: &Comm<D>,
    label: &str,
) -> TensorCall<F, D> {
    let mut call = call.on(group.with_label(label));
    call.method = "reduce_gradients";
    call
}

/// Zeros for `piece`, with the type and device of `like`.
fn zeros<F: Arithmetic>(
    call: &TensorCall<F, impl InProcessDevice>,
    like: &F::Tensor,
    piece: &Piece,
) -> Result<F::Tensor> {
    call.zeros(&F::device(like), &TensorType { dims: piece.dims(), ..F::tensor_type(like) })
}

impl<F: Arithmetic> fmt::Debug for Reduction<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reduction").field("buckets", &self.plan.len()).finish_non_exhaustive()
    }
}
