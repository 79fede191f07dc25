//! Results, held against those of threads.

use std::sync::Arc;

use ruccl_core::{Element, bf16, f16};
use ruccl_inprocess::World;
use ruccl_mpi::{
    CollectiveAlgorithm, CollectiveStats, Communicator, ErrorKind, MpiWorld, ReduceOp, Result,
};

use crate::failures::fails;
use crate::launch::{BOTH, in_job, in_jobs, run};

/// A call's name, its output, and its statistics.
pub(crate) type Record<T> = (&'static str, Vec<T>, CollectiveStats);

/// Makes every collective once, on resident buffers whose shares have about `len` elements.
pub(crate) fn every_collective<T: Element>(
    comm: &impl Communicator,
    (len, op): (usize, ReduceOp),
    value: fn(u32) -> T,
) -> Result<Vec<Record<T>>> {
    let (rank, ranks) = (comm.rank(), comm.world_size());
    let counts: Vec<usize> = (0..ranks).map(|rank| rank * len).collect();
    let (root, all, own, total) = (ranks / 2, len * ranks, counts[rank], counts.iter().sum());
    let mix = |index: usize| ((index * 7 + rank + 1) as u32).wrapping_mul(2_654_435_761);
    let values: Vec<T> = (0..all.max(total)).map(|index| value(mix(index))).collect();
    let mut records = Vec::new();
    macro_rules! record {
        ($call:ident($($input:expr)?; $output:expr $(, $argument:expr)*)) => {
            let mut output = comm.upload(&values[..$output])?;
            let stats = comm.$call($(&comm.upload(&values[..$input])?,)? &mut output $(, $argument)*)?;
            records.push((stringify!($call), output.download()?, stats));
        };
    }
    record!(broadcast(; len, root));
    record!(reduce(len; len, op, root));
    record!(all_reduce(; all, op));
    record!(all_reduce_into(len; len, op));
    record!(scan(; len, op));
    record!(scan_into(len; len, op));
    record!(gather(len; all, root));
    record!(scatter(all; len, root));
    record!(all_gather(len; all));
    record!(all_gather_in_place(; all));
    record!(reduce_scatter(all; len, op));
    record!(reduce_scatter_in_place(; all, op));
    record!(all_to_all(all; all));
    record!(gather_v(own; total, &counts, root));
    record!(scatter_v(total; own, &counts, root));
    record!(all_gather_v(own; total, &counts));
    record!(reduce_scatter_v(total; own, &counts, op));
    let mut output = comm.allocate(own * ranks)?;
    let stats = comm.all_to_all_v(&values[..total], &mut output, &counts, &vec![own; ranks])?;
    records.push(("all_to_all_v", output.download()?, stats));
    Ok(records)
}

/// Numbers whose sum depends on the order.
pub(crate) fn float(bits: u32) -> f32 {
    (bits >> 8) as f32 / 1e4 * if bits & 64 == 0 { 1.0 } else { -1e-3 }
}

/// Checks the outputs, and returns the statistics of MPI and of threads.
pub(crate) fn compare<T: Element>(
    comm: &impl Communicator,
    case: (usize, ReduceOp),
    value: fn(u32) -> T,
) -> Result<Vec<(&'static str, CollectiveStats, CollectiveStats)>> {
    let mut on_threads =
        World::cpu(comm.world_size()).run(|comm| every_collective(&comm, case, value))?;
    let pairs =
        every_collective(comm, case, value)?.into_iter().zip(on_threads.swap_remove(comm.rank()));
    let check = |((name, here, stats), (_, there, expected)): (Record<T>, Record<T>)| {
        let same = bytemuck::cast_slice::<T, u8>(&here) == bytemuck::cast_slice::<T, u8>(&there);
        assert!(same, "{name} of {case:?} differs for {}", T::TYPE);
        (name, stats, expected)
    };
    Ok(pairs.map(check).collect())
}

#[test]
fn short_long_and_many_windowed_buffers_get_the_bits_and_traffic_of_threads() {
    in_jobs(&[2, 3], BOTH, || {
        for check in [true, false] {
            let world = MpiWorld::cpu().with_mismatch_check(check);
            let result = world.run(|comm| {
                for len in [0, 1, 513, 20_001, 140_001] {
                    for (name, stats, expected) in compare(&comm, (len, ReduceOp::Mean), float)? {
                        assert_eq!(stats, expected, "{name}");
                    }
                }
                Ok(())
            });
            result.unwrap();
        }
    });
}

#[test]
fn narrow_floats_and_bools_get_the_bits_of_threads() {
    in_job(5, || {
        run(|comm| {
            compare(&comm, (1500, ReduceOp::Sum), |bits| bf16::from_f32(float(bits)))?;
            compare(&comm, (1500, ReduceOp::Mean), |bits| f16::from_f32(float(bits)))?;
            compare(&comm, (70_000, ReduceOp::BitXor), |bits| bits & 256 == 0).map(drop)
        });
    });
}

#[test]
fn mpi_reduces_what_it_can_and_the_statistics_say_when() {
    fn native<T: Element>(
        comm: &impl Communicator,
        case: (usize, ReduceOp),
        value: fn(u32) -> T,
    ) -> bool {
        let calls = compare(comm, case, value).unwrap();
        let by_mpi =
            calls.iter().filter(|(_, stats, _)| stats.algorithm == CollectiveAlgorithm::Native);
        match by_mpi.count() {
            0 => false,
            reductions => reductions == 8 || panic!("MPI made {reductions} of the 8 reductions"),
        }
    }
    in_job(3, || {
        let result = MpiWorld::cpu().with_native_reduction(true).run(|world| {
            for comm in [world.split(world.rank() % 2, 9 - world.rank())?, world] {
                for &op in ReduceOp::ALL {
                    let (case, exact) = ((67, op), op != ReduceOp::Mean);
                    assert_eq!(native(&comm, case, |bits| bits as i32), exact);
                    assert_eq!(native(&comm, case, |bits| bits), exact);
                    assert_eq!(native(&comm, case, |bits| i64::from(bits) << 32), exact);
                    assert_eq!(native(&comm, case, |bits| u64::from(bits) << 32), exact);
                    assert!(!native(&comm, case, |bits| bits as i8));
                }
                // Small whole numbers, which any order sums and multiplies exactly.
                for op in [ReduceOp::Sum, ReduceOp::Product, ReduceOp::Mean, ReduceOp::Min] {
                    let offered = op != ReduceOp::Min;
                    assert_eq!(native(&comm, (67, op), |bits| (bits >> 26) as f32), offered);
                    assert_eq!(native(&comm, (67, op), |bits| f64::from(bits >> 26)), offered);
                    assert!(!native(&comm, (67, op), |bits| bf16::from_f32(float(bits))));
                }
                let mut huge = [2f32.powi(127); 67];
                comm.all_reduce(&mut huge, ReduceOp::Mean)?;
                assert_eq!(huge, [2f32.powi(127); 67], "a mean is finite though its sum is not");
                let mut long = vec![comm.rank() as u64; 600_000];
                comm.all_reduce(&mut long, ReduceOp::Sum)?;
                assert!(long == vec![(0..comm.world_size() as u64).sum::<u64>(); 600_000]);
            }
            Ok(())
        });
        result.unwrap();
    });
}

#[test]
#[ignore = "needs 4 GiB, and minutes on a busy machine"]
fn more_than_two_to_the_thirty_one_elements_arrive_whole() {
    const LEN: usize = (1 << 31) + 5;
    const MARKS: [usize; 4] = [0, (1 << 31) - 1, 1 << 31, LEN - 1];
    in_job(2, || {
        run(|comm| {
            let mut bytes = vec![0u8; LEN];
            let marks = |bytes: &[u8]| MARKS.map(|index| bytes[index]);
            if comm.rank() == 0 {
                MARKS.into_iter().zip(1..).for_each(|(index, mark)| bytes[index] = mark);
                comm.send(&bytes, 1, 0)?;
            } else {
                comm.recv(&mut bytes, 0, 0)?;
            }
            assert_eq!(marks(&bytes), [1, 2, 3, 4]);
            let stats = comm.all_reduce(&mut bytes, ReduceOp::Sum)?;
            assert_eq!((marks(&bytes), stats.transferred_bytes), ([2, 4, 6, 8], 2 * LEN));
            Ok(())
        });
    });
}

#[test]
fn a_non_blocking_call_advances_while_its_rank_makes_no_call() {
    in_jobs(&[2], BOTH, || {
        run(|comm| {
            let folder = tempfile::tempdir().unwrap();
            let path = comm.broadcast_vec(folder.path().to_str().unwrap().as_bytes(), 1)?;
            let signal = std::path::Path::new(str::from_utf8(&path).unwrap()).join("done");
            let input = Arc::new(vec![1u32; 1 << 20]);
            let request =
                comm.nonblocking().all_reduce_into(input, vec![0; 1 << 20], ReduceOp::Sum);
            // Rank 0 can finish only with the help of rank 1, which waits outside ruccl until it has.
            while comm.rank() == 1 && !signal.exists() {
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
            assert!(request.wait()?.0.1 == vec![2; 1 << 20]);
            if comm.rank() == 0 {
                std::fs::write(signal, "").unwrap();
            }
            Ok(())
        });
    });
}

#[test]
fn threads_of_one_rank_use_different_groups_at_once() {
    in_job(3, || {
        run(|comm| {
            let groups = [comm.split(0, 0)?, comm.split(0, 3 - comm.rank())?];
            std::thread::scope(|scope| {
                for (group, members) in
                    groups.iter().map(Communicator::fork).zip([[0, 1, 2], [2, 1, 0]])
                {
                    let own = comm.rank() as u32;
                    scope.spawn(move || {
                        for step in 0..200 {
                            let mut all = [0; 3];
                            group.all_gather(&[own + step], &mut all).unwrap();
                            assert_eq!(all, members.map(|rank| rank + step));
                        }
                    });
                }
            });
            Ok(())
        });
    });
}

/// Rank 1 reduces its loss and its accuracy in the other order.
fn reduce_in_two_orders(comm: &impl Communicator) -> Result<[f32; 2]> {
    let (mut loss, mut accuracy) = (10.0f32, 0.5f32);
    if comm.rank() == 1 {
        comm.all_reduce(&mut accuracy, ReduceOp::Sum)?;
        comm.all_reduce(&mut loss, ReduceOp::Sum)?;
    } else {
        comm.all_reduce(&mut loss, ReduceOp::Sum)?;
        comm.all_reduce(&mut accuracy, ReduceOp::Sum)?;
    }
    Ok([loss, accuracy])
}

#[test]
fn collectives_from_different_lines_fail_unless_they_are_meant_to_meet() {
    in_job(3, || {
        run(|comm| {
            let report = fails(reduce_in_two_orders(&comm), ErrorKind::Mismatch, &[1]);
            assert!(report.starts_with("ranks come from different lines"), "{report}");
            assert!(report.contains("with_label") && report.contains("rank 1"), "{report}");

            assert_eq!(reduce_in_two_orders(&comm.with_label("mixed"))?, mixed(comm.rank()));
            let mut value = [comm.rank()];
            if comm.rank() == 2 {
                comm.barrier()?;
                comm.broadcast(&mut value, 2)?;
            } else {
                comm.barrier()?;
                comm.broadcast(&mut [0usize], 2)?;
            }
            Ok(())
        });
        let relaxed = MpiWorld::cpu().with_relaxed_checks();
        let (sums, rank) = relaxed.run(|it| Ok((reduce_in_two_orders(&it)?, it.rank()))).unwrap();
        assert_eq!(sums, mixed(rank));
    });

    fn mixed(rank: usize) -> [f32; 2] {
        if rank == 1 { [11.0, 20.5] } else { [20.5, 11.0] }
    }
}
