//! A backward pass gives the right gradients, or names the forward calls that ranks disagree on.

use burn_core::tensor::{Device, Tensor};
use ruccl_burn::*;
use ruccl_inprocess::{Comm, Communicator, ErrorKind, ReduceOp, Result, World};

use crate::{assert_reports, assert_same, leaf, on_ranks, random, sum};

const RANKS: usize = 2;
const SHAPE: [usize; 2] = [4, 4];

/// Rank `rank`'s loss, which weighs each element differently.
fn loss_of(output: Tensor<2>, rank: usize) -> Tensor<1> {
    (random(output.dims(), 10 + rank) * output.square()).sum()
}

fn total(comm: &Comm, tensor: &Tensor<2>) -> Result<Tensor<2>> {
    all_reduce(comm, tensor, ReduceOp::Sum, Loss::PerRank)
}

/// Compares `call` with one graph, in which `output` makes a rank's output of all ranks' inputs. The
/// objective is the sum of the first `losses` ranks' losses, and any other rank's is rank 0's.
#[track_caller]
fn check(
    losses: usize,
    call: impl Fn(&Comm, &Tensor<2>) -> Result<Tensor<2>> + Sync,
    output: impl Fn(Vec<Tensor<2>>, usize) -> Tensor<2>,
) {
    let inputs = Vec::from_iter((0..RANKS).map(|rank| leaf(SHAPE, rank)));
    let expected =
        sum((0..losses).map(|rank| loss_of(output(inputs.clone(), rank), rank))).backward();
    for device in [Device::flex().autodiff(), Device::flex().autodiff().gradient_checkpointing()] {
        let actual = on_ranks(RANKS, |comm| {
            let own =
                Tensor::from_data(random(SHAPE, comm.rank()).into_data(), &device).require_grad();
            let loss = loss_of(call(comm, &(own.clone() * 1.0))?, comm.rank() % losses);
            Ok(own.grad(&backward(&loss)?).unwrap())
        });
        for (actual, input) in actual.iter().zip(&inputs) {
            assert_same(actual, &input.grad(&expected).unwrap());
        }
    }
}

#[test]
fn reductions_have_the_gradients_of_one_graph() {
    for (losses, loss) in [(RANKS, Loss::PerRank), (1, Loss::Replicated)] {
        check(losses, |comm, x| all_reduce(comm, x, ReduceOp::Sum, loss), |all, _| sum(all));
        check(losses, |comm, x| all_reduce(comm, x, ReduceOp::Mean, loss), |all, _| sum(all) / 2.0);
    }
    for dim in 0..2 {
        check(
            RANKS,
            |comm, x| reduce_scatter(comm, x, dim, ReduceOp::Mean),
            |all, rank| (sum(all) / 2.0).narrow(dim, 2 * rank, 2),
        );
        check(
            RANKS,
            |comm, x| reduce_scatter_v(comm, x, dim, &[1, 3], ReduceOp::Sum),
            |all, rank| sum(all).narrow(dim, rank, 1 + 2 * rank),
        );
    }
}

#[test]
fn gathers_and_exchanges_have_the_gradients_of_one_graph() {
    let part = |x: &Tensor<2>, dim, rank: usize| x.clone().narrow(dim, 0, 1 + 2 * rank);
    for dim in 0..2 {
        for (losses, loss) in [(RANKS, Loss::PerRank), (1, Loss::Replicated)] {
            check(losses, |comm, x| all_gather(comm, x, dim, loss), |all, _| Tensor::cat(all, dim));
            check(
                losses,
                |comm, x| all_gather_v(comm, &part(x, dim, comm.rank()), dim, &[1, 3], loss),
                |all, _| Tensor::cat(vec![part(&all[0], dim, 0), part(&all[1], dim, 1)], dim),
            );
        }
        let shares = |all: Vec<Tensor<2>>, start, len| {
            Vec::from_iter(all.into_iter().map(|x| x.narrow(dim, start, len)))
        };
        check(
            RANKS,
            |comm, x| all_to_all(comm, x, dim, 1 - dim),
            |all, rank| Tensor::cat(shares(all, 2 * rank, 2), 1 - dim),
        );
        check(
            RANKS,
            |comm, x| all_to_all_v(comm, x, dim, &[1, 3], &[1 + 2 * comm.rank(); 2]),
            |all, rank| Tensor::cat(shares(all, rank, 1 + 2 * rank), dim),
        );
    }
}

