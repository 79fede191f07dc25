//! What strict checks, a label and other element types add to a small call on two ranks.

use std::time::Instant;

use ruccl_inprocess::{Comm, Communicator, Element, Plain, ReduceOp::Sum, World};

use crate::timing::{Contender, time_interleaved, warm_up_calls};
use crate::{Options, Result, three_digits};

/// The elements in a call.
const LEN: usize = 6;

#[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Point([f32; 2]);

impl Plain for Point {}

type Call<T> = fn(&Comm, &mut [T; LEN]) -> ruccl_inprocess::Result<()>;

fn all_reduce<T: Element>(comm: &Comm, values: &mut [T; LEN]) -> ruccl_inprocess::Result<()> {
    comm.all_reduce(values, Sum).map(drop)
}

/// A struct has no built-in operator.
fn all_reduce_points(comm: &Comm, points: &mut [Point; LEN]) -> ruccl_inprocess::Result<()> {
    comm.all_reduce_with(points, |a, b| if b.0 > a.0 { b } else { a }).map(drop)
}

fn all_gather<T: Element>(comm: &Comm, values: &mut [T; LEN]) -> ruccl_inprocess::Result<()> {
    comm.all_gather_in_place(values).map(drop)
}

fn ping_pong<T: Element>(comm: &Comm, values: &mut [T; LEN]) -> ruccl_inprocess::Result<()> {
    match comm.rank() {
        0 => comm.send(values, 1, 0).and_then(|_| comm.recv(values, 1, 0)),
        _ => comm.recv(values, 0, 0).and_then(|_| comm.send(values, 0, 0)),
    }
    .map(drop)
}

fn contender<T: Element>(
    world: World,
    label: Option<&'static str>,
    call: Call<T>,
) -> Contender<'static> {
    Box::new(move |calls| {
        let times = world.run(|comm| {
            let (comm, mut values) =
                (label.map_or(comm.clone(), |it| comm.with_label(it)), [T::default(); LEN]);
            (0..warm_up_calls(calls)).try_for_each(|_| call(&comm, &mut values))?;
            let start = Instant::now();
            (0..calls).try_for_each(|_| call(&comm, &mut values)).map(|()| start.elapsed())
        })?;
        Ok(times.into_iter().max().unwrap_or_default())
    })
}

/// The name of a call, and that call on each type.
type Row = (&'static str, Call<u64>, Call<usize>, Call<Point>);

/// Prints the time of each call on `u64`, and that of each variant over it.
pub(crate) fn print_table(options: &Options) -> Result<()> {
    println!(
        "| Call | Plain, us | Strict checks | A label | `usize` | A struct |\n|---|--:|--:|--:|--:|--:|"
    );
    let rows: [Row; 3] = [
        ("all-reduce", all_reduce, all_reduce, all_reduce_points),
        ("all-gather", all_gather, all_gather, all_gather),
        ("ping-pong", ping_pong, ping_pong, ping_pong),
    ];
    for (name, on_u64, on_usize, on_structs) in rows {
        let world = || World::cpu(2);
        let contenders = [
            contender(world(), None, on_u64),
            contender(world().with_strict_checks(), None, on_u64),
            contender(world(), Some("gradients"), on_u64),
            contender(world(), None, on_usize),
            contender(world(), None, on_structs),
        ];
        let [plain, others @ ..] =
            time_interleaved(contenders.map(|it| vec![it]), 5 * options.rounds)?;
        let ratios = others.map(|times| format!("{:.2}", times[0] / plain[0])).join(" | ");
        println!("| {name} | {} | {ratios} |", three_digits(plain[0] * 1e6));
    }
    println!();
    Ok(())
}
