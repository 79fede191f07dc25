//! Makes one all-reduce of 16 MiB, and prints how many of its bytes went between machines.
//!
//! ```text
//! mpirun -n 4 target/debug/examples/traffic hierarchical
//! ```

use ruccl_mpi::{Communicator, MpiWorld, ReduceOp, Result};

fn main() -> Result<()> {
    let strategy = std::env::args().nth(1).unwrap_or_default().parse()?;
    MpiWorld::cpu().with_strategy(strategy).run(|comm| {
        let mut ones = vec![1.0f32; 4 << 20];
        let stats = comm.all_reduce(&mut ones, ReduceOp::Sum)?;
        assert!(ones.iter().all(|&sum| sum == comm.world_size() as f32));
        if comm.rank() == 0 {
            println!("{} {}", stats.algorithm, stats.inter_node_bytes);
        }
        Ok(())
    })
}