#[test]
fn a_tensor_parallel_block_has_the_gradients_of_the_whole_one() {
    let tensors = || [0, 1, 2].map(|seed| leaf(SHAPE, seed));
    let [x, up, down] = tensors();
    let expected = x.clone().matmul(up.clone()).abs().matmul(down.clone()).sum().backward();
    let expected = [x, up, down].map(|it| it.grad(&expected).unwrap());
    on_ranks(RANKS, |comm| {
        let [x, up, down] = tensors();
        let partial =
            fan_out(comm, &x)?.matmul(shard(comm, &up, 1)?).abs().matmul(shard(comm, &down, 0)?);
        let gradients =
            all_reduce(comm, &partial, ReduceOp::Sum, Loss::Replicated)?.sum().backward();
        for (own, expected) in [x, up, down].iter().zip(&expected) {
            assert_same(&own.grad(&gradients).unwrap(), expected);
        }
        Ok(())
    });
}

#[test]
fn terms_in_another_order_are_a_mismatch_that_names_both_forward_calls() {
    on_ranks(RANKS, |comm| {
        let (x, y, labelled) = (leaf(SHAPE, 0), leaf(SHAPE, 1), comm.with_label("y"));
        let (a, first) = (all_reduce(comm, &x, ReduceOp::Sum, Loss::PerRank)?, line!());
        let (b, second) = (all_reduce(&labelled, &y, ReduceOp::Sum, Loss::PerRank)?, line!());
        let error = backward(&if comm.rank() == 0 { a + b } else { b + a }).err().unwrap();
        let lines = [format!("at {}:{first}", file!()), format!("\"y\" at {}:{second}", file!())];
        assert_reports(&error, ErrorKind::Mismatch, &["backward", &lines[0], &lines[1]]);

        let gradients = backward(&total(comm, &x)?.sum())?;
        assert_same(&x.grad(&gradients).unwrap(), &Tensor::full(SHAPE, 2.0, &Device::flex()));
        Ok(())
    });
}

#[test]
fn a_call_with_no_gradient_fails_the_backward_pass() {
    on_ranks(RANKS, |comm| {
        let most = all_reduce(comm, &total(comm, &leaf(SHAPE, 0))?, ReduceOp::Max, Loss::PerRank)?;
        let error = backward(&most).err().unwrap();
        assert_reports(
            &error,
            ErrorKind::Unsupported,
            &["all_reduce by max", "has no gradient", file!()],
        );
        let error = backward(&random(SHAPE, 0)).err().unwrap();
        assert_reports(&error, ErrorKind::InvalidArgument, &["requires a gradient"]);
        Ok(())
    });
}

#[test]
#[should_panic(expected = "has no gradient; detach its input")]
fn burns_own_backward_panics_with_the_report() {
    on_ranks(RANKS, |comm| Ok(broadcast(comm, &leaf(SHAPE, 0), 0)?.backward()));
}

#[test]
#[should_panic(expected = "has no gradient; detach its input")]
fn passes_on_coroutines_leave_nothing_that_hides_a_later_failure() {
    let _ = World::cpu(RANKS).with_coroutines().run(|comm| {
        backward(&total(&comm, &leaf(SHAPE, 0))?).expect("every rank makes this pass");
        comm.barrier()?;
        broadcast(&comm, &leaf(SHAPE, 0), 0)?.backward();
        Ok(())
    });
}
