//! A call that one rank gets wrong fails on all, and the next one works.

use candle_core::{D, DType, Device, Result, Tensor};
use ruccl_candle::*;
use ruccl_inprocess::{Comm, Communicator, ErrorKind, ReduceOp};

use crate::{on_ranks, random};

/// `call` is told whether its rank is the one that errs.
#[track_caller]
fn fails(kind: ErrorKind, words: &str, call: impl Fn(&Comm, bool) -> Result<Tensor> + Sync) {
    let errors = on_ranks(3, |comm| {
        let error = to_ruccl_error(call(comm, comm.rank() == 1).unwrap_err());
        comm.barrier().map_err(to_candle_error)?;
        Ok(error)
    });
    for error in errors {
        assert_eq!((error.kind(), error.ranks()), (kind, &[1][..]), "{error}");
        assert!(
            error.to_string().contains(words) && error.to_string().contains(file!()),
            "{error}"
        );
    }
}

fn total(comm: &Comm, tensor: &Tensor) -> Result<Tensor> {
    all_reduce(comm, tensor, ReduceOp::Sum, Loss::PerRank)
}

#[test]
fn shapes_types_dimensions_and_meanings_must_agree() {
    let square = random((3, 3), 0);
    fails(ErrorKind::Mismatch, "disagree on the shape", |comm, odd| {
        total(comm, &random(if odd { (3, 2) } else { (2, 3) }, 0))
    });
    fails(ErrorKind::Mismatch, "disagree on the element type", |comm, odd| {
        total(comm, &square.to_dtype(if odd { DType::F16 } else { DType::BF16 })?)
    });
    fails(ErrorKind::Mismatch, "rank 1: all_gather([3, 3] x f32, dim 1, PerRank)", |comm, odd| {
        all_gather(comm, &square, usize::from(odd), Loss::PerRank)
    });
    fails(ErrorKind::Mismatch, "Replicated", |comm, odd| {
        all_reduce(comm, &square, ReduceOp::Sum, if odd { Loss::Replicated } else { Loss::PerRank })
    });
    fails(ErrorKind::Mismatch, "rank 1: all_gather_v([_, 2] x f32", |comm, odd| {
        all_gather_v(comm, &random((1, 1 + usize::from(odd)), 0), 0, &[1; 3], Loss::PerRank)
    });
}

#[test]
fn bad_arguments_on_one_rank_are_reported_on_all() {
    let (square, sum) = (random((3, 3), 0), ReduceOp::Sum);
    fails(ErrorKind::OutOfBounds, "has no dimension 2", |comm, odd| {
        all_to_all(comm, &square, 0, if odd { 2 } else { 0 })
    });
    fails(ErrorKind::OutOfBounds, "has no dimension -3", |comm, odd| {
        shard(comm, &square, if odd { D::Minus(3) } else { D::Minus1 })
    });
    fails(ErrorKind::OutOfBounds, "root 3", |comm, odd| {
        broadcast(comm, &square, 3 * usize::from(odd))
    });
    fails(ErrorKind::InvalidLength, "reduce_scatter_v takes uneven shares", |comm, odd| {
        reduce_scatter(comm, &random(3 + usize::from(odd), 0), 0, sum)
    });
    fails(ErrorKind::InvalidLength, "the counts [1, 1, 2] need 4", |comm, odd| {
        reduce_scatter_v(comm, &square, 0, &[1, 1, 1 + usize::from(odd)], sum)
    });
    fails(ErrorKind::InvalidLength, "0 counts for 3 ranks", |comm, odd| {
        all_to_all_v(comm, &square, 0, &[1; 3], if odd { &[] } else { &[1; 3] })
    });
    fails(ErrorKind::TooLarge, "16 TiB", |comm, odd| {
        all_to_all_v(comm, &square, 0, &[1; 3], &[if odd { usize::MAX } else { 1 }; 3])
    });
    fails(ErrorKind::UnsupportedOperator, "F8E4M3 has no bit-or", |comm, odd| {
        let op = if odd { ReduceOp::BitOr } else { sum };
        all_reduce(comm, &square.to_dtype(DType::F8E4M3)?, op, Loss::PerRank)
    });
}

#[test]
fn a_receiver_hears_when_no_tensor_is_coming() {
    let kinds = on_ranks(2, |comm| {
        let kind = |error| to_ruccl_error(error).kind();
        if comm.rank() == 1 {
            return Ok([0, 1]
                .map(|tag| kind(recv(comm, &Device::Cpu, 0, tag).unwrap_err()))
                .to_vec());
        }
        let packed = Tensor::from_raw_buffer(&[0], DType::F4, &[2], &Device::Cpu)?;
        let refused = kind(send(comm, &packed, 1, 0).unwrap_err());
        Ok(vec![refused, comm.send(&[1u64, 2], 1, 1).unwrap_err().kind()])
    });
    assert_eq!(kinds, [[ErrorKind::Unsupported, ErrorKind::Mismatch]; 2]);
}
