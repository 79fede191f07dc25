//! A collective as a node of burn's graph.

use std::fmt;
use std::panic::Location;

use burn_core::backend::Flex;
use burn_core::backend::autodiff::checkpoint::base::Checkpointer;
use burn_core::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn_core::backend::autodiff::grads::Gradients;
use burn_core::backend::autodiff::ops::{Backward, Ops, unary};
use burn_core::backend::flex::FlexTensor;
use burn_core::backend::ops::FloatTensorOps;
use burn_core::tensor::kind::Basic;
use burn_core::tensor::{Shape, Tensor};
use ruccl_core::backend::Site;
use ruccl_core::{Communicator, Result};
use ruccl_tensor::{Gradient, GradientSource, Operation, TensorCall};

use crate::backward::fallible_step;
use crate::host::{from_graph, from_host, to_host, type_of};
use crate::storage::{contiguous, tensor_type};

/// Runs `operation` on `tensor`, if every rank does the same.
#[track_caller]
pub(crate) fn apply<const D: usize, K: Basic>(
    comm: &impl Communicator,
    tensor: &Tensor<D, K>,
    operation: Operation,
) -> Result<Tensor<D, K>> {
    let call = (operation, Location::caller());
    let (call, (input, parent)) =
        TensorCall::agree(comm, call, &type_of(tensor), || to_host(tensor))?;
    let output = run(&call, input)?;
    let Some(parent) = parent else { return Ok(from_host(output, &tensor.device())) };
    // A collective must never be recomputed, so the strategy of checkpointing does not matter.
    let node = Node { call, input_shape: tensor.shape() }.prepare::<NoCheckpointing>([parent]);
    Ok(from_graph(node.compute_bound().stateless(output), &tensor.device()))
}

/// [`apply`], for values that are on the host and have no gradient.
pub(crate) fn apply_on_host(
    comm: &impl Communicator,
    values: FlexTensor,
    call: (Operation, Site),
) -> Result<FlexTensor> {
    let tensor = tensor_type(values.dtype(), values.layout().shape());
    let (call, ()) = TensorCall::agree(comm, call, &tensor, || Ok(()))?;
    run(&call, values)
}

pub(crate) fn run(call: &TensorCall<impl Communicator>, input: FlexTensor) -> Result<FlexTensor> {
    let (input, elements) = contiguous(input);
    Ok(call.run(&input, elements.start)?.reshape(call.output_dims().into()))
}

struct Node<C> {
    call: TensorCall<C>,
    input_shape: Shape,
}

impl<C: Communicator> Node<C> {
    fn gradient(&self, of_output: FlexTensor) -> Result<FlexTensor> {
        let Gradient { check, source, divisor } = self.call.gradient()?;
        if let Some(comm) = check {
            apply_on_host(&comm, of_output.clone(), (Operation::CheckReplicated, self.call.site()))
                .map_err(Gradient::<C>::explain)?;
        }
        let total = match source {
            GradientSource::Whole => of_output,
            GradientSource::Share { dim, start, len } => of_output.narrow(dim, start, len),
            GradientSource::Collective(comm, operation) => {
                apply_on_host(&comm, of_output, (operation, self.call.site()))?
            }
        };
        Ok(match divisor {
            Some(divisor) => Flex::float_div_scalar(total, (divisor as f64).into()),
            None => total,
        })
    }
}

impl<C: Communicator> Backward<Flex, 1> for Node<C> {
    type State = ();

    fn backward(self, ops: Ops<(), 1>, gradients: &mut Gradients, _: &mut Checkpointer) {
        unary::<Flex, _>(ops.parents, ops.node, gradients, |of_output| {
            let dtype = of_output.dtype();
            fallible_step(|| self.gradient(of_output))
                .unwrap_or_else(|| FlexTensor::zeros(self.input_shape, dtype))
        });
    }
}

impl<C: Communicator> fmt::Debug for Node<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.call.method())
    }
}
