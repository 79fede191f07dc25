//! Giving every rank the root's weights.
//!
//! The module is read, the ranks talk, and then it is rebuilt. They never talk during a visit, in which
//! burn may hold a lock that clones of the module share.

use std::collections::HashMap;

use burn_core::backend::DispatchTensor;
use burn_core::backend::flex::FlexTensor;
use burn_core::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn_core::tensor::kind::Basic;
use burn_core::tensor::{Bool, Int, Tensor};
use ruccl_core::{Communicator, Result};
use ruccl_tensor::{Caller, Operation, Parameter, TensorType, agree_on_parameters, agree_on_root};

use crate::host::{from_host, to_host, type_of};
use crate::operation::apply_on_host;

/// Returns `module` with the values of the root's parameters and running state, matched by path.
///
/// Each rank keeps its own ids, devices and frozen parameters. Every parameter becomes a new leaf, on
/// the root too, so ranks that began with clones of one module no longer share a graph. Tensors that
/// are no `Param` are left alone, and a quantized parameter is refused.
#[track_caller]
pub fn broadcast_module<M: Module>(comm: &impl Communicator, module: M, root: usize) -> Result<M> {
    let caller = Caller::new("broadcast_module");
    let attributed = caller.on(comm);
    let mut reader = Reader::default();
    module.visit(&mut reader);
    let parameters = Vec::from_iter(reader.weights.iter().map(|it| Parameter {
        name: &it.path,
        tensor: it.tensor.clone(),
        identity: None,
    }));
    let agreeing = agree_on_root(&attributed, root)?;
    let mut writer = Writer::default();
    for index in agree_on_parameters((comm, &agreeing), caller, &parameters, "")? {
        // The ranks have agreed on its type, so all refuse it or none.
        let Weight { path, values, .. } = &reader.weights[index];
        let own = values.clone().map_err(|error| error.context(format!("parameter {path:?}")))?;
        let values =
            apply_on_host(&attributed, own, (Operation::Broadcast { root }, caller.site()))?;
        writer.values.insert(path.clone(), values);
    }
    Ok(module.map(&mut writer))
}

struct Weight {
    path: String,
    tensor: TensorType,
    values: Result<FlexTensor>,
}

#[derive(Default)]
struct Reader {
    path: Vec<String>,
    weights: Vec<Weight>,
}

impl Reader {
    fn read<const D: usize, K: Basic>(&mut self, tensor: &Tensor<D, K>) {
        let values = to_host(tensor).map(|(values, _)| values);
        self.weights.push(Weight { path: self.path.join("."), tensor: type_of(tensor), values });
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
        self.read(param);
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.read(param);
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.read(param);
    }
}

#[derive(Default)]
struct Writer {
    path: Vec<String>,
    values: HashMap<String, FlexTensor>,
    /// The leaves made so far, with their values. Tied parameters must remain one leaf, or each would
    /// get only part of their gradient.
    leaves: HashMap<ParamId, (DispatchTensor, FlexTensor)>,
}

impl Writer {
    fn take(&mut self) -> FlexTensor {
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
        let (id, values) = (param.id, self.take());
        param.map(|old| match self.leaves.get(&id) {
            _ if !old.is_require_grad() => from_host(values, &old.device()),
            Some((leaf, its))
                if its.layout() == values.layout() && its.bytes() == values.bytes() =>
            {
                Tensor::from_dispatch(leaf.clone())
            }
            _ => {
                let leaf = from_host(values.clone(), &old.device()).require_grad();
                self.leaves.insert(id, (leaf.clone().into_dispatch(), values));
                leaf
            }
        })
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        param.map(|old| from_host(self.take(), &old.device()))
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        param.map(|old| from_host(self.take(), &old.device()))
    }
}
