//! What a run reports: failures that every rank's `Ok` would hide, and each rank's own error.

use std::error::Error as _;
use std::time::Duration;

use insta::assert_snapshot;
use ruccl_inprocess::ReduceOp::Sum;
use ruccl_inprocess::testing::Fault;
use ruccl_inprocess::{Comm, Communicator, Error, ErrorKind, Result, World};

use super::{always_passes, certain_error, full_report, panic_message, report};

#[test]
fn an_abort_fails_the_run_although_every_rank_returns_ok() {
    let error = certain_error(World::cpu(3), |comm| {
        if comm.rank() == 1 {
            comm.abort("the loss is NaN");
        }
        Ok(())
    });
    assert_eq!(report(&error), "Aborted [1]\nrank 1 aborted at SITE: the loss is NaN");
}

#[test]
fn a_deadlock_that_every_rank_ignores_fails_run_but_not_run_each() {
    let program = |comm: Comm| Ok(comm.recv(&mut [0u8], 1 - comm.rank(), 0).is_ok());
    let error = certain_error(World::cpu(2), program);
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Deadlock, &[0, 1][..]));
    assert!(error.to_string().starts_with("rank 0 returned `Ok` after a fatal error"), "{error}");
    assert_eq!(World::cpu(2).run_with(program).unwrap_err().kind(), ErrorKind::Deadlock);
    assert_eq!(World::cpu(2).run_each(program), Ok(vec![Ok(false), Ok(false)]));
}

#[test]
fn a_shrink_recovers_from_an_abort_or_a_lost_rank() {
    always_passes(World::cpu(3), |comm| {
        let side = comm.split(0, 0)?;
        let old = side.nonblocking().recv([0u8], 0, 0);
        comm.barrier()?;
        if comm.rank() == 1 {
            comm.abort("start again");
        }
        comm.barrier().unwrap_err();
        let survivors = comm.shrink()?;
        old.wait().unwrap_err();
        survivors.barrier().map(drop)
    });
    // The rank that is left out may return `Ok` too.
    always_passes(World::cpu(3).with_fault(Fault::BeforeCall { rank: 2, number: 1 }), |comm| {
        comm.barrier().unwrap_err();
        assert_eq!(comm.shrink().is_ok(), comm.rank() != 2);
        Ok(())
    });
}

#[test]
fn a_shrink_does_not_excuse_a_later_fatal_error() {
    let error = certain_error(World::cpu(2), |comm| {
        let survivors = comm.shrink()?;
        Ok(survivors.recv(&mut [0u8], 1 - comm.rank(), 0).is_ok())
    });
    assert_eq!(error.kind(), ErrorKind::Deadlock);
}

