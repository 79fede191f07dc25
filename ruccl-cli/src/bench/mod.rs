//! `ruccl bench`: the time of one operation over a range of sizes, with its results checked.

mod cuda;
mod measure;
mod pattern;
pub(crate) mod sizes;
mod table;
mod timing;

use std::io::Write;
use std::path::PathBuf;

use clap::ValueEnum;
use ruccl_cuda::CudaDevice;
use ruccl_inprocess::{
    Collective, CpuDevice, ElementType, InProcessCollective, MAX_RANKS, Plan, ReduceOp, Strategy,
    World,
};
use ruccl_plan::Goal;
use ruccl_plan::formats::ReadOptions;

use self::measure::Interface;
use self::pattern::Work;
use self::table::Table;
use self::timing::Timed;
use crate::exit::{Failure, Outcome, Status};
use crate::output::unless_closed;
use crate::plan::shared::{load, with_root};

const DEFAULT_RANKS: usize = 4;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// broadcast, reduce, all-reduce, gather, scatter, all-gather, reduce-scatter, all-to-all or
    /// scan [default: all-reduce, or the plan's].
    operation: Option<Collective>,
    /// The number of ranks [default: 4, or the plan's].
    #[arg(long, value_name = "N")]
    ranks: Option<usize>,
    #[command(flatten)]
    sizes: sizes::Args,
    /// The element type: f32, f64, f16, bf16, i8 to i64, u8 to u64, or bool.
    #[arg(long, default_value = "f32")]
    dtype: ElementType,
    /// The operator: sum, product, min, max, mean, bit-and, bit-or or bit-xor [default: sum].
    #[arg(long)]
    op: Option<ReduceOp>,
    /// The root, for an operation that has one [default: 0, or the plan's].
    #[arg(long)]
    root: Option<usize>,
    /// The family of algorithms: direct, ring or hierarchical.
    #[arg(long, default_value = "direct")]
    strategy: Strategy,
    /// The size of a node [default: all ranks, or the plan's].
    #[arg(long, value_name = "K")]
    ranks_per_node: Option<usize>,
    /// Time the plan in this file instead of a strategy.
    #[arg(long, value_name = "FILE", conflicts_with = "strategy")]
    plan: Option<PathBuf>,
    /// Where the buffers live.
    #[arg(long, value_enum, default_value_t = Device::Cpu)]
    device: Device,
    /// Who makes the calls.
    #[arg(long, value_enum, default_value_t = Mode::Single)]
    mode: Mode,
    /// Let an all-reduce overwrite its input. A broadcast always runs in place.
    #[arg(long)]
    in_place: bool,
    /// Print one JSON object a row.
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Device {
    /// Host memory.
    Cpu,
    /// The visible GPUs, with the ranks spread over them.
    Cuda,
}

#[derive(Clone, Copy, ValueEnum)]
enum Mode {
    /// One caller holds every rank's buffer (InProcessCollective).
    Single,
    /// Each rank has a thread (World).
    Threads,
}

impl Args {
    pub(crate) fn run(self, out: &mut dyn Write) -> Outcome {
        let plan = self.load_plan()?;
        let work = self.work(plan.as_ref())?;
        match self.device {
            Device::Cpu => self.run_on(vec![CpuDevice::default(); work.ranks], work, plan, out),
            Device::Cuda => self.run_on(CudaDevice::for_ranks(work.ranks)?, work, plan, out),
        }
    }

    fn run_on<D: Timed>(
        &self,
        devices: Vec<D>,
        work: Work,
        plan: Option<Plan>,
        out: &mut dyn Write,
    ) -> Outcome {
        let rows = self.sizes.rows(work)?;
        let interface = self.interface(devices.clone(), plan)?;
        let mode = self.mode.to_possible_value().unwrap_or_default();
        let mut table = Table::new(out, self.json, D::NAME, mode.get_name());
        let mut status = Status::Good;
        for work in rows {
            let measured = interface.measure(&work)?;
            status = status.max(if measured.wrong == 0 { Status::Good } else { Status::Wrong });
            let printed = table.row(&work, &measured, D::copy_seconds(&devices, &work)?);
            let has_reader = unless_closed(printed.map(|()| true), false)?;
            if !has_reader {
                break;
            }
        }
        Ok(status)
    }

