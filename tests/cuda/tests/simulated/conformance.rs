//! The public conformance suite, on one to eight GPUs. Each host takes a sample of the grid.

use ruccl_cuda::CudaDevice;
use ruccl_cuda_sim::{Setup, Simulator};
use ruccl_inprocess::conformance::{STRUCT, Suite};

use crate::suite::TestResult;

/// Runs one rank a GPU, and then enough ranks that some share one, on each size of host.
fn check(host: Setup, configure: fn(CudaDevice) -> CudaDevice, one_in: usize) -> TestResult {
    for gpus in 1..=8 {
        let _simulator = Simulator::start(Setup { gpus, ..host });
        let sharing = if gpus < 8 { 8 } else { 9 };
        let suite = Suite::new().with_ranks([gpus, sharing]).with_lengths([0, 1, 7, 37]);
        suite.with_sample(one_in + gpus).check_device(|ranks| {
            Ok(CudaDevice::for_ranks(ranks)?.into_iter().map(configure).collect())
        })?;
    }
    Ok(())
}

#[test]
fn passes_with_peer_access() -> TestResult {
    check(Setup::gpus(0), |device| device, 50)
}

#[test]
fn passes_with_peer_copies_on_request() -> TestResult {
    check(Setup::gpus(0), |device| device.with_peer_access(false), 70)
}

#[test]
fn passes_with_links_between_only_some_gpus_and_no_pools() -> TestResult {
    let host = Setup { linked: |user, owner| user % 3 < owner % 3, pools: false, ..Setup::gpus(0) };
    check(host, |device| device, 110)
}

/// The kernels have none of these, so they travel as basic types, and the host folds some.
#[test]
fn passes_with_the_types_beyond_the_basic_ones() -> TestResult {
    use ruccl_inprocess::ElementType::{Complex64, F8E4M3, Usize};
    let _simulator = Simulator::start(Setup::gpus(2));
    let suite = Suite::new().with_elements([Usize, STRUCT, Complex64, F8E4M3]).with_ranks([3]);
    suite.with_lengths([0, 2, 7]).with_sample(4).check_device(CudaDevice::for_ranks)?;
    Ok(())
}

#[test]
#[ignore = "takes minutes"]
fn the_whole_grid_passes() -> TestResult {
    let _simulator = Simulator::start(Setup { linked: |a, b| a + b == 1, ..Setup::gpus(3) });
    Suite::new().check_device(CudaDevice::for_ranks)?;
    Ok(())
}
