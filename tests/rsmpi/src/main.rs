//! Swaps edges round a ring, in a way that works only while MPI buffers the sends.
#![forbid(unsafe_code)]

use mpi::traits::*;

fn main() {
    let universe = mpi::initialize().unwrap();
    let world = universe.world();
    let (rank, size) = (world.rank(), world.size());
    let (edge, mut halo) = ([f64::from(rank); 4], [0f64; 4]);
    world.process_at_rank((rank + 1) % size).send(&edge);
    world.process_at_rank((rank + size - 1) % size).receive_into(&mut halo);
    println!("rank {rank} has {}", halo[0]);
}
