//! The collectives, each with its gradient.

use candle_core::shape::Dim;
use candle_core::{Result, Tensor};
use ruccl_core::{Communicator, ReduceOp};

use crate::agreement::Terms;
use crate::cut::Cut;
use crate::exchange::{Exchange, Kind};
use crate::operation::{Forward, apply};

/// What the ranks do with a result that they all get, which decides its gradient.
///
/// The wrong choice is no error: it scales gradients by the number of ranks, or drops the other
/// ranks' part of them.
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

/// The gradient of a reduction's inputs, from `gradient`, which would be that of a sum's.
fn scale<C: Communicator>(forward: &Forward<C>, gradient: Tensor, op: ReduceOp) -> Result<Tensor> {
    match op {
        ReduceOp::Sum => Ok(gradient),
        ReduceOp::Mean => gradient / forward.world_size() as f64,
        _ => Err(forward.no_gradient()),
    }
}

/// The reduction of every rank's `tensor`, element by element.
///
/// Sums and means have a gradient: another all-reduce for [`Loss::PerRank`], and the identity for
/// [`Loss::Replicated`]. With any other operator, `backward` fails.
///
/// ```
/// # use candle_core::{Result, Tensor};
/// use ruccl_candle::{Loss, all_reduce, fan_out};
/// # use ruccl_core::{Communicator, ReduceOp};
///
/// /// Each rank has some columns of `up`, and the matching rows of `down`.
/// fn mlp(comm: &impl Communicator, x: &Tensor, up: &Tensor, down: &Tensor) -> Result<Tensor> {
///     let partial = fan_out(comm, x)?.matmul(up)?.relu()?.matmul(down)?;
///     all_reduce(comm, &partial, ReduceOp::Sum, Loss::Replicated)
/// }
/// ```
#[track_caller]
pub fn all_reduce<C: Communicator>(
    comm: &C,
    tensor: &Tensor,
    op: ReduceOp,
    loss: Loss,
) -> Result<Tensor> {
    let terms = Terms::new("all_reduce", tensor, format!(", {op}, {loss:?}"));
    let exchange = Exchange::element_wise(Kind::AllReduce(op), tensor.dims());
    apply(comm, tensor, terms, Ok(exchange), move |forward: &Forward<C>, gradient: &Tensor| {
        let total = match loss {
            Loss::PerRank => all_reduce(&forward.join_backward()?, gradient, ReduceOp::Sum, loss),
            Loss::Replicated => Ok(gradient.clone()),
        };
        scale(forward, total?, op)
    })
}

/// Hands a tensor that is the same on every rank to work that differs from rank to rank.
///
/// It returns the same values, and its backward pass sums the ranks' gradients. That makes it the
/// mirror image of an [`all_reduce`] with [`Loss::Replicated`].
#[track_caller]
pub fn fan_out<C: Communicator>(comm: &C, tensor: &Tensor) -> Result<Tensor> {
    let terms = Terms::new("fan_out", tensor, String::new());
    let exchange = Exchange::element_wise(Kind::Keep(0), tensor.dims());
    apply(comm, tensor, terms, Ok(exchange), |forward: &Forward<C>, gradient: &Tensor| {
        all_reduce(&forward.join_backward()?, gradient, ReduceOp::Sum, Loss::Replicated)
    })
}

/// This rank's equal share, along `dim`, of a tensor that is the same on every rank.
///
/// Its backward pass gathers the ranks' gradients. That makes it the mirror image of an
/// [`all_gather`] with [`Loss::Replicated`].
#[track_caller]
pub fn shard<C: Communicator>(comm: &C, tensor: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let cut = Cut::new(tensor, dim, comm.world_size());
    let (terms, dim) = (cut.terms("shard", ""), cut.dim);
    let exchange = cut.evenly("Tensor::narrow").and_then(|counts| {
        cut.exchange((Kind::Keep(comm.rank()), false), &counts, (cut, &counts[..1]))
    });
    apply(comm, tensor, terms, exchange, move |forward: &Forward<C>, gradient: &Tensor| {
        all_gather(&forward.join_backward()?, gradient, dim, Loss::Replicated)
    })
}

