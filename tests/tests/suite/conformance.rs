//! The public conformance suite, on the devices that need no hardware.

use ruccl_inprocess::conformance::Suite;
use ruccl_inprocess::{CpuDevice, Result};

fn cpus(ranks: usize) -> Result<Vec<CpuDevice>> {
    Ok(vec![CpuDevice::default(); ranks])
}

#[test]
fn the_cpu_passes_the_whole_grid() {
    let cases = Suite::new().check_device(cpus).unwrap();
    assert!(cases > 130_000, "only {cases} cases ran");
}
