//! Waits that no call can see to be stuck: they end or are reported, and healthy programs are left alone.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use ruccl_inprocess::ReduceOp::Sum;
use ruccl_inprocess::testing::Fault;
use ruccl_inprocess::{Comm, Communicator, Error, ErrorKind, Request, Result, World};

use super::futures::block_on;
use super::without_sites;

const SECOND: Duration = Duration::from_secs(1);

/// Runs `program`, which hangs, in a new process, and returns the first `lines` of the report that it prints.
fn report_of(lines: usize, program: impl FnOnce(World) -> Result<()>) -> String {
    const IS_CHILD: &str = "RUCCL_TEST_STALL";
    if std::env::var_os(IS_CHILD).is_some() {
        // The process ends even if no report comes.
        thread::spawn(|| {
            thread::sleep(120 * SECOND);
            std::process::exit(1)
        });
        let ended = program(World::cpu(2).with_patience(SECOND / 2));
        panic!("the program ended with {ended:?}");
    }
    let mut test = Command::new(std::env::current_exe().unwrap());
    test.args(["--exact", thread::current().name().unwrap()]).env(IS_CHILD, "1");
    let mut child = test.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let printed = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    let report = Vec::from_iter(printed.take(lines)).join("\n");
    child.kill().and_then(|()| child.wait()).unwrap();
    without_sites(&report)
}

fn fails_before_a_barrier_outside_ruccl(world: World) -> Result<()> {
    let barrier = Barrier::new(2);
    let program = |comm: Comm| match comm.rank() {
        0 => Err(Error::other("no disk")),
        _ => Ok(barrier.wait()),
    };
    world.run(program).map(drop)
}

#[test]
fn a_failure_is_printed_while_another_rank_waits_outside_ruccl() {
    assert_eq!(
        report_of(3, fails_before_a_barrier_outside_ruccl),
        "ruccl: no rank has ended a call for 500ms
  rank 0: ended (rank 0 failed: no disk)
  rank 1: running, or waiting outside ruccl"
    );
}

#[test]
fn ranks_that_all_block_outside_ruccl_are_reported() {
    let barrier = Barrier::new(3);
    assert_eq!(
        report_of(3, |world| world.run(|_| Ok(barrier.wait())).map(drop)),
        "ruccl: no rank has ended a call for 500ms
  no rank is in a call, and the process is idle
  hint: ranks may block each other on something that they share, such as a lock or a tracked tensor"
    );
}

#[test]
fn a_coroutine_that_blocks_outside_ruccl_is_named() {
    let barrier = Barrier::new(2);
    let report =
        report_of(2, |world| world.with_coroutines().run(|_| Ok(barrier.wait())).map(drop));
    assert_eq!(
        report,
        "ruccl: no rank has ended a call for 500ms
  rank 0 keeps the thread outside ruccl, so no other coroutine can run"
    );
}

#[test]
fn a_short_time_limit_prints_it_sooner() {
    let limited = |world: World| world.with_patience(1000 * SECOND).with_time_limit(SECOND / 10);
    let report = report_of(2, |world| fails_before_a_barrier_outside_ruccl(limited(world)));
    assert!(report.ends_with("for 2s\n  rank 0: ended (rank 0 failed: no disk)"), "{report}");
}

#[test]
fn tasks_that_await_each_other_are_reported() {
    let report = report_of(3, |world| {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let recv = |comm: Comm| {
            runtime.spawn(async move { comm.nonblocking().recv([0u8], 1 - comm.rank(), 0).await })
        };
        let tasks = Vec::from_iter(world.handles()?.into_iter().map(recv));
        tasks.into_iter().try_for_each(|task| Ok(runtime.block_on(task).unwrap().map(drop)?))
    });
    assert_eq!(
        report,
        "ruccl: no rank has ended a call for 500ms
  rank 0: waiting for rank 1 in recv(1 x u8, from 1, tag 0) at SITE
  rank 1: waiting for rank 0 in recv(1 x u8, from 0, tag 0) at SITE"
    );
}

#[test]
fn polls_that_cannot_succeed_are_reported_in_a_seeded_world() {
    let program = |comm: Comm| {
        let request = comm.nonblocking().recv([0u8], 1 - comm.rank(), 0);
        while !request.test() {}
        Ok(())
    };
    assert_eq!(
        report_of(3, |world| world.with_seed(1).run(program).map(drop)),
        "ruccl: no rank has ended a call for 500ms
  rank 0: waiting for rank 1 in recv(1 x u8, from 1, tag 0) at SITE
  rank 1: waiting for rank 0 in recv(1 x u8, from 0, tag 0) at SITE"
    );
}

