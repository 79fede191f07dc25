//! Mismatches, refusals, lost ranks, aborts and time limits.

use std::time::Duration;

use ruccl_mpi::{Comm, Communicator, Error, ErrorKind, MpiWorld, ReduceOp, Result};

use crate::launch::{BOTH, Transport, in_job, in_jobs, is_rank, launch, run, run_to_fatal_error};

/// Long enough that MPI leaves the data with its sender until it is asked for.
pub(crate) const LONG: usize = 300_000;

#[track_caller]
pub(crate) fn fails<T: std::fmt::Debug>(
    result: Result<T>,
    kind: ErrorKind,
    ranks: &[usize],
) -> String {
    let error = result.unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (kind, ranks), "{error}");
    error.to_string()
}

pub(crate) fn sum_of_ones(comm: &Comm) -> Result<u32> {
    let mut ones = vec![1; LONG];
    comm.all_reduce(&mut ones, ReduceOp::Sum)?;
    Ok(ones[LONG - 1])
}

#[test]
fn calls_that_differ_or_are_refused_fail_everywhere_and_the_next_works() {
    in_job(3, || {
        run(|comm| {
            let odd = comm.rank() == 2;
            let mut values = vec![1.0f32; if odd { 6 } else { 8 }];
            let report =
                fails(comm.all_reduce(&mut values, ReduceOp::Sum), ErrorKind::Mismatch, &[2]);
            assert!(report.contains("ranks 0-1: all_reduce(8 x f32, sum) at"), "{report}");
            assert!(
                report.contains("rank 2: all_reduce(6 x f32, sum) at") && report.contains(file!())
            );
            assert!(values.iter().all(|&value| value == 1.0));

            // These summaries are too long to travel in one of MPI's messages with their header.
            let labelled = comm.with_label(if odd { "x" } else { "y" }.repeat(100_000));
            fails(labelled.barrier(), ErrorKind::Mismatch, &[2]);

            let other = if odd { comm.skip_split() } else { comm.barrier().map(drop) };
            fails(other, ErrorKind::Mismatch, &[2]);
            fails(
                comm.broadcast(&mut [0u8], if odd { 3 } else { 0 }),
                ErrorKind::OutOfBounds,
                &[2],
            );
            fails(
                comm.custom(&[0u8], &mut [0], "ring", ReduceOp::Sum),
                ErrorKind::Plan,
                &[0, 1, 2],
            );
            let expected = [1, usize::from(!odd), 1 + usize::from(odd)];
            let uneven = comm.all_to_all_v(&[0u8; 3], &mut [0; 3], &[1; 3], &expected);
            assert!(
                fails(uneven, ErrorKind::Mismatch, &[1, 2]).contains("rank 1 sends 1 to rank 2")
            );
            assert_eq!(sum_of_ones(&comm)?, 3);
            Ok(())
        });
    });
}

#[test]
fn without_the_check_a_refusal_ends_the_group_and_says_why() {
    in_jobs(&[3], BOTH, || {
        let result = MpiWorld::cpu().with_mismatch_check(false).run(|comm| {
            let mut output = vec![0u8; if comm.rank() == 1 { 5 } else { 3 * LONG }];
            let report =
                fails(comm.all_gather(&vec![1u8; LONG], &mut output), ErrorKind::Aborted, &[1]);
            assert!(report.contains("the output has 5 elements"), "{report}");
            fails(comm.barrier(), ErrorKind::Aborted, &[1]);
            sum_of_ones(&comm.shrink()?)
        });
        assert_eq!(result, Ok(3));
    });
}

#[test]
fn without_the_check_small_calls_that_differ_end_the_group() {
    in_job(2, || {
        let result = MpiWorld::cpu().with_mismatch_check(false).run(|comm| {
            let mut ones = vec![1u8; 1 + comm.rank()];
            let error = comm.all_reduce(&mut ones, ReduceOp::Sum).unwrap_err();
            assert!(error.to_string().contains("ranks disagree on the length"), "{error}");
            let seen = (error.kind(), ones[0], comm.barrier().is_err());
            comm.shrink().map(|_| seen)
        });
        assert_eq!(result, Ok((ErrorKind::Aborted, 1, true)));
    });
}

