//! The CPU time that a rank takes for many outstanding requests.
//!
//! `mpirun -n 2 outstanding 16000` starts that many calls of each kind, and then waits for them.

use std::time::Duration;

use ruccl_mpi::{Comm, Communicator, MpiWorld, ReduceOp, Request, Result};

/// The user and system time of this process, which Linux counts in hundredths of a second.
fn cpu_time() -> Duration {
    let status = std::fs::read_to_string("/proc/self/stat").expect("this example needs Linux");
    let fields = status.rsplit_once(')').into_iter().flat_map(|(_, rest)| rest.split_whitespace());
    Duration::from_millis(10) * fields.skip(11).take(2).flat_map(str::parse::<u32>).sum::<u32>()
}

fn measure<B>(
    comm: &Comm,
    (name, count): (&str, u32),
    start: impl Fn(u32) -> Request<'static, B>,
) -> Result<()> {
    comm.barrier()?;
    let before = cpu_time();
    // Rank 1 starts only once all of rank 0's requests are outstanding.
    if comm.rank() == 1 {
        comm.recv(&mut [0u8], 0, u32::MAX)?;
    }
    let requests = Vec::from_iter((0..count).map(start));
    if comm.rank() == 0 {
        comm.send(&[0u8], 1, u32::MAX)?;
    }
    requests.into_iter().try_for_each(|request| request.finish().map(drop))?;
    if comm.rank() == 0 {
        println!("{count} {name}: {:?}", cpu_time() - before);
    }
    Ok(())
}

fn main() -> Result<()> {
    let count = std::env::args().nth(1).and_then(|it| it.parse().ok()).unwrap_or(16_000);
    MpiWorld::cpu().run(|comm| {
        let (calls, other) = (comm.nonblocking(), 1 - comm.rank());
        let message = |receiver, len, tag| match comm.rank() == receiver {
            true => calls.recv(vec![0u32; len], other, tag),
            false => calls.send(vec![tag; len], other, tag),
        };
        measure(&comm, ("receives with one tag", count), |_| message(0, 1, 0))?;
        measure(&comm, ("receives with a tag each", count), |tag| message(0, 1, tag))?;
        measure(&comm, ("sends", count), |_| message(1, 1, 0))?;
        measure(&comm, ("sends of 2.4 kB", count), |_| message(1, 600, 0))?;
        measure(&comm, ("small all-reduces", count), |_| calls.all_reduce([1u32], ReduceOp::Sum))?;
        let large = |_| calls.all_reduce(vec![1u32; 300], ReduceOp::Sum);
        measure(&comm, ("large all-reduces", count), large)
    })
}
