//! Giving every rank the root's weights.
//!
//! The module is read, the ranks talk, and then it is rebuilt. They never talk during a visit, in which
//! burn may hold a lock that clones of the module share.

use std::any::Any;
use std::collections::HashMap;

use burn_core::backend::DispatchTensor;
use burn_core::backend::flex::FlexTensor;
use burn_core::module::{Flag, Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn_core::tensor::kind::Basic;
use burn_core::tensor::{Bool, Int, Tensor};
use ruccl_core::{Communicator, Result};
use ruccl_tensor::Parameter;

use crate::framework::call;
use crate::host::HostTensor;

/// Returns `module` with the values of the root's parameters and running state, matched by path.
///
/// Each rank keeps its own ids, devices, frozen parameters and modes. Every parameter becomes a new leaf, on
/// the root too, and the running state is new. So ranks that began with clones of one module share nothing
/// that changes. Tensors that are no `Param` keep their values, and a quantized parameter is refused.
#[track_caller]
pub fn broadcast_module<M: Module>(comm: &impl Communicator, module: M, root: usize) -> Result<M> {
    // Only `valid` and `train` make new running state. The writer undoes what else they do.
    let mut copy = module.valid();
    let Reader { parameters, originals, has_autodiff, .. } = Reader::of(&module);
    if has_autodiff {
        copy = copy.train();
    }
    let values = call(comm, "broadcast_module").broadcast_parameters(&parameters, root)?;
    let values = parameters.into_iter().map(|it| it.name).zip(values).collect();
    Ok(copy.map(&mut Writer { originals, values, ..Writer::default() }))
}

/// The parameters and running state of a module.
#[derive(Default)]
pub(crate) struct Reader {
    path: Vec<String>,
    pub(crate) parameters: Vec<Parameter<HostTensor>>,
    /// Each `Param`, flags included, by its path.
    originals: HashMap<String, Box<dyn Any>>,
    has_autodiff: bool,
}

impl Reader {
    pub(crate) fn of(module: &impl Module) -> Self {
        let mut reader = Self::default();
        module.visit(&mut reader);
        reader
    }

    fn read<const D: usize, K: Basic>(&mut self, tensor: &Tensor<D, K>, original: impl Any) {
        let (name, values) = (self.path.join("."), HostTensor::of(tensor).detach());
        self.has_autodiff |= tensor.device().is_autodiff();
        self.originals.insert(name.clone(), Box::new(original));
        self.parameters.push(Parameter { name, values, identity: None });
    }
}

impl ModuleVisitor for Reader {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.into());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.read(param, param.clone());
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.read(param, param.clone());
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.read(param, param.clone());
    }

    fn visit_flag(&mut self, flag: &Param<Flag>) {
        self.originals.insert(self.path.join("."), Box::new(flag.clone()));
    }
}

#[derive(Default)]
struct Writer {
    path: Vec<String>,
    originals: HashMap<String, Box<dyn Any>>,
    values: HashMap<String, HostTensor>,
    /// The leaves made so far, with their values. Tied parameters must remain one leaf, or each would
    /// get only part of their gradient.
    leaves: HashMap<ParamId, (DispatchTensor, FlexTensor)>,
}

impl Writer {
    /// What was at this path before `valid` and `train` made `copy` of it.
    fn original<P: Any>(&mut self, copy: P) -> P {
        let original = self.originals.remove(&self.path.join("."));
        original.and_then(|it| it.downcast().ok()).map_or(copy, |it| *it)
    }

    fn values(&mut self) -> HostTensor {
        self.values
            .remove(&self.path.join("."))
            .expect("a module maps the parameters that it visits")
    }
}

impl ModuleMapper for Writer {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.into());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let (id, new) = (param.id, self.values());
        let values = new.values().clone();
        self.original(param).map(|old| match self.leaves.get(&id) {
            _ if !old.is_require_grad() => new.place(&old.device()),
            Some((leaf, its))
                if its.layout() == values.layout() && its.bytes() == values.bytes() =>
            {
                Tensor::from_dispatch(leaf.clone())
            }
            _ => {
                let leaf = new.place(&old.device()).require_grad();
                self.leaves.insert(id, (leaf.clone().into_dispatch(), values));
                leaf
            }
        })
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        self.original(param).map(|old| self.values().place(&old.device()))
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        self.original(param).map(|old| self.values().place(&old.device()))
    }

    fn map_flag(&mut self, flag: Param<Flag>) -> Param<Flag> {
        self.original(flag)
    }
}
