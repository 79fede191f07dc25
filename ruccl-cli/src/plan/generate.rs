//! `ruccl plan generate`.

use std::io::Write;
use std::path::PathBuf;

use clap::ValueEnum;
use ruccl_plan::algorithms::{self, Channels, accesses};
use ruccl_plan::formats::{self, Format, Runtime, WriteOptions};
use ruccl_plan::limits::{MAX_EXPANDED, MAX_RANKS};
use ruccl_plan::{Collective, Plan, PlanError, Protocol};

use super::saving::Saving;
use super::shared::with_root;
use crate::exit::{Failure, Outcome};

#[derive(clap::Args)]
pub(crate) struct Args {
    algorithm: Algorithm,
    /// all-reduce, all-gather, reduce-scatter, all-to-all, broadcast, reduce, gather, scatter or scan.
    collective: Collective,
    /// The number of nodes.
    #[arg(long, value_name = "N", default_value_t = 1)]
    nodes: usize,
    /// The number of ranks in each node.
    #[arg(long, value_name = "G")]
    ranks_per_node: usize,
    /// The root of a rooted collective [default: 0].
    #[arg(long)]
    root: Option<usize>,
    /// The number of copies that run side by side, each on its own channels.
    #[arg(long, value_name = "K", default_value_t = 1)]
    instances: usize,
    /// Simple, LL or LL128.
    #[arg(long, value_name = "P", default_value_t)]
    protocol: Protocol,
    /// How hierarchical all-reduce gets its channels.
    #[arg(long, value_enum, default_value_t = Schedule::Auto)]
    schedule: Schedule,
    /// Make the input and the output one buffer. This is the default for all-reduce.
    #[arg(long)]
    in_place: bool,
    /// Keep the input and the output apart. This is the default for the other collectives.
    #[arg(long, conflicts_with = "in_place")]
    out_of_place: bool,
    /// The plan's name [default: the algorithm, the collective and the shape].
    #[arg(long)]
    name: Option<String>,
    /// Write for this runtime, and fail if it passes its limits: msccl, rccl, msccl-executor or mscclpp.
    #[arg(long)]
    runtime: Option<Runtime>,
    /// The file to write. Its name picks the format: .xml, .msccl.json, .mscclpp.json or .ruccl.json.
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    #[command(flatten)]
    saving: Saving,
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Algorithm {
    /// Every result straight from the inputs.
    Direct,
    /// Each rank sends only to the next.
    Ring,
    /// Inside nodes and across them in separate phases.
    Hierarchical,
    /// All-to-all with one message between each pair of peers.
    TwoStep,
    /// A binomial tree.
    #[value(alias = "binomial-tree")]
    Tree,
    /// Recursive halving and doubling.
    #[value(alias = "recursive-halving-doubling")]
    HalvingDoubling,
}

impl Algorithm {
    pub(super) fn plan(
        self,
        collective: Collective,
        nodes: usize,
        size: usize,
    ) -> Result<Plan, PlanError> {
        let ranks = nodes.saturating_mul(size);
        match self {
            Self::Direct => algorithms::direct(collective, ranks),
            Self::Ring => algorithms::ring(collective, ranks),
            Self::Hierarchical => algorithms::hierarchical(collective, nodes, size),
            Self::TwoStep if collective == Collective::AllToAll => {
                algorithms::two_step_all_to_all(nodes, size)
            }
            Self::TwoStep => Err(PlanError::Unsupported(format!(
                "there is no two-step algorithm for {collective}"
            ))),
            Self::Tree => algorithms::binomial_tree(collective, ranks),
            Self::HalvingDoubling => algorithms::halving_doubling(collective, ranks),
        }
    }

    /// The reads and writes of single chunks in that plan, or 0 if there is no such plan.
    fn accesses(self, collective: Collective, nodes: usize, size: usize) -> usize {
        let ranks = nodes.saturating_mul(size);
        match self {
            _ if !(1..=MAX_RANKS).contains(&ranks) => 0,
            Self::Direct => accesses::direct(collective, ranks),
            Self::Ring => accesses::ring(collective, ranks),
            Self::TwoStep if collective != Collective::AllToAll => 0,
            Self::Hierarchical | Self::TwoStep => accesses::hierarchical(collective, nodes, size),
            Self::Tree => accesses::binomial_tree(collective, ranks),
            Self::HalvingDoubling => accesses::halving_doubling(collective, ranks),
        }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Schedule {
    /// As few channels as possible.
    Auto,
    /// A channel for each of the three phases.
    Manual,
}

impl Args {
    pub(super) fn run(self, out: &mut dyn Write) -> Outcome {
        let format = Format::for_path(&self.output)?;
        let mut schedule = self.built_in()?.into_schedule();
        let spec = &mut schedule.spec;
        let shaped = format!("{} {}x{}", spec.name, self.nodes, self.ranks_per_node);
        spec.name = self.name.unwrap_or(shaped);
        spec.protocol = self.protocol;
        // MSCCL++ reaches other nodes in another way, even in an algorithm that knows of none.
        if format == Format::MscclppJson {
            spec.ranks_per_node = Some(self.ranks_per_node);
        }
        spec.in_place =
            self.in_place || (self.collective == Collective::AllReduce && !self.out_of_place);
        let plan = schedule.verify().map_err(|error| match error {
            PlanError::OutOfMemory => error.into(),
            _ => Failure::trouble(format!("this algorithm does not work in place: {error}")),
        })?;
        let (plan, mut options) = (plan.replicate(self.instances)?, WriteOptions::default());
        options.runtime = self.runtime;
        self.saving.plan(&self.output, &plan, |format| formats::write(&plan, format, &options), out)
    }

    fn built_in(&self) -> Result<Plan, Failure> {
        let collective = with_root(self.collective, self.root)?;
        let (nodes, size) = (self.nodes, self.ranks_per_node);
        let accesses =
            self.algorithm.accesses(collective, nodes, size).saturating_mul(self.instances);
        if accesses > MAX_EXPANDED {
            return Err(Failure::trouble(format!(
                "the plan would have {accesses} chunk accesses; the limit for generating a file is {MAX_EXPANDED}"
            )));
        }
        let plan = match (self.algorithm, collective, self.schedule) {
            (Algorithm::Hierarchical, Collective::AllReduce, Schedule::Manual) => {
                algorithms::hierarchical_all_reduce(nodes, size, Channels::Manual)
            }
            (.., Schedule::Manual) => {
                return Err(Failure::trouble("only hierarchical all-reduce has a manual schedule"));
            }
            (algorithm, ..) => algorithm.plan(collective, nodes, size),
        };
        Ok(plan?)
    }
}
