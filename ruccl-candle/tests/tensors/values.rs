//! What the calls return.

use candle_core::{D, DType, Device, Tensor};
use ruccl_candle::*;
use ruccl_inprocess::{Communicator, ReduceOp};

use crate::{assert_same, on_ranks, random, sum};

#[test]
fn every_dimension_can_be_gathered_scattered_and_sharded() {
    for ranks in [1, 2, 3] {
        on_ranks(ranks, |comm| {
            let (rank, input) = (comm.rank(), |rank| random((6, 12, 6), rank));
            let (own, all): (_, Vec<_>) = (input(rank), (0..ranks).map(input).collect());
            let total = sum(all.clone());
            assert_same(&all_reduce(comm, &own, ReduceOp::Sum, Loss::PerRank)?, &total);
            assert_same(&broadcast(comm, &own, ranks - 1)?, &all[ranks - 1]);
            assert_same(&fan_out(comm, &total)?, &total);
            for dim in 0..3 {
                let share = |whole: &Tensor| whole.chunk(ranks, dim).unwrap().swap_remove(rank);
                let gathered = all_gather(comm, &own, dim, Loss::PerRank)?;
                assert!(gathered.is_contiguous());
                assert_same(&gathered, &Tensor::cat(&all, dim)?);
                assert_same(&reduce_scatter(comm, &own, dim, ReduceOp::Sum)?, &share(&total));
                assert_same(&shard(comm, &total, dim)?, &share(&total));
                for join in 0..3 {
                    let arrivals: Vec<_> = all.iter().map(share).collect();
                    assert_same(
                        &all_to_all(comm, &own, dim, join)?,
                        &Tensor::cat(&arrivals, join)?,
                    );
                }
            }
            Ok(())
        });
    }
}

#[test]
fn uneven_shares_may_be_empty() {
    const COUNTS: [usize; 3] = [4, 0, 1];
    const STARTS: [usize; 3] = [0, 4, 4];
    on_ranks(3, |comm| {
        let (rank, input) = (comm.rank(), |rank| random((5, 5, 5), rank));
        let (own, total) = (input(rank), sum((0..3).map(input)));
        for dim in 0..3 {
            let share = |whole: &Tensor| whole.narrow(dim, STARTS[rank], COUNTS[rank]).unwrap();
            assert_same(&all_gather_v(comm, &share(&total), dim, &COUNTS, Loss::PerRank)?, &total);
            assert_same(
                &reduce_scatter_v(comm, &own, dim, &COUNTS, ReduceOp::Sum)?,
                &share(&total),
            );
            let arrivals: Vec<_> = (0..3).map(|from| share(&input(from))).collect();
            let received = all_to_all_v(comm, &own, dim, &COUNTS, &[COUNTS[rank]; 3])?;
            assert_same(&received, &Tensor::cat(&arrivals, dim)?);
        }
        Ok(())
    });
}

#[test]
fn long_rows_and_several_blocks_of_short_ones_land_in_their_places() {
    on_ranks(2, |comm| {
        for shape in [(2, 140_000), (700, 200)] {
            let all = [random(shape, 0), random(shape, 1)];
            let gathered = all_gather(comm, &all[comm.rank()], D::Minus1, Loss::PerRank)?;
            assert_same(&gathered, &Tensor::cat(&all, 1)?);
            assert_same(
                &reduce_scatter(comm, &gathered, D::Minus1, ReduceOp::Mean)?,
                &all[comm.rank()],
            );
        }
        Ok(())
    });
}

