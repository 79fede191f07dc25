//! The variables that one rank holds of a model.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::{DType, Device, Result, Shape, Var, bail};
use candle_nn::Init;
use ruccl_core::{Communicator, CpuDevice, Grid, InProcessDevice};
use ruccl_tensor::TensorCall;
use ruccl_tensor::training::{Declaration, Groups, Model, Reduction};

use super::random::first_values;
use super::tensor_parallel::{Cuts, TensorParallel};
use crate::framework::{Candle, call, tensor_type};
use crate::{to_candle_error, to_ruccl_error};

const BUCKET_BYTES: usize = 25 << 20;

/// A model's variables, spread over the ranks of a [`Grid`]. It takes the place of a `VarMap`.
///
/// The grid's axes are any of these, in any order.
///
/// | Axis | Its ranks have | They divide |
/// |---|---|---|
/// | `data` | different batches | nothing |
/// | `shard` | different batches | each weight, with its gradient and the optimiser's state |
/// | `tensor` | the same batch | the layers of [`tensor_parallel`](Self::tensor_parallel) |
/// | `pipeline` | the same batch | the layers, as each stage makes only its own |
///
/// Make every [`layer`](Self::layer), give [`all_vars`](Self::all_vars) to an optimiser, and step it with the
/// gradients from [`backward`](Self::backward) or [`pipeline`](Self::pipeline).
///
/// ```
/// use candle_core::{DType, Device, Module, Result, Tensor};
/// use candle_nn::{Optimizer, SGD};
/// use ruccl_candle::{Parameters, share, to_ruccl_error};
/// use ruccl_inprocess::{Comm, Communicator, World, testing::same_as_one_rank};
///
/// fn train(comm: &Comm) -> Result<()> {
///     let parameters = Parameters::data_parallel(comm, DType::F32, &Device::Cpu)?;
///     let model = parameters.layer("linear", |vb| candle_nn::linear(1, 1, vb))?;
///     let mut optimizer = SGD::new(parameters.all_vars()?, 0.01)?;
///     let own = share(5, comm.rank(), comm.world_size());
///     let x = Tensor::arange(0f32, 5.0, &Device::Cpu)?.narrow(0, own.start, own.len())?.unsqueeze(1)?;
///     for _ in 0..3 {
///         let loss = candle_nn::loss::mse(&model.forward(&x)?, &(&x * 2.0)?)?;
///         optimizer.step(&parameters.backward(&loss, own.len())?)?;
///     }
///     Ok(())
/// }
///
/// same_as_one_rank([2, 3].map(World::cpu), |comm| train(&comm).map_err(to_ruccl_error))?;
/// # Ok::<(), ruccl_inprocess::Error>(())
/// ```
///
/// Clones share the variables. Weights may be `f32`, `f64` or `bf16`.
///
/// `candle_nn::LayerNorm` and `RmsNorm` use fused kernels that have no gradient, so nothing in front of them is
/// trained, on one rank or many. Use `candle_nn::ops::layer_norm_slow` and `rms_norm_slow`.
#[derive(Clone)]
pub struct Parameters<D = CpuDevice>(pub(super) Arc<Shared<D>>);

pub(super) struct Shared<D> {
    pub(super) groups: Groups<D>,
    pub(super) dtype: DType,
    pub(super) device: Device,
    /// The only variable in a graph of these weights. It keeps their nodes in the backward pass.
    pub(super) anchor: Var,
    cuts: Cuts,
    state: Mutex<State<D>>,
}

pub(super) struct State<D> {
    pub(super) model: Model<Candle, D>,
    /// One for each of the model's entries, with the same storage.
    pub(super) vars: Vec<Var>,
    pub(super) reduction: Reduction<Candle>,
    /// How many steps have given their gradients.
    pub(super) steps: usize,
    /// The mean loss of the last of them.
    pub(super) loss: f64,
    /// It changes whenever the weights may have.
    pub(super) generation: u64,
    pub(super) seed: u64,
    /// How many masks of dropout have been drawn in this step.
    pub(super) draws: u64,
}

impl<D> State<D> {
    /// Forgets the step that is under way, and refuses the modules that were built for it.
    pub(super) fn restart(&mut self) {
        self.reduction.abandon();
        (self.generation, self.draws) = (self.generation + 1, 0);
    }
}

impl<D: InProcessDevice> Parameters<D> {
    /// No variables yet, on `grid`. Every rank of the grid must call this.
    #[track_caller]
    pub fn new(
        grid: &Grid<impl Communicator<Device = D>>,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let groups = Groups::new(grid).map_err(to_candle_error)?;
        let (model, reduction) = (Model::new(groups.clone()), Reduction::new(BUCKET_BYTES));
        let state = State {
            model,
            vars: Vec::new(),
            reduction,
            steps: 0,
            loss: 0.0,
            generation: 0,
            seed: 0,
            draws: 0,
        };
        let (anchor, state) = (Var::zeros((), DType::F32, device)?, Mutex::new(state));
        Ok(Self(Arc::new(Shared {
            groups,
            dtype,
            device: device.clone(),
            anchor,
            cuts: Cuts::default(),
            state,
        })))
    }

