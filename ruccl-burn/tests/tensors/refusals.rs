//! A call that one rank gets wrong fails on all, and the next one works.

use burn_core::tensor::quantization::{QuantScheme, QuantValue};
use burn_core::tensor::{DType, Tensor};
use ruccl_burn::*;
use ruccl_inprocess::{Comm, Communicator, ErrorKind, ReduceOp, Result};

use crate::{assert_reports, on_ranks, random};

/// `call` is told whether its rank is the one that errs.
#[track_caller]
fn fails(kind: ErrorKind, words: &str, call: impl Fn(&Comm, bool) -> Result<Tensor<2>> + Sync) {
    let errors = on_ranks(3, |comm| {
        let error = call(comm, comm.rank() == 1).unwrap_err();
        comm.barrier().map(|_| error)
    });
    for error in errors {
        assert_reports(&error, kind, &[words, file!()]);
        assert_eq!(error.ranks(), [1], "{error}");
    }
}

#[test]
fn shapes_types_and_labels_must_agree() {
    fails(ErrorKind::Mismatch, "rank 1: fan_out([3, 2] x f32)", |comm, odd| {
        fan_out(comm, &random(if odd { [3, 2] } else { [2, 3] }, 0))
    });
    fails(ErrorKind::Mismatch, "disagree on the element type", |comm, odd| {
        fan_out(comm, &random([3, 3], 0).cast(if odd { DType::F16 } else { DType::BF16 }))
    });
    fails(ErrorKind::Mismatch, "labelled \"keys\"", |comm, odd| {
        fan_out(&comm.with_label(if odd { "keys" } else { "values" }), &random([3, 3], 0))
    });
}

#[test]
fn bad_arguments_on_one_rank_are_reported_on_all() {
    let square = random([3, 3], 0);
    for dim in [2, -3] {
        fails(ErrorKind::OutOfBounds, &format!("has no dimension {dim}"), |comm, odd| {
            shard(comm, &square, if odd { dim } else { -1 })
        });
    }
    fails(ErrorKind::InvalidLength, "reduce_scatter_v takes uneven shares", |comm, odd| {
        reduce_scatter(comm, &random([3 + usize::from(odd), 1], 0), 0, ReduceOp::Sum)
    });
    fails(ErrorKind::Unsupported, "tensors cannot travel", |comm, odd| {
        let (own, scheme) = (random([4, 4], 0), QuantScheme::default().with_value(QuantValue::Q8S));
        fan_out(comm, &if odd { own.quantize_dynamic(&scheme) } else { own })
    });
}
