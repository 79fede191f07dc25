//! The public conformance suite.

use ruccl_inprocess::conformance::Suite;
use ruccl_mpi::{Communicator, MpiWorld, Strategy};

use crate::launch::{BOTH, in_job, in_jobs, run};

#[test]
fn the_whole_grid_passes_on_one_two_and_three_ranks_over_both_transports() {
    in_jobs(&[1, 2, 3], BOTH, || {
        assert!(run(|comm| Suite::new().with_nothing_optional().check_communicator(&comm)) > 1000);
    });
}

#[test]
fn a_sample_passes_in_a_reordered_subgroup_with_the_other_settings() {
    let suite = Suite::new().with_lengths([0, 7, 2500]).with_sample(5);
    in_job(4, || {
        for (check, native) in [(false, false), (true, true), (false, true)] {
            let world = MpiWorld::cpu().with_mismatch_check(check).with_native_reduction(native);
            let subgroup = |comm: ruccl_mpi::Comm| comm.split(comm.rank().min(1), 4 - comm.rank());
            assert!(world.run(|comm| suite.check_communicator(&subgroup(comm)?)).unwrap() > 100);
        }
    });
}

#[test]
fn the_suite_passes_under_every_strategy() {
    let suite = Suite::new().with_nothing_optional().with_sample(4);
    in_job(4, || {
        for &strategy in Strategy::ALL {
            let world = MpiWorld::cpu().with_strategy(strategy).with_ranks_per_node(2);
            assert!(world.run(|comm| suite.check_communicator(&comm)).unwrap() > 1000);
        }
    });
}
