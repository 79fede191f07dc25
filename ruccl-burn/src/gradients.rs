//! Averaging the gradients of a replicated module.

use std::collections::HashSet;

use burn_core::backend::Flex;
use burn_core::backend::flex::FlexTensor;
use burn_core::backend::ops::FloatTensorOps;
use burn_core::module::{Module, ModuleVisitor, Param, ParamId};
use burn_core::tensor::{DType, Device, Tensor};
use burn_optim::GradientsParams;
use ruccl_core::observation::{Origin, observe};
use ruccl_core::{Communicator, Placement, Result};
use ruccl_tensor::{
    Averaging, Buckets, Caller, Loss, Operation, Parameter, TensorType, gradient_buckets,
    verifies_replicas,
};

use crate::host::{from_host, to_host, type_of};
use crate::observation::snapshot;
use crate::operation::apply_on_host;

/// Replaces the gradient of each of `module`'s parameters with its mean over the ranks.
///
/// Ranks match their parameters by path, since their ids are random. `averaging` is the size of the
/// buckets in which small gradients travel together, or an [`Averaging`] that also gives this rank a weight.
/// A gradient that some ranks lack counts as zero there, and one that all lack stays absent. A failure changes
/// no gradient.
///
/// In a comparison with one rank it observes each mean as `PATH.gradient`, if `comm` is the whole world. There,
/// and under strict checks, it verifies that the parameters are the same on every rank.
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
    averaging: impl Into<Averaging>,
) -> Result<()> {
    let caller = Caller::new("average_gradients");
    let attributed = caller.on(comm);
    let verifies = verifies_replicas(comm);
    let mut finder =
        Finder { gradients, verifies, path: Vec::new(), seen: HashSet::new(), slots: Vec::new() };
    module.visit(&mut finder);
    let slots = finder.slots;
    let parameters = Vec::from_iter(slots.iter().map(|it| Parameter {
        name: &it.path,
        tensor: it.tensor.clone(),
        identity: None,
    }));
    let has = |index: usize| slots[index].own.is_some();

    let Buckets { indices, factor, op } =
        gradient_buckets((comm, &attributed), caller, &parameters, has, averaging.into())?;
    for slot in indices.iter().flatten().map(|&index| &slots[index]) {
        if let Some(values) = slot.values.clone() {
            apply_on_host(
                &attributed.with_label(&slot.path),
                values?,
                (Operation::CheckReplicated, caller.site()),
            )?;
        }
    }
    let mut means = Vec::new();
    for bucket in indices {
        let bucket = Vec::from_iter(bucket.into_iter().map(|index| &slots[index]));
        let flat =
            Flex::float_cat(bucket.iter().map(|it| it.flat(factor)).collect::<Result<_>>()?, 0);
        let operation = Operation::AllReduce { op, loss: Loss::PerRank };
        let (mean, mut start) = (apply_on_host(&attributed, flat, (operation, caller.site()))?, 0);
        for slot in bucket {
            means.push((
                slot,
                mean.narrow(0, start, slot.len()).reshape(slot.tensor.dims[..].into()),
            ));
            start += slot.len();
        }
    }
    let named = means.iter().map(|(slot, mean)| {
        (format!("{}.gradient", slot.path), mean.clone(), Placement::Replicated)
    });
    observe(comm, Origin::Library, named, snapshot)?;
    // A rank with no weight may have gradients that are in no bucket.
    slots.iter().for_each(|slot| (slot.store)(gradients, slot, None));
    means.into_iter().for_each(|(slot, mean)| (slot.store)(gradients, slot, Some(mean)));
    Ok(())
}

/// The place of one parameter's gradient, whatever its number of dimensions.
struct Slot {
    path: String,
    id: ParamId,
    tensor: TensorType,
    dtype: DType,
    device: Device,
    /// The parameter itself, if it is to be verified.
    values: Option<Result<FlexTensor>>,
    /// This rank's gradient.
    own: Option<Result<FlexTensor>>,
    /// Replaces or removes the gradient.
    store: fn(&mut GradientsParams, &Self, Option<FlexTensor>),
}

impl Slot {
    fn len(&self) -> usize {
        self.tensor.dims.iter().product()
    }

    /// The gradient times `factor`. It fails on every rank or none, since they have agreed on the type.
    fn flat(&self, factor: f64) -> Result<FlexTensor> {
        match self.own.clone().filter(|_| factor > 0.0) {
            Some(own) if factor == 1.0 => Ok(own?.reshape([self.len()].into())),
            Some(own) => {
                Ok(Flex::float_mul_scalar(own?, factor.into()).reshape([self.len()].into()))
            }
            None => {
                self.tensor.element().map(|_| FlexTensor::zeros([self.len()].into(), self.dtype))
            }
        }
    }
}

struct Finder<'a> {
    gradients: &'a GradientsParams,
    /// Whether to read the parameters too.
    verifies: bool,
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
            values: self.verifies.then(|| Ok(to_host::<D, _>(param)?.0)),
            own: gradient.as_ref().map(|gradient| Ok(to_host(gradient)?.0)),
            store: |gradients, slot, mean| match mean {
                Some(mean) => gradients.register::<D>(slot.id, from_host(mean, &slot.device)),
                None => drop(gradients.remove::<D>(slot.id)),
            },
        });
    }
}