#[test]
fn without_the_check_data_of_another_type_or_length_is_never_stored() {
    in_job(2, || {
        for len in [LONG, LONG / 2] {
            let result = MpiWorld::cpu().with_mismatch_check(false).run(|comm| {
                let (mut flags, mut bytes) = (vec![false; LONG], vec![0u8; LONG]);
                let result = match comm.rank() {
                    0 => comm.broadcast(&mut vec![9u8; LONG], 0).and_then(|_| comm.barrier()),
                    _ if len == LONG => comm.broadcast(&mut flags, 0),
                    _ => comm.broadcast(&mut bytes[..len], 0),
                };
                assert!(
                    fails(result, ErrorKind::Aborted, &[1])
                        .contains("rank 0 made a different call")
                );
                comm.shrink().map(|_| flags == [false; LONG] && bytes == [0; LONG])
            });
            assert_eq!(result, Ok(true));
        }
    });
}

#[test]
fn ranks_that_wait_for_one_that_left_learn_how_and_go_on_without_it() {
    type Exit = fn() -> Result<()>;
    let exits: [(&str, Exit); 3] = [
        ("rank 1: returned", || Ok(())),
        ("rank 1: failed: no data", || Err(Error::other("no data"))),
        ("rank 1: panicked", || panic!("on purpose")),
    ];
    in_job(3, || {
        for (check, (how, exit)) in
            [true, false].into_iter().flat_map(|check| exits.map(|exit| (check, exit)))
        {
            let mut rank = 0;
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                MpiWorld::cpu().with_mismatch_check(check).run(|comm| {
                    rank = comm.rank();
                    if rank == 1 {
                        return exit();
                    }
                    assert!(fails(sum_of_ones(&comm), ErrorKind::RankLost, &[1]).contains(how));
                    let survivors = comm.shrink()?;
                    assert_eq!((survivors.members(), sum_of_ones(&survivors)?), (&[0, 2][..], 2));
                    Ok(())
                })
            }));
            let expected =
                if rank == 1 { std::panic::catch_unwind(exit).ok() } else { Some(Ok(())) };
            assert_eq!(outcome.ok(), expected);
        }
    });
}

#[test]
fn an_abort_ends_waits_in_every_group_but_not_in_one_shrunk_later() {
    in_job(3, || {
        run(|comm| {
            let pair = comm.split(comm.rank() / 2, 0)?;
            if comm.rank() == 2 {
                (0..2).try_for_each(|peer| comm.recv(&mut [0u8], peer, 0).map(drop))?;
                comm.abort("out of tea");
            } else {
                let _unsure = comm.send(&[0u8], 2, 0);
            }
            let peer = (pair.rank() + 1) % pair.world_size();
            assert!(
                fails(pair.recv(&mut [0u8], peer, 0), ErrorKind::Aborted, &[2])
                    .contains("out of tea")
            );
            assert_eq!(sum_of_ones(&comm.shrink()?)?, 3);
            Ok(())
        });
    });
}

#[test]
fn a_time_limit_names_the_absent_rank_which_hears_of_it_later() {
    in_job(2, || {
        run_to_fatal_error(|comm| {
            let side = comm.split(0, 0)?;
            if comm.rank() == 0 {
                let impatient = comm.with_time_limit(Duration::from_millis(20));
                fails(sum_of_ones(&impatient), ErrorKind::TimedOut, &[1]);
            }
            side.barrier()?;
            fails(sum_of_ones(&comm), ErrorKind::TimedOut, &[1]);
            Ok(())
        });
    });
}

