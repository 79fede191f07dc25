//! Time limits in a job that goes on, and the notice of one that does not.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::pin::pin;
use std::process::Stdio;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;
use std::time::{Duration, Instant};

use ruccl_mpi::{Comm, Communicator, MpiWorld, ReduceOp, Request, Result};

use crate::launch::{Transport, in_job, is_rank, mpirun, standard_error};

/// Far longer than a busy machine keeps a process from running.
const LIMIT: Duration = Duration::from_millis(1500);

/// Awaits `request` under an executor that polls only when it has been woken.
fn block_on<B>(request: Request<'_, B>) -> Result<B> {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
    let mut future = pin!(request.into_future());
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(result) => return Ok(result?.0),
            Poll::Pending => std::thread::park(),
        }
    }
}

/// Makes calls on `pair` for twice the limit.
fn work(pair: &Comm) -> Result<()> {
    let (start, mut is_over) = (Instant::now(), [0u8]);
    while is_over == [0] {
        std::thread::sleep(Duration::from_millis(10));
        is_over = [u8::from(start.elapsed() > 2 * LIMIT)];
        pair.all_reduce(&mut is_over, ReduceOp::Max)?;
    }
    Ok(())
}

#[test]
fn no_wait_expires_and_nothing_is_printed_while_other_ranks_communicate() {
    let said = standard_error(3, || {
        let result = MpiWorld::cpu().with_patience(LIMIT).run(|comm| {
            let comm = comm.with_time_limit(LIMIT);
            let pair = comm.split(comm.rank().min(1), 0)?;
            if comm.rank() > 0 {
                work(&pair)?;
                if comm.rank() == 1 {
                    (0..3).try_for_each(|tag| comm.send(&[1u8], 0, tag).map(drop))?;
                }
                return comm.barrier().map(drop);
            }
            let pause = || std::thread::sleep(Duration::from_millis(5));
            let barrier = comm.spawn(|comm| comm.barrier());
            let task = comm.spawn(|comm| block_on(comm.nonblocking().recv([0u8], 1, 0)));
            let poller = comm.spawn(move |comm| {
                let stop = comm.nonblocking().recv([0u8], 1, 1);
                while !stop.test() {
                    pause();
                }
                stop.finish()
            });
            let prober = comm.spawn(move |comm| {
                while comm.try_probe(Some(1), Some(2))?.is_none() {
                    pause();
                }
                comm.recv_vec::<u8>(1, 2)
            });
            barrier.join()?;
            assert_eq!((task.join()?, poller.join()?, prober.join()?), ([1], [1], vec![1]));
            Ok(())
        });
        result.unwrap();
    });
    said.inspect(|said| assert!(!said.contains("ruccl-mpi"), "{said}"));
}

/// Names the folder in which the test makes a file for each notice that it has read.
const FOLDER: &str = "RUCCL_TEST_FOLDER";
const PATIENCE: Duration = Duration::from_millis(300);

/// Waits outside ruccl until the job has printed `count` notices, and then long enough for another.
fn wait_for_notices(count: u32) {
    let file = Path::new(&std::env::var_os(FOLDER).unwrap()).join(count.to_string());
    while !file.exists() {
        std::thread::sleep(Duration::from_millis(10));
    }
    std::thread::sleep(if count == 1 { 4 * PATIENCE } else { Duration::ZERO });
}

/// Runs `body` in a job, and returns the lines of its notices, without the places of the calls.
fn notices(ranks: usize, subject: &str, body: impl Fn()) -> Option<Vec<String>> {
    if is_rank() {
        in_job(ranks, body);
        return None;
    }
    let (folder, mut command) =
        (tempfile::tempdir().unwrap(), mpirun(&body, ranks, Transport::SharedMemory));
    command.env(FOLDER, folder.path()).env("TMPDIR", folder.path());
    command.stdout(Stdio::null()).stderr(Stdio::piped());
    let (mut job, mut lines, mut count) = (command.spawn().unwrap(), Vec::new(), 0);
    for line in BufReader::new(job.stderr.take().unwrap()).lines().map(Result::unwrap) {
        if line.starts_with("ruccl-mpi") {
            // On a busy machine, a slow start has a notice of its own.
            if !line.contains(subject) {
                continue;
            }
            count += 1;
            std::fs::write(folder.path().join(count.to_string()), "").unwrap();
        }
        lines.push(line.split(&format!(" at {}:", file!())).next().unwrap().to_owned());
    }
    assert!(job.wait().unwrap().success(), "{lines:#?}");
    Some(lines)
}

