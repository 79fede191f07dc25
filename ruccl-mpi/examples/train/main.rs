//! One training function, on threads or on MPI, with the same weights at the end.
//!
//! ```text
//! cargo run -p ruccl-mpi --example train -- threads 4
//! mpirun -n 4 target/debug/examples/train mpi
//! ```

mod model;

use std::process::ExitCode;

use ruccl_inprocess::World;
use ruccl_mpi::{Comm, Communicator, MpiWorld, Result};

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

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let ranks = arguments.get(1).and_then(|ranks| ranks.parse().ok());
    let result = match (arguments.first().map(String::as_str), ranks) {
        (Some("threads"), Some(ranks)) => World::cpu(ranks).run(train_and_report).map(drop),
        (Some("mpi"), None) => MpiWorld::cpu().run(train_and_report),
        _ => {
            eprintln!("usage: train threads RANKS, or mpirun -n RANKS train mpi");
            return ExitCode::from(2);
        }
    };
    result
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
