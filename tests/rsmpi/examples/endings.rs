//! Programs that end in different ways, chosen by the first argument.

use mpi::collective::SystemOperation;
use mpi::traits::*;

fn main() -> Result<(), String> {
    let universe = mpi::initialize().unwrap();
    let world = universe.world();
    let (rank, mut sum) = (world.rank(), 0);
    match &*std::env::args().nth(1).unwrap() {
        "well" => world.all_reduce_into(&rank, &mut sum, SystemOperation::sum()),
        "error" if rank == 1 => return Err("no input".into()),
        "exit" if rank == 0 => std::process::exit(0),
        "exit" => world.barrier(),
        "unfinalized" => std::mem::forget(universe),
        "two-lines" if rank == 0 => world.barrier(),
        "two-lines" => world.barrier(),
        "race" if rank == 0 => {
            let heard = [(); 2].map(|()| world.any_process().receive::<i32>().0);
            assert_eq!(heard, [1, 2]);
        }
        "any-order" if rank == 0 => {
            (1..world.size()).for_each(|_| _ = world.any_process().receive_vec::<i32>())
        }
        "some" if rank == 0 => {
            let (mut values, mut ended) = ([0; 2], Vec::new());
            mpi::request::multiple_scope(2, |scope, requests| {
                for (value, peer) in values.iter_mut().zip(1..) {
                    requests.add(world.process_at_rank(peer).immediate_receive_into(scope, value));
                }
                requests.wait_some(&mut ended);
                assert_eq!(ended.len(), 2);
            });
        }
        "race" | "any-order" | "some" => world.process_at_rank(0).send(&rank),
        "lock" => {
            static ONE_AT_A_TIME: std::sync::Mutex<()> = std::sync::Mutex::new(());
            let _guard = ONE_AT_A_TIME.lock();
            world.barrier();
        }
        _ => {}
    }
    Ok(())
}