    /// [`new`](Self::new), with all ranks of `comm` on the `data` axis.
    #[track_caller]
    pub fn data_parallel(
        comm: &impl Communicator<Device = D>,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        Self::new(
            &Grid::new(comm, &[("data", comm.world_size())]).map_err(to_candle_error)?,
            dtype,
            device,
        )
    }

    /// Sets the seed of the variables that are made from now on, which is 0 by default. Their first values
    /// depend only on it and on their names, so they are the same in every layout.
    #[must_use]
    pub fn with_seed(self, seed: u64) -> Self {
        self.state().seed = seed;
        self
    }

    /// Sets the size of the buckets in which gradients travel on the `data` axis, which is 25 MiB by default.
    /// Set it before the first step.
    #[must_use]
    pub fn with_bucket_bytes(self, bytes: usize) -> Self {
        self.state().reduction = Reduction::new(bytes);
        self
    }

    /// What makes layers that the `tensor` axis divides, inside a [`layer`](Self::layer).
    pub fn tensor_parallel(&self) -> TensorParallel<D> {
        TensorParallel::with_cuts(self.0.groups.tensor.clone(), self.0.cuts.clone())
    }

    /// This rank's pieces of the trained variables, for an optimiser.
    ///
    /// Every rank must call this once it has made its layers. It checks that the ranks of a stage have made the
    /// same ones.
    #[track_caller]
    pub fn all_vars(&self) -> Result<Vec<Var>> {
        let state = self.sealed(&self.call("all_vars"))?;
        let trained =
            state.model.entries().iter().zip(&state.vars).filter(|it| it.0.declaration.is_trained);
        Ok(trained.map(|it| it.1.clone()).collect())
    }

    /// How many steps have given their gradients. A checkpoint keeps that.
    pub fn steps(&self) -> usize {
        self.state().steps
    }

    /// The mean loss of the last step, over all ranks and batches. Every stage has it.
    pub fn loss(&self) -> f64 {
        self.state().loss
    }

    /// Which of the step's batches is this rank's, and how many there are. The `data` and `shard` axes both count.
    pub fn batch_rank(&self) -> (usize, usize) {
        let Groups { data, shard, .. } = &self.0.groups;
        (data.rank() * shard.world_size() + shard.rank(), data.world_size() * shard.world_size())
    }

    /// This rank's stage of the pipeline, and the number of stages.
    pub fn stage(&self) -> (usize, usize) {
        (self.0.groups.pipeline.rank(), self.0.groups.pipeline.world_size())
    }

    #[track_caller]
    pub(super) fn call(&self, method: &'static str) -> TensorCall<Candle, D> {
        call(&self.0.groups.all, method)
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State<D>> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The state, once the ranks have agreed on their variables.
    pub(super) fn sealed(&self, call: &TensorCall<Candle, D>) -> Result<MutexGuard<'_, State<D>>> {
        let mut state = self.state();
        state.model.seal(call).map(|()| state).map_err(to_candle_error)
    }

    /// Makes the variable `name`, unless it exists. Returns its index, and the shape that this rank's layers see.
    pub(super) fn declare(
        &self,
        name: &str,
        shape: &Shape,
        init: Init,
        dtype: DType,
    ) -> Result<(usize, Shape)> {
        let State { model, vars, seed, .. } = &mut *self.state();
        if dtype == DType::F16 {
            bail!("{name:?} is f16, in which sums of gradients overflow; train in bf16 or f32");
        }
        // candle-nn's batch norm sets these in place.
        let is_statistic = name.ends_with("running_mean") || name.ends_with("running_var");
        let declaration = Declaration {
            name: name.to_owned(),
            tensor: tensor_type(dtype, shape.dims()),
            cut: self.0.cuts.of(name),
            is_trained: dtype.is_float() && !is_statistic,
            initializer: format!("{init:?}, seed {seed}"),
        };
        let index = model.declare(declaration, |piece| {
            let values = first_values((*seed, name), (init, shape), piece, (dtype, &self.0.device));
            vars.push(values.and_then(|it| Var::from_tensor(&it)).map_err(to_ruccl_error)?);
            Ok(vars[vars.len() - 1].detach())
        });
        let index = index.map_err(to_candle_error)?;
        Ok((
            index,
            if shape.rank() == 0 {
                shape.clone()
            } else {
                model.entries()[index].used.dims().into()
            },
        ))
    }
}

impl<D> fmt::Debug for Parameters<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Parameters");
        fields.field("dtype", &self.0.dtype).field("device", &self.0.device).finish_non_exhaustive()
    }
}