/// The root's `tensor`. The others' give only the shape and type, which must be the root's.
///
/// It has no gradient, and `backward` through it fails.
#[track_caller]
pub fn broadcast<C: Communicator>(comm: &C, tensor: &Tensor, root: usize) -> Result<Tensor> {
    let terms = Terms::new("broadcast", tensor, format!(", root {root}"));
    let exchange = Exchange::element_wise(Kind::Broadcast(root), tensor.dims());
    apply(comm, tensor, terms, Ok(exchange), |forward: &Forward<C>, _: &Tensor| {
        Err(forward.no_gradient())
    })
}

/// Every rank's `tensor`, joined along `dim` in rank order.
///
/// Its gradient is a reduce-scatter for [`Loss::PerRank`], and this rank's own share for
/// [`Loss::Replicated`].
#[track_caller]
pub fn all_gather(
    comm: &impl Communicator,
    tensor: &Tensor,
    dim: impl Dim,
    loss: Loss,
) -> Result<Tensor> {
    let cut = Cut::new(tensor, dim, comm.world_size());
    let counts = cut.extent().map(|extent| vec![extent; comm.world_size()]);
    gather(comm, tensor, cut.terms("all_gather", format_args!(", {loss:?}")), (cut, counts), loss)
}

/// [`all_gather`] where rank `r` has `counts[r]` entries along `dim`.
#[track_caller]
pub fn all_gather_v(
    comm: &impl Communicator,
    tensor: &Tensor,
    dim: impl Dim,
    counts: &[usize],
    loss: Loss,
) -> Result<Tensor> {
    let cut = Cut::new(tensor, dim, comm.world_size());
    let terms = cut.loose_terms("all_gather_v", format_args!(", counts {counts:?}, {loss:?}"));
    let checked = cut.check(counts, comm.rank()..comm.rank() + 1);
    gather(comm, tensor, terms, (cut, checked.map(|()| counts.to_vec())), loss)
}

/// A cut, and each rank's extent along it, unless they were refused.
type Shares<'a> = (Cut<'a>, ruccl_core::Result<Vec<usize>>);

fn is_uneven(counts: &[usize]) -> bool {
    counts.iter().any(|&count| count != counts[0])
}

fn gather<C: Communicator>(
    comm: &C,
    tensor: &Tensor,
    terms: Terms,
    (cut, counts): Shares<'_>,
    loss: Loss,
) -> Result<Tensor> {
    let (rank, dim) = (comm.rank(), cut.dim);
    let exchange = counts.clone().and_then(|counts| {
        cut.exchange((Kind::AllGather, is_uneven(&counts)), &[counts[rank]], (cut, &counts))
    });
    let counts = counts.unwrap_or_default();
    apply(
        comm,
        tensor,
        terms,
        exchange,
        move |forward: &Forward<C>, gradient: &Tensor| match loss {
            Loss::PerRank => {
                reduce_scatter_v(&forward.join_backward()?, gradient, dim, &counts, ReduceOp::Sum)
            }
            Loss::Replicated => gradient.narrow(dim, counts[..rank].iter().sum(), counts[rank]),
        },
    )
}

/// This rank's equal share, along `dim`, of the reduction of every rank's `tensor`.
///
/// The gradient of a sum or a mean is an all-gather. With any other operator, `backward` fails.
#[track_caller]
pub fn reduce_scatter(
    comm: &impl Communicator,
    tensor: &Tensor,
    dim: impl Dim,
    op: ReduceOp,
) -> Result<Tensor> {
    let cut = Cut::new(tensor, dim, comm.world_size());
    let terms = cut.terms("reduce_scatter", format_args!(", {op}"));
    scatter(comm, tensor, terms, (cut, cut.evenly("reduce_scatter_v")), op)
}

