//! Times an `f32` all-reduce under each setting, beside a bare `MPI_Allreduce`.
//!
//! ```text
//! cargo build --release -p ruccl-mpi --example overhead
//! mpirun -n 2 target/release/examples/overhead
//! ```

use std::time::Instant;

use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::traits::{Communicator as _, CommunicatorCollectives as _};
use ruccl_mpi::{Communicator, MpiWorld, ReduceOp, Result};

const SIZES: [usize; 4] = [8, 64 << 10, 1 << 20, 16 << 20];
const ROUNDS: usize = 9;

/// The microseconds that one call takes, over a batch.
fn time(bytes: usize, mut all_reduce: impl FnMut(&[f32], &mut [f32]) -> Result<()>) -> Result<f64> {
    let input = vec![1.5; bytes / size_of::<f32>()];
    let mut output = input.clone();
    let calls = ((64 << 20) / bytes).min(2000);
    all_reduce(&input, &mut output)?;
    let start = Instant::now();
    (0..calls).try_for_each(|_| all_reduce(&input, &mut output))?;
    Ok(start.elapsed().as_secs_f64() * 1e6 / calls as f64)
}

fn main() -> Result<()> {
    let (universe, _) = mpi::initialize_with_threading(Threading::Multiple).expect("a fresh MPI");
    let bare = |input: &[f32], output: &mut [f32]| {
        universe.world().all_reduce_into(input, output, SystemOperation::sum());
        Ok(())
    };
    let through = |world: MpiWorld, bytes| {
        world.run(|comm| {
            time(bytes, |input, output| {
                comm.all_reduce_into(input, output, ReduceOp::Sum).map(drop)
            })
        })
    };
    let print = |line: String| (universe.world().rank() == 0).then(|| println!("{line}"));

    print("bytes: median microseconds of [default, unchecked, native, MPI_Allreduce]".into());
    for bytes in SIZES {
        let mut columns = [[0.0; ROUNDS]; 4];
        for round in 0..ROUNDS {
            let times = [
                through(MpiWorld::cpu(), bytes)?,
                through(MpiWorld::cpu().with_mismatch_check(false), bytes)?,
                through(MpiWorld::cpu().with_native_reduction(true), bytes)?,
                time(bytes, bare)?,
            ];
            columns.iter_mut().zip(times).for_each(|(column, time)| column[round] = time);
        }
        columns.iter_mut().for_each(|column| column.sort_by(f64::total_cmp));
        print(format!("{bytes}: {:.1?}", columns.map(|column| column[ROUNDS / 2])));
    }
    Ok(())
}
