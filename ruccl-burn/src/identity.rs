//! Recognising the tracked parameters and the running state that ranks share.
//!
//! Both are known by their node in burn's graph, which only Flex shows. A module presents running state like a
//! frozen parameter, which ranks may share. But mapping a clone changes the original's running state, and
//! leaves its parameters alone. So running state is whatever gets a new node in that way.

use std::collections::HashMap;

use burn_core::backend::BackendTensor;
use burn_core::backend::autodiff::NodeId;
use burn_core::module::{Flag, Module, ModuleMapper, Param, ParamId};
use burn_core::tensor::Tensor;
use ruccl_tensor::identify;

use crate::host::on_flex;

#[derive(Default)]
pub(crate) struct Identities {
    /// The nodes that parameters and running state had before [`Identities::renew`].
    old_nodes: HashMap<ParamId, NodeId>,
    /// For each level of the current path, whether it is a frozen layer, whose running state never changes.
    is_frozen: Vec<bool>,
}

impl Identities {
    /// Gives the running state of `module` new nodes, with the same values.
    pub(crate) fn renew(module: &impl Module) -> Self {
        let mut identities = Self { is_frozen: vec![false], ..Self::default() };
        module.clone().map(&mut identities);
        identities
    }

    /// The identity of `param`. A frozen parameter gets a new one each time, so that ranks may share it.
    ///
    /// Every rank must have called [`renew`](Self::renew) by now.
    pub(crate) fn of<const D: usize>(&self, param: &Param<Tensor<D>>) -> u64 {
        let is_renewed = |node: &NodeId| self.old_nodes.get(&param.id).is_some_and(|it| it != node);
        let node = node_of(param).filter(|node| param.is_require_grad() || is_renewed(node));
        // A default `NodeId` is one that has never been used.
        identify(node.unwrap_or_default())
    }
}

impl ModuleMapper for Identities {
    fn enter_module(&mut self, _: &str, _: &str) {
        self.is_frozen.push(false);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.is_frozen.pop();
    }

    fn map_flag(&mut self, flag: Param<Flag>) -> Param<Flag> {
        if let [.., layer, _] = &mut self.is_frozen[..] {
            *layer = !flag.is_enabled();
        }
        flag
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if param.is_require_grad() || matches!(self.is_frozen[..], [.., true, _]) {
            return param;
        }
        self.old_nodes.extend(node_of(&param).map(|node| (param.id, node)));
        param.map(Tensor::detach)
    }
}

fn node_of<const D: usize>(tensor: &Tensor<D>) -> Option<NodeId> {
    match on_flex(tensor.clone())? {
        BackendTensor::Autodiff(tensor) => Some(tensor.id()),
        _ => None,
    }
}
