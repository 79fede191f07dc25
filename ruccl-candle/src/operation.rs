//! A collective as a node of candle's graph.
//!
//! It is always out of place. An operation in place would hold the storage's write lock while it
//! waited, and ranks that were given clones of one tensor would deadlock where ruccl cannot see it.

use candle_core::{CpuStorage, CustomOp1, Layout, Shape, Tensor};
use ruccl_core::{Communicator, Error, ErrorKind, Result};

use crate::agreement::{Terms, agree};
use crate::exchange::{Exchange, Kind};
use crate::storage::{Lendable, check_dtype, order_with_other_threads, working_device};
use crate::{to_candle_error, to_ruccl_error};

/// Turns the gradient of the output into that of the input.
pub(crate) trait Backward<C>:
    Fn(&Forward<C>, &Tensor) -> candle_core::Result<Tensor> + Send + Sync + 'static
{
}

impl<C, F> Backward<C> for F where
    F: Fn(&Forward<C>, &Tensor) -> candle_core::Result<Tensor> + Send + Sync + 'static
{
}

/// What a backward pass knows of its forward call.
pub(crate) struct Forward<C> {
    comm: C,
    /// With the id that the ranks gave the call.
    terms: Terms,
}

impl<C: Communicator> Forward<C> {
    pub(crate) fn world_size(&self) -> usize {
        self.comm.world_size()
    }

    /// Waits until every rank has reached the gradient of this very call, and returns the handle to
    /// compute it on. candle's order depends on how each rank wrote its loss, and it skips some nodes.
    pub(crate) fn join_backward(&self) -> candle_core::Result<C> {
        let attributed = self.terms.caller.backward().on(&self.comm);
        agree((&self.comm, &attributed), &self.terms, Ok(())).map_err(|error| {
            to_candle_error(match error.kind() {
                ErrorKind::Mismatch => error.context(
                    "backward must reach the same forward calls in the same order on every rank",
                ),
                _ => error,
            })
        })?;
        Ok(attributed)
    }

    pub(crate) fn no_gradient(&self) -> candle_core::Error {
        let problem = format!("{} has no gradient; detach its input", self.terms.text(&self.comm));
        to_candle_error(Error::new(ErrorKind::Unsupported, problem))
    }
}

struct Operation<C> {
    /// The handle for the forward call.
    attributed: C,
    exchange: Exchange,
    forward: Forward<C>,
    backward: Box<dyn Backward<C>>,
}

/// Runs `exchange` on `tensor`, if every rank has one and has the same `terms`.
pub(crate) fn apply<C: Communicator>(
    comm: &C,
    tensor: &Tensor,
    terms: Terms,
    exchange: Result<Exchange>,
    backward: impl Backward<C>,
) -> candle_core::Result<Tensor> {
    let attributed = terms.caller.on(comm);
    let mut for_agreeing = attributed.clone();
    // Strict checks let a root come from its own line, but only in a rooted or a labelled call.
    if let Ok(Exchange { kind: Kind::Broadcast(root), .. }) = exchange {
        attributed.broadcast(&mut [0u8; 0], root).map_err(to_candle_error)?;
        for_agreeing = attributed.with_label("shapes");
    }
    let prepared = exchange.and_then(|exchange| {
        let op = match exchange.kind {
            Kind::AllReduce(op) | Kind::ReduceScatter(op) => Some(op),
            _ => None,
        };
        check_dtype(tensor.dtype(), op)?;
        Ok((exchange, make_lendable(comm, tensor)?))
    });
    let ((exchange, input), id) =
        agree((comm, &for_agreeing), &terms, prepared).map_err(to_candle_error)?;
    let forward = Forward { comm: comm.clone(), terms: Terms { forward: Some(id), ..terms } };
    let operation = Operation { attributed, exchange, forward, backward: Box::new(backward) };
    let output = input.apply_op1(operation)?.to_device(tensor.device())?;
    order_with_other_threads(comm, tensor.device()).map_err(to_candle_error)?;
    Ok(output)
}

/// The tensor itself, if it is contiguous and `comm` can reach it, or else a copy.
pub(crate) fn make_lendable(comm: &impl Communicator, tensor: &Tensor) -> Result<Tensor> {
    order_with_other_threads(comm, tensor.device())?;
    let device = working_device(comm, tensor.device());
    tensor.contiguous().and_then(|tensor| tensor.to_device(&device)).map_err(to_ruccl_error)
}

/// Where a contiguous tensor starts in its storage. An empty one may claim to start past the end.
pub(crate) fn start_of(layout: &Layout) -> usize {
    if layout.shape().elem_count() == 0 { 0 } else { layout.start_offset() }
}

impl<C: Communicator> Operation<C> {
    fn run<S: Lendable>(&self, input: &S, layout: &Layout) -> candle_core::Result<(S, Shape)> {
        let output = self.exchange.run(&self.attributed, input, start_of(layout));
        Ok((output.map_err(to_candle_error)?, self.exchange.shape.clone()))
    }
}

impl<C: Communicator> CustomOp1 for Operation<C> {
    fn name(&self) -> &'static str {
        self.forward.terms.caller.method
    }

    fn cpu_fwd(
        &self,
        input: &CpuStorage,
        layout: &Layout,
    ) -> candle_core::Result<(CpuStorage, Shape)> {
        self.run(input, layout)
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        input: &candle_core::CudaStorage,
        layout: &Layout,
    ) -> candle_core::Result<(candle_core::CudaStorage, Shape)> {
        self.run(input, layout)
    }

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> candle_core::Result<Option<Tensor>> {
        (self.backward)(&self.forward, gradient).map(Some)
    }
}