/// [`reduce_scatter`] where rank `r` gets `counts[r]` entries along `dim`.
#[track_caller]
pub fn reduce_scatter_v(
    comm: &impl Communicator,
    tensor: &Tensor,
    dim: impl Dim,
    counts: &[usize],
    op: ReduceOp,
) -> Result<Tensor> {
    let cut = Cut::new(tensor, dim, comm.world_size());
    let terms = cut.terms("reduce_scatter_v", format_args!(", counts {counts:?}, {op}"));
    let checked = cut.check(counts, 0..counts.len());
    scatter(comm, tensor, terms, (cut, checked.map(|()| counts.to_vec())), op)
}

fn scatter<C: Communicator>(
    comm: &C,
    tensor: &Tensor,
    terms: Terms,
    (cut, counts): Shares<'_>,
    op: ReduceOp,
) -> Result<Tensor> {
    let (rank, dim) = (comm.rank(), cut.dim);
    let exchange = counts.clone().and_then(|counts| {
        cut.exchange((Kind::ReduceScatter(op), is_uneven(&counts)), &counts, (cut, &[counts[rank]]))
    });
    let counts = counts.unwrap_or_default();
    apply(comm, tensor, terms, exchange, move |forward: &Forward<C>, gradient: &Tensor| {
        let whole = all_gather_v(&forward.join_backward()?, gradient, dim, &counts, Loss::PerRank)?;
        scale(forward, whole, op)
    })
}

/// Cuts `tensor` along `split_dim` into an equal share for each rank, and joins the shares that
/// arrive along `join_dim`, in rank order. The two dimensions may be the same.
///
/// Its gradient is the all-to-all that undoes it.
#[track_caller]
pub fn all_to_all<C: Communicator>(
    comm: &C,
    tensor: &Tensor,
    split_dim: impl Dim,
    join_dim: impl Dim,
) -> Result<Tensor> {
    let ranks = comm.world_size();
    let (split, join) = (Cut::new(tensor, split_dim, ranks), Cut::new(tensor, join_dim, ranks));
    let (split_dim, join_dim) = (split.dim, join.dim);
    let terms = split.terms("all_to_all", format_args!(" to dim {}", join_dim as isize));
    let exchange = split.evenly("all_to_all_v").and_then(|sent| {
        let extent = if split_dim == join_dim { sent[0] } else { join.extent()? };
        split.exchange((Kind::AllToAll, false), &sent, (join, &vec![extent; ranks]))
    });
    apply(comm, tensor, terms, exchange, move |forward: &Forward<C>, gradient: &Tensor| {
        all_to_all(&forward.join_backward()?, gradient, join_dim, split_dim)
    })
}

/// [`all_to_all`] along one dimension, where this rank sends `send_counts[r]` entries to rank `r`
/// and receives `recv_counts[r]` from it. [`Communicator::exchange_counts`] finds the latter.
#[track_caller]
pub fn all_to_all_v<C: Communicator>(
    comm: &C,
    tensor: &Tensor,
    dim: impl Dim,
    send_counts: &[usize],
    recv_counts: &[usize],
) -> Result<Tensor> {
    let cut = Cut::new(tensor, dim, comm.world_size());
    let (terms, dim) = (cut.loose_terms("all_to_all_v", ""), cut.dim);
    let exchange = cut
        .check(send_counts, 0..send_counts.len())
        .and_then(|()| cut.exchange((Kind::AllToAll, true), send_counts, (cut, recv_counts)));
    let (sent, received) = (send_counts.to_vec(), recv_counts.to_vec());
    apply(comm, tensor, terms, exchange, move |forward: &Forward<C>, gradient: &Tensor| {
        all_to_all_v(&forward.join_backward()?, gradient, dim, &received, &sent)
    })
}
