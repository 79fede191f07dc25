//! Linear layers that are split among the ranks.
//!
//! A column-parallel layer gives each rank some of the outputs, and a row-parallel one takes just
//! those as its inputs. So the pair needs one all-reduce going forward, and one going back.

use candle_core::{Result, Tensor};
use ruccl_candle::{Loss, all_reduce, fan_out, shard};
use ruccl_inprocess::{Comm, ReduceOp};

/// `x * weight + bias`, with a row of `x` for each token. With no communicator it is whole.
pub(crate) struct Linear {
    weight: Tensor,
    bias: Tensor,
    split: Option<(Comm, Split)>,
}

#[derive(Clone, Copy)]
pub(crate) enum Split {
    Columns,
    Rows,
}

impl Linear {
    /// Keeps this rank's part of a weight of shape `[inputs, outputs]`.
    pub(crate) fn new(
        comm: Option<&Comm>,
        split: Split,
        weight: Tensor,
        bias: Tensor,
    ) -> Result<Self> {
        let (weight, bias) = match (comm, split) {
            (None, _) => (weight.contiguous()?, bias),
            (Some(comm), Split::Columns) => (shard(comm, &weight, 1)?, shard(comm, &bias, 0)?),
            (Some(comm), Split::Rows) => (shard(comm, &weight, 0)?, bias),
        };
        Ok(Self { weight, bias, split: comm.map(|comm| (comm.clone(), split)) })
    }

    pub(crate) fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let product = match &self.split {
            None => x.matmul(&self.weight)?,
            Some((comm, Split::Columns)) => fan_out(comm, x)?.matmul(&self.weight)?,
            Some((comm, Split::Rows)) => {
                all_reduce(comm, &x.matmul(&self.weight)?, ReduceOp::Sum, Loss::Replicated)?
            }
        };
        product.broadcast_add(&self.bias)
    }
}