#[test]
fn a_stuck_job_says_once_who_waits_for_whom_and_is_twice_as_patient_next_time() {
    let said = notices(5, "no rank has ended", || {
        let result = MpiWorld::cpu().with_patience(PATIENCE).run(|comm| {
            let receive = || comm.nonblocking().recv([0u8], 0, 0);
            let pause = || std::thread::sleep(Duration::from_millis(5));
            for stall in [1, 2] {
                match comm.rank() {
                    0 => {
                        wait_for_notices(stall);
                        (1..5).try_for_each(|rank| comm.send(&[0u8], rank, 0).map(drop))?;
                    }
                    1 => drop(comm.recv(&mut [0u8], 0, 0)?),
                    2 => drop(block_on(receive())?),
                    3 => {
                        let request = receive();
                        while !request.test() {
                            pause();
                        }
                        request.finish()?;
                    }
                    _ => {
                        while comm.try_probe(Some(0), Some(0))?.is_none() {
                            pause();
                        }
                        receive().finish()?;
                    }
                }
            }
            Ok(())
        });
        result.unwrap();
    });
    let Some(said) = said else { return };
    let notice = |patience| {
        [
            &format!("ruccl-mpi: no rank has ended a call for {patience}"),
            "  rank 0: running, or waiting outside ruccl",
            "  rank 1: waiting for rank 0 in recv(1 x u8, from 0, tag 0)",
            "  rank 2: waiting for rank 0 in recv(1 x u8, from 0, tag 0)",
            "  rank 3: polling for rank 0 in recv(1 x u8, from 0, tag 0)",
            "  rank 4: polling for rank 0 in try_probe(from 0, tag 0)",
        ]
        .map(str::to_owned)
    };
    assert_eq!(said, [notice("300ms"), notice("600ms")].concat());
}

#[test]
fn a_task_or_a_poller_alone_is_enough_for_a_notice_and_so_is_a_failure() {
    let said = notices(2, "no rank has ended", || {
        for (stall, world) in (1..4).map(|it| (it, MpiWorld::cpu().with_patience(PATIENCE))) {
            let result = world.run(|comm| {
                let receive = || comm.nonblocking().recv([0u8], 0, 0);
                match (comm.rank(), stall) {
                    (0, 3) => comm.abort("NaN"),
                    (_, 3) => {
                        wait_for_notices(stall);
                        comm.shrink()?;
                    }
                    (0, _) => {
                        wait_for_notices(stall);
                        comm.send(&[0u8], 1, 0)?;
                    }
                    (_, 1) => drop(block_on(receive())?),
                    _ => {
                        let request = receive();
                        while !request.test() {}
                        request.finish()?;
                    }
                }
                Ok(())
            });
            result.unwrap();
        }
    });
    let Some(said) = said else { return };
    for line in [
        "  rank 1: waiting for rank 0 in recv(1 x u8, from 0, tag 0)",
        "  rank 1: polling for rank 0 in recv(1 x u8, from 0, tag 0)",
        "  after this failure: rank 0 aborted",
    ] {
        assert!(said.iter().any(|it| it == line), "{said:#?}");
    }
}

#[test]
fn a_process_says_so_when_another_does_not_call_run() {
    let said = notices(2, "has waited", || {
        if MpiWorld::cpu().run(|comm| Ok(comm.rank())) == Ok(1) {
            wait_for_notices(1);
        }
        MpiWorld::cpu().with_patience(PATIENCE).run(|_| Ok(())).unwrap();
    });
    let notice = "ruccl-mpi: rank 0 has waited 300ms for every process to call `MpiWorld::run`";
    said.inspect(|said| assert_eq!(said[0], notice));
}
