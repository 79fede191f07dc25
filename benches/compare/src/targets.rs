//! Comparing the measurements with the targets.

use ruccl_inprocess::Collective::{self, AllGather, AllReduce, AllToAll, Broadcast, ReduceScatter};

use crate::cell::{Cell, size_name};
use crate::extras::{self, Probe, Variants};
use crate::grid::{MEMORY_BOUND, Row};
use crate::{Options, Result, three_digits};

const LARGE: usize = 64 << 10;

#[derive(Clone, Copy)]
enum Bound {
    AtLeast(f64),
    AtMost(f64),
}
use Bound::{AtLeast, AtMost};

/// A figure, and where it was measured if it is the worst of several.
type Figure = Option<(f64, String)>;

fn print_row(what: &str, bound: Bound, figure: Figure) {
    let Some((value, place)) = figure else { return };
    let (target, met) = match bound {
        AtLeast(least) => (format!("at least {least}"), value >= least),
        AtMost(most) => (format!("at most {most}"), value <= most),
    };
    println!(
        "| {what} | {target} | {}{place} | {} |",
        three_digits(value),
        if met { "met" } else { "**missed**" }
    );
}

fn plain(value: f64) -> Figure {
    Some((value, String::new()))
}

fn geometric_mean(values: impl Iterator<Item = f64>) -> Figure {
    let (count, sum) =
        values.fold((0.0, 0.0), |(count, sum), value| (count + 1.0, sum + value.ln()));
    plain((sum / count).exp()).filter(|_| count > 0.0)
}

fn worst_speed_up<'a>(rows: impl Iterator<Item = &'a Row>) -> Figure {
    let (value, cell) = rows
        .filter_map(|row| Some((row.speed_up()?, row.cell)))
        .min_by(|a, b| a.0.total_cmp(&b.0))?;
    Some((
        value,
        format!(" ({}, {} ranks, {})", cell.collective, cell.ranks, size_name(cell.bytes)),
    ))
}

/// Prints the table of targets, measuring those that are not cells of the grid.
pub(crate) fn print_table(rows: &[Row], options: &Options) -> Result<()> {
    println!("| What | Target | Measured | |\n|---|---|---|---|");
    against_open_mpi(rows);
    against_the_limit(rows);
    if options.grid_only {
        return Ok(());
    }

    let variants =
        options.ranks.iter().map(|&ranks| Ok((ranks, extras::variants(ranks, options.rounds)?)));
    let variants = variants.collect::<Result<Vec<_>>>()?;
    let worst = |ratio: fn(&Variants) -> f64| {
        let (ranks, variants) =
            variants.iter().max_by(|a, b| ratio(&a.1).total_cmp(&ratio(&b.1)))?;
        Some((ratio(variants), format!(" ({ranks} ranks)")))
    };
    print_row("ring all-reduce of 16 MiB, times direct, worst", AtMost(1.7), worst(|v| v.ring));
    print_row(
        "hierarchical all-reduce of 16 MiB, times direct, worst",
        AtMost(1.7),
        worst(|v| v.hierarchical),
    );
    print_row("bf16 all-reduce of 16 MiB, times f32, worst", AtMost(1.2), worst(|v| v.bf16));
    print_row("f16 all-reduce of 16 MiB, times f32, worst", AtMost(1.2), worst(|v| v.f16));

    let [quiet, busy] = extras::quiet_and_busy()?;
    print_row(
        "all-reduce of 8 B on 8 ranks, a busy process on each core, times quiet",
        AtMost(20.0),
        Some((
            busy / quiet,
            format!(" ({} against {} us)", three_digits(busy * 1e6), three_digits(quiet * 1e6)),
        )),
    );
    let [_, extra] = Probe::Memory.measure()?;
    print_row("all-reduce of 64 MiB on 8 ranks, MiB beyond the buffers", AtMost(1.0), plain(extra));
    let [seconds, mebibytes] = Probe::Scale.measure()?;
    print_row(
        "1,024 ranks start, all-reduce 100 times and finish, seconds",
        AtMost(1.5),
        plain(seconds),
    );
    print_row("the same, MiB", AtMost(64.0), plain(mebibytes));
    Ok(())
}

fn against_open_mpi(rows: &[Row]) {
    let large = |collectives: &'static [Collective], rewrite: bool| {
        move |cell: Cell| {
            collectives.contains(&cell.collective) && cell.bytes >= LARGE && cell.rewrite == rewrite
        }
    };
    let small =
        |cell: Cell| cell.bytes < LARGE && !cell.rewrite && cell.collective.root().is_none();
    let print_speed_ups = |what: &str, selects: &dyn Fn(Cell) -> bool, mean: f64, least: f64| {
        let rows = || rows.iter().filter(|row| selects(row.cell));
        print_row(
            &format!("{what}: speed-up over Open MPI"),
            AtLeast(mean),
            geometric_mean(rows().filter_map(Row::speed_up)),
        );
        print_row("the same, worst cell", AtLeast(least), worst_speed_up(rows()));
    };
    print_speed_ups(
        "all-reduce and reduce-scatter, 64 KiB and up",
        &large(&[AllReduce, ReduceScatter], false),
        5.0,
        2.5,
    );
    print_speed_ups(
        "all-reduce, 64 KiB and up, inputs rewritten",
        &large(&[AllReduce], true),
        3.2,
        1.8,
    );
    print_speed_ups(
        "all-gather and broadcast, 64 KiB and up",
        &large(&[AllGather, Broadcast { root: 0 }], false),
        2.5,
        1.3,
    );
    print_speed_ups("all-to-all, 64 KiB and up", &large(&[AllToAll], false), 1.9, 1.2);
    print_speed_ups(
        "all-reduce, all-gather, reduce-scatter, all-to-all, 8 B and 1 KiB",
        &small,
        1.6,
        0.8,
    );
    let pairs = rows.iter().filter(|row| small(row.cell) && row.cell.ranks == 2);
    print_row("the same, worst cell of 2 ranks", AtLeast(1.1), worst_speed_up(pairs));

    let tiny = find(rows, Cell::new(AllReduce, 8, 8))
        .and_then(|row| plain(row.open_mpi? / row.one_caller?));
    print_row(
        "one caller, all-reduce of 8 B on 8 ranks: speed-up over Open MPI",
        AtLeast(75.0),
        tiny,
    );
}

fn against_the_limit(rows: &[Row]) {
    let one_caller = |row: &Row| Some(row.one_caller? / row.limit?);
    let threads = rows.iter().filter_map(|row| Some(row.threads / row.limit?));
    print_row(
        "every operation, 16 MiB and up, `World`: times the limit",
        AtMost(1.15),
        geometric_mean(threads),
    );
    print_row(
        "the same, one caller",
        AtMost(1.15),
        geometric_mean(rows.iter().filter_map(one_caller)),
    );
    let cell =
        find(rows, Cell::new(AllReduce, 4, MEMORY_BOUND)).and_then(one_caller).and_then(plain);
    print_row("one caller, all-reduce of 16 MiB on 4 ranks: times the limit", AtMost(1.5), cell);
}

fn find(rows: &[Row], cell: Cell) -> Option<&Row> {
    rows.iter().find(|row| row.cell == cell)
}
