//! Non-blocking calls, several tensors in one call, and messages that cannot deadlock.

use burn_core::tensor::{Device, Int, Tensor};
use ruccl_burn::*;
use ruccl_inprocess::{Communicator, ErrorKind, ReduceOp, Result};

use crate::{assert_reports, assert_same, leaf, on_ranks, random};

const SUM: ReduceOp = ReduceOp::Sum;
const LOSS: Loss = Loss::PerRank;

#[test]
fn started_and_shared_calls_have_the_results_and_gradients_of_single_blocking_ones() {
    on_ranks(2, |comm| {
        type Call<'a> = &'a dyn Fn(&Tensor<2>) -> Result<Tensor<2>>;
        let other = &random([2, 6], comm.rank());
        let forms: [[Call<'_>; 3]; 3] = [
            [
                &|x| all_reduce(comm, x, SUM, LOSS),
                &|x| nonblocking::all_reduce(comm, x, SUM, LOSS).finish(),
                &|x| Ok(together::all_reduce(comm, [other, x], SUM, LOSS)?.remove(1)),
            ],
            [
                &|x| all_gather(comm, x, -1, LOSS),
                &|x| nonblocking::all_gather(comm, x, -1, LOSS).finish(),
                &|x| Ok(together::all_gather(comm, [other, x], -1, LOSS)?.remove(1)),
            ],
            [
                &|x| reduce_scatter(comm, x, 1, SUM),
                &|x| nonblocking::reduce_scatter(comm, x, 1, SUM).finish(),
                &|x| Ok(together::reduce_scatter(comm, [other, x], 1, SUM)?.remove(1)),
            ],
        ];
        let run = |call: Call<'_>| -> Result<_> {
            let x = leaf([3, 4], comm.rank());
            let output = call(&x)?;
            let gradients = backward(&output.clone().square().sum())?;
            Ok([output, x.grad(&gradients).unwrap()])
        };
        for [blocking, others @ ..] in forms {
            let expected = run(blocking)?;
            for call in others {
                run(call)?.iter().zip(&expected).for_each(|(actual, due)| assert_same(actual, due));
            }
        }
        let failed = nonblocking::all_to_all(comm, other, 0, 2 * comm.rank()).wait().unwrap_err();
        assert_reports(&failed.error, ErrorKind::OutOfBounds, &["has no dimension 2", file!()]);
        assert_same(&failed.buffers, other);
        Ok(())
    });
}

#[test]
fn a_ring_of_messages_completes_in_each_form() {
    on_ranks(3, |comm| {
        let (own, [next, previous]) =
            (random([2, 3], comm.rank()), [1, 2].map(|it| (comm.rank() + it) % 3));
        let expected = random([2, 3], previous);
        assert_same(&send_recv(comm, &own, next, previous, 0)?, &expected);

        let count = Tensor::<1, Int>::from_data([comm.rank() as i32], &Device::flex());
        let (mut left, mut right) = (own.clone(), count.clone());
        let receives = batch(comm).recv(&mut left, previous, 1).recv(&mut right, next, 2);
        receives.send(&count, previous, 2).send(&own, next, 1).run()?;
        assert_same(&left, &expected);
        assert_eq!(right.into_scalar::<i32>(), next as i32);

        let request = nonblocking::recv(comm, &own, previous, 3);
        nonblocking::send(comm, &own, next, 3).finish()?;
        assert_same(&request.finish()?, &expected);
        Ok(())
    });
}
