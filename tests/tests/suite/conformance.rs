//! The public conformance suite on the CPU. The example `custom_device` runs it on a device that
//! has only the required methods, and shows it catching a faulty one.

use ruccl_inprocess::conformance::{STRUCT, Suite};
use ruccl_inprocess::{Communicator, CpuDevice, ElementType, ErrorKind, Result, Strategy, World};

fn cpus(ranks: usize) -> Result<Vec<CpuDevice>> {
    Ok(vec![CpuDevice::default(); ranks])
}

#[test]
fn the_cpu_passes_a_sample_of_the_grid() {
    assert!(Suite::new().with_sample(8).check_device(cpus).unwrap() > 13_000);
}

#[test]
#[ignore = "takes a minute"]
fn the_cpu_passes_the_whole_grid() {
    let cases = Suite::new().check_device(cpus).unwrap();
    assert!(cases > 110_000, "only {cases} cases ran");
}

#[test]
fn the_cpu_passes_with_tiny_windows() {
    for (window, lengths) in [(1, [1, 7]), (24, [7, 73]), (200, [73, 261])] {
        let suite = Suite::new().with_window_bytes(window).with_lengths(lengths).with_sample(10);
        suite.check_device(cpus).unwrap();
    }
}

#[test]
fn the_cpu_passes_with_buffers_beyond_its_first_caches() {
    let suite = Suite::new().with_ranks([2, 6]).with_lengths([20_011]).with_sample(150);
    suite.check_device(cpus).unwrap();
}

#[test]
fn the_default_strategy_passes_as_direct_in_larger_worlds_too() {
    let suite = Suite::new().with_strategies([Strategy::Auto]).with_lengths([1, 19]);
    suite.with_ranks([4, 7, 17, 33]).with_sample(20).check_device(cpus).unwrap();
}

#[test]
fn subgroups_pass_as_communicators() {
    let suite = Suite::new().with_sample(8).with_nothing_optional();
    let world = World::cpu(7).with_strategy(Strategy::Hierarchical).with_ranks_per_node(7);
    world.run(|comm| suite.check_communicator(&comm.split(comm.rank() % 2, 0)?)).unwrap();
}

#[test]
fn a_failed_call_is_reported_with_its_case() {
    let suite = |element| Suite::new().with_elements([element]).with_lengths([3]);
    let suites = [suite(ElementType::I32), suite(ElementType::U32)];
    let error =
        World::cpu(2).run(|comm| suites[comm.rank()].check_communicator(&comm)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Mismatch);
    assert!(error.to_string().starts_with("send_recv to the next rank (out of place, 3 x "));
}

#[test]
fn a_grid_with_no_cases_or_too_few_devices_does_not_pass() {
    let empty = Suite::new().with_lengths([]).check_device(cpus).unwrap_err();
    assert_eq!(empty.to_string(), "the suite has no cases");
    let short = Suite::new().with_ranks([3]).check_device(|_| cpus(2)).unwrap_err();
    assert_eq!(short.to_string(), "got 2 devices for 3 ranks");
}

#[test]
fn the_types_beyond_the_basic_ones_pass_in_larger_worlds_too() {
    use ElementType::{Complex32, Complex64, F8E4M3, F8E5M2, Isize, Usize};
    let suite =
        Suite::new().with_elements([Isize, Usize, STRUCT, Complex32, Complex64, F8E4M3, F8E5M2]);
    let suite = suite.with_strategies([Strategy::Auto]).with_lengths([3, 40]);
    assert!(suite.with_ranks([4, 18]).check_device(cpus).unwrap() > 300);
}
