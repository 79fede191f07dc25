//! A ring exchange that would hang under other libraries, the report that it gets here, and the cure.

use ruccl_inprocess::{Comm, Communicator, ErrorKind, Result, World};

/// The ranks after and before this one.
fn neighbours(comm: &Comm) -> (usize, usize) {
    let (rank, ranks) = (comm.rank(), comm.world_size());
    ((rank + 1) % ranks, (rank + ranks - 1) % ranks)
}

/// Every rank sends first, so no rank ever gets to its receive.
fn send_then_receive(comm: Comm) -> Result<f32> {
    let ((next, previous), mut halo) = (neighbours(&comm), [0.0f32; 256]);
    comm.send(&[comm.rank() as f32; 256], next, 0)?;
    comm.recv(&mut halo, previous, 0)?;
    Ok(halo[0])
}

fn send_while_receiving(comm: Comm) -> Result<f32> {
    let ((next, previous), mut halo) = (neighbours(&comm), [0.0f32; 256]);
    comm.send_recv(&[comm.rank() as f32; 256], &mut halo, next, previous, 0)?;
    Ok(halo[0])
}

fn main() -> Result<()> {
    let world = World::cpu(3);

    let error = world.run(send_then_receive).unwrap_err();
    println!("{error}\n");
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Deadlock, &[0, 1, 2][..]));

    let received = world.run(send_while_receiving)?;
    println!("with send_recv, the ranks receive {received:?}");
    assert_eq!(received, [2.0, 0.0, 1.0]);
    Ok(())
}
