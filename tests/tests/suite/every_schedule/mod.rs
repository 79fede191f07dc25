//! `explore_all` runs a program once for each way in which timing can change it, or says why it cannot.

mod polls;
mod races;
mod random;
mod search;

use std::collections::BTreeSet;
use std::task::{Context, Waker};

use ruccl_inprocess::testing::{Coverage, explore_all};
use ruccl_inprocess::{Comm, Result, World};

/// What rank 0 returns under each schedule.
fn outcomes<T: Ord + Send>(
    ranks: usize,
    program: impl Fn(Comm) -> Result<T> + Sync,
) -> (Vec<T>, Coverage) {
    let mut seen = BTreeSet::new();
    let test = |world: &World| Ok(seen.insert(world.run(&program)?.swap_remove(0)));
    let coverage = explore_all(&World::cpu(ranks), 1000, test).unwrap();
    (Vec::from_iter(seen), coverage)
}

fn poll_once<F: Future + Unpin>(future: &mut F) -> Option<F::Output> {
    match std::pin::Pin::new(future).poll(&mut Context::from_waker(Waker::noop())) {
        std::task::Poll::Ready(output) => Some(output),
        std::task::Poll::Pending => None,
    }
}

/// An executor that never sleeps.
fn block_on<F: Future>(future: F) -> F::Output {
    let mut future = std::pin::pin!(future);
    loop {
        if let Some(output) = poll_once(&mut future) {
            return output;
        }
    }
}
