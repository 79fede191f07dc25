//! What default and strict checks fail beyond relaxed ones, and the right programs that they must not.

use std::thread;

use insta::assert_snapshot;
use ruccl_inprocess::ReduceOp::Sum;
use ruccl_inprocess::{Comm, Communicator, ErrorKind, Result, World};

use super::{always_passes, certain_error, full_report, report};

fn strict(ranks: usize) -> World {
    World::cpu(ranks).with_strict_checks()
}

fn relaxed(ranks: usize) -> World {
    World::cpu(ranks).with_relaxed_checks()
}

fn add_up(comm: &Comm, value: u64) -> Result<u64> {
    let mut sum = [value];
    comm.all_reduce(&mut sum, Sum).map(|_| sum[0])
}

#[test]
fn a_skipped_call_fails_where_it_is_skipped() {
    let error = certain_error(World::cpu(3), |comm| {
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
      hint: if these are meant to meet, give them one label with `with_label`, or make the world `with_relaxed_checks`
    ");
}

#[test]
fn calls_in_different_orders_mismatch_unless_checks_are_relaxed() {
    let program = |comm: Comm| {
        let (mut loss, mut accuracy) = (100f32, 0.5f32);
        if comm.rank() == 0 {
            comm.all_reduce(&mut loss, Sum)?;
            comm.all_reduce(&mut accuracy, Sum)?;
        } else {
            comm.all_reduce(&mut accuracy, Sum)?;
            comm.all_reduce(&mut loss, Sum)?;
        }
        Ok(loss)
    };
    assert_eq!(relaxed(2).run(program), Ok(vec![100.5; 2]));
    assert_eq!(certain_error(World::cpu(2), program).kind(), ErrorKind::Mismatch);
}

#[test]
fn lines_are_compared_on_every_path_even_after_barriers_from_two_lines() {
    // Small, striped and led calls; a large group; and non-blocking calls.
    for (ranks, len, blocks) in
        [(2, 1, true), (2, 4096, true), (2, 1 << 20, true), (17, 1, true), (2, 1, false)]
    {
        let result = World::cpu(ranks).run(|comm| {
            let (mut values, is_odd) = (vec![0u8; len], comm.rank() == 1);
            for _ in 0..3 {
                match is_odd {
                    true => comm.barrier()?,
                    false => comm.barrier()?,
                };
            }
            match (is_odd, blocks) {
                (true, true) => comm.all_reduce(&mut values, Sum).map(drop),
                (true, false) => comm.nonblocking().all_reduce(values, Sum).finish().map(drop),
                (false, _) => comm.all_reduce(&mut values, Sum).map(drop),
            }
        });
        let error = result.unwrap_err().to_string();
        assert!(error.starts_with("ranks come from different lines in call 4"), "{error}");
    }
}

#[test]
fn a_method_that_begins_with_a_barrier_still_carries_data() {
    let result = World::cpu(2).run(|comm| match comm.rank() {
        0 => comm.all_gather_value(&1u8),
        _ => comm.all_gather_value(&2u8),
    });
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Mismatch);
}

#[test]
fn barriers_from_different_lines_fail_only_strict_checks() {
    let program = |comm: Comm| match comm.rank() {
        0 => comm.barrier().map(drop),
        _ => comm.barrier().map(drop),
    };
    always_passes(World::cpu(3), program);
    assert_eq!(certain_error(strict(3), program).ranks(), [0]);
}

#[test]
fn a_skipped_barrier_is_named_beside_an_earlier_idiom() {
    let error = certain_error(World::cpu(4), |comm| {
        match comm.rank() {
            0 => comm.barrier()?,
            _ => comm.barrier()?,
        };
        if comm.rank() != 3 {
            comm.barrier()?;
        }
        (0..8).try_for_each(|_| comm.barrier().map(drop))
    });
    let report = full_report(&error);
    let skipped =
        "lines in call 2 of the world\n    ranks 0-2: barrier() at SITE\n    rank 3: barrier()";
    assert!(report.contains("lines in call 1 of") && report.contains(skipped), "{report}");
}

#[test]
fn groups_whose_calls_start_in_different_orders_fail_only_strict_checks() {
    for second_blocks in [false, true] {
        let program = |comm: Comm| {
            let (a, b) = (comm.split(0, 0)?.with_label("a"), comm.split(0, 0)?.with_label("b"));
            let start = |group: &Comm| group.nonblocking().all_reduce([1u8], Sum);
            let early = (comm.rank() == 0).then(|| start(&a));
            let on_b = (!second_blocks).then(|| start(&b));
            second_blocks.then(|| b.all_reduce(&mut [1u8], Sum)).transpose()?;
            let on_a = early.unwrap_or_else(|| start(&a));
            on_b.map(|it| it.finish()).transpose().and(on_a.finish()).map(drop)
        };
        always_passes(World::cpu(2), program);
        for world in (0..20).map(|seed| strict(2).with_seed(seed)).chain([strict(2)]) {
            let report = report(&world.run(program).unwrap_err());
            assert!(
                report.starts_with("Mismatch") && report.contains("can hang on NCCL"),
                "{report}"
            );
            assert!(
                report.contains(r#"rank 1 starts all_reduce(1 x u8, sum) labelled "b""#),
                "{report}"
            );
        }
    }
}

#[test]
fn a_cycle_of_starts_through_three_groups_fails_strict_checks() {
    let program = |comm: Comm, is_cycle: bool| {
        let pairs = [[0, 1], [1, 2], [2, 0]].into_iter().filter(|it| it.contains(&comm.rank()));
        let mut groups = pairs.map(|pair| comm.group(&pair)).collect::<Result<Vec<_>>>()?;
        groups.rotate_left(usize::from(is_cycle && comm.rank() == 0));
        let requests = Vec::from_iter(groups.iter().map(|it| it.nonblocking().barrier()));
        requests.into_iter().try_for_each(|request| request.finish())
    };
    always_passes(strict(3), |comm| program(comm, false));
    let error = strict(3).run(|comm| program(comm, true)).unwrap_err();
    assert_eq!(error.to_string().matches("\n    before ").count(), 3, "{error}");
}

#[test]
fn roots_labels_messages_and_skipped_splits_may_use_other_lines() {
    always_passes(strict(3), |comm| {
        if comm.rank() == 0 {
            comm.broadcast_vec(&[7u8], 0)?;
            comm.reduce_with(&[1u8], &mut [0], u8::max, 0)?;
            comm.scatter_vec(&vec![vec![1u8]; 3], 0)?;
            comm.with_label("step").barrier()?;
            comm.skip_split()?;
            return comm.send(&[1u8], 1, 0).map(drop);
        }
        assert_eq!(comm.broadcast_vec::<u8>(&[], 0)?, [7]);
        comm.reduce_with(&[1u8], &mut [0], u8::max, 0)?;
        comm.scatter_vec::<u8>(&[], 0)?;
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
    relaxed(2).run(reduces_a_copy).unwrap();
    assert_snapshot!(report(&World::cpu(1).run(reduces_a_copy).unwrap_err()), @"
    InvalidArgument [0]
    rank 0 never took a result: all_reduce(1 x f32, sum) at SITE owns its buffer; lend it with `&mut` in a scope, or take it back with `wait`
    ");
    let unscoped = World::cpu(2).run(|comm| {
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
        assert_eq!(relaxed(2).run(program), Ok(vec![101, 101]));
        let error = World::cpu(2).run(program).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Mismatch && error.to_string().contains("`split`"),
            "{error:?}"
        );
    }
}

#[test]
fn two_threads_on_one_group_in_no_fixed_order_fail_under_every_seed() {
    for seed in 0..30 {
        let result = World::cpu(2).with_seed(seed).run(|comm| {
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

#[test]
fn an_order_that_passes_through_a_rank_with_one_thread_counts() {
    always_passes(World::cpu(2), |comm| {
        let side = comm.split(0, 0)?;
        if comm.rank() == 1 {
            add_up(&comm, 1)?;
            side.recv(&mut [0u8], 0, 0)?;
            side.send(&[0u8], 0, 1)?;
            return add_up(&comm, 1).map(drop);
        }
        let done = side.clone();
        let thread = comm.spawn(move |comm| add_up(&comm, 1).and_then(|_| done.send(&[0u8], 1, 0)));
        side.recv(&mut [0u8], 1, 1)?;
        add_up(&comm, 1).and(thread.join()).map(drop)
    });
}
