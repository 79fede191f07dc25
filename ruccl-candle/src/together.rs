//! Several tensors in one call. They have one element type, and any shapes.
//!
//! Each result is that of the call on its own tensor, and has that call's gradient.
//!
//! ```
//! # use candle_core::{Result, Tensor};
//! # use ruccl_core::{Communicator, ReduceOp};
//! use ruccl_candle::{Loss, together};
//!
//! fn means(comm: &impl Communicator, loss: &Tensor, histogram: &Tensor) -> Result<Vec<Tensor>> {
//!     together::all_reduce(comm, [loss, histogram], ReduceOp::Mean, Loss::PerRank)
//! }
//! ```

use candle_core::shape::Dim;
use candle_core::{Result, Tensor};
use ruccl_core::{Communicator, ReduceOp};
use ruccl_tensor::{Loss, Operation};

use crate::collectives::index;
use crate::framework::call;
use crate::to_candle_error;

#[track_caller]
fn apply<'a>(
    (comm, method): (&impl Communicator, &'static str),
    tensors: impl IntoIterator<Item = &'a Tensor>,
    operation: impl Fn(&Tensor) -> Operation,
) -> Result<Vec<Tensor>> {
    let operands = Vec::from_iter(tensors.into_iter().map(|tensor| (operation(tensor), tensor)));
    call(comm, method).run_together(&operands).map_err(to_candle_error)
}

/// [`all_reduce`](crate::all_reduce) of each of `tensors`.
#[track_caller]
pub fn all_reduce<'a>(
    comm: &impl Communicator,
    tensors: impl IntoIterator<Item = &'a Tensor>,
    op: ReduceOp,
    loss: Loss,
) -> Result<Vec<Tensor>> {
    apply((comm, "all_reduce"), tensors, |_| Operation::AllReduce { op, loss })
}

/// [`broadcast`](crate::broadcast) of each of `tensors`.
#[track_caller]
pub fn broadcast<'a>(
    comm: &impl Communicator,
    tensors: impl IntoIterator<Item = &'a Tensor>,
    root: usize,
) -> Result<Vec<Tensor>> {
    apply((comm, "broadcast"), tensors, |_| Operation::Broadcast { root })
}

/// [`all_gather`](crate::all_gather) of each of `tensors`.
#[track_caller]
pub fn all_gather<'a>(
    comm: &impl Communicator,
    tensors: impl IntoIterator<Item = &'a Tensor>,
    dim: impl Dim + Copy,
    loss: Loss,
) -> Result<Vec<Tensor>> {
    apply((comm, "all_gather"), tensors, |it| Operation::AllGather {
        dim: index(it, dim),
        counts: None,
        loss,
    })
}

/// [`reduce_scatter`](crate::reduce_scatter) of each of `tensors`.
#[track_caller]
pub fn reduce_scatter<'a>(
    comm: &impl Communicator,
    tensors: impl IntoIterator<Item = &'a Tensor>,
    dim: impl Dim + Copy,
    op: ReduceOp,
) -> Result<Vec<Tensor>> {
    apply((comm, "reduce_scatter"), tensors, |it| Operation::ReduceScatter {
        dim: index(it, dim),
        counts: None,
        op,
    })
}
