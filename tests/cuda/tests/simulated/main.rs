//! ruccl-cuda on the simulated driver. Every test also fails on a race, a stray access or a leak.

#![cfg(target_os = "linux")]

mod conformance;
mod failures;
mod manual;
mod ordering;
mod peers;
mod simulator;
#[path = "../suite/mod.rs"]
mod suite;

use ruccl_cuda_sim::{Setup, Simulator};

/// One GPU; three that reach each other; and three, without pools, of which only 0 reaches 1.
const HOSTS: [Setup; 3] = [
    Setup::gpus(1),
    Setup::gpus(3),
    Setup { linked: |user, owner| (user, owner) == (0, 1), pools: false, ..Setup::gpus(3) },
];

macro_rules! on_each_host {
    ($($module:ident::$test:ident),*) => {$(
        #[test]
        fn $test() -> suite::TestResult {
            let first_block_only = stringify!($test).contains("gibibytes");
            HOSTS.into_iter().try_for_each(|host| {
                let _simulator = Simulator::start(Setup { first_block_only, ..host });
                suite::$module::$test()
            })
        }
    )*};
}

suite::for_each_test!(on_each_host);
