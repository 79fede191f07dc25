//! What only strict checks fail, and the right programs that they must not.

use std::thread;

use insta::assert_snapshot;
use ruccl_inprocess::ReduceOp::Sum;
use ruccl_inprocess::{Comm, Communicator, ErrorKind, Result, World};

use super::{always_passes, certain_error, report};

fn strict(ranks: usize) -> World {
    World::cpu(ranks).with_strict_checks()
}

fn add_up(comm: &Comm, value: u64) -> Result<u64> {
    let mut sum = [value];
    comm.all_reduce(&mut sum, Sum).map(|_| sum[0])
}

#[test]
fn a_skipped_call_fails_where_it_is_skipped() {
    let error = certain_error(strict(3), |comm| {
        if comm.rank() != 1 {
            comm.all_reduce(&mut [1u8], Sum)?;
        }
        comm.all_reduce(&mut [2u8], Sum)
    });
    assert_snapshot!(report(&error), @"
    Mismatch [1]
    ranks come from different lines in call 1 of the world
      ranks 0, 2: all_reduce(1 x u8, sum) at SITE
      rank 1: all_reduce(1 x u8, sum) at SITE
      hint: if these are meant to meet, give them one label with `with_label`
    ");
}

#[test]
fn roots_labels_messages_and_skipped_splits_may_use_other_lines() {
    always_passes(strict(3), |comm| {
        if comm.rank() == 0 {
            comm.broadcast_vec(&[7u8], 0)?;
            comm.with_label("step").barrier()?;
            comm.skip_split()?;
            return comm.send(&[1u8], 1, 0).map(drop);
        }
        assert_eq!(comm.broadcast_vec::<u8>(&[], 0)?, [7]);
        comm.with_label("step").barrier()?;
        comm.split(0, 0)?;
        (comm.rank()..2).try_for_each(|_| comm.recv(&mut [0u8], 0, 0).map(drop))
    });
}

#[test]
fn a_result_that_nobody_takes_fails_the_run() {
    let reduces_a_copy = |comm: Comm| {
        comm.scope(|scope| {
            scope.all_reduce([0.5f32], Sum);
            Ok(())
        })
    };
    World::cpu(2).run(reduces_a_copy).unwrap();
    assert_snapshot!(report(&strict(1).run(reduces_a_copy).unwrap_err()), @"
    InvalidArgument [0]
    rank 0 never took a result: all_reduce(1 x f32, sum) at SITE owns its buffer; lend it with `&mut` in a scope, or take it back with `wait`
    ");
    let unscoped = strict(2).run(|comm| {
        drop(comm.nonblocking().all_gather([1u8], vec![0; 2]));
        Ok(())
    });
    assert_eq!(unscoped.unwrap_err().kind(), ErrorKind::InvalidArgument);
}

#[test]
fn requests_that_lose_no_result_may_be_dropped() {
    always_passes(strict(2), |comm| {
        let (mut sum, mut copy, peer) = ([1u8], [0u8], 1 - comm.rank());
        let kept = comm.scope(|scope| {
            scope.all_reduce(&mut sum, Sum);
            scope.barrier();
            scope.send(vec![1u8], peer, 0);
            scope.recv(&mut copy, peer, 0);
            Ok(scope.all_reduce([2u8], Sum))
        })?;
        assert_eq!(kept.finish()?, [4]);
        Ok(())
    });
}

#[test]
fn a_rank_and_its_fork_in_opposite_orders_mismatch() {
    for forks_early in [true, false] {
        let program = |comm: Comm| {
            let early = forks_early.then(|| comm.fork());
            let on_fork = || {
                let fork = early.clone().unwrap_or_else(|| comm.fork());
                thread::spawn(move || add_up(&fork, 100)).join().unwrap()
            };
            match comm.rank() {
                0 => add_up(&comm, 1).and_then(|_| on_fork()),
                _ => on_fork().and_then(|_| add_up(&comm, 1)),
            }
        };
        assert_eq!(World::cpu(2).run(program), Ok(vec![101, 101]));
        let error = strict(2).run(program).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Mismatch && error.to_string().contains("`split`"),
            "{error:?}"
        );
    }
}

#[test]
fn two_threads_on_one_group_in_no_fixed_order_fail_under_every_seed() {
    for seed in 0..30 {
        let result = strict(2).with_seed(seed).run(|comm| {
            let other = comm.split(0, 0)?;
            let thread = comm.spawn(|comm| add_up(&comm, 1));
            other.barrier()?;
            add_up(&comm, 1).and(thread.join())
        });
        let kind = result.unwrap_err().kind();
        assert!(
            matches!(kind, ErrorKind::Mismatch | ErrorKind::ConcurrentUse),
            "seed {seed}: {kind:?}"
        );
    }
}

#[test]
fn spawning_joining_and_messages_fix_the_order_of_threads() {
    always_passes(strict(2), |comm| {
        let side = comm.split(0, 0)?;
        add_up(&comm, 1)?;
        comm.spawn(|comm| add_up(&comm, 1)).join()?;
        add_up(&comm, 1)?;
        // Only one rank hands a call to a thread.
        if comm.rank() == 0 {
            comm.spawn(|comm| add_up(&comm, 1)).join()
        } else {
            add_up(&comm, 1)
        }?;
        let done = side.clone();
        let thread = comm
            .spawn(move |comm| add_up(&comm, 1).and_then(|_| done.send(&[0u8], comm.rank(), 0)));
        side.recv(&mut [0u8], comm.rank(), 0)?;
        add_up(&comm, 1).and(thread.join()).map(drop)
    });
}
