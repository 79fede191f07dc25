//! Non-blocking calls, several tensors in one call, and messages that cannot deadlock.

use candle_core::{DType, Device, Result, Tensor, Var};
use ruccl_candle::*;
use ruccl_inprocess::testing::Recorder;
use ruccl_inprocess::{Comm, Communicator, ErrorKind, ReduceOp, Request, World};

use crate::{assert_same, on_ranks, random};

const SUM: ReduceOp = ReduceOp::Sum;
const LOSS: Loss = Loss::PerRank;

/// Holds an output, and the gradient that it gives `input`, against those of the blocking call.
fn assert_alike(input: &Var, actual: &Tensor, expected: &Tensor) -> Result<()> {
    assert_same(actual, expected);
    let [actual, expected] = [actual, expected]
        .map(|output| (output * random(output.shape(), 7))?.sum_all()?.backward());
    assert_same(actual?.get(input).unwrap(), expected?.get(input).unwrap());
    Ok(())
}

#[test]
fn started_collectives_have_the_results_and_gradients_of_blocking_ones() {
    on_ranks(3, |comm| {
        let (rank, counts) = (comm.rank(), [4, 0, 2]);
        let x = &Var::from_tensor(&random((6, 6), rank))?;
        for dim in 0..2 {
            let part = &x.narrow(dim, 0, rank + 1)?;
            let requests = [
                nonblocking::all_reduce(comm, x, SUM, LOSS),
                nonblocking::all_gather(comm, x, dim, LOSS),
                nonblocking::all_gather_v(comm, part, dim, &[1, 2, 3], LOSS),
                nonblocking::reduce_scatter(comm, x, dim, SUM),
                nonblocking::reduce_scatter_v(comm, x, dim, &[3, 1, 2], SUM),
                nonblocking::all_to_all(comm, x, dim, 0),
            ];
            let blocking = [
                all_reduce(comm, x, SUM, LOSS)?,
                all_gather(comm, x, dim, LOSS)?,
                all_gather_v(comm, part, dim, &[1, 2, 3], LOSS)?,
                reduce_scatter(comm, x, dim, SUM)?,
                reduce_scatter_v(comm, x, dim, &[3, 1, 2], SUM)?,
                all_to_all(comm, x, dim, 0)?,
            ];
            for (request, expected) in requests.into_iter().zip(blocking).rev() {
                assert_alike(x, &request.finish().map_err(to_candle_error)?, &expected)?;
            }
            let uneven = nonblocking::all_to_all_v(comm, x, dim, &counts, &[counts[rank]; 3]);
            assert_same(
                &uneven.finish().unwrap(),
                &all_to_all_v(comm, x, dim, &counts, &[counts[rank]; 3])?,
            );
        }
        let request = nonblocking::broadcast(comm, x, 2);
        x.set(&x.zeros_like()?)?;
        assert_same(&request.finish().unwrap(), &random((6, 6), 2));
        Ok(())
    });
}

#[test]
fn a_started_call_that_one_rank_refuses_gives_every_rank_its_input_back() {
    on_ranks(2, |comm| {
        let x = random(2, comm.rank());
        let failed = nonblocking::all_gather(comm, &x, comm.rank(), LOSS).wait().unwrap_err();
        assert_eq!((failed.error.kind(), failed.error.ranks()), (ErrorKind::OutOfBounds, &[1][..]));
        assert_same(&failed.buffers, &x);
        Ok(())
    });
    let dropped = World::cpu(2).run(|comm| {
        drop(nonblocking::all_reduce(&comm, &random(2, 0), SUM, LOSS));
        Ok(())
    });
    assert!(dropped.unwrap_err().to_string().contains("all_reduce([2] x f32, sum, PerRank)"));
}

