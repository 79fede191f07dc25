//! Comparing what a program observes with what it observes on one rank.

use ndarray::{Array2, s};
use ruccl_inprocess::Placement::{Partial, Replicated, Shard};
use ruccl_inprocess::testing::{Comparison, same_as_one_rank};
use ruccl_inprocess::{
    Buffer, Comm, Communicator, CpuDevice, Error, ErrorKind, Grid, Loan, ReduceOp, Result, World,
    bf16,
};

/// This rank's uneven part of `0..len`.
fn share(comm: &impl Communicator, len: usize) -> std::ops::Range<usize> {
    let start = |rank: usize| len * rank * rank / comm.world_size().pow(2);
    start(comm.rank())..start(comm.rank() + 1)
}

/// Checks that `program` fails on 4 ranks with a report that has `parts` in order, and returns the error.
#[track_caller]
fn assert_reports(program: impl Fn(Comm) -> Result<()> + Sync, parts: &[&str]) -> Error {
    let error = same_as_one_rank([World::cpu(4)], program).unwrap_err();
    let report = error.to_string();
    parts.iter().fold(&report[..], |rest, part| {
        rest.split_once(part).unwrap_or_else(|| panic!("no {part:?} in its place in:\n{report}")).1
    });
    error
}

#[test]
fn each_placement_gives_the_whole_value() -> Result<()> {
    let table = Array2::from_shape_fn((3, 7), |(row, column)| (10 * row + column) as f32);
    let agreement = same_as_one_rank([1, 2, 3, 5].map(World::cpu), |comm| {
        let own = share(&comm, 7);
        comm.observe("columns", &table.slice(s![.., own.clone()]), Shard(1))?;
        comm.observe("count", &own.len(), Partial)?;
        comm.observe("odd", &[f64::NAN, f64::INFINITY, 1e300, 0.0], Replicated)?;
        comm.observe("wrapped", &own.clone().fold(0i8, |sum, _| sum.wrapping_add(100)), Partial)?;
        comm.observe("nothing", &[0u8; 0], Shard(0))
    })?;
    assert_eq!((agreement.values, agreement.largest_error), (20, 0.0));
    Ok(())
}

#[test]
fn a_grid_takes_a_placement_for_each_axis() {
    let table = Array2::from_shape_fn((4, 6), |(row, column)| (10 * row + column) as i32);
    let on_grid = |placements| {
        same_as_one_rank([World::cpu(16)], |comm| {
            let size = comm.world_size().min(2);
            let grid =
                Grid::new(&comm, &["terms", "rows", "copies", "columns"].map(|axis| (axis, size)))?;
            let (terms, rows, columns) =
                (grid.axis("terms")?, grid.axis("rows")?, grid.axis("columns")?);
            let block = table.slice(s![share(rows, 4), share(columns, 6)]).to_owned();
            // The factors add up to 1.
            grid.observe("table", &(block * [[1, 0], [3, -2]][size - 1][terms.rank()]), placements)
        })
    };
    on_grid(&[Partial, Shard(0), Replicated, Shard(1)][..]).unwrap();
    let report = |placements| on_grid(placements).unwrap_err().to_string();
    assert!(report(&[Replicated, Shard(0), Replicated, Shard(1)]).contains("replicas disagree"));
    assert!(
        report(&[Partial, Shard(1), Replicated, Shard(0)])
            .contains("cannot be joined along dimension 0")
    );
    assert!(report(&[Partial]).contains("the grid has 4 axes"));
}

#[test]
fn outside_a_comparison_no_buffer_is_read() -> Result<()> {
    struct Unreadable;
    impl Buffer<CpuDevice> for Unreadable {
        type Element = u8;

        fn lend<'a>(&'a self, _: &'a CpuDevice) -> Result<Loan<'a, u8>> {
            Err(Error::other("it was read"))
        }
    }
    let program = |comm: Comm| comm.observe("secret", &Unreadable, Replicated);
    World::cpu(2).with_strict_checks().with_seed(1).run(program)?;
    assert_reports(program, &["on one rank", "cannot observe \"secret\"", "it was read"]);
    Ok(())
}

