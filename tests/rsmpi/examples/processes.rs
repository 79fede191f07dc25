//! Programs that depend on each rank being a process, chosen by the first argument. They need three ranks.
//! For each, `outcomes.txt` has the exit status under ruccl, that under Open MPI, and part of the output.
//! Status 124 stands for a hang.

use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::environment::Universe;
use mpi::topology::SimpleCommunicator as World;
use mpi::traits::*;

static COUNTER: AtomicI32 = AtomicI32::new(0);
static UNIVERSE: Mutex<Option<Universe>> = Mutex::new(None);

unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> i32;
}

extern "C" fn finalize() {
    UNIVERSE.lock().unwrap().take();
}

fn print_sum(value: i32) {
    let (world, mut sum) = (World::world(), 0);
    world.all_reduce_into(&value, &mut sum, SystemOperation::sum());
    if world.rank() == 0 {
        println!("the sum is {sum}");
    }
}

fn main() {
    let case = std::env::args().nth(1).unwrap();
    if case == "large-stack" {
        let thread = std::thread::Builder::new().stack_size(64 << 20);
        return thread.spawn(move || run(&case)).unwrap().join().unwrap();
    }
    run(&case);
}

fn run(case: &str) {
    let (universe, _) = mpi::initialize_with_threading(Threading::Serialized).unwrap();
    let world = universe.world();
    let rank = world.rank();
    match case {
        "cached-rank" => {
            static RANK: OnceLock<i32> = OnceLock::new();
            print_sum((*RANK.get_or_init(|| rank)..=10).step_by(3).sum());
        }
        "counter" => {
            (0..100).for_each(|_| _ = COUNTER.fetch_add(1, Relaxed));
            world.barrier();
            print_sum(COUNTER.load(Relaxed));
        }
        "forgotten-broadcast" => {
            if rank == 0 {
                COUNTER.store(4, Relaxed);
            }
            world.barrier();
            (0..COUNTER.load(Relaxed)).for_each(|_| world.barrier());
        }
        "counted-tags" => {
            let [next, previous] = [1, 2].map(|step| world.process_at_rank((rank + step) % 3));
            let tag = COUNTER.fetch_add(1, Relaxed);
            mpi::request::scope(|scope| {
                let send = next.immediate_send_with_tag(scope, &rank, tag);
                let (heard, _) = previous.receive_with_tag(tag);
                send.wait();
                print_sum(heard);
            });
        }
        "logger" => {
            env_logger::init();
            print_sum(rank);
        }
        "global-pool" => {
            rayon_core::ThreadPoolBuilder::new().build_global().unwrap();
            print_sum(rank);
        }
        "worker" => {
            let pool = rayon_core::ThreadPoolBuilder::new().build().unwrap();
            pool.install(|| print_sum(World::world().rank()));
        }
        "large-stack" => print_sum(rank),
        "static-universe" | "undropped-universe" | "atexit" => {
            *UNIVERSE.lock().unwrap() = Some(universe);
            print_sum(rank);
            match case {
                "static-universe" => finalize(),
                "atexit" => assert_eq!(atexit(finalize), 0),
                _ => {}
            }
        }
        "exit" => {
            print_sum(rank);
            drop(universe);
            std::process::exit(0);
        }
        _ => panic!("no such case"),
    }
}
