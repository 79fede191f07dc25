//! A collective as a node of burn's graph.

use std::fmt;

use burn_core::backend::Flex;
use burn_core::backend::autodiff::checkpoint::base::Checkpointer;
use burn_core::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn_core::backend::autodiff::grads::Gradients;
use burn_core::backend::autodiff::ops::{Backward, Ops, unary};
use burn_core::backend::flex::FlexTensor;
use burn_core::tensor::Shape;

use crate::backward::fallible_step;
use crate::host::{GraphTensor, HostTensor};

type Gradient = ruccl_tensor::Backward<HostTensor>;

/// The `output` of a collective on `input`, in the graph.
pub(crate) fn node(input: &GraphTensor, output: FlexTensor, gradient: Gradient) -> GraphTensor {
    let node = Node { gradient, input_shape: input.primitive().layout().shape().clone() };
    // A collective must never be recomputed, so the strategy of checkpointing does not matter.
    node.prepare::<NoCheckpointing>([input.node()]).compute_bound().stateless(output)
}

struct Node {
    gradient: Gradient,
    input_shape: Shape,
}

impl Backward<Flex, 1> for Node {
    type State = ();

    fn backward(self, ops: Ops<(), 1>, gradients: &mut Gradients, _: &mut Checkpointer) {
        unary::<Flex, _>(ops.parents, ops.node, gradients, |of_output| {
            let dtype = of_output.dtype();
            fallible_step(|| (self.gradient)(&HostTensor::Constant(of_output))).map_or_else(
                || FlexTensor::zeros(self.input_shape, dtype),
                |it| it.values().clone(),
            )
        });
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Collective")
    }
}
