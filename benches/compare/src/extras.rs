//! The measurements that are not cells of the grid.

use std::process::{Child, Command};
use std::time::Instant;

use clap::ValueEnum;
use ruccl_inprocess::{Collective, Communicator, ReduceOp, Strategy, World, bf16, f16};

use crate::Result;
use crate::cell::{Cell, time_interleaved};
use crate::grid::MEMORY_BOUND;
use crate::interfaces::Buffers;

/// Times for a 16 MiB all-reduce, each over that of direct `f32`.
pub(crate) struct Variants {
    pub(crate) ring: f64,
    pub(crate) hierarchical: f64,
    pub(crate) bf16: f64,
    pub(crate) f16: f64,
}

/// Hierarchical runs on two nodes.
pub(crate) fn variants(ranks: usize, rounds: usize) -> Result<Variants> {
    let cell = Cell::new(Collective::AllReduce, ranks, MEMORY_BOUND);
    let world = || World::cpu(ranks);
    let f32s = Buffers::new(cell, 1.5f32);
    let (bf16s, f16s) =
        (Buffers::new(cell, bf16::from_f32(1.5)), Buffers::new(cell, f16::from_f32(1.5)));
    let node_size = if ranks.is_multiple_of(2) { ranks / 2 } else { ranks };
    let mut contenders = [
        f32s.on_world(world()),
        f32s.on_world(world().with_strategy(Strategy::Ring)),
        f32s.on_world(world().with_strategy(Strategy::Hierarchical).with_ranks_per_node(node_size)),
        bf16s.on_world(world()),
        f16s.on_world(world()),
    ];
    let times = time_interleaved(&mut contenders, 3 * rounds)?;
    let [ring, hierarchical, bf16, f16] = [1, 2, 3, 4].map(|index| times[index] / times[0]);
    Ok(Variants { ring, hierarchical, bf16, f16 })
}

/// The mean seconds of an 8-byte all-reduce on 8 ranks: quiet, and with a busy process a core.
pub(crate) fn quiet_and_busy() -> Result<[f64; 2]> {
    const CALLS: usize = 20_000;
    let buffers = Buffers::new(Cell::new(Collective::AllReduce, 8, 8), 1.5f32);
    let mut contender = buffers.on_world(World::cpu(8));
    let quiet = contender(CALLS)?;
    let pin = |core: usize| {
        let mut command = Command::new("taskset");
        command.args(["--cpu-list", &core.to_string()]).arg(std::env::current_exe()?);
        command.args(["--probe", "spin"]).spawn().map(KillOnDrop)
    };
    let _busy = (0..crate::cores()).map(pin).collect::<std::io::Result<Vec<_>>>()?;
    Ok([quiet, contender(CALLS)?].map(|time| time.as_secs_f64() / CALLS as f64))
}

struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Something that needs a process of its own.
#[derive(Clone, Copy, Debug, ValueEnum)]
pub(crate) enum Probe {
    /// Keeps a core busy for at most a minute.
    Spin,
    /// All-reduces 64 MiB on 8 ranks.
    Memory,
    /// Starts 1,024 ranks, which do 100 small all-reduces.
    Scale,
}

impl Probe {
    /// Runs it in a new process, and returns its seconds and the MiB by which its peak resident
    /// memory exceeded the caller's buffers and the program's code.
    pub(crate) fn measure(self) -> Result<[f64; 2]> {
        let name = format!("{self:?}").to_lowercase();
        let output = Command::new(std::env::current_exe()?).args(["--probe", &name]).output()?;
        let text = String::from_utf8(output.stdout)?;
        let (seconds, mebibytes) =
            text.trim().split_once(' ').ok_or(format!("the {name} probe failed"))?;
        Ok([seconds.parse()?, mebibytes.parse()?])
    }

    pub(crate) fn run(self) -> Result<()> {
        let buffers = matches!(self, Self::Memory)
            .then(|| Buffers::new(Cell::new(Collective::AllReduce, 8, 64 << 20), 1.5f32));
        let before = if buffers.is_some() { resident_kib("RssAnon:")? } else { 0.0 };
        let start = Instant::now();
        match (self, &buffers) {
            (_, Some(buffers)) => drop(buffers.on_world(World::cpu(8))(2)?),
            (Self::Spin, _) => while start.elapsed().as_secs() < 60 {},
            _ => drop(World::cpu(1024).run(|comm| {
                (0..100)
                    .try_for_each(|_| comm.all_reduce(&mut [1.5f32; 2], ReduceOp::Sum).map(drop))
            })?),
        }
        println!(
            "{} {}",
            start.elapsed().as_secs_f64(),
            (resident_kib("VmHWM:")? - resident_kib("RssFile:")? - before) / 1024.0
        );
        Ok(())
    }
}

fn resident_kib(field: &str) -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line =
        status.lines().find_map(|line| line.strip_prefix(field)).ok_or("no memory figures")?;
    Ok(line.trim().trim_end_matches(" kB").parse()?)
}
