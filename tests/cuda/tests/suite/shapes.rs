//! Buffers of every kind, place and size.

use ruccl_cuda::CudaDevice;
use ruccl_inprocess::{
    Communicator, InProcessCollective, PointToPointTransfer, ReduceOp, Strategy, World,
};

use super::{TestResult, group, ramp, ramp_sum};

pub(crate) fn views_work_at_every_alignment_and_leave_their_surroundings_alone() -> TestResult {
    const OUTSIDE: [i32; 4] = [-7; 4];
    let group = group(3)?;
    let padded = |values: Vec<i32>, start: usize| [&OUTSIDE[..start], &values, &OUTSIDE].concat();
    for starts in [[0, 0, 0], [1, 1, 1], [3, 3, 3], [0, 1, 2], [2, 2, 0]] {
        for len in [0, 1, 2, 13, 1100] {
            let mut slices = Vec::new();
            for (rank, device) in group.devices().iter().enumerate() {
                slices.push(device.stream().clone_htod(&padded(ramp(rank, len), starts[rank]))?);
            }
            let views = slices.iter_mut().zip(starts).map(|(all, at)| all.slice_mut(at..at + len));
            group.all_reduce(&mut views.collect::<Vec<_>>(), ReduceOp::Sum)?;
            for (slice, start) in slices.iter().zip(starts) {
                assert_eq!(slice.stream().clone_dtoh(slice)?, padded(ramp_sum(3, len), start));
            }
        }
    }
    Ok(())
}

pub(crate) fn the_buckets_of_one_buffer_may_be_in_flight_together() -> TestResult {
    World::new(CudaDevice::for_ranks(3)?).run(|comm| {
        let mut flat = comm.upload(&ramp(comm.rank(), 50))?;
        comm.scope(|scope| {
            flat.chunks_mut(7)?.rev().for_each(|it| drop(scope.all_reduce(it, ReduceOp::Sum)));
            Ok(())
        })?;
        assert_eq!(flat.slice(3..)?.download()?, ramp_sum(3, 50)[3..]);
        Ok(())
    })?;
    Ok(())
}

pub(crate) fn ranks_may_mix_host_and_device_memory() -> TestResult {
    for strategy in [Strategy::Direct, Strategy::Ring] {
        World::new(CudaDevice::for_ranks(4)?).with_strategy(strategy).run(|comm| {
            let (comm, rank, sum) = (comm.with_label("mixed"), comm.rank(), ReduceOp::Sum);
            let (input, mut on_host) = (ramp(rank, 37), vec![-1; 37]);
            let mut on_device = comm.upload(&on_host)?;
            match rank {
                0 => comm.all_reduce_into(&input, &mut on_host, sum)?,
                1 => comm.all_reduce_into(&comm.upload(&input)?, &mut on_host, sum)?,
                2 => comm.all_reduce_into(&input, &mut on_device, sum)?,
                _ => comm.all_reduce_into(&comm.upload(&input)?, &mut on_device, sum)?,
            };
            assert_eq!(if rank < 2 { on_host } else { on_device.download()? }, ramp_sum(4, 37));
            Ok(())
        })?;
    }
    Ok(())
}

pub(crate) fn host_memory_may_be_both_input_and_output() -> TestResult {
    World::new(CudaDevice::for_ranks(3)?).run(|comm| {
        let (comm, mut values) = (comm.with_label("mixed"), ramp(comm.rank(), 15));
        if comm.rank() == 0 {
            let mut resident = comm.upload(&values)?;
            comm.reduce_scatter_in_place(&mut resident, ReduceOp::Sum)?;
            comm.all_gather_in_place(&mut resident)?;
            values = resident.download()?;
        } else {
            let (own, mut expected) = (5 * comm.rank()..5 * comm.rank() + 5, values.clone());
            expected[own.clone()].copy_from_slice(&ramp_sum(3, 15)[own]);
            comm.reduce_scatter_in_place(&mut values, ReduceOp::Sum)?;
            assert_eq!(values, expected, "the other shares keep their values");
            comm.all_gather_in_place(&mut values)?;
        }
        assert_eq!(values, ramp_sum(3, 15));
        Ok(())
    })?;

    let group = group(2)?;
    let mut received = vec![vec![-1; 6]; 2];
    let sent = group.upload(&[ramp(0, 4), ramp(1, 4)])?;
    group.send_recv(&sent, &mut received, &PointToPointTransfer::new(1, 1..3, 0, 2))?;
    assert_eq!(received, [[-1, -1, 1001, 1002, -1, -1], [-1; 6]]);
    Ok(())
}

pub(crate) fn tables_too_large_for_a_launchs_parameters_work() -> TestResult {
    const RANKS: usize = 70;
    let group = group(RANKS)?;
    let mut buffers =
        group.upload(&(0..RANKS).map(|rank| ramp(rank, RANKS)).collect::<Vec<_>>())?;
    let (exchanged, _) = group.all_to_all(&buffers)?;
    for (rank, found) in group.download(&exchanged)?.iter().enumerate() {
        assert!(found.iter().copied().eq((0..RANKS).map(|from| ramp(from, RANKS)[rank])));
    }
    group.all_reduce(&mut buffers, ReduceOp::Sum)?;
    assert_eq!(group.download(&buffers)?, vec![ramp_sum(RANKS, RANKS); RANKS]);
    Ok(())
}

/// Needs 8 GiB on GPU 0. The end holds one wide access and five single ones.
pub(crate) fn elements_beyond_four_gibibytes_are_reached() -> TestResult {
    const START: usize = 1 << 32;
    const END: usize = 16 + 5;
    let device = CudaDevice::new(0)?;
    let stream = device.stream();
    let mut buffers = Vec::new();
    for value in [3u8, 4] {
        // SAFETY: any bits are a byte.
        let mut buffer = unsafe { stream.alloc::<u8>(START + END) }?;
        stream.memcpy_htod(&[value; END], &mut buffer.slice_mut(START..))?;
        buffers.push(buffer);
    }
    let group = InProcessCollective::new([device.clone(), device.clone()])?;
    group.reduce_in_place(&mut buffers, ReduceOp::Sum, 0)?;
    assert_eq!(stream.clone_dtoh(&buffers[0].slice(START..))?, [7; END]);
    Ok(())
}