#[test]
fn the_first_difference_is_reported_with_its_factor_and_the_calls_before_it() {
    let line = line!() + 6;
    let program = |comm: Comm| {
        let pair = comm.split(comm.rank() / 2, 0)?.with_name("pair");
        for op in [ReduceOp::Mean, ReduceOp::Sum, ReduceOp::Product] {
            let mut gradient = [0.5f32, -3.0];
            pair.all_reduce(&mut gradient, op)?;
            pair.observe("gradient", &gradient, Replicated)?;
        }
        Ok(())
    };
    let parts = [
        "\"gradient\" differs from one rank's on 4 ranks, at its observation 2",
        &format!("one_rank.rs:{line}"),
        "most at [1]; one rank: -3.0    4 ranks: -6.0",
        "2.0 times as much: the size of the group \"pair\"",
        "the relative error is 1.0e0",
        "all_reduce(2 x f32, sum)",
    ];
    let error = assert_reports(program, &parts);
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Mismatch, &[0, 1][..]));
}

#[test]
fn a_report_says_what_it_can_tell() {
    let shard = |comm: &Comm, rank: usize| {
        let len = 8 / comm.world_size();
        Vec::from_iter((rank * len..(rank + 1) * len).map(|index| index as f32))
    };
    let reversed = |comm: Comm| {
        comm.observe("x", &shard(&comm, comm.world_size() - 1 - comm.rank()), Shard(0))
    };
    assert_reports(reversed, &["belong in the order of ranks [3, 2, 1, 0]"]);

    let spoiled = |comm: Comm| {
        let mut own = shard(&comm, comm.rank());
        if comm.rank() == 2 {
            own.fill(f32::NAN);
        }
        comm.observe("x", &own, Shard(0))
    };
    let error =
        assert_reports(spoiled, &["first at [4]; one rank: 4.0    4 ranks: NaN", "held by rank 2"]);
    assert_eq!(error.ranks(), [2]);

    let drifted = |comm: Comm| comm.observe("x", &[1, 7 + comm.rank() / 3], Replicated);
    assert_reports(drifted, &["replicas disagree, most at [1]", "ranks 0-2: 7", "rank 3: 8"]);
    let local =
        |comm: Comm| comm.observe("x", &(8.0 / comm.world_size() as f64).sqrt(), Replicated);
    assert_reports(local, &["one over the square root of the world's size"]);
    assert_reports(
        |comm| comm.observe("x", &[1u8; 2], Shard(0)),
        &["[2] x u8    4 ranks: [8] x u8"],
    );
    let large = |comm: Comm| comm.observe("x", &(u64::MAX - comm.world_size() as u64), Replicated);
    assert_reports(large, &["18446744073709551614    4 ranks: 18446744073709551611"]);
    let placed =
        |comm: Comm| comm.observe("x", &0, if comm.rank() == 1 { Partial } else { Replicated });
    assert_reports(placed, &["places it as"]);
}

#[test]
fn every_group_that_observes_a_name_must_agree() {
    let program =
        |comm: Comm| comm.split(comm.rank() / 2, 0)?.observe("x", &(comm.rank() / 2), Replicated);
    assert_eq!(assert_reports(program, &["one rank: 0    4 ranks: 1"]).ranks(), [2, 3]);
}

#[test]
fn an_observation_that_is_missing_or_extra_is_an_error() {
    let times = |count: fn(&Comm) -> usize| {
        move |comm: Comm| {
            comm.observe("always", &1, Replicated)?;
            (0..count(&comm)).try_for_each(|_| comm.observe("x", &1, Replicated))
        }
    };
    assert_reports(times(|comm| 1 / comm.world_size()), &["only the run on one rank observes it"]);
    assert_reports(times(|comm| comm.world_size() - 1), &["one rank observes it 0 times"]);
    assert_reports(times(|comm| 1 + 1 / comm.world_size()), &["observation 2", "ranks 0-3 only 1"]);
    assert_reports(
        times(|comm| usize::from(comm.rank() == 0)),
        &["ranks 1-3 of its group did not"],
    );
    // On several ranks this would never end.
    assert_reports(
        times(|comm| if comm.world_size() > 1 { usize::MAX } else { 2 }),
        &["2 times", "more often"],
    );
    assert_reports(|_| Ok(()), &["observes nothing"]);
    assert_reports(|comm| comm.observe("x", &f32::NAN, Replicated), &["all NaN, on one rank too"]);
    assert!(same_as_one_rank([], times(|_| 1)).is_err());
}

#[test]
fn a_difference_comes_before_the_failure_that_follows_it() {
    let program = |is_right: bool| {
        move |comm: Comm| {
            comm.observe("x", &if is_right { 1 } else { comm.world_size() }, Replicated)?;
            comm.barrier()?;
            if comm.rank() == 3 { Err(Error::other("it diverged")) } else { Ok(()) }
        }
    };
    assert_reports(program(false), &["\"x\" differs", "the run then failed", "it diverged"]);
    assert_reports(program(true), &["on 4 ranks", "rank 3 failed: it diverged"]);
}

