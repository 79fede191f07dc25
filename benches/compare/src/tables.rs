//! Summing the cells up in tables.

use ruccl_inprocess::Collective::{AllGather, AllReduce, AllToAll, Broadcast, ReduceScatter};

use crate::cell::Work::{AllToAllV, Blocking, Halo, Nonblocking, PingPong, Rewritten, Subgroups};
use crate::cell::{Cell, Work};
use crate::data::Row;
use crate::grid::{LARGE_BYTES, MEMORY_BOUND};
use crate::peers::Peer;
use crate::three_digits;

const SMALL: (&str, fn(usize) -> bool) = ("to 1 KiB", |bytes| bytes <= 1 << 10);
const LARGE: (&str, fn(usize) -> bool) = ("from 64 KiB", |bytes| bytes >= LARGE_BYTES);

/// Cells that share a row: their name, their work and their sizes.
type Class = (&'static str, &'static [Work], (&'static str, fn(usize) -> bool));

const BROADCAST: Work = Blocking(Broadcast { root: 0 });
const REDUCTIONS: &[Work] = &[Blocking(AllReduce), Blocking(ReduceScatter)];
const COPIES: &[Work] = &[Blocking(AllGather), BROADCAST, Blocking(AllToAll)];
const UNROOTED: &[Work] = &[REDUCTIONS[0], REDUCTIONS[1], Blocking(AllGather), Blocking(AllToAll)];

const CLASSES: [Class; 11] = [
    ("all-reduce and reduce-scatter", REDUCTIONS, LARGE),
    ("all-gather, broadcast and all-to-all", COPIES, LARGE),
    ("those collectives but broadcast", UNROOTED, SMALL),
    ("non-blocking all-reduce and `all_to_all_v`", &[Nonblocking, AllToAllV], SMALL),
    ("ping-pong and halo", &[PingPong, Halo], SMALL),
    ("ping-pong and halo", &[PingPong, Halo], LARGE),
    ("non-blocking all-reduce and `all_to_all_v`", &[Nonblocking, AllToAllV], LARGE),
    ("all-reduce in two subgroups", &[Subgroups], SMALL),
    ("all-reduce in two subgroups", &[Subgroups], LARGE),
    ("all-reduce of rewritten inputs", &[Rewritten], LARGE),
    ("broadcast", &[BROADCAST], SMALL),
];

/// Prints a row of the table of single figures. `place` says where it was measured.
pub(crate) fn print_figure(what: &str, value: f64, place: &str) {
    println!("| {what} | {}{place} |", three_digits(value));
}

fn geometric_mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (count, sum) =
        values.fold((0.0, 0.0), |(count, sum), value| (count + 1.0, sum + value.ln()));
    (count > 0.0).then(|| (sum / count).exp())
}

/// Prints the speed-ups over the best peer, and the part that each peer played.
pub(crate) fn print_speed_ups(rows: &[Row]) {
    println!("| Calls | Times as fast | The limit | Worst cell |\n|---|--:|--:|---|");
    for (name, works, (sizes, has_size)) in CLASSES {
        let rows =
            rows.iter().filter(|it| works.contains(&it.cell.work) && has_size(it.cell.bytes));
        let limit =
            geometric_mean(rows.clone().filter_map(|row| Some(row.best_peer()?.1 / row.limit?)));
        let limit = limit.map(|it| format!("{it:.2}")).unwrap_or_default();
        let mut cells = Vec::from_iter(rows.filter_map(|row| Some((row.speed_up()?, row.cell))));
        cells.sort_by(|a, b| a.0.total_cmp(&b.0));
        let Some(mean) = geometric_mean(cells.iter().map(|it| it.0)) else { continue };
        let (worst, cell) = cells[0];
        println!("| {name}, {sizes} | {mean:.2} | {limit} | {worst:.2} ({cell}) |");
    }

    let part_of = |peer: Peer| {
        let wins = rows.iter().filter(|row| row.best_peer().is_some_and(|it| it.0 == peer));
        match rows.iter().any(|row| row.peers[peer as usize].is_some()) {
            true => format!("{} {}", peer.name(), wins.count()),
            false => format!("{} **is missing**", peer.name()),
        }
    };
    println!("\nCells in which each peer is the best: {}.\n", Peer::ALL.map(part_of).join(", "));
}

pub(crate) fn print_limits(rows: &[Row]) {
    let rows = Vec::from_iter(rows.iter().filter(|row| row.cell.bytes >= MEMORY_BOUND));
    let rows = || rows.iter().copied();
    let one_caller = |row: &Row| Some(row.one_caller? / row.limit?);
    let world = geometric_mean(rows().filter_map(|row| Some(row.world / row.limit?)));
    let cell = rows().find(|row| row.cell == Cell::all_reduce(4, MEMORY_BOUND));
    let figures = [
        ("every collective from 16 MiB, `World`, times the limit", world),
        ("the same, one caller", geometric_mean(rows().filter_map(one_caller))),
        ("the same, all-reduce of 16 MiB on 4 ranks", cell.and_then(one_caller)),
    ];
    for (what, value) in figures {
        value.inspect(|&value| print_figure(what, value, ""));
    }
}
