//! A module that is built anew for each use, from the current weights.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::{DType, Device, Module, Result, Shape, Tensor, Var, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use ruccl_core::{CpuDevice, InProcessDevice};
use ruccl_tensor::TensorCall;
use ruccl_tensor::training::Arithmetic;

use super::parameters::{Parameters, State};
use crate::framework::Candle;
use crate::graph::{copy_of, node};
use crate::to_candle_error;

/// A module of type `M` whose weights belong to [`Parameters`]; see [`Parameters::layer`].
///
/// It is a [`Module`] if `M` is. On a grid with a `shard` axis, every use is a collective on that axis.
pub struct Layer<M, D = CpuDevice>(Arc<Shared<M, D>>);

type Build<M> = dyn Fn(VarBuilder<'_>) -> Result<M> + Send + Sync;

struct Shared<M, D> {
    parameters: Parameters<D>,
    /// The call that made it, which reports name for all its collectives.
    call: Arc<TensorCall<Candle, D>>,
    prefix: String,
    build: Box<Build<M>>,
    /// The index of each of its variables, and the shape that the module sees.
    variables: BTreeMap<String, (usize, Shape)>,
    /// The indices of those that are trained.
    trained: Vec<usize>,
}

/// Why a layer's module is being built.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    /// For a forward pass that the backward pass goes through.
    Tracked,
    /// Like `Tracked`, for a module that the caller keeps, and so may keep across the optimiser's step.
    Kept,
    /// For a forward pass that will be repeated.
    Untracked,
    /// For that repetition, which must not update running statistics again.
    Repeated,
}

impl<D: InProcessDevice> Parameters<D> {
    /// Makes the variables that `build` asks for, with `prefix` in front of their names.
    ///
    /// `build` is called now, on placeholders, and then for each use of the layer. It should only construct the
    /// module. Layers that ask for one name share that variable, even in different stages.
    ///
    /// A layer is the unit of sharding: its weights are whole only while it runs. Without a `shard` axis the
    /// whole model can be one layer.
    #[track_caller]
    pub fn layer<M>(
        &self,
        prefix: impl Into<String>,
        build: impl Fn(VarBuilder<'_>) -> Result<M> + Send + Sync + 'static,
    ) -> Result<Layer<M, D>> {
        let (prefix, variables) = (prefix.into(), Mutex::default());
        build(self.var_builder(&prefix, Declaring { parameters: self, variables: &variables }))?;
        let variables = variables.into_inner().unwrap_or_else(PoisonError::into_inner);
        let mut trained = Vec::from_iter(variables.values().map(|it| it.0));
        trained.retain(|&index| self.state().model.entries()[index].declaration.is_trained);
        let (parameters, call, build) =
            (self.clone(), Arc::new(self.call("layer")), Box::new(build));
        Ok(Layer(Arc::new(Shared { parameters, call, prefix, build, variables, trained })))
    }

    fn var_builder<'a>(&self, prefix: &str, backend: impl SimpleBackend + 'a) -> VarBuilder<'a> {
        let root = VarBuilder::from_backend(Box::new(backend), self.0.dtype, self.0.device.clone());
        if prefix.is_empty() { root } else { root.pp(prefix) }
    }
}

