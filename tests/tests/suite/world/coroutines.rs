//! Ranks as coroutines behave as threads do, on the caller's thread.

use std::panic::resume_unwind;
use std::process::Command;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use ruccl_inprocess::ReduceOp::{Mean, Sum};
use ruccl_inprocess::testing::{Fault, Recorder, explore_all, same_as_one_rank, try_every_fault};
use ruccl_inprocess::{Comm, Communicator, Error, ErrorKind, Placement, Result, World};

use super::futures::block_on;
use super::{dawdle, panic_message, variants};

fn on_coroutines(ranks: usize) -> World {
    World::cpu(ranks).with_coroutines()
}

#[test]
fn ranks_and_their_threads_run_on_the_callers_thread() {
    let threads = on_coroutines(3).run(|comm| {
        let spawned = comm.spawn(|comm| comm.barrier().map(|_| thread::current().id()));
        Ok([spawned.join()?, thread::current().id()])
    });
    assert_eq!(threads.unwrap(), [[thread::current().id(); 2]; 3]);
}

/// The order in which the ranks passed each point, and what each saw there.
fn story(world: &World) -> Vec<(usize, usize)> {
    let story = Mutex::new(Vec::new());
    let ran = world.run(|comm| {
        let note = |seen| story.lock().unwrap().push((comm.rank(), seen));
        let helper = comm.split(0, 0)?.spawn(|comm| comm.all_reduce(&mut [1u8; 5000], Sum));
        let request = comm.nonblocking().all_reduce([1u8], Sum);
        note((0..).take_while(|_| !request.test()).count());
        request.finish()?;
        match comm.rank() {
            0 => (1..4).try_for_each(|_| comm.recv_any(&mut [0u8], 0).map(|it| note(it.0)))?,
            _ => note(comm.send(&[0u8], 0, 0)?.transferred_bytes),
        }
        helper.join().map(|_| note(0))
    });
    ran.unwrap();
    story.into_inner().unwrap()
}

#[test]
fn a_seed_gives_the_schedule_that_it_gives_on_threads() {
    let coroutines = on_coroutines(4);
    let mut stories = Vec::from_iter((0..50).map(|seed| {
        let expected = story(&World::cpu(4).with_seed(seed));
        assert_eq!(story(&coroutines.clone().with_seed(seed)), expected, "seed {seed}");
        expected
    }));
    stories.sort();
    stories.dedup();
    assert!(stories.len() > 40);
}

#[test]
fn a_search_tries_the_schedules_that_it_tries_on_threads() {
    let orders = |world: World| {
        let mut orders = Vec::new();
        let coverage = explore_all(&world, 100, |world| {
            let heard = world.run(|comm| match comm.rank() {
                0 => (1..5).map(|_| Ok(comm.recv_any(&mut [0u8], 0)?.0)).collect(),
                _ => comm.spawn(|comm| comm.send(&[0u8], 0, 0).map(|_| Vec::new())).join(),
            });
            heard.map(|heard| orders.push(heard))
        });
        (coverage.unwrap().runs, orders)
    };
    let found = orders(on_coroutines(5));
    assert_eq!((found.0, found), (24, orders(World::cpu(5))));
}

#[test]
fn faults_records_and_comparisons_work() {
    let survive = |comm: Comm| match comm.barrier() {
        Err(error) if error.ranks() != [comm.rank()] => Ok(comm.shrink()?.world_size()),
        result => result.map(|_| 0),
    };
    let tried = try_every_fault(&on_coroutines(3), survive, |fault, mut results| {
        assert!(results.remove(fault.rank()).is_err());
        assert_eq!(results, [Ok(2), Ok(2)]);
        Ok(())
    });
    assert_eq!(tried, Ok(6));

    let recorder = Recorder::new();
    on_coroutines(3).with_recorder(&recorder).run(|it| it.all_reduce(&mut [1u8; 3], Sum)).unwrap();
    assert_eq!(recorder.record().unwrap().transferred_bytes(), 12);

    let caller = thread::current().id();
    let compare = |world: World, op| {
        same_as_one_rank([world], |comm| {
            let mut one = 1f32;
            comm.all_reduce(&mut one, op)?;
            comm.observe("one", &one, Placement::Replicated)?;
            comm.observe("here", &u8::from(thread::current().id() == caller), Placement::Replicated)
        })
    };
    compare(on_coroutines(3), Mean).unwrap();
    let [own, of_threads] =
        [on_coroutines(3), World::cpu(3).with_seed(0)].map(|it| compare(it, Sum).unwrap_err());
    assert_eq!(
        own.to_string().lines().take(3).collect::<Vec<_>>(),
        of_threads.to_string().lines().take(3).collect::<Vec<_>>()
    );
}

