//! Times an `f32` all-reduce under each setting, and a ping-pong, beside MPI's own.
//!
//! ```text
//! cargo build --release -p ruccl-mpi --example overhead
//! mpirun -n 2 target/release/examples/overhead [BYTES...]
//! ```

use std::time::Instant;

use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::traits::{Communicator as _, CommunicatorCollectives as _, Destination as _, Source as _};
use ruccl_mpi::{Comm, Communicator, Error, MpiWorld, ReduceOp, Result};

const SIZES: [usize; 5] = [8, 1 << 10, 64 << 10, 1 << 20, 16 << 20];
const ROUNDS: usize = 9;

/// The microseconds that one call takes, over a batch.
fn time(bytes: usize, mut call: impl FnMut(&[f32], &mut [f32]) -> Result<()>) -> Result<f64> {
    let input = vec![1.5; bytes / size_of::<f32>()];
    let mut output = input.clone();
    let calls = ((64 << 20) / bytes.max(1)).clamp(1, 20_000);
    call(&input, &mut output)?;
    let start = Instant::now();
    (0..calls).try_for_each(|_| call(&input, &mut output))?;
    Ok(start.elapsed().as_secs_f64() * 1e6 / calls as f64)
}

fn all_reduce(comm: &Comm, input: &[f32], output: &mut [f32]) -> Result<()> {
    comm.all_reduce_into(input, output, ReduceOp::Sum).map(drop)
}

/// A round trip between ranks 0 and 1.
fn ping_pong(comm: &Comm, input: &[f32], output: &mut [f32]) -> Result<()> {
    match comm.rank() {
        0 => comm.send(input, 1, 0).and_then(|_| comm.recv(output, 1, 0)).map(drop),
        1 => comm.recv(output, 0, 0).and_then(|_| comm.send(input, 0, 0)).map(drop),
        _ => Ok(()),
    }
}

fn main() -> Result<()> {
    let (universe, _) = mpi::initialize_with_threading(Threading::Multiple).expect("a fresh MPI");
    let world = universe.world();
    let bare_all_reduce = |input: &[f32], output: &mut [f32]| {
        world.all_reduce_into(input, output, SystemOperation::sum());
        Ok(())
    };
    let bare_ping_pong = |input: &[f32], output: &mut [f32]| {
        if world.rank() == 0 {
            world.process_at_rank(1).send(input);
            world.process_at_rank(1).receive_into(output);
        } else if world.rank() == 1 {
            world.process_at_rank(0).receive_into(output);
            world.process_at_rank(0).send(input);
        }
        Ok(())
    };
    let through = |world: MpiWorld, bytes, call: fn(&Comm, &[f32], &mut [f32]) -> Result<()>| {
        world.run(|comm| time(bytes, |input, output| call(&comm, input, output)))
    };
    let print = |line: String| (world.rank() == 0).then(|| println!("{line}"));
    let sizes = std::env::args().skip(1).map(|it| it.parse().map_err(Error::other));
    let sizes = sizes.collect::<Result<Vec<usize>>>()?;

    print("bytes: median microseconds of [default, unchecked, native, MPI_Allreduce],".into());
    print("       and of a round trip [ruccl, MPI_Send and MPI_Recv]".into());
    for &bytes in if sizes.is_empty() { &SIZES[..] } else { &sizes } {
        let mut columns = [[0.0; ROUNDS]; 6];
        for round in 0..ROUNDS {
            let times = [
                through(MpiWorld::cpu(), bytes, all_reduce)?,
                through(MpiWorld::cpu().with_mismatch_check(false), bytes, all_reduce)?,
                through(MpiWorld::cpu().with_native_reduction(true), bytes, all_reduce)?,
                time(bytes, bare_all_reduce)?,
                through(MpiWorld::cpu(), bytes, ping_pong)?,
                time(bytes, bare_ping_pong)?,
            ];
            columns.iter_mut().zip(times).for_each(|(column, time)| column[round] = time);
        }
        columns.iter_mut().for_each(|column| column.sort_by(f64::total_cmp));
        let medians = columns.map(|column| column[ROUNDS / 2]);
        print(format!("{bytes}: {:.2?} {:.2?}", &medians[..4], &medians[4..]));
    }
    Ok(())
}