#[test]
fn a_deadlock_beside_a_spawned_logger_is_reported() {
    let program = |comm: Comm| {
        comm.spawn::<()>(|_| {
            loop {
                thread::sleep(SECOND);
            }
        });
        comm.send(&[0u8], 1 - comm.rank(), 0)
    };
    let report = report_of(3, |world| world.run(program).map(drop));
    assert!(
        report.ends_with("rank 1: waiting for rank 0 in send(1 x u8, to 0, tag 0) at SITE"),
        "{report}"
    );
}

#[test]
fn loops_on_tests_and_probes_are_reported() {
    let program = |comm: Comm| {
        let request = (comm.rank() == 0).then(|| comm.nonblocking().recv([0u8], 1, 0));
        while !request
            .as_ref()
            .map_or_else(|| comm.try_probe(Some(0), None).unwrap().is_some(), Request::test)
        {
            thread::sleep(SECOND / 100);
        }
        Ok(())
    };
    assert_eq!(
        report_of(3, |world| world.run(program).map(drop)),
        "ruccl: no rank has ended a call for 500ms
  rank 0: waiting for rank 1 in recv(1 x u8, from 1, tag 0) at SITE
  rank 1: polling with try_probe(from 0, any tag) at SITE"
    );
}

#[test]
fn a_slow_rank_is_reported_and_the_run_goes_on() {
    let sums = World::cpu(2).with_patience(Duration::ZERO).run(|comm| {
        thread::sleep(SECOND * 3 / 4 * comm.rank() as u32);
        let mut sum = 1u8;
        comm.all_reduce(&mut sum, Sum).map(|_| sum)
    });
    assert_eq!(sums, Ok(vec![2, 2]));
}

/// Rank 0 holds a lock while it waits for rank 1, which is `delayed`. It prints how the run ends.
fn waits_with_a_lock(
    world: World,
    limit: Option<Duration>,
    delayed: impl Fn(&Mutex<()>) + Sync,
) -> Result<()> {
    let lock = Mutex::new(());
    let result = world.run(|comm| {
        let comm = limit.map_or_else(|| comm.clone(), |limit| comm.with_time_limit(limit));
        let guard = (comm.rank() == 0).then(|| lock.lock().unwrap());
        comm.backend().note_lock(guard.as_ref().map(|_| "the log's lock"));
        comm.barrier()?;
        if guard.is_none() {
            delayed(&lock);
        }
        comm.barrier()
    });
    let ending = result.map_or_else(|it| format!("{:?}: {it}", it.kind()), |_| "passed".into());
    writeln!(std::io::stderr(), "{ending}").map_err(Error::other)
}

const WAITS_WITH_A_LOCK: &str = "
  rank 0: waiting for rank 1 in barrier() at SITE, call 2 of the world
  rank 1: running, or waiting outside ruccl
  hint: rank 0 holds the log's lock";

#[test]
fn a_rank_that_is_locked_out_fails_the_run_once_the_process_is_idle() {
    assert_eq!(
        report_of(8, |world| waits_with_a_lock(world, None, |lock| drop(lock.lock()))),
        format!(
            "ruccl: no rank has ended a call for 500ms{WAITS_WITH_A_LOCK}
TimedOut: gave up on rank 1 after 500ms in which the process was idle{WAITS_WITH_A_LOCK}"
        )
    );
}

#[test]
fn a_rank_that_holds_a_lock_waits_for_one_that_computes_on_any_thread() {
    let computes = |_: &Mutex<()>| {
        let start = Instant::now();
        thread::spawn(move || while start.elapsed() < 2 * SECOND {}).join().unwrap();
    };
    assert_eq!(
        report_of(5, |world| waits_with_a_lock(world, None, computes)),
        format!("ruccl: no rank has ended a call for 500ms{WAITS_WITH_A_LOCK}\npassed")
    );
}

#[test]
fn a_time_limit_takes_the_place_of_the_limit_on_idle_time() {
    let sleeps = |_: &Mutex<()>| thread::sleep(2 * SECOND);
    assert_eq!(
        report_of(5, |world| waits_with_a_lock(world, Some(100 * SECOND), sleeps)),
        format!("ruccl: no rank has ended a call for 500ms{WAITS_WITH_A_LOCK}\npassed")
    );
}