#[test]
fn polls_and_futures_let_other_ranks_run() {
    let ran = on_coroutines(2).run(|comm| {
        if comm.rank() == 1 {
            return (0..3).try_for_each(|tag| {
                comm.recv(&mut [0u8], 0, 9)?;
                comm.send(&[0u8], 0, tag).map(drop)
            });
        }
        let ask = || comm.nonblocking().send([0u8], 1, 9);
        let (_asked, request) = (ask(), comm.nonblocking().recv([0u8], 1, 0));
        while !request.test() {}
        request.finish()?;
        let _asked = ask();
        while comm.try_probe(Some(1), Some(1))?.is_none() {}
        comm.recv(&mut [0u8], 1, 1)?;
        let _asked = ask();
        Ok(block_on(comm.nonblocking().recv([0u8], 1, 2)).0.map(drop)?)
    });
    ran.unwrap();
}

#[test]
fn delays_and_time_limits_take_no_real_time() {
    let hour = Duration::from_secs(3600);
    let late = |hours| Fault::Delay { rank: 1, number: 1, duration: hours * hour };
    let run = |hours| {
        on_coroutines(2).with_time_limit(2 * hour).with_fault(late(hours)).run(|it| it.barrier())
    };
    run(1).unwrap();
    let error = run(3).unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::TimedOut, &[1][..]));
}

/// Waits in a barrier when it is dropped.
struct LastWord(Comm);

impl Drop for LastWord {
    fn drop(&mut self) {
        self.0.barrier().unwrap();
    }
}

#[test]
fn a_rank_that_waits_while_it_unwinds_does_not_make_others_seem_to_panic() {
    for world in variants(World::cpu(3).with_relaxed_checks()) {
        let results = Mutex::new(Vec::new());
        let program = |comm: Comm| {
            if comm.rank() == 0 {
                let _last_word = LastWord(comm);
                resume_unwind(Box::new("rank 0 gives up"));
            }
            // A rank that seemed to panic would end the group here, instead of waiting.
            let peer = 3 - comm.rank();
            let sent = comm.nonblocking().send([0u8], peer, 0);
            let result = comm.recv(&mut [0u8], peer, 0).and(sent.finish()).map(drop);
            results.lock().unwrap().push(result);
            comm.barrier()
        };
        assert_eq!(panic_message(|| world.run(program)), "rank 0 gives up");
        assert_eq!(results.into_inner().unwrap(), [Ok(()), Ok(())]);
    }
}

#[test]
fn a_rank_that_drops_a_request_in_a_panic_is_reported_as_on_threads() {
    let told = |world: World| {
        let told = Mutex::new(None);
        let program = |comm: Comm| {
            if comm.rank() == 0 {
                let _request = comm.nonblocking().recv([0u8], 1, 0);
                resume_unwind(Box::new("rank 0 gives up"));
            }
            let error = comm.barrier().unwrap_err();
            *told.lock().unwrap() = Some((error.bare(), thread::panicking()));
            Ok(())
        };
        assert_eq!(panic_message(|| world.run(program)), "rank 0 gives up");
        told.into_inner().unwrap().unwrap()
    };
    let expected = told(World::cpu(2));
    assert!(expected.0.to_string().contains("it left unfinished recv"));
    variants(World::cpu(2)).for_each(|world| assert_eq!(told(world), expected));
}

