//! One training function, on threads or on MPI, with the same weights at the end.
//!
//! ```text
//! cargo run -p ruccl-mpi --example train -- threads 4
//! mpirun -n 4 target/debug/examples/train mpi
//! ```
//!
//! A strategy may follow, and for threads the size of a node after that.

mod model;

use std::process::ExitCode;

use ruccl_inprocess::World;
use ruccl_mpi::{Comm, Communicator, Error, MpiWorld, Result};

fn train_and_report(comm: Comm) -> Result<()> {
    let model::Trained { losses, weights } = model::train(&comm)?;
    if comm.rank() == 0 {
        let (first, last) = (losses[0], losses[losses.len() - 1]);
        println!("{} ranks, loss {first} -> {last}, weights:", comm.world_size());
        for row in weights.chunks(8) {
            let bits: Vec<_> =
                row.iter().map(|weight| format!("{:08x}", weight.to_bits())).collect();
            println!("{}", bits.join(" "));
        }
    }
    Ok(())
}

fn run(arguments: &[&str]) -> Result<()> {
    let number = |text: &str| text.parse().map_err(Error::other);
    match *arguments {
        ["threads", ranks] => run(&["threads", ranks, "auto", ranks]),
        ["threads", ranks, strategy, node] => {
            let world = World::cpu(number(ranks)?).with_ranks_per_node(number(node)?);
            world.with_strategy(strategy.parse()?).run(train_and_report).map(drop)
        }
        ["mpi"] => run(&["mpi", "auto"]),
        ["mpi", strategy] => MpiWorld::cpu().with_strategy(strategy.parse()?).run(train_and_report),
        _ => Err(Error::other(
            "usage: train threads RANKS [STRATEGY NODE_SIZE], or mpirun -n RANKS train mpi [STRATEGY]",
        )),
    }
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    run(&Vec::from_iter(arguments.iter().map(String::as_str)))
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
