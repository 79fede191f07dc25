//! Programs that end in different ways, chosen by the first argument.

use mpi::collective::SystemOperation;
use mpi::traits::*;

fn main() -> Result<(), String> {
    let ending = std::env::args().nth(1).unwrap();
    if ending == "uninitialized" && std::env::var("PMI_RANK").unwrap() == "2" {
        return Ok(());
    }
    let universe = mpi::initialize().unwrap();
    let world = universe.world();
    let rank = world.rank();
    match &*ending {
        "well" => _ = add_up(&world, rank),
        "error" if rank == 1 => return Err("no input".into()),
        "exit" if rank == 0 => std::process::exit(0),
        "exit" => world.barrier(),
        "unfinalized" => std::mem::forget(universe),
        "wrapped" if rank == 0 => _ = add_up(&world, 1),
        "wrapped" => _ = add_up(&world, 2),
        "leak" => std::mem::forget(world.duplicate()),
        "abort" if rank == 0 => {
            if [(); 2].map(|()| world.any_process().receive::<i32>().0) != [1, 2] {
                world.abort(3);
            }
        }
        "halves" => {
            for _ in 0..200 {
                eprint!("rank {rank} begins, ");
                world.barrier();
                eprintln!("rank {rank} ends");
            }
        }
        "forever" => loop {
            println!("{}", std::process::id());
            std::thread::sleep(std::time::Duration::from_secs(600));
        },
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
        "race" | "any-order" | "some" | "abort" => world.process_at_rank(0).send(&rank),
        "stuck" if rank == 0 => std::thread::park(),
        "stuck" => world.barrier(),
        _ => {}
    }
    Ok(())
}

fn add_up(world: &impl Communicator, value: i32) -> i32 {
    let mut sum = 0;
    world.all_reduce_into(&value, &mut sum, SystemOperation::sum());
    sum
}
