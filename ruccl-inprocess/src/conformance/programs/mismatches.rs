//! Mistakes that rank 0 makes, among two ranks or more.

use ruccl_core::{Communicator, ErrorKind, Grid, InProcessDevice, ReduceOp, Result};

use super::{Program, expect};

pub(super) fn all<D: InProcessDevice>() -> Vec<Program<D>> {
    vec![
        ("a label on one rank", |comm| {
            mismatch(sum(&if comm.rank() == 0 { comm.with_label("") } else { comm.clone() }))
        }),
        ("a message that is too long", |comm| match comm.rank() {
            0 => mismatch(comm.send(&[0u32; 2], 1, 0)),
            1 => mismatch(comm.recv_up_to(&mut [0u32], None, None)),
            _ => Ok(()),
        }),
        ("lists that differ", |comm| match comm.rank() {
            0 => mismatch(comm.group(&[0, 1])),
            1 => mismatch(comm.group(&[1, 0])),
            _ => Ok(()),
        }),
        ("axes that differ", |comm| {
            mismatch(Grid::new(comm, &[(["row", "column"][comm.rank().min(1)], comm.world_size())]))
        }),
        ("a method against a call that it is made of", |comm| match comm.rank() {
            0 => mismatch(comm.broadcast_vec(&[11u64], 0)),
            _ => mismatch(comm.broadcast(&mut [0u64], 0)),
        }),
    ]
}

fn sum(comm: &impl Communicator) -> Result<()> {
    comm.all_reduce(&mut [1u32], ReduceOp::Sum).map(drop)
}

pub(super) fn mismatch<T>(result: Result<T>) -> Result<()> {
    expect(result.err().map(|error| error.kind()), Some(ErrorKind::Mismatch))
}
