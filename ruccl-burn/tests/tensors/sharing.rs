//! Ranks that share a tracked tensor or running state get an error that says so.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::Duration;

use burn_core::module::Module;
use burn_core::tensor::{Device, Tensor};
use burn_nn::{BatchNorm, BatchNormConfig, LinearConfig};
use burn_optim::GradientsParams;
use ruccl_burn::{Loss, all_reduce, average_gradients, backward, broadcast_module};
use ruccl_inprocess::{Comm, Communicator, Error, ErrorKind, ReduceOp, Result, World};

use crate::{assert_reports, assert_same, leaf, on_ranks, random};

const SECOND: Duration = Duration::from_secs(1);

/// A rank's loss, from a leaf that all ranks share.
type Program = fn(&Comm, Tensor<1>) -> Result<Tensor<1>>;

fn total(comm: &Comm, tensor: Tensor<1>) -> Result<Tensor<1>> {
    all_reduce(comm, &tensor, ReduceOp::Sum, Loss::PerRank)
}

fn shares_before_the_call(comm: &Comm, shared: Tensor<1>) -> Result<Tensor<1>> {
    total(comm, shared.exp())
}

/// The other ranks join their graphs to rank 0's during its pass, and hold burn's global lock as they wait.
fn shares_after_the_call(comm: &Comm, shared: Tensor<1>) -> Result<Tensor<1>> {
    let total = total(comm, leaf([4], 1))?;
    if comm.rank() != 0 {
        thread::sleep(SECOND / 10);
    }
    Ok(total * shared)
}

/// The cases run one at a time, since burn's global lock would make each block the others.
#[test]
fn ranks_that_are_locked_out_of_a_backward_pass_are_told_why() {
    let causes = ["shares a tracked tensor", "broadcast_module"];
    let [free, seeded] = [World::cpu(3), World::cpu(2).with_seed(1)];
    let cases: [(World, Program); 5] = [
        (free.clone().with_patience(SECOND), shares_before_the_call),
        (free.clone().with_patience(SECOND), shares_after_the_call),
        (free.clone().with_time_limit(SECOND), shares_after_the_call),
        (seeded.clone().with_patience(SECOND), shares_before_the_call),
        (seeded.with_time_limit(3 * SECOND), shares_after_the_call),
    ];
    for (world, program) in cases {
        let shared = leaf([4], 0);
        let result = world.run(|comm| backward(&program(&comm, shared.clone())?).map(drop));
        assert_reports(&result.unwrap_err(), ErrorKind::TimedOut, &causes);
    }

    // Another rank's failure ends the pass too, while rank 1 holds the global lock.
    let (world, shared) = (free.with_patience(SECOND), leaf([4], 0));
    let result = world.run(|comm| match comm.rank() {
        2 => total(&comm, leaf([4], 1)).and_then(|_| {
            thread::sleep(SECOND / 2);
            Err(Error::other("no disk"))
        }),
        _ => backward(&shares_after_the_call(&comm, shared.clone())?).map(drop),
    });
    assert_reports(&result.unwrap_err(), ErrorKind::Other, &["no disk"]);

    // Once its pass has ended, a rank may wait for one that is idle.
    let result = world.run(|comm| {
        let loss = all_reduce(&comm, &leaf([4], 0), ReduceOp::Sum, Loss::Replicated)?;
        match comm.rank() {
            0 => drop(backward(&loss)?),
            _ => thread::sleep(2 * SECOND),
        }
        comm.barrier()
    });
    result.unwrap();

    let shared = leaf([4], 0);
    let burns_own = |comm| Ok(shares_after_the_call(&comm, shared.clone())?.backward());
    let panic = catch_unwind(AssertUnwindSafe(|| world.run(burns_own).map(drop))).unwrap_err();
    let message: &String = panic.downcast_ref().unwrap();
    assert!(message.contains(causes[0]), "{message}");
}

fn norm() -> BatchNorm {
    BatchNormConfig::new(2).init(&Device::flex().autodiff())
}

fn average(comm: &Comm, module: &impl Module) -> Result<()> {
    average_gradients(comm, module, &mut GradientsParams::new(), 64)
}

#[test]
fn averaging_refuses_a_tracked_parameter_that_two_ranks_share() {
    let shared = norm();
    shared.beta.val();
    on_ranks(3, |comm| {
        let beta = if comm.rank() == 1 { norm().beta } else { shared.beta.clone() };
        let error = average(comm, &BatchNorm { beta, ..norm() }).unwrap_err();
        let parts = ["ranks 0 and 2 share the variable \"beta\"", file!()];
        assert_reports(&error, ErrorKind::InvalidArgument, &parts);
        Ok(())
    });
}

#[test]
fn averaging_refuses_the_running_state_that_a_fork_leaves_shared() {
    for seed in 0..20 {
        let shared = vec![norm().freeze(), norm()];
        let result = World::cpu(2).with_seed(seed).run(|comm| {
            let own = shared.clone().fork(&Device::flex().autodiff());
            own[1].forward(random([3, 2], comm.rank()).autodiff());
            average(&comm, &own)
        });
        let parts = ["share the variable \"1.running_mean\""];
        assert_reports(&result.unwrap_err(), ErrorKind::InvalidArgument, &parts);
    }
}

#[test]
fn ranks_may_share_the_frozen_parameters_of_a_layer_that_has_no_mode() {
    let shared = LinearConfig::new(2, 2).init(&Device::flex().autodiff()).no_grad();
    shared.forward(random([3, 2], 0).autodiff());
    on_ranks(2, |comm| (0..2).try_for_each(|_| average(comm, &shared)));
}

#[test]
fn ranks_may_share_frozen_layers_and_averaging_leaves_running_state_as_it_was() {
    let (backbone, head) = (norm().freeze(), norm());
    backbone.gamma.val();
    on_ranks(2, |comm| {
        let (own, alone) =
            (vec![backbone.clone(), broadcast_module(comm, head.clone(), 0)?], norm());
        for step in 0..3 {
            let batch = random([3, 2], 2 * step + comm.rank()).autodiff();
            own[1].forward(batch.clone());
            alone.forward(batch);
            average(comm, &own)?;
        }
        assert_same(&own[1].running_var.value_sync(), &alone.running_var.value_sync());
        Ok(())
    });
}
