//! What each call returns.

use burn_core::tensor::{Bool, DType, Device, Int, Tensor};
use ruccl_burn::*;
use ruccl_inprocess::{Communicator, ErrorKind, ReduceOp};

use crate::{assert_reports, assert_same, on_ranks, random, sum};

const RANKS: usize = 3;

/// Each rank's tensor: contiguous, transposed, and a part of a larger one.
fn inputs() -> Vec<Tensor<3>> {
    vec![
        random([3, 6, 3], 0),
        random([3, 6, 3], 1).swap_dims(0, 2),
        random([5, 6, 3], 2).narrow(0, 2, 3),
    ]
}

#[test]
fn collectives_work_along_every_dimension_and_on_any_layout() {
    on_ranks(RANKS, |comm| {
        let (all, rank) = (inputs(), comm.rank());
        let (own, total) = (&all[rank], sum(inputs()));
        assert_same(&all_reduce(comm, own, ReduceOp::Sum, Loss::PerRank)?, &total);
        assert_same(&broadcast(comm, own, 1)?, &all[1]);
        assert_same(&fan_out(comm, &all[1])?, &all[1]);
        assert!(check_replicated(comm, &all[2]).is_ok() && check_replicated(comm, own).is_err());
        for dim in 0..3 {
            let share = |tensor: &Tensor<3>| tensor.clone().chunk(RANKS, dim).remove(rank);
            let from_end = dim as isize - 3;
            assert_same(
                &all_gather(comm, own, from_end, Loss::PerRank)?,
                &Tensor::cat(inputs(), dim),
            );
            assert_same(&reduce_scatter(comm, own, dim, ReduceOp::Sum)?, &share(&total));
            for whole in &all {
                assert_same(&shard(comm, whole, dim)?, &share(whole));
            }
            for join in 0..3 {
                let expected = Tensor::cat(all.iter().map(share).collect(), join);
                assert_same(&all_to_all(comm, own, dim, join)?, &expected);
            }
        }
        assert_same(own, &inputs()[rank]);
        Ok(())
    });
}

#[test]
fn shares_may_be_uneven_or_empty() {
    let counts = [2, 0, 1];
    on_ranks(RANKS, |comm| {
        let (rank, whole) = (comm.rank(), random([2, 3], 0));
        let own = reduce_scatter_v(comm, &whole, 1, &counts, ReduceOp::Max)?;
        assert_eq!(own.dims(), [2, counts[rank]]);
        assert_same(&all_gather_v(comm, &own, 1, &counts, Loss::PerRank)?, &whole);
        let copies = all_to_all_v(comm, &whole, 1, &counts, &[counts[rank]; RANKS])?;
        assert_eq!(copies.dims(), [2, RANKS * counts[rank]]);
        if counts[rank] > 0 {
            assert_same(&copies, &Tensor::cat(vec![own; RANKS], 1));
        }
        Ok(())
    });
}

#[test]
fn every_type_travels_and_is_reduced() {
    use DType::{BF16, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
    on_ranks(2, |comm| {
        let (device, own) = (Device::flex().autodiff(), 1 + 2 * comm.rank() as i32);
        for dtype in [F16, BF16, F32, F64] {
            let tensor = Tensor::<2>::from_data([[own as f32], [4.0]], (&device, dtype));
            let mean = all_reduce(comm, &tensor, ReduceOp::Mean, Loss::PerRank)?;
            assert_same(&mean, &Tensor::from_data([[2.0], [4.0]], (&device, dtype)));
            assert!(mean.is_autodiff() && !mean.is_tracked());
        }
        for dtype in [I8, I16, I32, I64, U8, U16, U32, U64] {
            let tensor = Tensor::<2, Int>::from_data([[own], [4]], (&device, dtype));
            let total = all_reduce(comm, &tensor, ReduceOp::Sum, Loss::PerRank)?;
            let all = all_gather(comm, &total, 1, Loss::PerRank)?;
            assert!(all.is_autodiff() && all.dtype() == dtype);
            assert_eq!(Vec::from_iter(all.to_data().iter::<i32>()), [4, 4, 8, 8]);
        }
        let flags = Tensor::<1, Bool>::from_data([own == 1, false], &device);
        let any = all_reduce(comm, &flags, ReduceOp::BitOr, Loss::PerRank)?;
        assert_eq!(Vec::from_iter(any.to_data().iter::<bool>()), [true, false]);
        let refused = all_reduce(comm, &flags, ReduceOp::Sum, Loss::PerRank).unwrap_err();
        assert_reports(&refused, ErrorKind::UnsupportedOperator, &["bool has no sum"]);
        Ok(())
    });
}

#[test]
fn a_receiver_learns_the_shape_and_refuses_another_kind_of_tensor() {
    on_ranks(2, |comm| {
        let device = Device::flex().autodiff();
        if comm.rank() == 0 {
            return [0, 0, 1, 2].iter().try_for_each(|&it| send(comm, &inputs()[it], 1, 0));
        }
        let error = recv::<2, burn_core::tensor::Float>(comm, &device, 0, 0).unwrap_err();
        assert_reports(
            &error,
            ErrorKind::Mismatch,
            &["sent [3, 6, 3] x f32", "<2, Float>", file!()],
        );
        let error = recv::<3, Int>(comm, &device, 0, 0).unwrap_err();
        assert_reports(&error, ErrorKind::Mismatch, &["Tensor<3, Int>"]);
        for expected in &inputs()[1..] {
            let received = recv(comm, &device, 0, 0)?;
            assert_same(&received, expected);
            assert!(received.require_grad().is_tracked());
        }
        Ok(())
    });
}
