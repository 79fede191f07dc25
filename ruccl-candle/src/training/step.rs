//! From a loss to the gradients that an optimiser takes.

use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Tensor, Var, bail};
use ruccl_core::{Communicator, Grid, InProcessDevice, Placement};
use ruccl_tensor::TensorCall;
use ruccl_tensor::training::{self, Pass, run_pipeline};

use super::parameters::{Parameters, State};
use crate::framework::Candle;
use crate::{to_candle_error, to_ruccl_error};

impl<D: InProcessDevice> Parameters<D> {
    /// Ends a step with the backward pass of `loss`, which is a mean over `weight` items, such as rows or tokens.
    ///
    /// The result has this rank's pieces of the gradient of the mean over the items of all ranks, with those of any earlier
    /// [`accumulate`](Self::accumulate). A variable that no rank used has none. From the second step on, buckets
    /// of gradients travel while the pass goes on.
    ///
    /// A weight of 0 discards the pass, so a rank with no data may run any batch, unless other ranks' losses
    /// depend on it.
    ///
    /// A comparison with one rank sees the loss and every gradient.
    #[track_caller]
    pub fn backward(&self, loss: &Tensor, weight: usize) -> Result<GradStore> {
        let call = self.call("backward");
        self.in_step(&call, || self.pass(&call, Source::Loss(loss), (weight, true), None))?;
        self.gradients()
    }

    /// Adds the gradients of `loss` to the step, as [`backward`](Self::backward) does, but does not end it.
    /// Nothing travels on the `data` axis.
    #[track_caller]
    pub fn accumulate(&self, loss: &Tensor, weight: usize) -> Result<()> {
        let call = self.call("accumulate");
        self.in_step(&call, || self.pass(&call, Source::Loss(loss), (weight, false), None))
            .map(drop)
    }

    /// Ends a step with no further pass. Without a `shard` axis, a rank with an empty batch may call just this,
    /// while the others call [`backward`](Self::backward).
    #[track_caller]
    pub fn gradients(&self) -> Result<GradStore> {
        let call = self.call("gradients");
        let mut state = self.sealed(&call)?;
        let State { model, reduction, .. } = &mut *state;
        let reduced = reduction.finish((model, &call));
        state.restart();
        let reduced = reduced.map_err(to_candle_error)?;
        (state.steps, state.loss) = (state.steps + 1, reduced.loss);
        let mut store = GradStore::default();
        for (var, gradient) in state.vars.iter().zip(reduced.gradients) {
            // candle's optimisers fail on an empty piece, which needs no step.
            gradient.filter(|it| it.elem_count() > 0).map(|it| store.insert(var, it));
        }
        Ok(store)
    }

    /// Runs a whole step on the `pipeline` axis, with a micro-batch for each of `weights`.
    ///
    /// `stage` gets the number of a micro-batch and, except on the first stage, the output of the stage before. It
    /// returns its own output, which on the last stage is the loss. Weights are as in [`backward`](Self::backward),
    /// and every stage gives the same.
    ///
    /// Stages alternate forward and backward passes (1F1B). Any number of micro-batches will do, but the ranks of a
    /// `shard` axis need the same number. With no `pipeline` axis this accumulates them.
    #[track_caller]
    pub fn pipeline(
        &self,
        weights: &[usize],
        mut stage: impl FnMut(usize, Option<Tensor>) -> Result<Tensor>,
    ) -> Result<GradStore> {
        let call = self.call("pipeline");
        let mut forward = |index, input: Option<Tensor>| {
            let leaf = input.map(|input| Var::from_tensor(&input)).transpose()?;
            let output = stage(index, leaf.as_ref().map(|leaf| leaf.as_tensor().clone()))?;
            Ok((output.detach(), (leaf, output)))
        };
        let backward = |index: usize,
                        (leaf, output): (Option<Var>, Tensor),
                        of_output: Option<Tensor>| {
            let source =
                of_output.as_ref().map_or(Source::Loss(&output), |it| Source::Stage(&output, it));
            self.pass(&call, source, (weights[index], index + 1 == weights.len()), leaf.as_ref())
        };
        self.in_step(&call, || {
            run_pipeline(
                (&self.0.groups, &call),
                (&self.0.device, weights),
                |index, input| forward(index, input).map_err(to_ruccl_error),
                |index, saved, gradient| backward(index, saved, gradient).map_err(to_ruccl_error),
            )
            .map_err(to_candle_error)
        })?;
        self.gradients()
    }

    /// The norm of the whole model's gradient, in which a replica counts once. Every rank must call this.
    #[track_caller]
    pub fn gradient_norm(&self, gradients: &GradStore) -> Result<f64> {
        let call = self.call("gradient_norm");
        let state = self.sealed(&call)?;
        let own = Vec::from_iter(state.vars.iter().map(|var| gradients.get(var).cloned()));
        state.model.gradient_norm(&call, &own).map_err(to_candle_error)
    }