#[test]
fn an_early_return_reaches_a_collective_whose_other_members_poll() {
    type Step = fn(&Comm) -> Result<()>;
    fn start(comm: &Comm) -> Request<'static, [u8; 1]> {
        comm.with_label("sum").nonblocking().all_reduce([1u8], Sum)
    }
    let awaits: Step = |comm| Ok(block_on(start(comm)).0.map(drop)?);
    let blocks: Step = |comm| comm.with_label("sum").all_reduce(&mut [1u8], Sum).map(drop);
    let starts_late_and_receives: Step = |comm| {
        thread::sleep(SECOND / 100);
        let _request = start(comm);
        comm.recv(&mut [0u8], 0, 0).map(drop)
    };
    let only_receives: Step = |comm| comm.recv(&mut [0u8], 0, 0).map(drop);
    let awaits_a_message: Step =
        |comm| Ok(block_on(comm.nonblocking().recv([0u8], 0, 0)).0.map(drop)?);
    let pairs =
        [(awaits, starts_late_and_receives), (awaits, only_receives), (blocks, awaits_a_message)];
    thread::scope(|scope| {
        for (first, second) in pairs {
            for world in [World::cpu(3), World::cpu(3).with_seed(1)] {
                scope.spawn(move || {
                    let result = world.run(|comm| [first, second, |_| Ok(())][comm.rank()](&comm));
                    let error = result.unwrap_err();
                    assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankLost, &[2][..]));
                });
            }
        }
    });
}

/// Ranks 1 and 2 make 30 calls, while rank 0 does `idle` until they tell it to stop.
fn work_beside(world: World, pause: Duration, idle: fn(&Comm) -> Result<()>) -> Result<Vec<()>> {
    let delay = |number| Fault::Delay { rank: 1, number, duration: pause };
    (2..32).map(delay).fold(world, World::with_fault).run(|comm| {
        let workers = comm.split(comm.rank().min(1), 0)?;
        if comm.rank() == 0 {
            return idle(&comm);
        }
        (0..30).try_for_each(|_| workers.all_reduce(&mut [1u8], Sum).map(drop))?;
        (comm.rank()..2).try_for_each(|_| comm.send(&[0u8], 0, 0).map(drop))
    })
}

#[test]
fn a_rank_that_waits_or_polls_while_others_communicate_passes_no_time_limit() {
    let waits: fn(&Comm) -> Result<()> = |comm| comm.recv(&mut [0u8], 1, 0).map(drop);
    let tests = |comm: &Comm| {
        let stop = comm.nonblocking().recv([0u8], 1, 0);
        while !stop.test() {
            thread::sleep(SECOND / 100_000);
        }
        stop.finish().map(drop)
    };
    let probes = |comm: &Comm| {
        while comm.try_probe(Some(1), None)?.is_none() {
            thread::sleep(SECOND / 100_000);
        }
        comm.recv(&mut [0u8], 1, 0).map(drop)
    };
    let awaits = |comm: &Comm| Ok(block_on(comm.nonblocking().recv([0u8], 1, 0)).0.map(drop)?);
    thread::scope(|scope| {
        for idle in [waits, tests, probes, awaits] {
            let seeded = World::cpu(3).with_seed(3).with_time_limit(SECOND / 500);
            work_beside(seeded.clone(), SECOND / 1000, idle).unwrap();
            assert_eq!(
                work_beside(seeded, SECOND / 250, idle).unwrap_err().kind(),
                ErrorKind::TimedOut
            );
            // In real time, the work as a whole takes longer than the limit.
            scope.spawn(move || {
                work_beside(World::cpu(3).with_time_limit(4 * SECOND), SECOND / 6, idle).unwrap()
            });
        }
    });
}

#[test]
fn messages_that_are_posted_and_cancelled_are_no_progress() {
    let result =
        World::cpu(2).with_seed(0).with_time_limit(SECOND / 100).run(|comm| match comm.rank() {
            0 => comm.barrier().map(drop),
            _ => loop {
                let request = comm.nonblocking().recv([0u8], 0, 0);
                if !request.cancel() {
                    return request.finish().map(drop);
                }
            },
        });
    assert_eq!(result.unwrap_err().kind(), ErrorKind::TimedOut);
}
