//! Each gradient, against that of one rank that holds every rank's input.

use candle_core::{Result, Tensor, Var};
use ruccl_candle::*;
use ruccl_inprocess::{Comm, Communicator, ErrorKind, ReduceOp};

use crate::{assert_close, on_ranks, random, sum};

const RANKS: usize = 3;
const COUNTS: [usize; RANKS] = [1, 3, 2];
const STARTS: [usize; RANKS] = [0, 1, 4];

/// The loss of `rank`, which is weighted by `rank + 1`.
fn loss(output: &Tensor, rank: usize) -> Result<Tensor> {
    (output.sqr()? * random(output.shape(), 50 + rank))?.sum_all()? * (rank + 1) as f64
}

/// `serial` makes a rank's output from all the inputs, and `parallel` from its own.
fn check(
    meaning: Loss,
    input: impl Fn(usize) -> Tensor + Sync,
    serial: impl Fn(&[Tensor], usize) -> Result<Tensor>,
    parallel: impl Fn(&Comm, &Tensor) -> Result<Tensor> + Sync,
) {
    let variable = |rank| Var::from_tensor(&input(rank)).unwrap().into_inner();
    let inputs: Vec<Tensor> = (0..RANKS).map(variable).collect();
    let losses = if meaning == Loss::PerRank { RANKS } else { 1 };
    let objective =
        sum((0..losses).map(|rank| loss(&serial(&inputs, rank).unwrap(), rank).unwrap()));
    let expected = objective.backward().unwrap();

    let gradients = on_ranks(RANKS, |comm| {
        let own = variable(comm.rank());
        Ok(loss(&parallel(comm, &own)?, comm.rank() % losses)?.backward()?.remove(&own).unwrap())
    });
    for (gradient, input) in gradients.iter().zip(&inputs) {
        assert_close(gradient, expected.get(input).unwrap());
    }
}

fn square(rank: usize) -> Tensor {
    random((6, 6), rank)
}

fn reduced(inputs: &[Tensor], op: ReduceOp) -> Result<Tensor> {
    sum(inputs.to_vec()) / if op == ReduceOp::Mean { RANKS as f64 } else { 1.0 }
}

#[test]
fn all_reduce_has_both_meanings() {
    for meaning in [Loss::PerRank, Loss::Replicated] {
        for op in [ReduceOp::Sum, ReduceOp::Mean] {
            check(
                meaning,
                square,
                |all, _| reduced(all, op),
                |comm, own| all_reduce(comm, own, op, meaning),
            );
        }
    }
}

#[test]
fn all_gather_has_both_meanings_with_even_and_uneven_shares() {
    for meaning in [Loss::PerRank, Loss::Replicated] {
        for dim in 0..2 {
            let serial = |all: &[Tensor], _| Tensor::cat(all, dim);
            check(meaning, square, serial, |comm, own| all_gather(comm, own, dim, meaning));
            let uneven = |rank| square(rank).narrow(dim, 0, COUNTS[rank]).unwrap();
            check(meaning, uneven, serial, |comm, own| {
                all_gather_v(comm, own, dim, &COUNTS, meaning)
            });
        }
    }
}

#[test]
fn reduce_scatter_gathers_its_gradient() {
    for (dim, op) in [(0, ReduceOp::Sum), (1, ReduceOp::Sum), (1, ReduceOp::Mean)] {
        let even = |all: &[Tensor], rank| reduced(all, op)?.narrow(dim, 2 * rank, 2);
        check(Loss::PerRank, square, even, |comm, own| reduce_scatter(comm, own, dim, op));
        let uneven =
            |all: &[Tensor], rank| reduced(all, op)?.narrow(dim, STARTS[rank], COUNTS[rank]);
        check(Loss::PerRank, square, uneven, |comm, own| {
            reduce_scatter_v(comm, own, dim, &COUNTS, op)
        });
    }
}

#[test]
fn all_to_all_sends_its_gradient_back() {
    let arrivals = |all: &[Tensor], dim, (start, len), join| {
        let parts = all.iter().map(|input| input.narrow(dim, start, len));
        Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, join)
    };
    for (dim, join) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        let even = |all: &[Tensor], rank| arrivals(all, dim, (2 * rank, 2), join);
        check(Loss::PerRank, square, even, |comm, own| all_to_all(comm, own, dim, join));
    }
    for dim in 0..2 {
        let uneven = |all: &[Tensor], rank| arrivals(all, dim, (STARTS[rank], COUNTS[rank]), dim);
        check(Loss::PerRank, square, uneven, |comm, own| {
            all_to_all_v(comm, own, dim, &COUNTS, &[COUNTS[comm.rank()]; RANKS])
        });
    }
}

#[test]
fn a_call_with_no_gradient_fails_the_backward_pass() {
    on_ranks(2, |comm| {
        let own = Var::from_tensor(&square(comm.rank()))?;
        let outputs = [
            all_reduce(comm, &own, ReduceOp::Max, Loss::PerRank)?,
            reduce_scatter(comm, &own, 0, ReduceOp::Product)?,
            broadcast(comm, &own, 0)?,
        ];
        for output in outputs {
            let error = to_ruccl_error(output.sum_all()?.backward().unwrap_err());
            assert_eq!(error.kind(), ErrorKind::Unsupported);
            assert!(error.to_string().contains("has no gradient"));
        }
        Ok(())
    });
}
