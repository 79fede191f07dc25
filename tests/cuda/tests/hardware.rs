//! The suite on real GPUs: `cargo test --test hardware -- --ignored`. With none, it fails.

mod suite;

use ruccl_cuda::{CudaDevice, Inventory};
use ruccl_inprocess::conformance::Suite;

fn require_hardware() -> suite::TestResult {
    let gpus = Inventory::take()?.gpus;
    assert_ne!(gpus[0].name, ruccl_cuda_sim::GPU_NAME, "this is not hardware");
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_whole_conformance_grid_passes() -> suite::TestResult {
    require_hardware()?;
    Suite::new().check_device(CudaDevice::for_ranks)?;
    Ok(())
}

/// Small enough for compute-sanitizer. The longest length takes several blocks of threads.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_sample_of_the_grid_passes_with_and_without_peer_access() -> suite::TestResult {
    require_hardware()?;
    for allowed in [true, false] {
        Suite::new().with_lengths([1, 73, 20_011]).with_sample(100).check_device(|ranks| {
            let devices = CudaDevice::for_ranks(ranks)?.into_iter();
            Ok(devices.map(|device| device.with_peer_access(allowed)).collect())
        })?;
    }
    Ok(())
}

macro_rules! on_hardware {
    ($($module:ident::$test:ident),*) => {$(
        #[test]
        #[ignore = "needs an NVIDIA GPU"]
        fn $test() -> suite::TestResult {
            require_hardware()?;
            suite::$module::$test()
        }
    )*};
}

suite::for_each_test!(on_hardware);
