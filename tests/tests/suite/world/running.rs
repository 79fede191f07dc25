//! Starting worlds, running them for long, and reporting how they ended.

use std::fmt;
use std::process::Command;
use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use insta::assert_snapshot;
use ruccl_inprocess::ReduceOp::{Max, Sum};
use ruccl_inprocess::{Comm, Communicator, Error, ErrorKind, MAX_RANKS, Result, World};

use super::{dawdle, panic_message, report};

#[test]
fn values_come_back_in_rank_order_from_a_closure_that_borrows() {
    let words = ["zero", "one", "two"].map(String::from);
    let world = World::cpu(3);
    for _ in 0..2 {
        assert_eq!(world.run(|comm| Ok(&words[comm.rank()])).unwrap(), words.each_ref());
    }
}

#[derive(Debug, PartialEq)]
enum TrainingError {
    Collective(ErrorKind),
    Diverged(usize),
}

impl From<Error> for TrainingError {
    fn from(error: Error) -> Self {
        Self::Collective(error.kind())
    }
}

impl fmt::Display for TrainingError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self:?}")
    }
}

#[test]
fn the_callers_own_error_is_returned_and_not_its_echoes() {
    let train = |comm: Comm| match comm.rank() {
        2 => Err(TrainingError::Diverged(2)),
        _ => Ok(comm.barrier()?),
    };
    assert_eq!(World::cpu(4).run_with(train), Err(TrainingError::Diverged(2)));
    let no_ranks = TrainingError::Collective(ErrorKind::InvalidArgument);
    assert_eq!(World::cpu(0).run_with(train), Err(no_ranks));
}

#[test]
fn peers_that_unwrap_an_echo_do_not_hide_its_cause() {
    let unwrap_unless = |end: fn() -> Result<()>| {
        World::cpu(3).run(|comm| match comm.rank() {
            1 => end().map(|()| 0),
            _ => Ok(comm.barrier().expect("an echo").steps),
        })
    };
    assert_eq!(
        unwrap_unless(|| Err(super::own_error(1, "no disk"))),
        Err(super::own_error(1, "no disk"))
    );
    assert_eq!(panic_message(|| unwrap_unless(|| panic!("out of data"))), "out of data");
}

#[test]
fn an_assertion_about_an_error_is_not_an_echo() {
    let message = panic_message(|| {
        World::cpu(2).run_each(|comm| {
            assert!(comm.rank() == 0 || comm.barrier().is_ok(), "wrong guess");
            Ok(())
        })
    });
    assert_eq!(message, "wrong guess");
}

#[test]
fn a_panic_resumes_with_its_own_payload() {
    let run = || World::cpu(2).run::<()>(|_| std::panic::panic_any(42u8));
    assert_eq!(std::panic::catch_unwind(run).unwrap_err().downcast_ref(), Some(&42u8));
}

#[test]
fn ranks_print_on_threads_named_for_them() {
    let names = World::cpu(2).run(|comm| {
        println!("greetings from {}", comm.rank());
        Ok(thread::current().name().unwrap().to_owned())
    });
    assert_eq!(names.unwrap(), ["rank 0", "rank 1"]);
}

#[test]
fn the_test_harness_captures_what_ranks_print() {
    let greets = |options: &[&str]| {
        let mut harness = Command::new(std::env::current_exe().unwrap());
        harness.arg("ranks_print_on_threads").args(options).env_remove("RUST_TEST_NOCAPTURE");
        String::from_utf8(harness.output().unwrap().stdout).unwrap().contains("greetings from 1")
    };
    assert_eq!([greets(&[]), greets(&["--show-output"])], [false, true]);
}

#[test]
fn worlds_in_one_process_never_meet() {
    let all_running = Barrier::new(32 * 2);
    let sums = |world: u32| {
        World::cpu(2).run_each(|comm| {
            all_running.wait();
            let mut sum = [world];
            (0..20).try_for_each(|_| comm.all_reduce(&mut sum, Sum).map(drop))?;
            comm.abort("concerns this world alone");
            Ok(sum[0])
        })
    };
    thread::scope(|scope| {
        for world in 0..32 {
            scope.spawn(move || assert_eq!(sums(world).unwrap(), vec![Ok(world << 20); 2]));
        }
    });
}