impl<M: 'static, D: InProcessDevice> Layer<M, D> {
    /// The module, with a copy of the current weights. Get it again after each step.
    ///
    /// Sharded weights then stay whole until the backward pass. [`run`](Self::run) frees them at once.
    pub fn module(&self) -> Result<M> {
        let mut state = self.0.parameters.state();
        if state.model.is_sharded() {
            state.reduction.hold_whole(&self.0.trained);
        }
        drop(state);
        self.build(Purpose::Kept)
    }

    /// Returns `forward(module, input)`.
    ///
    /// If the weights are sharded, it keeps only the input and the output. The backward pass gathers the weights
    /// again and repeats `forward`, which must give the same result. So use [`Parameters::dropout`], and not candle's.
    pub fn run(
        &self,
        input: &Tensor,
        forward: impl Fn(&M, &Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        if !self.0.parameters.state().model.is_sharded() {
            return forward(&self.build(Purpose::Tracked)?, input);
        }
        let draws = self.0.parameters.state().draws;
        let output = forward(&self.build(Purpose::Untracked)?, &input.detach())?;
        let layer = self.clone();
        node(
            [input, &self.0.parameters.0.anchor],
            copy_of(&output)?,
            move |input, output, of_output| {
                layer.backward(&forward, draws, [input, output, of_output])
            },
        )
    }

    /// Repeats `forward`, gives the gradients of the weights to their ranks, and returns that of the input.
    /// Dropout had drawn `draws` masks before the first time.
    fn backward(
        &self,
        forward: &dyn Fn(&M, &Tensor) -> Result<Tensor>,
        draws: u64,
        [input, output, of_output]: [&Tensor; 3],
    ) -> Result<Option<Tensor>> {
        let Shared { parameters, call, prefix, trained, .. } = &*self.0;
        parameters.state().reduction.pass().map_err(to_candle_error)?;
        let is_tracked = input.track_op() && input.dtype().is_float();
        let leaf = is_tracked.then(|| Var::from_tensor(&input.detach())).transpose()?;
        let of_input = {
            let input = leaf.as_ref().map_or(input.detach(), |it| it.as_tensor().clone());
            let draws = std::mem::replace(&mut parameters.state().draws, draws);
            let again = forward(&self.build(Purpose::Repeated)?, &input)?;
            parameters.state().draws = draws;
            if differ(&again.detach(), &output.detach())? {
                bail!(
                    "the sharded layer {prefix:?} gave another result when the backward pass repeated it\n  \
                     hint: use `Parameters::dropout`, and change no weight between the passes"
                );
            }
            parameters.differentiate(&(again * of_output)?.sum_all()?, leaf.as_ref())?
        };
        let State { model, reduction, .. } = &mut *parameters.state();
        reduction.scatter((model, call), trained).map_err(to_candle_error)?;
        Ok(of_input)
    }

    fn build(&self, purpose: Purpose) -> Result<M> {
        let Shared { parameters, call, prefix, build, variables, trained } = &*self.0;
        let state = parameters.state();
        let gathered = state.model.gather(call, trained).map_err(to_candle_error)?;
        let mut gathered = HashMap::<_, _>::from_iter(trained.iter().zip(gathered));
        let mut tensors = HashMap::new();
        for (name, (index, shape)) in variables {
            let tensor = match gathered.remove(index) {
                Some(weight) if purpose == Purpose::Untracked => weight,
                Some(weight) => {
                    let kept = (purpose == Purpose::Kept).then(|| checksum(&state.vars[*index]));
                    self.tracked(*index, &weight, state.generation, kept.transpose()?)?
                }
                None if purpose == Purpose::Repeated => state.vars[*index].detach(),
                None => state.vars[*index].as_tensor().clone(),
            };
            // A scalar is stored with one dimension.
            tensors
                .insert(name.clone(), if shape.rank() == 0 { tensor.reshape(())? } else { tensor });
        }
        drop(state);
        build(parameters.var_builder(prefix, Supplying(tensors)))
    }

    /// A copy of the `weight` with this `index`, whose gradient goes to the parameters as soon as it is known.
    /// The backward pass fails if the step has ended, or if the variable's [`checksum`] differs from `kept`.
    fn tracked(
        &self,
        index: usize,
        weight: &Tensor,
        generation: u64,
        kept: Option<u64>,
    ) -> Result<Tensor> {
        let (parameters, call) = (self.0.parameters.clone(), Arc::clone(&self.0.call));
        let anchor = self.0.parameters.0.anchor.as_tensor();
        node([anchor, anchor], copy_of(weight)?, move |_, _, gradient| {
            let State { model, vars, reduction, generation: current, .. } =
                &mut *parameters.state();
            if *current != generation {
                bail!(
                    "the module of {call} has the weights of an earlier step; get it again in each step"
                );
            }
            if let Some(kept) = kept
                && kept != checksum(&vars[index])?
            {
                bail!(
                    "the weights have changed since the module of {call} was made; get it after the optimiser's step"
                );
            }
            reduction.receive((model, &call), index, gradient.detach()).map_err(to_candle_error)?;
            Ok(None)
        })
    }
}

/// A number that shows whether an optimiser has changed `var`, since candle does not count a variable's updates.
fn checksum(var: &Var) -> Result<u64> {
    Candle::sum_of_squares(var).map(f64::to_bits).map_err(to_candle_error)
}

/// Whether any two elements differ, other than NaNs.
fn differ(a: &Tensor, b: &Tensor) -> Result<bool> {
    if a.dims() != b.dims() || a.elem_count() == 0 {
        return Ok(a.dims() != b.dims());
    }
    Ok(a.lt(b)?.maximum(&a.gt(b)?)?.max_all()?.to_scalar::<u8>()? > 0)
}

impl<M: Module + 'static, D: InProcessDevice> Module for Layer<M, D> {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        self.run(input, M::forward)
    }
}

impl<M, D> Clone for Layer<M, D> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<M, D> fmt::Debug for Layer<M, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.variables.keys()).finish()
    }
}

/// Makes the variables that a module asks for, and gives it placeholders that take no memory.
struct Declaring<'a, D> {
    parameters: &'a Parameters<D>,
    variables: &'a Mutex<BTreeMap<String, (usize, Shape)>>,
}

impl<D: InProcessDevice> SimpleBackend for Declaring<'_, D> {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let (index, shape) = self.parameters.declare(name, &shape, init, dtype)?;
        let mut variables = self.variables.lock().unwrap_or_else(PoisonError::into_inner);
        variables.insert(name.to_owned(), (index, shape.clone()));
        Tensor::zeros((), dtype, device)?.broadcast_as(shape)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        bail!("a new variable needs a shape; ask for {name:?} with `get`")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        false
    }
}

/// Gives a module its weights. On the `tensor` axis they are smaller than the shape that it asks for.
struct Supplying(HashMap<String, Tensor>);

impl SimpleBackend for Supplying {
    fn get(&self, _: Shape, name: &str, _: Init, dtype: DType, device: &Device) -> Result<Tensor> {
        self.get_unchecked(name, dtype, device)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        let Some(tensor) = self.0.get(name) else {
            bail!("a layer asks for {name:?}, which it did not when it was made")
        };
        Ok(tensor.clone())
    }

    /// It answers as when the layer was made, so that the module is built in the same way.
    fn contains_tensor(&self, _: &str) -> bool {
        false
    }
}
