//! Several threads of a rank, and the groups that they use.

use std::sync::mpsc::channel;

use ruccl_mpi::{Comm, Communicator, ErrorKind, MpiWorld, ReduceOp, Result};

use crate::failures::{fails, sum_of_ones};
use crate::launch::{in_job, run};

#[test]
fn a_group_that_a_spawned_thread_made_outlives_the_ranks_first_handle() {
    in_job(2, || {
        let total = run(|comm| {
            let group = comm.spawn(|comm| comm.split(0, 0)).join()?;
            drop(comm);
            sum_of_ones(&group)
        });
        assert_eq!(total, 2);
    });
}

#[test]
fn two_threads_in_collectives_of_one_group_at_once_end_it() {
    in_job(2, || {
        let result = MpiWorld::cpu().run(|comm| {
            // Rank 1 joins neither barrier, so the first thread to come is still in its own.
            if comm.rank() == 1 {
                return Ok(comm.recv(&mut [0u8], 0, 0).is_ok());
            }
            let other = comm.spawn(|comm| Ok(comm.barrier().is_ok()));
            Ok(comm.barrier().is_ok() | other.join()?)
        });
        let report = fails(result, ErrorKind::Aborted, &[0]);
        assert!(report.contains("another thread of this rank is in a collective"), "{report}");
    });
}

/// Each rank's two threads reduce one after the other, and the `helper_first` ranks start with the
/// second thread.
fn take_turns(comm: &Comm, helper_first: bool) -> Result<[u32; 2]> {
    let sum = |comm: &Comm, mut value| comm.all_reduce(&mut value, ReduceOp::Sum).map(|_| value);
    let (go, may_go) = channel::<()>();
    let helper = comm.spawn(move |comm| {
        let _ = may_go.recv();
        sum(&comm, 100)
    });
    let early = (!helper_first).then(|| sum(comm, 1));
    drop(go);
    let large = helper.join();
    Ok([early.unwrap_or_else(|| sum(comm, 1))?, large?])
}

#[test]
fn threads_that_take_turns_on_a_group_in_different_orders_fail_the_run() {
    in_job(2, || {
        let crossed = |comm: Comm| take_turns(&comm, comm.rank() == 0);
        let error = MpiWorld::cpu().run(crossed).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Aborted);
        assert!(error.to_string().contains("in different orders"), "{error}");
        assert_eq!(MpiWorld::cpu().with_relaxed_checks().run(crossed), Ok([101, 101]));

        run(|comm| {
            for helper_first in [true, false, true] {
                assert_eq!(take_turns(&comm, helper_first)?, [2, 200]);
                // One rank may leave a call to a thread that the other does not have.
                let total = match comm.rank() {
                    0 => comm.spawn(|comm| sum_of_ones(&comm)).join()?,
                    _ => sum_of_ones(&comm)?,
                };
                assert_eq!(total, 2);
            }
            Ok(())
        });
    });
}
