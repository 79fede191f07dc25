//! The collectives on tensors: what ranks compare of each, and how it divides its tensor.

use ruccl_core::backend::Description;
use ruccl_core::{ReduceOp, Result};

use crate::cut::Cut;
use crate::exchange::{Kind, Part, Side};
use crate::{Framework, Operand, TensorType};

/// How many of a call's tensors a report lists.
const TENSORS_SHOWN: usize = 4;

/// What the ranks do with a result that they all get, which decides its gradient.
///
/// The wrong choice scales gradients by the number of ranks, or drops the other ranks' part of them.
/// A comparison with one rank finds both, and strict checks find the second.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Loss {
    /// Each rank computes a loss of its own, as in data parallelism, and the objective is their
    /// sum. The backward pass adds up the ranks' gradients.
    PerRank,
    /// Every rank computes the same loss, as in tensor parallelism, and the objective is that loss,
    /// once. Each rank has the whole gradient already, so the backward pass sends nothing.
    Replicated,
}

/// A collective on a tensor, with its arguments. Counts are absent where shares are even.
///
/// A dimension is counted from the front. One that is out of range prints as an `isize`.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "each is the adapters' function of its name")]
pub enum Operation {
    AllReduce { op: ReduceOp, loss: Loss },
    FanOut,
    Shard { dim: usize },
    Broadcast { root: usize },
    AllGather { dim: usize, counts: Option<Vec<usize>>, loss: Loss },
    ReduceScatter { dim: usize, counts: Option<Vec<usize>>, op: ReduceOp },
    AllToAll { split_dim: usize, join_dim: usize },
    AllToAllV { dim: usize, send_counts: Vec<usize>, recv_counts: Vec<usize> },
}

