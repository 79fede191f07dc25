//! Averaging the gradients of a replicated module.

use std::collections::HashSet;
use std::panic::Location;

use burn_core::module::{Module, ModuleVisitor, Param, ParamId};
use burn_core::tensor::{Device, Tensor};
use burn_optim::GradientsParams;
use ruccl_core::{Communicator, Result};
use ruccl_tensor::{Averaging, Parameter};

use crate::framework::call;
use crate::host::HostTensor;
use crate::identity::Identities;

/// Replaces the gradient of each of `module`'s parameters with its mean over the ranks.
///
/// Ranks match their parameters by path, since their ids are random. `averaging` is the size of the
/// buckets in which small gradients travel together, or an [`Averaging`] that also gives this rank a weight.
/// A gradient that some ranks lack counts as zero there, and one that all lack stays absent. A failure changes
/// no gradient.
///
/// On Flex, it is an error if ranks share a tracked parameter, or the running state of a layer that is not frozen.
/// Clones of a module share both, and burn's `fork` leaves the running state shared.
/// [`broadcast_module`](crate::broadcast_module) gives each rank its own.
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
    let identities = Identities::renew(module);
    // Ranks that share running state read the same node only after all have renewed it.
    comm.in_method("average_gradients", Location::caller()).barrier()?;
    let reads_values = comm.backend().verifies_replicas();
    let mut finder = Finder {
        gradients,
        identities,
        reads_values,
        path: Vec::new(),
        seen: HashSet::new(),
        found: Vec::new(),
    };
    module.visit(&mut finder);
    let (slots, (parameters, own)): (Vec<_>, (Vec<_>, Vec<_>)) = finder.found.into_iter().unzip();
    let means =
        call(comm, "average_gradients").average_gradients(&parameters, &own, averaging.into())?;
    slots.iter().zip(means).for_each(|(slot, mean)| (slot.store)(gradients, slot, mean));
    Ok(())
}

/// The place of one parameter's gradient, whatever its number of dimensions.
struct Slot {
    id: ParamId,
    device: Device,
    /// Replaces or removes the gradient.
    store: fn(&mut GradientsParams, &Self, Option<HostTensor>),
}

/// A parameter, and this rank's gradient of it.
type Found = (Parameter<HostTensor>, Option<HostTensor>);

struct Finder<'a> {
    gradients: &'a GradientsParams,
    identities: Identities,
    /// Whether the parameters will be verified. Otherwise only their types and shapes matter.
    reads_values: bool,
    path: Vec<String>,
    /// Tied parameters have one id and one gradient, which goes by the first of their paths.
    seen: HashSet<ParamId>,
    found: Vec<(Slot, Found)>,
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
        let slot = Slot {
            id: param.id,
            device: like.device().without_autodiff(),
            store: |gradients, slot, mean| match mean {
                Some(mean) => gradients.register::<D>(slot.id, mean.place(&slot.device)),
                None => drop(gradients.remove::<D>(slot.id)),
            },
        };
        let own = gradient.as_ref().map(|gradient| HostTensor::of(gradient).detach());
        let values = own.clone().filter(|_| !self.reads_values);
        let values = values.unwrap_or_else(|| HostTensor::of::<D, _>(param).detach());
        let identity = Some(self.identities.of(param));
        self.found.push((slot, (Parameter { name: self.path.join("."), values, identity }, own)));
    }
}