#[test]
fn tensors_that_share_a_call_get_what_each_would_alone() {
    on_ranks(2, |comm| {
        let shapes: [&[usize]; 3] = [&[2, 4], &[6, 2, 3], &[4, 2]];
        let vars =
            shapes.map(|shape| Var::from_tensor(&random(shape, shape[0] + comm.rank())).unwrap());
        let all = || vars.iter().map(Var::as_tensor);
        for dim in 0..2 {
            let sums = together::all_reduce(comm, all(), SUM, LOSS)?;
            let wholes = together::all_gather(comm, all(), dim, LOSS)?;
            let shares = together::reduce_scatter(comm, all(), dim, SUM)?;
            let roots = together::broadcast(comm, all(), 1)?;
            for (index, x) in vars.iter().enumerate() {
                assert_alike(x, &sums[index], &all_reduce(comm, x, SUM, LOSS)?)?;
                assert_alike(x, &wholes[index], &all_gather(comm, x, dim, LOSS)?)?;
                assert_alike(x, &shares[index], &reduce_scatter(comm, x, dim, SUM)?)?;
                assert_same(&roots[index], &broadcast(comm, x, 1)?);
            }
        }
        assert!(together::all_reduce(comm, [], SUM, LOSS)?.is_empty());
        let mixed =
            together::broadcast(comm, [&random(1, 0), &random(1, 0).to_dtype(DType::F64)?], 0);
        assert!(mixed.unwrap_err().to_string().contains("one element type, not f32 and f64"));
        let swapped = together::all_reduce(
            comm,
            [vars[2 * comm.rank()].as_tensor(), &vars[2 - 2 * comm.rank()]],
            SUM,
            LOSS,
        );
        assert!(swapped.unwrap_err().to_string().starts_with("ranks disagree on the shape"));
        Ok(())
    });
}

#[test]
fn a_ring_of_messages_completes_in_each_form() {
    on_ranks(3, |comm| {
        let (own, [next, previous]) =
            (random((2, 3), comm.rank()), [1, 2].map(|it| (comm.rank() + it) % 3));
        assert_same(
            &send_recv(comm, &random(comm.rank(), 0), next, previous, 0)?,
            &random(previous, 0),
        );

        let (mut left, mut right) = (own.zeros_like()?, own.zeros_like()?);
        let receives =
            batch(comm).recv(&mut left, previous, 1).labelled("on").recv(&mut right, next, 1);
        receives.send(&own, previous, 1).send(&own, next, 1).labelled("on").run()?;
        assert_same(&left, &random((2, 3), previous));
        assert_same(&right, &random((2, 3), next));

        let mut requests = vec![
            nonblocking::recv(comm, &own, previous, 2),
            nonblocking::send(comm, &own.t()?.t()?, next, 2),
        ];
        let first = Request::wait_any(&requests).map_err(to_candle_error)?;
        assert!(requests[first].test());
        assert_same(&requests.remove(0).finish().unwrap(), &left);
        requests.remove(0).finish().map(drop).map_err(to_candle_error)?;

        let turned = batch(comm).send(&own.t()?, next, 3).recv(&mut left, previous, 3).run();
        assert!(
            turned
                .unwrap_err()
                .to_string()
                .starts_with("a send and its receive disagree on the shape")
        );
        Ok(())
    });
}

#[test]
fn a_call_on_tensors_is_one_call_and_shows_its_shape() {
    let program = |comm: &Comm| {
        let x = Var::from_tensor(&random((8, 4), 0))?;
        all_gather(comm, &x, 1, LOSS)?.sum_all()?.backward()?;
        together::all_reduce(comm, [&random(2, 0), &random((), 0)], SUM, LOSS)?;
        if comm.rank() == 0 {
            send(comm, &x, 1, 0)
        } else {
            recv(comm, &Device::Cpu, 0, 0).map(drop)
        }
    };
    let recorder = Recorder::new();
    World::cpu(2)
        .with_recorder(&recorder)
        .run(|comm| program(&comm).map_err(to_ruccl_error))
        .unwrap();
    let record = recorder.record().unwrap();
    let calls = record
        .calls_of(0)
        .iter()
        .map(|call| call.to_string().split(" at ").next().unwrap().to_owned());
    let expected = [
        "all_gather([8, 4] x f32, dim 1, PerRank)",
        "backward of all_gather([8, 4] x f32, dim 1, PerRank)",
        "all_reduce([2] x f32, sum, PerRank; [] x f32, sum, PerRank)",
        "send([8, 4] x f32, to 1, tag 0)",
    ];
    assert_eq!(Vec::from_iter(calls), expected);
}

#[test]
fn a_deadlock_of_sends_shows_tensors_and_nothing_of_the_adapter() {
    let results =
        World::cpu(2).run_each(|comm| Ok(send(&comm, &random((8, 8), 0), 1 - comm.rank(), 0)));
    let report = results.unwrap().remove(0).unwrap().unwrap_err().to_string();
    assert!(
        report.contains("send([8, 8] x f32, to 1, tag 0)") && report.contains("send_recv"),
        "{report}"
    );
    assert!(!report.contains("u64") && !report.contains("in ruccl\""), "{report}");
}
