//! ruccl against itself: with other strategies and types, and beside other processes.

use std::process::{Child, Command};
use std::time::{Duration, Instant};

use ruccl_inprocess::{Collective, Strategy, World, bf16, f16};

use crate::cell::{Cell, Work};
use crate::grid::MEMORY_BOUND;
use crate::interfaces::Buffers;
use crate::tables::print_figure;
use crate::timing::time_interleaved;
use crate::{Options, Result, three_digits};

/// Prints the times of a 16 MiB all-reduce over that of direct `f32`, for the worst world size.
pub(crate) fn print_variants(options: &Options) -> Result<()> {
    let measure = |&ranks: &usize| Ok((ranks, variants(ranks, options.rounds)?));
    let measured = options.ranks.iter().map(measure).collect::<Result<Vec<_>>>()?;
    for (index, name) in ["ring", "hierarchical", "`bf16`", "`f16`"].into_iter().enumerate() {
        let ratios = measured.iter().map(|(ranks, ratios)| (ranks, ratios[index]));
        if let Some((ranks, ratio)) = ratios.max_by(|a, b| a.1.total_cmp(&b.1)) {
            let what = format!("{name} all-reduce of 16 MiB, times direct `f32`");
            print_figure(&what, ratio, &format!(" ({ranks} ranks)"));
        }
    }
    Ok(())
}

/// Hierarchical runs on two nodes.
fn variants(ranks: usize, rounds: usize) -> Result<[f64; 4]> {
    let cell = Cell::all_reduce(ranks, MEMORY_BOUND);
    let world = || World::cpu(ranks);
    let f32s = Buffers::new(cell, 1.5f32);
    let (bf16s, f16s) =
        (Buffers::new(cell, bf16::from_f32(1.5)), Buffers::new(cell, f16::from_f32(1.5)));
    let node_size = if ranks.is_multiple_of(2) { ranks / 2 } else { ranks };
    let contenders = [
        f32s.on_world(world()),
        f32s.on_world(world().with_strategy(Strategy::Ring)),
        f32s.on_world(world().with_strategy(Strategy::Hierarchical).with_ranks_per_node(node_size)),
        bf16s.on_world(world()),
        f16s.on_world(world()),
    ];
    let [direct, others @ ..] = time_interleaved(contenders.map(|it| vec![it]), 3 * rounds)?;
    Ok(others.map(|times| times[0] / direct[0]))
}

/// Prints how much slower small calls are beside other processes.
pub(crate) fn print_load() -> Result<()> {
    let mut worst = (0.0, String::new());
    for work in [Work::Blocking(Collective::AllReduce), Work::PingPong] {
        for cell in [2, 4, 8].map(|ranks| Cell { work, ranks, bytes: 8 }) {
            let [quiet, loaded] = quiet_and_loaded(cell, 1, 1)?;
            if loaded / quiet > worst.0 {
                worst = (loaded / quiet, format!(" ({cell})"));
            }
        }
    }
    print_figure("small calls beside a process that is 10% busy, times quiet", worst.0, &worst.1);

    let times = quiet_and_loaded(Cell::all_reduce(8, 8), crate::cores(), 10)?;
    let [quiet, busy] = times.map(|time| three_digits(time * 1e6));
    let what = "all-reduce of 8 B on 8 ranks, a busy process on each core, times quiet";
    print_figure(what, times[1] / times[0], &format!(" ({busy} against {quiet} us)"));
    Ok(())
}

/// The mean seconds of a call: alone, and with a process on each of `cores` that is busy for `millis`
/// in every ten.
fn quiet_and_loaded(cell: Cell, cores: usize, millis: u64) -> Result<[f64; 2]> {
    let calls = 640_000 / (cell.ranks * cell.ranks);
    let buffers = Buffers::new(cell, 1.5f32);
    let mut contender = buffers.on_world(World::cpu(cell.ranks));
    let quiet = contender(calls)?;
    let pin = |core: usize| {
        let mut command = Command::new("taskset");
        command.args(["--cpu-list", &core.to_string()]).arg(std::env::current_exe()?);
        command.args(["--be-busy", &millis.to_string()]).spawn().map(KillOnDrop)
    };
    let _load = (0..cores).map(pin).collect::<std::io::Result<Vec<_>>>()?;
    Ok([quiet, contender(calls)?].map(|time| time.as_secs_f64() / calls as f64))
}

/// Keeps a core busy for `millis` in every ten, for at most a minute.
pub(crate) fn be_busy(millis: u64) {
    for _ in 0..6000 {
        let start = Instant::now();
        while start.elapsed() < Duration::from_millis(millis) {}
        std::thread::sleep(Duration::from_millis(10u64.saturating_sub(millis)));
    }
}

struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