#[test]
fn a_column_a_transpose_on_one_rank_and_an_offset_give_their_logical_values() {
    on_ranks(2, |comm| {
        let parent = |rank| random((4, 4), rank);
        let views: [fn(&Tensor, usize) -> candle_core::Result<Tensor>; 4] = [
            |parent, _| parent.narrow(1, 2, 1),
            |parent, rank| if rank == 0 { parent.t() } else { Ok(parent.clone()) },
            |parent, rank| parent.narrow(0, 1 + rank, 2),
            |parent, _| parent.narrow(0, 3, 1)?.broadcast_as((2, 4)),
        ];
        for view in views {
            let (own, all) = (parent(comm.rank()), [view(&parent(0), 0)?, view(&parent(1), 1)?]);
            let input = view(&own, comm.rank())?;
            assert_same(
                &all_reduce(comm, &input, ReduceOp::Sum, Loss::PerRank)?,
                &sum(all.clone()),
            );
            assert_same(&all_gather(comm, &input, 1, Loss::PerRank)?, &Tensor::cat(&all, 1)?);
            assert_same(&broadcast(comm, &input, 1)?, &all[1]);
            assert_same(&own, &parent(comm.rank()));
        }
        Ok(())
    });
}

#[test]
fn ranks_may_share_one_tensor_and_it_may_be_a_scalar_or_empty() {
    for shared in [random(5, 0), random((), 0), random((0, 3), 0), random((2, 0), 0)] {
        for total in on_ranks(3, |comm| all_reduce(comm, &shared, ReduceOp::Sum, Loss::PerRank)) {
            assert_same(&total, &(&shared * 3.0).unwrap());
        }
    }
    for gathered in on_ranks(2, |comm| all_gather(comm, &random((0, 3), 0), 1, Loss::PerRank)) {
        assert_eq!(gathered.dims(), [0, 6]);
    }
}

#[test]
fn every_type_travels() {
    use DType::*;
    on_ranks(2, |comm| {
        for dtype in [U8, U32, I16, I32, I64, BF16, F16, F32, F64, F8E4M3] {
            let tensor = |rows: &[[f32; 2]; 2]| Tensor::new(rows, &Device::Cpu)?.to_dtype(dtype);
            let all = [tensor(&[[1.0, 2.0], [3.0, 4.0]])?, tensor(&[[5.0, 6.0], [7.0, 8.0]])?];
            let own = &all[comm.rank()];
            assert_same(&all_gather(comm, own, 1, Loss::PerRank)?, &Tensor::cat(&all, 1)?);
            match comm.rank() {
                0 => send(comm, own, 1, 0)?,
                _ => assert_same(&recv(comm, &Device::Cpu, 0, 0)?, &all[0]),
            }
            let mean = all_reduce(comm, own, ReduceOp::Mean, Loss::PerRank)?;
            assert_same(&mean, &tensor(&[[3.0, 4.0], [5.0, 6.0]])?);
        }
        Ok(())
    });
}

/// Above 16 its values are 2 apart, so adding the ones in turn would leave 16.
#[test]
fn eight_bit_floats_are_summed_in_a_wider_type_and_rounded_once() {
    on_ranks(3, |comm| {
        let fp8 = |rows: &[[f32; 3]; 2]| Tensor::new(rows, &Device::Cpu)?.to_dtype(DType::F8E4M3);
        let first = if comm.rank() == 0 { 16.0 } else { 1.0 };
        let own = fp8(&[[first, 0.5, -2.0], [0.0, 1.0, first]])?;
        let total = fp8(&[[18.0, 1.5, -6.0], [0.0, 3.0, 18.0]])?;
        assert_same(&all_reduce(comm, &own, ReduceOp::Sum, Loss::PerRank)?, &total);
        let share = reduce_scatter(comm, &own, 1, ReduceOp::Sum)?;
        assert_same(&share, &total.narrow(1, comm.rank(), 1)?);
        Ok(())
    });
}

#[test]
fn a_receiver_learns_the_shape() {
    on_ranks(2, |comm| {
        let strided = random((3, 2, 4), 0).transpose(0, 2)?;
        for tensor in [random((), 1), random((0, 2), 2), random(9, 3).narrow(0, 4, 3)?, strided] {
            match comm.rank() {
                0 => send(comm, &tensor, 1, 7)?,
                _ => assert_same(&recv(comm, &Device::Cpu, 0, 7)?, &tensor),
            }
        }
        Ok(())
    });
}