    fn named_collective(&self) -> Result<Option<Collective>, Failure> {
        self.operation.map(|operation| with_root(operation, self.root)).transpose()
    }

    fn load_plan(&self) -> Result<Option<Plan>, Failure> {
        let Some(path) = &self.plan else { return Ok(None) };
        let mut options = ReadOptions::default();
        options.collective = self.named_collective()?;
        let plan = load(path, &options)?.plan()?.clone();
        plan.check_expandable()?;
        Ok(Some(plan))
    }

    /// What to time, at a length of 0.
    fn work(&self, plan: Option<&Plan>) -> Result<Work, Failure> {
        let collective = match plan.map(|plan| &plan.spec().goal) {
            None => self.operation.unwrap_or(Collective::AllReduce),
            Some(Goal::Standard(collective)) => *collective,
            Some(other) => {
                return Err(Failure::trouble(format!(
                    "the plan is for a {other}; name the operation that it computes, \
                     or use `ruccl plan run`"
                )));
            }
        };
        let collective = with_root(collective, self.root.or(collective.root()))?;
        let ranks = self.ranks.or(plan.map(|plan| plan.spec().ranks)).unwrap_or(DEFAULT_RANKS);
        if !(1..=MAX_RANKS).contains(&ranks) {
            return Err(Failure::trouble(format!("--ranks is 1 to {MAX_RANKS}, not {ranks}")));
        }
        if let Some(root) = collective.root().filter(|&root| root >= ranks) {
            return Err(Failure::trouble(format!("root {root} is not one of the {ranks} ranks")));
        }
        if self.op.is_some() && !collective.reduces() {
            return Err(Failure::trouble(format!("{collective} has no operator")));
        }
        let op = collective.reduces().then(|| self.op.unwrap_or(ReduceOp::Sum));
        op.map(|op| op.check(self.dtype)).transpose()?;
        let in_place = match collective {
            Collective::Broadcast { .. } => true,
            Collective::AllReduce => self.in_place,
            _ if !self.in_place => false,
            _ => return Err(Failure::trouble(format!("{collective} is timed only out of place"))),
        };
        Ok(Work { collective, ranks, element: self.dtype, op, in_place, len: 0 })
    }

    fn interface<D: Timed>(
        &self,
        devices: Vec<D>,
        plan: Option<Plan>,
    ) -> Result<Interface<D>, Failure> {
        let planned_node = plan.as_ref().and_then(|plan| plan.spec().ranks_per_node);
        let node = self.ranks_per_node.or(planned_node).unwrap_or(devices.len());
        Ok(match self.mode {
            Mode::Single => {
                let group = InProcessCollective::new(devices)?;
                let group = group.with_strategy(self.strategy).with_ranks_per_node(node);
                Interface::Single(plan.into_iter().fold(group, InProcessCollective::with_plan))
            }
            Mode::Threads => {
                let world = World::new(devices);
                let world = world.with_strategy(self.strategy).with_ranks_per_node(node);
                Interface::Threads(Box::new(plan.into_iter().fold(world, World::with_plan)))
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use std::io;

    use clap::Parser;

    use super::*;
    use crate::{Cli, Command};

    /// Counts the writes that it refuses.
    struct ClosedPipe(usize);

    impl Write for ClosedPipe {
        fn write(&mut self, _: &[u8]) -> io::Result<usize> {
            self.0 += 1;
            Err(io::ErrorKind::BrokenPipe.into())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    #[test]
    fn it_stops_quietly_at_the_first_row_that_nobody_reads() {
        let cli = Cli::parse_from(["ruccl", "bench", "--max-bytes", "64"]);
        let (Command::Bench(args), mut pipe) = (cli.command, ClosedPipe(0)) else { unreachable!() };
        assert_eq!((args.run(&mut pipe).unwrap(), pipe.0), (Status::Good, 1));
    }
}