#[test]
fn the_report_of_a_stuck_job_says_what_each_rank_waits_for() {
    in_job(5, || {
        run_to_fatal_error(|world| {
            let comm = world.split(world.rank() / 4, 0)?;
            let folder = tempfile::tempdir().unwrap();
            let path = world.broadcast_vec(folder.path().to_str().unwrap().as_bytes(), 3)?;
            let signal = std::path::Path::new(str::from_utf8(&path).unwrap()).join("done");
            match world.rank() {
                0 => {
                    let limited = comm.with_time_limit(Duration::from_secs(2));
                    let report = fails(limited.barrier(), ErrorKind::TimedOut, &[2, 3]);
                    world.send(&[0u8], 2, 7)?;
                    std::fs::write(signal, "").unwrap();
                    let lines = Vec::from_iter(report.lines().skip(1).map(|line| {
                        line.split(&format!(" at {}:", file!())).next().unwrap().trim()
                    }));
                    let expected = [
                        "rank 0: waiting for ranks 2-3 in barrier()",
                        "rank 1: waiting for ranks 2-3 in barrier()",
                        "rank 2: waiting for rank 0 in recv(1 x u8, from 0, tag 7)",
                        "rank 3: running, or waiting outside ruccl",
                        "rank 4: returned",
                    ];
                    assert_eq!(lines, expected, "{report}");
                    assert!(report.contains(", call 1 of the group of ranks 0-3\n"), "{report}");
                }
                1 => drop(fails(comm.barrier(), ErrorKind::TimedOut, &[2, 3])),
                2 => drop(world.recv(&mut [0u8], 0, 7)?),
                3 => {
                    while !signal.exists() {
                        std::thread::sleep(Duration::from_millis(10));
                    }
                }
                _ => {}
            }
            Ok(())
        });
    });
}

#[test]
fn a_run_ends_whatever_its_error_prints_and_handles_that_outlive_it_fail() {
    struct Unprintable;
    impl From<Error> for Unprintable {
        fn from(error: Error) -> Self {
            panic!("{error}")
        }
    }
    impl std::fmt::Display for Unprintable {
        fn fmt(&self, _: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            panic!("in Display")
        }
    }
    in_job(2, || {
        assert!(MpiWorld::cpu().run_with(|_| Err::<(), _>(Unprintable)).is_err());

        let world = MpiWorld::cpu().with_native_reduction(true);
        let body = |comm: Comm| Ok((comm.nonblocking().recv([0u8], 1 - comm.rank(), 0), comm));
        let (request, comm) = world.run(body).unwrap();
        assert_eq!(request.wait().unwrap_err().error.kind(), ErrorKind::RankLost);
        assert_eq!(sum_of_ones(&comm).unwrap_err().kind(), ErrorKind::RankLost);
        assert_eq!(comm.shrink().unwrap_err().kind(), ErrorKind::RankLost);
    });
}

#[test]
fn ranks_with_different_settings_are_refused() {
    in_job(2, || {
        let check = run(|comm| Ok(comm.rank() == 0));
        let result = MpiWorld::cpu().with_mismatch_check(check).run(|_| Ok(()));
        fails(result, ErrorKind::InvalidArgument, &[0, 1]);
    });
}

#[test]
fn a_second_run_after_mpi_was_finalised_is_an_error() {
    if is_rank() {
        assert_eq!(MpiWorld::cpu().run(|comm| sum_of_ones(&comm)), Ok(2));
        return println!("{}", fails(MpiWorld::cpu().run(|_| Ok(())), ErrorKind::Unsupported, &[]));
    }
    let job = launch(&|| (), 2, Transport::SharedMemory);
    assert!(job.status.success(), "{job:?}");
    assert_eq!(String::from_utf8_lossy(&job.stdout).matches("cannot start again").count(), 2);
}

#[test]
fn a_failed_rank_ends_the_job_although_a_peer_is_stuck_outside_ruccl() {
    if is_rank() {
        let result = MpiWorld::cpu().run::<()>(|comm| {
            while comm.rank() == 1 {
                std::thread::park();
            }
            Err(Error::other("the disk is full"))
        });
        return result.unwrap();
    }
    let job = launch(&|| (), 2, Transport::SharedMemory);
    assert!(!job.status.success());
    assert!(String::from_utf8_lossy(&job.stderr).contains("the disk is full"), "{job:?}");
}
