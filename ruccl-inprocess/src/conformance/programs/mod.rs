//! Short programs for what one call in the grid cannot show: messages, requests, threads and groups.
//!
//! Each suits any number of ranks, and compares its results only after its last call, so that a
//! rank with a wrong one leaves no peer waiting.

mod forms;
mod keys;
mod messages;
mod mismatches;

use std::fmt::Debug;

use ruccl_core::{Comm, Communicator, ErrorKind, InProcessDevice, Result};

use super::comparison::failure;

/// A name, and what each rank runs. One that needs an optional call finds out before it sends.
type Program<D> = (&'static str, fn(&Comm<D>) -> Result<()>);

/// Returns how many programs ran. Unless `is_strict`, that leaves out mistakes and what is unsupported.
pub(super) fn run<D: InProcessDevice>(comm: &Comm<D>, is_strict: bool) -> Result<usize> {
    let mut programs = [messages::all(), forms::all()].concat();
    if is_strict && comm.world_size() > 1 {
        programs.extend(mismatches::all());
        programs.extend(keys::all());
    }
    let mut results = Vec::new();
    for (name, program) in programs {
        match program(comm).map_err(|error| error.context(name)) {
            Err(error) if error.kind() == ErrorKind::Unsupported && !is_strict => {}
            Err(error) if !matches!(error.kind(), ErrorKind::Other | ErrorKind::Unsupported) => {
                return Err(error);
            }
            result => results.push(result),
        }
        // Otherwise a wildcard could take a message of the next program.
        comm.barrier()?;
    }
    let count = results.len();
    results.into_iter().collect::<Result<()>>().map(|()| count)
}

/// The ranks after and before this one, in a ring.
fn neighbours(comm: &impl Communicator) -> (usize, usize) {
    let (rank, ranks) = (comm.rank(), comm.world_size());
    ((rank + 1) % ranks, (rank + ranks - 1) % ranks)
}

/// Values that tell `rank` and each position from any other.
fn values(rank: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| (rank * 10_000 + index + 1) as u32).collect()
}

fn expect<T: PartialEq + Debug>(got: T, expected: T) -> Result<()> {
    if got == expected {
        return Ok(());
    }
    Err(failure(format!("got {got:?}, and expected {expected:?}")))
}
