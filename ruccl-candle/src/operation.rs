//! A collective as a node of candle's graph.
//!
//! It is always out of place. An operation in place would hold the storage's write lock while it
//! waited, and ranks that were given clones of one tensor would deadlock where ruccl cannot see it.

use std::panic::Location;

use candle_core::{CpuStorage, CustomOp1, Layout, Result, Shape, Tensor};
use ruccl_core::Communicator;
use ruccl_core::backend::Site;
use ruccl_tensor::{Gradient, GradientSource, Operation, Storage, TensorCall};

use crate::storage::{Candle, make_lendable, order_with_other_threads, start_of, type_of};
use crate::{to_candle_error, to_ruccl_error};

struct Node<C>(TensorCall<C>);

/// Runs `operation` on `tensor`, if every rank does the same.
#[track_caller]
pub(crate) fn apply(
    comm: &impl Communicator,
    tensor: &Tensor,
    operation: Operation,
) -> Result<Tensor> {
    apply_at(comm, tensor, (operation, Location::caller()))
}

fn apply_at(comm: &impl Communicator, tensor: &Tensor, call: (Operation, Site)) -> Result<Tensor> {
    let (call, input) =
        TensorCall::agree(comm, call, &type_of(tensor), || make_lendable(comm, tensor))
            .map_err(to_candle_error)?;
    let output = input.apply_op1(Node(call))?.to_device(tensor.device())?;
    order_with_other_threads(comm, tensor.device()).map_err(to_candle_error)?;
    Ok(output)
}

impl<C: Communicator> Node<C> {
    fn run<S: Storage<Candle>>(&self, input: &S, layout: &Layout) -> Result<(S, Shape)> {
        let output = self.0.run(input, start_of(layout)).map_err(to_candle_error)?;
        Ok((output, self.0.output_dims().into()))
    }
}

impl<C: Communicator> CustomOp1 for Node<C> {
    fn name(&self) -> &'static str {
        self.0.method()
    }

    fn cpu_fwd(&self, input: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        self.run(input, layout)
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        input: &candle_core::CudaStorage,
        layout: &Layout,
    ) -> Result<(candle_core::CudaStorage, Shape)> {
        self.run(input, layout)
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, of_output: &Tensor) -> Result<Option<Tensor>> {
        let Gradient { check, source, divisor } = self.0.gradient().map_err(to_candle_error)?;
        if let Some(comm) = check {
            apply_at(&comm, of_output, (Operation::CheckReplicated, self.0.site()))
                .map_err(|error| to_candle_error(Gradient::<C>::explain(to_ruccl_error(error))))?;
        }
        let total = match source {
            GradientSource::Whole => of_output.clone(),
            GradientSource::Share { dim, start, len } => of_output.narrow(dim, start, len)?,
            GradientSource::Collective(comm, operation) => {
                apply_at(&comm, of_output, (operation, self.0.site()))?
            }
        };
        Ok(Some(match divisor {
            Some(divisor) => (total / divisor as f64)?,
            None => total,
        }))
    }
}
