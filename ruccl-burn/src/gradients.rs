//! Averaging the gradients of a replicated module.

use std::collections::HashSet;

use burn_core::backend::Flex;
use burn_core::backend::flex::FlexTensor;
use burn_core::backend::ops::FloatTensorOps;
use burn_core::module::{Module, ModuleVisitor, Param, ParamId};
use burn_core::tensor::{DType, Device, Tensor};
use burn_optim::GradientsParams;
use ruccl_core::{Communicator, ReduceOp, Result};
use ruccl_tensor::{Caller, Loss, Operation, Parameter, TensorType, gradient_buckets};

use crate::host::{from_host, to_host, type_of};
use crate::operation::apply_on_host;

/// Replaces the gradient of each of `module`'s parameters with its mean over the ranks.
///
/// Ranks match their parameters by path, since their ids are random. Small gradients travel together,
/// in buckets of up to `bucket_bytes`, which does not affect the result. A gradient that some ranks
/// lack counts as zero there, and one that all lack stays absent. A failure changes no gradient.
///
/// ```no_run
/// # use burn_core::{module::Module, tensor::Tensor};
/// # use burn_optim::{GradientsParams, ModuleOptimizer};
/// # use ruccl_core::{Communicator, Result};
/// fn step<M: Module>(
///     comm: &impl Communicator,
///     optimizer: &mut ModuleOptimizer,
///     model: M,
///     loss: Tensor<1>,
/// ) -> Result<M> {
///     let mut gradients = GradientsParams::from_grads(loss.backward(), &model);
///     ruccl_burn::average_gradients(comm, &model, &mut gradients, 25 << 20)?;
///     Ok(optimizer.step(1e-3, model, gradients))
/// }
/// ```
#[track_caller]
pub fn average_gradients(
    comm: &impl Communicator,
    module: &impl Module,
    gradients: &mut GradientsParams,
    bucket_bytes: usize,
) -> Result<()> {
    let caller = Caller::new("average_gradients");
    let attributed = caller.on(comm);
    let mut finder =
        Finder { gradients, path: Vec::new(), seen: HashSet::new(), slots: Vec::new() };
    module.visit(&mut finder);
    let slots = finder.slots;
    let parameters = Vec::from_iter(
        slots.iter().map(|it| Parameter { name: &it.path, tensor: it.tensor.clone() }),
    );
    let has = |index: usize| slots[index].own.is_some();

    let mut means = Vec::new();
    for bucket in gradient_buckets((comm, &attributed), caller, &parameters, has, bucket_bytes)? {
        let bucket = Vec::from_iter(bucket.into_iter().map(|index| &slots[index]));
        let flat = Flex::float_cat(bucket.iter().map(|it| it.flat()).collect::<Result<_>>()?, 0);
        let operation = Operation::AllReduce { op: ReduceOp::Mean, loss: Loss::PerRank };
        means.push((apply_on_host(&attributed, flat, (operation, caller.site()))?, bucket));
    }
    for (mean, bucket) in means {
        let mut start = 0;
        for slot in bucket {
            let part = mean.narrow(0, start, slot.len()).reshape(slot.tensor.dims[..].into());
            (slot.store)(gradients, slot, part);
            start += slot.len();
        }
    }
    Ok(())
}

/// The place of one parameter's gradient, whatever its number of dimensions.
struct Slot {
    path: String,
    id: ParamId,
    tensor: TensorType,
    dtype: DType,
    device: Device,
    /// This rank's gradient.
    own: Option<Result<FlexTensor>>,
    store: fn(&mut GradientsParams, &Self, FlexTensor),
}

impl Slot {
    fn len(&self) -> usize {
        self.tensor.dims.iter().product()
    }

    /// It fails on every rank or none, since they have agreed on the type.
    fn flat(&self) -> Result<FlexTensor> {
        match self.own.clone() {
            Some(own) => Ok(own?.reshape([self.len()].into())),
            None => {
                self.tensor.element().map(|_| FlexTensor::zeros([self.len()].into(), self.dtype))
            }
        }
    }
}

struct Finder<'a> {
    gradients: &'a GradientsParams,
    path: Vec<String>,
    /// Tied parameters have one id and one gradient, which goes by the first of their paths.
    seen: HashSet<ParamId>,
    slots: Vec<Slot>,
}

impl ModuleVisitor for Finder<'_> {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.into());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if !self.seen.insert(param.id) {
            return;
        }
        let gradient = self.gradients.get::<D>(param.id);
        let like = gradient.as_ref().unwrap_or(param);
        self.slots.push(Slot {
            path: self.path.join("."),
            id: param.id,
            tensor: type_of(like),
            dtype: like.dtype(),
            device: like.device().without_autodiff(),
            own: gradient.as_ref().map(|gradient| Ok(to_host(gradient)?.0)),
            store: |gradients, slot, mean| {
                gradients.register::<D>(slot.id, from_host(mean, &slot.device));
            },
        });
    }
}