#[test]
fn the_tolerance_follows_the_type_or_the_name() {
    let off_by = |comm: &Comm, error: f32| if comm.world_size() > 1 { 1.0 + error } else { 1.0 };
    let passes = |comparison: Comparison, error| {
        let program = |comm: Comm| comm.observe("up.gradient", &off_by(&comm, error), Replicated);
        comparison.run([World::cpu(2)], program).is_ok()
    };
    assert_eq!([3e-4, 4e-4].map(|error| passes(Comparison::new(), error)), [true, false]);
    let names = ["up.gradient", "*.gradient", "u*.*d*", "up", "*.*.*"];
    let loose = names.map(|name| passes(Comparison::new().with_tolerance(name, 0.1), 0.05));
    assert_eq!(loose, [true, true, true, false, false]);
    assert!(!passes(Comparison::new().with_tolerance("misspelt", 1e-9), 0.0));
    // Nothing is left to compare, and no tolerance is negative.
    assert_eq!(
        [f64::INFINITY, -1.0].map(|it| passes(Comparison::new().with_tolerance("*", it), 0.0)),
        [false; 2]
    );
    let coarse = |comm: Comm| comm.observe("x", &bf16::from_f32(off_by(&comm, 0.05)), Replicated);
    same_as_one_rank([World::cpu(2)], coarse).unwrap();
}

#[test]
fn rounding_is_judged_against_the_values_that_are_observed_with_it() {
    let program = |noise: f32| {
        move |comm: Comm| {
            let zero = noise * comm.world_size() as f32;
            comm.observe_together([("weight", &1.0, Replicated), ("bias", &zero, Replicated)])
        }
    };
    same_as_one_rank([World::cpu(4)], program(1e-7)).unwrap();
    assert_reports(program(1e-5), &["\"bias\" differs"]);
}

#[test]
fn memory_is_that_of_one_rank_and_has_a_limit() {
    let program = |comm: Comm| {
        // An error that the program ignores still fails the comparison.
        let _ = comm.observe("same", &[1f32; 1000], Replicated);
        comm.barrier()?;
        let _ = comm.observe("sum", &[1.0 / comm.world_size() as f32; 1000], Partial);
        comm.barrier().map(drop)
    };
    let within = |bytes| Comparison::new().with_memory_limit(bytes).run([World::cpu(32)], program);
    within(25_000).unwrap();
    for limit in [10_000, 20_000] {
        assert_eq!(within(limit).unwrap_err().kind(), ErrorKind::TooLarge);
    }
}

#[test]
fn a_huge_element_hides_no_error_in_the_others() {
    let compare = |values: fn(f32) -> [f32; 4]| {
        let program =
            |comm: Comm| comm.observe("scores", &values(comm.world_size() as f32), Replicated);
        same_as_one_rank([World::cpu(2)], program).map_err(|error| error.to_string())
    };
    let report = compare(|ranks| [-1e9, -1e9, -1e9, 0.25 * ranks]).unwrap_err();
    assert!(report.contains("first at [3]; one rank: 0.25    2 ranks: 0.5"), "{report}");
    compare(|ranks| [-1e9, -1e9, -1e9, 0.25 + 1e-6 * ranks]).unwrap();
    // Where large elements are rounded differently, one that cancels is all rounding.
    compare(|ranks| [1e6 + ranks, 2e6 + ranks, 3e6 + ranks, 0.25 * ranks]).unwrap();

    let replicas = |comm: Comm| comm.observe("scores", &[-1e9, comm.rank() as f32], Replicated);
    let report = same_as_one_rank([World::cpu(2)], replicas).unwrap_err().to_string();
    assert!(report.contains("replicas disagree"), "{report}");
}

#[test]
fn a_report_shows_the_calls_of_the_rank_that_differs_and_why_the_run_stopped() {
    let program = |comm: Comm| {
        comm.barrier()?;
        let own = Vec::from_iter(share(&comm, 16).map(|it| it + usize::from(comm.rank() == 2)));
        for _ in 0..comm.world_size() {
            comm.observe("x", &own, Shard(0))?;
            comm.barrier()?;
        }
        Ok(())
    };
    assert_reports(
        program,
        &["last calls of rank 2", "it observed \"x\" more often than one rank"],
    );
}