impl Operation {
    /// The name of its function.
    pub fn name(&self) -> &'static str {
        self.names()[0]
    }

    /// The name of its function, and that of its backward pass.
    pub(crate) fn names(&self) -> [&'static str; 2] {
        macro_rules! with_backward {
            ($name:literal) => {
                [$name, concat!("backward of ", $name)]
            };
        }
        match self {
            Self::AllReduce { .. } => with_backward!("all_reduce"),
            Self::FanOut => with_backward!("fan_out"),
            Self::Shard { .. } => with_backward!("shard"),
            Self::Broadcast { .. } => with_backward!("broadcast"),
            Self::AllGather { counts: None, .. } => with_backward!("all_gather"),
            Self::AllGather { .. } => with_backward!("all_gather_v"),
            Self::ReduceScatter { counts: None, .. } => with_backward!("reduce_scatter"),
            Self::ReduceScatter { .. } => with_backward!("reduce_scatter_v"),
            Self::AllToAll { .. } => with_backward!("all_to_all"),
            Self::AllToAllV { .. } => with_backward!("all_to_all_v"),
        }
    }

    pub(crate) fn op(&self) -> Option<ReduceOp> {
        match *self {
            Self::AllReduce { op, .. } | Self::ReduceScatter { op, .. } => Some(op),
            _ => None,
        }
    }

    /// Its arguments as a report shows them, each after a comma.
    fn arguments(&self) -> String {
        let along = |dim: &usize, counts: &Option<Vec<usize>>| match counts {
            Some(counts) => format!(", dim {}, counts {counts:?}", *dim as isize),
            None => format!(", dim {}", *dim as isize),
        };
        match self {
            Self::AllReduce { op, loss } => format!(", {op}, {loss:?}"),
            Self::FanOut => String::new(),
            Self::Shard { dim } | Self::AllToAllV { dim, .. } => along(dim, &None),
            Self::Broadcast { root } => format!(", root {root}"),
            Self::AllGather { dim, counts, loss } => format!("{}, {loss:?}", along(dim, counts)),
            Self::ReduceScatter { dim, counts, op } => format!("{}, {op}", along(dim, counts)),
            Self::AllToAll { split_dim, join_dim } => {
                format!("{} to dim {}", along(split_dim, &None), *join_dim as isize)
            }
        }
    }

    /// The shape of `tensor`, with `_` for an extent that may differ between ranks.
    fn shape(&self, tensor: &TensorType) -> String {
        let free = match *self {
            Self::AllGather { dim, counts: Some(_), .. } | Self::AllToAllV { dim, .. } => Some(dim),
            _ => None,
        };
        let extents = tensor.dims.iter().enumerate();
        let text = |(dim, extent): (usize, &usize)| match free == Some(dim) {
            true => "_".to_owned(),
            false => extent.to_string(),
        };
        format!("[{}]", Vec::from_iter(extents.map(text)).join(", "))
    }

    /// Checks the arguments against `tensor`, and works out what `rank` of `ranks` does with it.
    pub(crate) fn part(&self, tensor: &TensorType, rank: usize, ranks: usize) -> Result<Part> {
        let element = tensor.element()?;
        self.op().map_or(Ok(()), |op| op.check(element))?;
        let whole = |kind| {
            let (input, output) = (Side::whole(&tensor.dims), Side::whole(&tensor.dims));
            Ok(Part { kind, element, input, output, output_dims: tensor.dims.clone() })
        };
        let along = |dim| Cut { element, dims: &tensor.dims, dim, ranks };
        match *self {
            Self::AllReduce { op, .. } => whole(Kind::AllReduce(op)),
            Self::FanOut => whole(Kind::Keep(0)),
            Self::Broadcast { root } => whole(Kind::Broadcast(root)),
            Self::Shard { dim } => {
                let cut = along(dim);
                let counts = cut.evenly("Tensor::narrow")?;
                cut.part(Kind::Keep(rank), &counts, (cut, &counts[..1]))
            }
            Self::AllGather { dim, ref counts, .. } => {
                let cut = along(dim);
                let counts = match counts {
                    Some(counts) => cut.checked(counts, rank..rank + 1)?,
                    None => vec![cut.extent()?; ranks],
                };
                cut.part(Kind::AllGather, &[counts[rank]], (cut, &counts))
            }
            Self::ReduceScatter { dim, ref counts, op } => {
                let cut = along(dim);
                let counts = match counts {
                    Some(counts) => cut.checked(counts, 0..ranks)?,
                    None => cut.evenly("reduce_scatter_v")?,
                };
                cut.part(Kind::ReduceScatter(op), &counts, (cut, &[counts[rank]]))
            }
            Self::AllToAll { split_dim, join_dim } => {
                let (split, join) = (along(split_dim), along(join_dim));
                let sent = split.evenly("all_to_all_v")?;
                let extent = if split_dim == join_dim { sent[0] } else { join.extent()? };
                split.part(Kind::AllToAll, &sent, (join, &vec![extent; ranks]))
            }
            Self::AllToAllV { dim, ref send_counts, ref recv_counts } => {
                let cut = along(dim);
                let sent = cut.checked(send_counts, 0..ranks)?;
                cut.check_ranks(recv_counts)?;
                cut.part(Kind::AllToAllV, &sent, (cut, recv_counts))
            }
        }
    }
}

/// What ranks compare of a call on `operands`, and how reports show it.
pub(crate) fn describe<F: Framework>(operands: &[Operand<'_, F>]) -> Description {
    let (mut shapes, mut elements, mut arguments) = (Vec::new(), Vec::new(), Vec::new());
    for (operation, tensor) in operands {
        let tensor = F::tensor_type(tensor);
        shapes.push(operation.shape(&tensor));
        elements.push(tensor.element_name());
        arguments.push(operation.arguments());
    }
    let shown = (0..operands.len().min(TENSORS_SHOWN))
        .map(|index| format!("{} x {}{}", shapes[index], elements[index], arguments[index]));
    let rest = operands.len().checked_sub(TENSORS_SHOWN).filter(|&rest| rest > 0);
    let text = Vec::from_iter(shown.chain(rest.map(|rest| format!("and {rest} more")))).join("; ");
    Description::new(text)
        .with("number of tensors", operands.len())
        .with("arguments", arguments)
        .with("element type", elements)
        .with("shape", shapes)
}
