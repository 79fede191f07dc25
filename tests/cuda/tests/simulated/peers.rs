//! Peer access where it works, and copies where it does not.

use ruccl_cuda::CudaDevice;
use ruccl_cuda_sim::{Setup, Simulator};
use ruccl_inprocess::{ErrorKind, InProcessCollective, ReduceOp, Result};

use crate::suite::{TestResult, ramp, ramp_sum};

/// Checks an all-reduce, and returns the number of peer copies in a second one.
fn peer_copies(simulator: &Simulator, devices: &[CudaDevice]) -> Result<usize> {
    let (group, ranks) = (InProcessCollective::new(devices.to_vec())?, devices.len());
    let mut buffers = group.upload(&(0..ranks).map(|rank| ramp(rank, 40)).collect::<Vec<_>>())?;
    group.all_reduce(&mut buffers, ReduceOp::Sum)?;
    assert_eq!(group.download(&buffers)?, vec![ramp_sum(ranks, 40); ranks]);
    let before = simulator.calls("cuMemcpyPeerAsync");
    group.all_reduce(&mut buffers, ReduceOp::Sum)?;
    Ok(simulator.calls("cuMemcpyPeerAsync") - before)
}

#[test]
fn linked_gpus_are_granted_access_once_and_copy_nothing() -> TestResult {
    for pools in [true, false] {
        let simulator = Simulator::start(Setup { pools, ..Setup::gpus(3) });
        // The second set of devices finds the grants already made.
        for devices in [CudaDevice::for_ranks(3)?, CudaDevice::for_ranks(3)?] {
            assert_eq!(peer_copies(&simulator, &devices)?, 0);
            assert!(devices[0].reaches(&devices[2]));
        }
        assert_eq!(simulator.calls("cuMemPoolSetAccess"), if pools { 6 } else { 0 });
    }
    Ok(())
}

#[test]
fn only_the_pairs_without_a_link_copy() -> TestResult {
    let simulator = Simulator::start(Setup { linked: |a, b| a / 2 == b / 2, ..Setup::gpus(4) });
    let devices = CudaDevice::for_ranks(4)?;
    assert_eq!(peer_copies(&simulator, &devices)?, 4 * (2 + 2), "each GPU: two in, two out");
    assert!(devices[0].reaches(&devices[1]) && !devices[0].reaches(&devices[2]));
    Ok(())
}

#[test]
fn one_rank_can_ask_for_copies_and_then_nothing_is_granted() -> TestResult {
    let simulator = Simulator::start(Setup::gpus(2));
    let devices = [CudaDevice::new(0)?, CudaDevice::new(1)?.with_peer_access(false)];
    assert_eq!(peer_copies(&simulator, &devices)?, 4);
    assert!(!devices[0].reaches(&devices[1]));
    assert_eq!(simulator.calls("cuCtxEnablePeerAccess") + simulator.calls("cuMemPoolSetAccess"), 0);
    Ok(())
}

#[test]
fn the_self_test_finds_a_link_that_loses_writes_and_withdraws_the_grant() -> TestResult {
    let simulator = Simulator::start(Setup { loses_peer_writes: true, ..Setup::gpus(2) });
    assert_eq!(peer_copies(&simulator, &CudaDevice::for_ranks(2)?)?, 4);
    assert_eq!(simulator.calls("cuMemPoolSetAccess"), 2 + 2);
    Ok(())
}

#[test]
fn copies_that_a_grant_has_broken_are_an_error_and_change_no_buffer() -> TestResult {
    let simulator = Simulator::start(Setup { grants_break_copies: true, ..Setup::gpus(2) });
    let devices = CudaDevice::for_ranks(2)?;
    let copying = [0, 1].map(|rank| devices[rank].clone().with_peer_access(false));
    assert_eq!(peer_copies(&simulator, &copying)?, 4, "nothing has been granted yet");

    // The first of these makes the grants, so the second must test its copies again.
    for devices in [&devices[..], &copying] {
        let group = InProcessCollective::new(devices.to_vec())?;
        let mut buffers = group.upload(&[ramp(0, 8), ramp(1, 8)])?;
        let error = group.all_reduce(&mut buffers, ReduceOp::Sum).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Device);
        assert!(error.to_string().contains("copies between GPU 0 and GPU 1 lose data"), "{error}");
        assert_eq!(group.download(&buffers)?, [ramp(0, 8), ramp(1, 8)]);
    }
    Ok(())
}

#[test]
fn a_refused_grant_means_copies() -> TestResult {
    const TOO_MANY_PEERS: u32 = 711;
    for call in ["cuCtxEnablePeerAccess", "cuMemPoolSetAccess"] {
        let simulator = Simulator::start(Setup::gpus(2));
        simulator.inject(call, 0, TOO_MANY_PEERS);
        assert_eq!(peer_copies(&simulator, &CudaDevice::for_ranks(2)?)?, 2);
    }
    Ok(())
}

#[test]
fn ranks_are_spread_evenly_with_neighbours_together() -> TestResult {
    let _simulator = Simulator::start(Setup::gpus(3));
    for expected in [&[0, 1][..], &[0, 1, 2], &[0, 0, 0, 1, 1, 2, 2]] {
        let devices = CudaDevice::for_ranks(expected.len())?;
        assert_eq!(devices.iter().map(CudaDevice::ordinal).collect::<Vec<_>>(), expected);
    }
    Ok(())
}
