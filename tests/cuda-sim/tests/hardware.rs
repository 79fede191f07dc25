//! The suite on real GPUs: `cargo test --test hardware -- --ignored`. With none, it fails.

mod suite;

use ruccl_cuda::Inventory;

macro_rules! on_hardware {
    ($($module:ident::$test:ident),*) => {$(
        #[test]
        #[ignore = "needs an NVIDIA GPU"]
        fn $test() -> suite::Outcome {
            let gpus = Inventory::take()?.gpus;
            assert_ne!(gpus[0].name, ruccl_cuda_sim::GPU_NAME, "this is not hardware");
            suite::$module::$test()
        }
    )*};
}

suite::for_each_test!(on_hardware);