#[test]
fn a_thread_that_nobody_joins_may_return_a_request() {
    let ran = on_coroutines(2).run(|comm| {
        match comm.rank() {
            0 => drop(comm.spawn(|comm| Ok(comm.nonblocking().send([0u8], 1, 0)))),
            _ => {
                comm.probe(Some(0), Some(0))?;
                comm.recv(&mut [0u8], 0, 0)?;
            }
        }
        Ok(())
    });
    ran.unwrap();
}

#[test]
fn worlds_nest() {
    let count = |comm: &Comm, mut own: u32| comm.all_reduce(&mut own, Sum).map(|_| own);
    let world = on_coroutines(3);
    let counts = world.run(|outer| count(&outer, world.run(|inner| count(&inner, 1))?[0]));
    assert_eq!(counts.unwrap(), [9; 3]);
}

#[test]
fn other_threads_are_refused() {
    let kind = |program: fn(Comm) -> Result<()>| on_coroutines(2).run(program).unwrap_err().kind();
    assert_eq!(on_coroutines(2).handles().unwrap_err().kind(), ErrorKind::Unsupported);
    assert_eq!(kind(|comm| comm.fork().barrier().map(drop)), ErrorKind::Unsupported);
    let on_a_thread = |comm: Comm| thread::spawn(move || comm.barrier().map(drop)).join().unwrap();
    assert_eq!(kind(on_a_thread), ErrorKind::Unsupported);
    let in_a_world = |comm: Comm| on_coroutines(1).run(|_| comm.barrier()).map(drop);
    assert_eq!(kind(in_a_world), ErrorKind::Unsupported);
}

#[test]
fn a_time_limit_fails_a_rank_that_keeps_the_thread() {
    let world = on_coroutines(2).with_time_limit(Duration::from_secs(1));
    let error = world.run(|comm| -> Result<(), Error> {
        if comm.rank() == 1 {
            return Ok(());
        }
        // A cancelled receive neither gives up the turn nor counts as a call, and shows when the world fails.
        loop {
            dawdle();
            let request = comm.nonblocking().recv([0u8], 0, 0);
            if !request.cancel() {
                return request.finish().map(drop);
            }
        }
    });
    let error = error.unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::TimedOut, &[0][..]));
    assert!(error.to_string().contains("outside ruccl; on coroutines"), "{error}");
}

#[test]
fn the_rank_that_panicked_is_named() {
    const IS_CHILD: &str = "RUCCL_TEST_PANIC";
    if std::env::var_os(IS_CHILD).is_some() {
        let _ = on_coroutines(3).run(|comm| {
            assert_ne!(comm.rank(), 1);
            Ok(comm.barrier().unwrap())
        });
    }
    let output = this_test().arg("--nocapture").env(IS_CHILD, "1").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("ruccl: rank 1 panicked\n"));
}

/// A command that runs the calling test in a new process.
fn this_test() -> Command {
    let mut test = Command::new(std::env::current_exe().unwrap());
    test.args(["--exact", thread::current().name().unwrap()]).env_remove("RUST_MIN_STACK");
    test
}

#[cfg(unix)]
fn recurse(depth: usize) -> usize {
    use std::hint::black_box;

    let frame = black_box([depth; 128]);
    if depth == 0 { 0 } else { recurse(depth - 1) + black_box(frame)[1] }
}

#[cfg(unix)]
#[test]
fn a_stack_overflow_ends_the_process_at_a_guard_page() {
    use std::os::unix::process::ExitStatusExt;

    const DEPTH: &str = "RUCCL_TEST_DEPTH";
    if let Ok(depth) = std::env::var(DEPTH) {
        let no_core = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: it is given a valid limit.
        unsafe { libc::setrlimit(libc::RLIMIT_CORE, &no_core) };
        // Without a guard page, rank 0 would run on into the stacks of the other ranks.
        let program = |comm: Comm| match comm.rank() {
            0 => comm.barrier().map(|_| recurse(depth.parse().unwrap())),
            _ => comm.barrier().map(|_| 0),
        };
        return drop(on_coroutines(16).run(program).unwrap());
    }
    let status = |depth: &str| this_test().env(DEPTH, depth).output().unwrap().status;
    assert!(status("200").success());
    assert!(matches!(status("4000").signal(), Some(libc::SIGSEGV | libc::SIGBUS)));
}
