//! Ranks that share a tracked tensor block on burn's locks, and get an error that says so.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::Duration;

use burn_core::tensor::Tensor;
use ruccl_burn::{Loss, all_reduce, backward};
use ruccl_inprocess::{Comm, Communicator, ErrorKind, ReduceOp, Result, World};

use crate::{assert_reports, leaf};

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

    let (world, shared) = (free.with_patience(SECOND), leaf([4], 0));
    let burns_own = |comm| Ok(shares_after_the_call(&comm, shared.clone())?.backward());
    let panic = catch_unwind(AssertUnwindSafe(|| world.run(burns_own).map(drop))).unwrap_err();
    let message: &String = panic.downcast_ref().unwrap();
    assert!(message.contains(causes[0]), "{message}");
}