    /// Scales `gradients` down until their [norm](Self::gradient_norm) is at most `limit`, and returns the
    /// norm that they had. If that is not finite, they are left alone.
    #[track_caller]
    pub fn clip_gradients(&self, gradients: &mut GradStore, limit: f64) -> Result<f64> {
        if limit.is_nan() || limit <= 0.0 {
            bail!("the limit of the gradients' norm is {limit}, and must be above 0");
        }
        let norm = self.gradient_norm(gradients)?;
        if norm > limit && norm.is_finite() {
            for var in &self.state().vars {
                let clipped = gradients.get(var).map(|it| it * (limit / norm)).transpose()?;
                clipped.map(|clipped| gradients.insert(var, clipped));
            }
        }
        Ok(norm)
    }

    /// Runs `passes`, and forgets the step if they fail.
    fn in_step<R>(
        &self,
        call: &TensorCall<Candle, D>,
        passes: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        drop(self.sealed(call)?);
        passes().inspect_err(|_| self.state().restart())
    }

    /// Runs one backward pass, and returns the gradient of the stage's `input`.
    fn pass(
        &self,
        call: &TensorCall<Candle, D>,
        source: Source<'_>,
        (weight, is_last): (usize, bool),
        input: Option<&Var>,
    ) -> Result<Option<Tensor>> {
        let (objective, loss) = match source {
            Source::Stage(output, of_output) => ((output * of_output)?.sum_all()?, None),
            Source::Loss(_) if !self.0.groups.is_last_stage() => {
                bail!("{call}: only the last stage has a loss; use `pipeline`")
            }
            Source::Loss(loss) if loss.elem_count() != 1 => {
                bail!("{call}: the loss must be one number, but has the shape {:?}", loss.dims())
            }
            Source::Loss(loss) if loss.dtype() == DType::F16 => {
                bail!(
                    "{call}: the loss is f16, in which its weight can overflow; compute it in f32"
                )
            }
            Source::Loss(loss) => {
                let value = loss.reshape(())?.to_dtype(DType::F32)?.to_scalar::<f32>()?;
                // candle skips a product with the number 0, and with it the collectives of the pass.
                let factor = Tensor::new(weight as f32, loss.device())?.to_dtype(loss.dtype())?;
                (loss.broadcast_mul(&factor)?, Some(f64::from(value)))
            }
        };
        {
            let State { model, reduction, .. } = &mut *self.state();
            reduction.begin(model, Pass { weight, loss, is_last });
        }
        let of_input = self.differentiate(&objective, input)?;
        let State { model, reduction, .. } = &mut *self.state();
        reduction.end((model, call)).map_err(to_candle_error)?;
        Ok(of_input)
    }

    /// Runs candle's backward pass from `objective`, and returns the gradient of `input`, if there is one.
    pub(super) fn differentiate(
        &self,
        objective: &Tensor,
        input: Option<&Var>,
    ) -> Result<Option<Tensor>> {
        let known = [Some(self.0.anchor.id()), input.map(|input| input.id())];
        let mut nodes = objective.sorted_nodes().into_iter().filter(|node| node.dtype().is_float());
        if let Some(other) =
            nodes.find(|node| node.is_variable() && !known.contains(&Some(node.id())))
        {
            bail!(
                "the loss depends on a variable of shape {:?} whose gradient would be lost\n  \
                 hint: make it in a `Parameters::layer`, or detach it; a sharded layer may use no tracked tensor but its input",
                other.dims()
            );
        }
        let gradients = objective.backward()?;
        input
            .map(|input| {
                gradients.get(input).map_or_else(|| input.zeros_like(), |it| Ok(it.detach()))
            })
            .transpose()
    }
}

/// Where a backward pass starts.
#[derive(Clone, Copy)]
enum Source<'a> {
    Loss(&'a Tensor),
    /// A stage's output, and its gradient.
    Stage(&'a Tensor, &'a Tensor),
}

/// The Euclidean norm of all `tensors` together, as one rank would compute it. Every rank of `grid` gets it.
///
/// Each tensor has a placement for each axis, and a replica counts once. On an axis whose ranks have different
/// tensors, as a pipeline's do, give any [`Placement::Shard`]. [`Placement::Partial`] is refused.
/// [`Parameters::gradient_norm`] knows the placements of its own variables.
#[track_caller]
pub fn global_norm<'a>(
    grid: &Grid<impl Communicator>,
    tensors: impl IntoIterator<Item = (&'a Tensor, impl AsRef<[Placement]>)>,
) -> Result<f64> {
    training::global_norm::<Candle>(grid, tensors).map_err(to_candle_error)
}