/// Makes call `number`, which `script` chooses alike on every rank, and checks its result.
fn mixed_call(comm: &Comm, number: u64, script: &mut fastrand::Rng, blocking: bool) -> Result<()> {
    let (rank, ranks) = (comm.rank() as u64, comm.world_size() as u64);
    let (len, root) = (script.choice([0, 1, 7, 300, 3000]).unwrap(), script.u64(..ranks));
    let mut values = vec![number + rank; len];
    let expected = match script.u8(..5) {
        0 if blocking => comm.all_reduce(&mut values, Max).map(|_| number + ranks - 1)?,
        0 => {
            comm.scope(|scope| Ok(scope.all_reduce(&mut values, Max)).map(|_| number + ranks - 1))?
        }
        1 => comm.broadcast(&mut values, root as usize).map(|_| number + root)?,
        2 => comm.scan(&mut values, Sum).map(|_| (number..=number + rank).sum())?,
        3 => {
            let input = vec![number + rank; len * ranks as usize];
            comm.reduce_scatter(&input, &mut values, Sum).map(|_| (number..number + ranks).sum())?
        }
        _ => comm.barrier().map(|_| number + rank)?,
    };
    assert!(values == vec![expected; len], "call {number}");
    Ok(())
}

#[test]
fn thousands_of_mixed_calls_with_skew_each_get_their_own_result() {
    for (ranks, calls) in [(3, 10_000), (18, 500)] {
        let result = World::cpu(ranks).with_relaxed_checks().run(|comm| {
            let mut script = fastrand::Rng::with_seed(1);
            let mut skew = fastrand::Rng::with_seed(comm.rank() as u64 + 2);
            (0..calls).try_for_each(|number| {
                // From within a peer's spinning to beyond its patience.
                match skew.u32(..500) {
                    0 => thread::sleep(Duration::from_millis(1)),
                    spins => (0..spins).for_each(|_| std::hint::spin_loop()),
                }
                mixed_call(&comm, number, &mut script, skew.usize(..ranks) > 0)
            })
        });
        result.unwrap();
    }
}

#[test]
fn an_input_may_be_overwritten_as_soon_as_its_call_returns() {
    for (ranks, len) in [(3, 4), (3, 1 << 16), (18, 1 << 10)] {
        let result = World::cpu(ranks).run(|comm| {
            for late in 0..3 {
                let (mut input, mut output) = (vec![1.0f32; len], vec![0.0; len]);
                if comm.rank() == late {
                    dawdle();
                }
                comm.all_reduce_into(&input, &mut output, Sum)?;
                std::hint::black_box(&mut input).fill(f32::NAN);
                comm.barrier()?;
                assert!(
                    std::hint::black_box(input)[0].is_nan() && output == vec![ranks as f32; len]
                );
            }
            Ok(())
        });
        result.unwrap();
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_waiting_rank_goes_to_sleep() {
    let [first, second] = World::cpu(2).handles().unwrap().try_into().unwrap();
    let (sender, receiver) = std::sync::mpsc::channel();
    let waiter = thread::spawn(move || {
        sender.send(std::fs::canonicalize("/proc/thread-self/stat").unwrap()).unwrap();
        first.barrier()
    });
    let stat = receiver.recv().unwrap();
    let is_asleep = |_| {
        dawdle();
        std::fs::read_to_string(&stat).unwrap().contains(") S ")
    };
    assert!((0..3000).any(is_asleep));
    second.barrier().and(waiter.join().unwrap()).unwrap();
}

#[test]
fn the_largest_world_runs() {
    let sums = World::cpu(MAX_RANKS).run(|comm| {
        let mut sum = [1u32];
        comm.all_reduce(&mut sum, Sum).map(|_| sum[0] as usize)
    });
    assert!(sums.unwrap() == [MAX_RANKS; MAX_RANKS]);
}

#[test]
fn a_world_that_cannot_exist_is_refused_before_it_runs() {
    let refusal = |world: World| report(&world.run::<()>(|_| unreachable!()).unwrap_err());
    assert_snapshot!(refusal(World::cpu(MAX_RANKS + 1)), @"
    TooLarge []
    a world has at most 2048 ranks, and this has 2049
    ");
    assert_snapshot!(refusal(World::cpu(0)), @"
    InvalidArgument []
    a world needs at least one rank, and this has 0
    ");
    assert_snapshot!(refusal(World::cpu(4).with_ranks_per_node(3)), @"
    InvalidArgument []
    4 ranks do not divide into nodes of 3
    ");
    assert_eq!(World::cpu(usize::MAX).handles().unwrap_err().kind(), ErrorKind::TooLarge);
}

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
#[test]
fn more_ranks_than_cores_run_where_setting_affinity_would_kill_the_process() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};

    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, 1, libc::SYS_sched_setaffinity as u32),
        step(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_KILL_PROCESS),
        step(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    // The filter holds for this thread and for the ranks that it starts, and not for other tests.
    let filtered = thread::spawn(move || {
        let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
        // SAFETY: the filter points to as many steps as it says.
        let is_installed = unsafe {
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
                && libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter) == 0
        };
        assert!(
            is_installed,
            "this system cannot run the test: {}",
            std::io::Error::last_os_error()
        );
        let ranks = 4 * thread::available_parallelism().unwrap().get();
        World::cpu(ranks).run(|comm| (0..600).try_for_each(|_| comm.barrier().map(drop)))
    });
    filtered.join().unwrap().unwrap();
}
