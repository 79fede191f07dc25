//! A collective as a node of candle's graph.
//!
//! It is always out of place. An operation in place would hold the storage's write lock while it
//! waited, and ranks that were given clones of one tensor would deadlock where ruccl cannot see it.

use candle_core::{CpuStorage, CustomOp1, Layout, Shape, Tensor};
use ruccl_core::{Communicator, Error, ErrorKind, Result};

use crate::agreement::{Terms, agree};
use crate::exchange::{Exchange, Kind};
use crate::storage::{Lendable, check_dtype, working_device};
use crate::{to_candle_error, to_ruccl_error};

/// Turns the gradient of the output into that of the input.
pub(crate) trait Backward<C>:
    Fn(&C, &Tensor) -> candle_core::Result<Tensor> + Send + Sync + 'static
{
}

impl<C, F> Backward<C> for F where
    F: Fn(&C, &Tensor) -> candle_core::Result<Tensor> + Send + Sync + 'static
{
}

pub(crate) fn no_gradient(what: impl std::fmt::Display) -> candle_core::Error {
    let problem = format!("{what} has no gradient; detach its input");
    to_candle_error(Error::new(ErrorKind::Unsupported, problem))
}

struct Operation<C> {
    name: &'static str,
    comm: C,
    exchange: Exchange,
    backward: Box<dyn Backward<C>>,
}

/// Runs `exchange` on `tensor`, if every rank has one and has the same `terms`.
#[track_caller]
pub(crate) fn apply<C: Communicator>(
    comm: &C,
    tensor: &Tensor,
    terms: &Terms,
    exchange: Result<Exchange>,
    backward: impl Backward<C>,
) -> candle_core::Result<Tensor> {
    let prepared = exchange.and_then(|exchange| {
        let op = match exchange.kind {
            Kind::AllReduce(op) | Kind::ReduceScatter(op) => Some(op),
            _ => None,
        };
        check_dtype(tensor.dtype(), op)?;
        Ok((exchange, make_lendable(comm, tensor)?))
    });
    let (exchange, input) = agree(comm, terms, prepared).map_err(to_candle_error)?;
    let (name, comm, backward) = (terms.name, comm.clone(), Box::new(backward));
    input.apply_op1(Operation { name, comm, exchange, backward })?.to_device(tensor.device())
}

/// The tensor itself, if it is contiguous and `comm` can reach it, or else a copy.
pub(crate) fn make_lendable(comm: &impl Communicator, tensor: &Tensor) -> Result<Tensor> {
    let device = working_device(comm, tensor.device());
    tensor.contiguous().and_then(|tensor| tensor.to_device(&device)).map_err(to_ruccl_error)
}

/// Where a contiguous tensor starts in its storage. An empty one may claim to start past the end.
pub(crate) fn start_of(layout: &Layout) -> usize {
    if layout.shape().elem_count() == 0 { 0 } else { layout.start_offset() }
}

impl<C: Communicator> Operation<C> {
    fn forward<S: Lendable>(&self, input: &S, layout: &Layout) -> candle_core::Result<(S, Shape)> {
        let output = self.exchange.run(&self.comm, input, start_of(layout));
        Ok((output.map_err(to_candle_error)?, self.exchange.shape.clone()))
    }
}

impl<C: Communicator> CustomOp1 for Operation<C> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn cpu_fwd(
        &self,
        input: &CpuStorage,
        layout: &Layout,
    ) -> candle_core::Result<(CpuStorage, Shape)> {
        self.forward(input, layout)
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        input: &candle_core::CudaStorage,
        layout: &Layout,
    ) -> candle_core::Result<(candle_core::CudaStorage, Shape)> {
        self.forward(input, layout)
    }

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> candle_core::Result<Option<Tensor>> {
        (self.backward)(&self.comm, gradient).map(Some)
    }
}