#[test]
fn a_send_that_is_forgotten_and_never_received_fails_the_run() {
    let program = |comm: Comm| {
        let group = comm.split(0, 0)?;
        (comm.rank()..1).for_each(|_| std::mem::forget(group.nonblocking().send([0u8], 1, 5)));
        Ok(())
    };
    let error = certain_error(World::cpu(2), program);
    assert_snapshot!(report(&error), @"
    Mismatch [0, 1]
    rank 1 never received a message from rank 0
      rank 0: send(1 x u8, to 1, tag 5) at SITE
    ");
    assert_eq!(World::cpu(2).run_each(program), Ok(vec![Err(error), Ok(())]));
}

#[test]
fn a_fault_that_never_strikes_fails_the_run() {
    let run = |fault| World::cpu(2).with_fault(fault).run(|comm| comm.barrier());
    assert_snapshot!(report(&run(Fault::BeforeCall { rank: 1, number: 2 }).unwrap_err()), @r#"
    InvalidArgument [1]
    the fault "rank 1 fails before its call 2" never struck: that rank made only 1
    "#);
    let delay = |number| Fault::Delay { rank: 0, number, duration: Duration::ZERO };
    assert_eq!([run(delay(1)).is_ok(), run(delay(2)).is_ok()], [true, false]);
}

/// Calls `barrier` when it is dropped.
struct Guard(Comm);

impl Drop for Guard {
    fn drop(&mut self) {
        let _ = self.0.barrier();
    }
}

fn fails_through_a_guard(comm: Comm) -> Result<()> {
    if comm.rank() == 1 {
        let _guard = Guard(comm);
        return Err(Error::other("the shard is corrupt"));
    }
    comm.all_reduce(&mut [0u8], Sum).map(drop)
}

#[test]
fn a_ranks_own_error_comes_before_the_mismatch_that_its_guard_causes() {
    let error = certain_error(World::cpu(3), fails_through_a_guard);
    assert_snapshot!(full_report(&error), @"
    Other [1]
    rank 1 failed: the shard is corrupt
      ranks 0, 2: failed: ranks disagree on the operation in call 1 of the world
        ranks 0, 2: all_reduce(1 x u8, sum) at SITE
        rank 1: barrier() at SITE
    ");
    assert_eq!(error.source().unwrap().to_string(), "the shard is corrupt");
}

#[test]
fn it_does_so_with_the_programs_error_type_and_when_peers_unwrap() {
    type Boxed = Box<dyn std::error::Error + Send + Sync>;
    for world in (0..20).map(|seed| World::cpu(3).with_seed(seed)) {
        let boxed = world.run_with(|comm| Ok::<_, Boxed>(fails_through_a_guard(comm)?));
        assert_eq!(boxed.unwrap_err().to_string(), "the shard is corrupt");
    }
    let unwraps = |comm: Comm| match comm.rank() {
        1 => fails_through_a_guard(comm),
        _ => fails_through_a_guard(comm).map_err(|error| panic!("{error}")),
    };
    assert!(
        World::cpu(2).run(unwraps).unwrap_err().to_string().starts_with("rank 1 failed: the shard")
    );
    let panics =
        |comm: Comm| fails_through_a_guard(comm).map_err(|error| -> Error { panic!("{error}") });
    assert_eq!(panic_message(|| World::cpu(2).run(panics)), "the shard is corrupt");
}

#[test]
fn every_ranks_own_error_is_in_the_report() {
    let program = |comm: Comm| match comm.rank() {
        0 => comm.barrier().map(drop),
        rank => Err(Error::other(format!("shard {rank} is missing"))),
    };
    let report = World::cpu(3).run(program).unwrap_err().to_string();
    for rank in [1, 2] {
        let own = [
            format!("rank {rank} failed: shard {rank}"),
            format!("rank {rank}: failed: shard {rank}"),
        ];
        assert!(own.iter().any(|it| report.contains(it)), "{report}");
    }
    assert_eq!(report.lines().count(), 2, "{report}");
}

#[test]
fn a_rank_of_the_world_as_a_groups_root_or_peer_is_explained() {
    let errors = World::cpu(4).run(|comm| {
        let pair = comm.split(comm.rank() / 2, 0)?;
        Ok([
            pair.broadcast(&mut [0u8], 2).unwrap_err(),
            pair.nonblocking().broadcast([0u8], 2).finish().unwrap_err(),
            pair.gather_vec(&[0u8], 2).unwrap_err(),
            pair.reduce_with(&[0u8], &mut [0], u8::max, 2).unwrap_err(),
            pair.send(&[0u8], 2, 0).unwrap_err(),
            pair.try_probe(Some(2), None).unwrap_err(),
            pair.group(&[0, 2]).unwrap_err(),
        ])
    });
    let errors = errors.unwrap();
    let cause = " 2 is not one of the 2 ranks in the group of ranks 2-3; rank 2 of the world is rank 0 of this group";
    for error in &errors[3] {
        assert!(
            error.kind() == ErrorKind::OutOfBounds && error.to_string().ends_with(cause),
            "{error}"
        );
    }
}

#[test]
fn a_forgotten_collective_or_receive_fails_the_run() {
    let programs: [fn(Comm) -> Result<()>; 3] = [
        |comm| {
            std::mem::forget((comm.rank() == 0).then(|| comm.nonblocking().barrier()));
            Ok(())
        },
        |comm| {
            std::mem::forget(comm.nonblocking().all_reduce(vec![0u8; comm.rank()], Sum));
            Ok(())
        },
        |comm| match comm.rank() {
            0 => {
                std::mem::forget(comm.nonblocking().recv([0u8], 1, 0));
                comm.barrier().map(drop)
            }
            _ => comm.send(&[1u8], 0, 0).and_then(|_| comm.barrier()).map(drop),
        },
    ];
    for program in programs {
        let report = report(&certain_error(World::cpu(2), program));
        assert!(report.starts_with("InvalidArgument [0]\nrank 0 never took a result"), "{report}");
    }
}

#[test]
fn a_shrink_does_not_excuse_the_same_error_in_the_new_group() {
    let error = certain_error(World::cpu(2), |mut comm| {
        for _ in 0..3 {
            comm = comm.shrink()?;
            comm.recv(&mut [0u8], 1 - comm.rank(), 0).unwrap_err();
        }
        Ok(())
    });
    assert_eq!(error.kind(), ErrorKind::Deadlock);
}

#[test]
fn a_ranks_own_error_comes_first_even_if_its_guard_then_loses_its_peers() {
    let error = certain_error(World::cpu(3), |comm| {
        let _second = (comm.rank() == 1).then(|| Guard(comm.clone()));
        fails_through_a_guard(comm)
    });
    assert_eq!(report(&error), "Other [1]\nrank 1 failed: the shard is corrupt");
}
