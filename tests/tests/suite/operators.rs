//! Programs' own operators, and exclusive scans. The conformance suite has their values on devices.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use bytemuck::{Pod, Zeroable};
use float8::{F8E4M3, F8E5M2};
use ndarray::Array2;
use num_complex::Complex64;
use ruccl_inprocess::ReduceOp::{BitAnd, BitOr, Max, Mean, Min, Product, Sum};
use ruccl_inprocess::{Communicator, ErrorKind, Plain, Result, World, bf16, f16};

use crate::elements::assert_reports;

#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Best {
    score: f32,
    index: u32,
}
impl Plain for Best {}

/// Neither commutes nor associates, and its result shows the order of the fold.
fn append(digits: u32, digit: u32) -> u32 {
    10 * digits + digit
}

#[test]
fn the_best_score_comes_with_its_first_owner() -> Result<()> {
    let found = World::cpu(3).run(|comm| {
        let mut best = [Best { score: [0.5, 7.0, 7.0][comm.rank()], index: comm.rank() as u32 }];
        comm.all_reduce_with(&mut best, |a, b| if b.score > a.score { b } else { a })?;
        Ok(best[0])
    })?;
    assert_eq!(found, [Best { score: 7.0, index: 1 }; 3]);
    Ok(())
}

#[test]
fn every_form_folds_in_rank_order() -> Result<()> {
    World::cpu(3).run(|comm| {
        let rank = comm.rank();
        let input = [1, 4, 7].map(|digit| digit + rank as u32);
        let [mut all, mut inclusive, mut exclusive] = [input; 3];
        let (mut on_root, mut share) = ([0; 3], [0]);
        comm.all_reduce_with(&mut all, append)?;
        comm.reduce_with(&input, &mut on_root, append, 1)?;
        comm.reduce_scatter_with(&input, &mut share, append)?;
        comm.scan_with(&mut inclusive, append)?;
        comm.exclusive_scan_with(&mut exclusive, 99, append)?;

        let prefixes = [[99; 3], [1, 4, 7], [12, 45, 78], [123, 456, 789]];
        assert_eq!((all, share), (prefixes[3], [prefixes[3][rank]]));
        assert_eq!(on_root, if rank == 1 { all } else { [0; 3] });
        assert_eq!([exclusive, inclusive], prefixes[rank..][..2]);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn ranks_share_the_folding_and_the_traffic_is_that_of_a_ring() -> Result<()> {
    World::cpu(4).run(|comm| {
        let (thread, mut folds) = (std::thread::current().id(), 0);
        let stats = comm.all_reduce_with(&mut [1u32; 100], |a, b| {
            assert_eq!(std::thread::current().id(), thread);
            folds += 1;
            a + b
        })?;
        assert_eq!((folds, stats.steps, stats.transferred_bytes), (3 * 25, 2, 2 * 3 * 400));
        Ok(())
    })?;
    Ok(())
}

#[test]
fn rank_0_of_an_exclusive_scan_gets_the_identity() -> Result<()> {
    World::cpu(2).run(|comm| {
        macro_rules! check {
            ($op:expr, $value:expr, $identity:expr) => {
                let mut value = $value;
                comm.exclusive_scan(&mut value, $op)?;
                assert_eq!(value, [$identity, $value][comm.rank()]);
            };
        }
        check!(Sum, 5usize, 0);
        check!(Max, 5isize, isize::MIN);
        check!(Min, 5u16, u16::MAX);
        check!(BitAnd, 5i32, -1);
        check!(BitAnd, false, true);
        check!(BitOr, true, false);
        check!(Max, 5f32, f32::NEG_INFINITY);
        check!(Min, f16::ONE, f16::INFINITY);
        check!(Product, bf16::PI, bf16::ONE);
        check!(Product, Complex64::I, Complex64::ONE);
        check!(Max, F8E4M3::from_f32(2.0), F8E4M3::from_f32(-448.0));
        check!(Product, F8E5M2::from_f32(2.0), F8E5M2::from_f32(1.0));
        assert_reports(
            comm.exclusive_scan(&mut 1f32, Mean),
            ErrorKind::UnsupportedOperator,
            &["rank 0"],
        );
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_call_that_differs_changes_nothing_and_says_how() -> Result<()> {
    World::cpu(2).run(|comm| {
        let (rank, mut buffer) = (comm.rank(), [7u32; 6]);
        let mismatch = |result, parts| assert_reports(result, ErrorKind::Mismatch, parts);
        mismatch(
            comm.all_reduce_with(&mut buffer[rank..], append),
            &[
                "the length",
                "all_reduce_with(6 x u32) at ",
                "all_reduce_with(5 x u32) at ",
                file!(),
            ],
        );
        mismatch(
            comm.exclusive_scan(&mut buffer, [Sum, Max][rank]),
            &["the operator", "exclusive_scan(6 x u32, sum)", "exclusive_scan(6 x u32, max)"],
        );
        mismatch(comm.reduce_with(&[1; 6], &mut buffer, append, rank), &["the root"]);
        mismatch(comm.with_label(rank).scan_with(&mut buffer, append), &["the label"]);
        let mut matrix = Array2::zeros([(2, 3), (3, 2)][rank]);
        mismatch(comm.all_reduce_with(&mut matrix, append), &["the shape"]);

        let either = |call: &dyn Fn(&mut [u32; 6]) -> _, buffer: &mut [u32; 6]| match rank {
            0 => comm.scan_with(buffer, append),
            _ => call(buffer),
        };
        mismatch(either(&|it| comm.all_reduce_with(it, append), &mut buffer), &["the operation"]);
        mismatch(
            either(&|it| comm.all_to_all_v(&[1; 6], it, &[3; 2], &[3; 2]), &mut buffer),
            &["the operation"],
        );

        let refused = comm.reduce_scatter_with(&[1; 6], &mut buffer[..3 + rank], append);
        assert_reports(refused, ErrorKind::InvalidLength, &["rank 1, reduce_scatter_with(u32)"]);
        assert_eq!(buffer, [7; 6]);
        comm.all_reduce_with(&mut buffer, append)?;
        assert_eq!(buffer, [77; 6]);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_panic_in_an_operator_unwinds_its_rank_and_changes_no_buffer() -> Result<()> {
    let results = World::cpu(3).run_each(|comm| {
        let mut buffer = [1u32; 3];
        let sum = |a, b| if comm.rank() == 1 { resume_unwind(Box::new("no sum")) } else { a + b };
        match catch_unwind(AssertUnwindSafe(|| comm.all_reduce_with(&mut buffer, sum))) {
            Ok(result) => assert_reports(result, ErrorKind::RankLost, &["rank 1"]),
            Err(panic) => assert_eq!((comm.rank(), panic.downcast_ref()), (1, Some(&"no sum"))),
        }
        assert_eq!(buffer, [1; 3]);
        Ok(())
    })?;
    results.into_iter().collect()
}
