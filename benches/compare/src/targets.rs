//! Comparing the cells with the targets.

use ruccl_inprocess::Collective::{AllGather, AllReduce, AllToAll, Broadcast, ReduceScatter};

use crate::cell::Work::{AllToAllV, Blocking, Halo, Nonblocking, PingPong, Rewritten, Subgroups};
use crate::cell::{Cell, Work};
use crate::data::Row;
use crate::grid::{LARGE_BYTES, MEMORY_BOUND};
use crate::peers::Peer;
use crate::three_digits;

const SMALL: (&str, fn(usize) -> bool) = ("to 1 KiB", |bytes| bytes <= 1 << 10);
const LARGE: (&str, fn(usize) -> bool) = ("from 64 KiB", |bytes| bytes >= LARGE_BYTES);

/// Cells that are judged together: their name, their work, their sizes, and the least speed-ups of
/// their geometric mean and of each.
type Class = (&'static str, &'static [Work], (&'static str, fn(usize) -> bool), Option<[f64; 2]>);

const BROADCAST: Work = Blocking(Broadcast { root: 0 });
const REDUCTIONS: &[Work] = &[Blocking(AllReduce), Blocking(ReduceScatter)];
const COPIES: &[Work] = &[Blocking(AllGather), BROADCAST, Blocking(AllToAll)];
const UNROOTED: &[Work] = &[REDUCTIONS[0], REDUCTIONS[1], Blocking(AllGather), Blocking(AllToAll)];

const CLASSES: [Class; 11] = [
    ("all-reduce and reduce-scatter", REDUCTIONS, LARGE, Some([5.0, 2.0])),
    ("all-gather, broadcast and all-to-all", COPIES, LARGE, Some([3.0, 1.3])),
    ("those collectives but broadcast", UNROOTED, SMALL, Some([1.8, 0.9])),
    (
        "non-blocking all-reduce and `all_to_all_v`",
        &[Nonblocking, AllToAllV],
        SMALL,
        Some([1.4, 0.8]),
    ),
    ("ping-pong and halo", &[PingPong, Halo], SMALL, Some([1.0, 0.5])),
    ("ping-pong and halo", &[PingPong, Halo], LARGE, Some([2.0, 1.0])),
    ("non-blocking all-reduce and `all_to_all_v`", &[Nonblocking, AllToAllV], LARGE, None),
    ("all-reduce in two subgroups", &[Subgroups], SMALL, None),
    ("all-reduce in two subgroups", &[Subgroups], LARGE, None),
    ("all-reduce of rewritten inputs", &[Rewritten], LARGE, None),
    ("broadcast", &[BROADCAST], SMALL, None),
];

pub(crate) fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "**missed**" }
}

/// Prints a row of the table of figures that must stay low. `place` says where it was measured.
pub(crate) fn print_at_most(what: &str, most: f64, value: f64, place: &str) {
    println!("| {what} | {most} | {}{place} | {} |", three_digits(value), verdict(value <= most));
}

fn geometric_mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (count, sum) =
        values.fold((0.0, 0.0), |(count, sum), value| (count + 1.0, sum + value.ln()));
    (count > 0.0).then(|| (sum / count).exp())
}

/// Prints the speed-ups over the best peer, the cells that miss, and the part that each peer played.
pub(crate) fn print_speed_ups(rows: &[Row]) {
    println!(
        "| Calls | Times as fast | The limit | Worst cell | Targets | |\n|---|--:|--:|---|--:|---|"
    );
    let mut misses = Vec::new();
    for (name, works, (sizes, has_size), targets) in CLASSES {
        let rows =
            rows.iter().filter(|it| works.contains(&it.cell.work) && has_size(it.cell.bytes));
        let limit =
            geometric_mean(rows.clone().filter_map(|row| Some(row.best_peer()?.1 / row.limit?)));
        let limit = limit.map(|it| format!("{it:.2}")).unwrap_or_default();
        let mut cells = Vec::from_iter(rows.filter_map(|row| Some((row.speed_up()?, row.cell))));
        cells.sort_by(|a, b| a.0.total_cmp(&b.0));
        let Some(mean) = geometric_mean(cells.iter().map(|it| it.0)) else { continue };
        let describe = |&(ratio, cell): &(f64, Cell)| format!("{ratio:.2} ({cell})");
        let judged = targets.map_or(" |".to_owned(), |[least_mean, least]| {
            misses.extend(cells.iter().filter(|it| it.0 < least).map(describe));
            format!(
                "{least_mean}, {least} | {}",
                verdict(mean >= least_mean && cells[0].0 >= least)
            )
        });
        println!("| {name}, {sizes} | {mean:.2} | {limit} | {} | {judged} |", describe(&cells[0]));
    }
    let misses = if misses.is_empty() { "none".to_owned() } else { misses.join("; ") };
    println!("\nCells under their target: {misses}.");

    let part_of = |peer: Peer| {
        let wins = rows.iter().filter(|row| row.best_peer().is_some_and(|it| it.0 == peer));
        match rows.iter().any(|row| row.peers[peer as usize].is_some()) {
            true => format!("{} {}", peer.name(), wins.count()),
            false => format!("{} **is missing**", peer.name()),
        }
    };
    println!("Cells in which each peer is the best: {}.\n", Peer::ALL.map(part_of).join(", "));
}

pub(crate) fn print_limits(rows: &[Row]) {
    let rows = Vec::from_iter(rows.iter().filter(|row| row.cell.bytes >= MEMORY_BOUND));
    let rows = || rows.iter().copied();
    let one_caller = |row: &Row| Some(row.one_caller? / row.limit?);
    let world = geometric_mean(rows().filter_map(|row| Some(row.world / row.limit?)));
    let cell = rows().find(|row| row.cell == Cell::all_reduce(4, MEMORY_BOUND));
    let figures = [
        ("every collective from 16 MiB, `World`, times the limit", 1.15, world),
        ("the same, one caller", 1.15, geometric_mean(rows().filter_map(one_caller))),
        ("the same, all-reduce of 16 MiB on 4 ranks", 1.5, cell.and_then(one_caller)),
    ];
    for (what, most, value) in figures {
        value.inspect(|&value| print_at_most(what, most, value, ""));
    }
}
