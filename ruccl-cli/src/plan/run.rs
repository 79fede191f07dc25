//! `ruccl plan run`.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::Write;
use std::path::PathBuf;

use ruccl_inprocess::{CpuDevice, InProcessCollective, Plan, ReduceOp};

use super::shared::{Expectation, Unchecked, counted, summary};
use crate::exit::{Failure, Outcome, Status};

/// The most elements in all buffers together.
const MAX_ELEMENTS: usize = 1 << 28;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A plan file in any format.
    file: PathBuf,
    /// The 64-bit integers in each share of a buffer [default: 4 for each chunk, and 1 more].
    #[arg(long, value_name = "N")]
    elements: Option<usize>,
    #[command(flatten)]
    expectation: Expectation,
    #[command(flatten)]
    unchecked: Unchecked,
}

impl Args {
    pub(super) fn run(self, out: &mut dyn Write) -> Outcome {
        let report = self.unchecked.load(&self.file, &self.expectation.options()?)?;
        let plan = report.plan()?;
        plan.check_expandable()?;
        let (spec, len) =
            (plan.spec(), self.elements.unwrap_or(4 * plan.schedule().chunks_per_share + 1));
        let total = len.saturating_mul(spec.ranks * (plan.input_shares() + plan.output_shares()));
        if total > MAX_ELEMENTS {
            return Err(Failure::trouble(format!(
                "the buffers would have {total} elements, and the limit is {MAX_ELEMENTS}; lower --elements"
            )));
        }
        let input = |rank| (0..len * plan.input_shares()).map(|index| value(rank, index)).collect();
        let inputs: Vec<Vec<u64>> = (0..spec.ranks).map(input).collect();
        let mut outputs = vec![vec![0u64; len * plan.output_shares()]; spec.ranks];
        let stats = InProcessCollective::new(vec![CpuDevice::default(); spec.ranks])?
            .with_ranks_per_node(spec.ranks_per_node.unwrap_or(spec.ranks))
            .with_plan(plan.clone())
            .custom(&inputs, &mut outputs, &spec.name, ReduceOp::Sum)?;

        writeln!(out, "ran {}", summary(plan))?;
        writeln!(
            out,
            "with {} a share, {} bytes crossed ranks in {}, {} of them between nodes",
            counted(len, "element"),
            stats.transferred_bytes,
            counted(stats.steps, "step"),
            stats.inter_node_bytes,
        )?;
        if spec.goal.has_result() {
            let compared = compare(plan, len, &inputs, &outputs)?;
            writeln!(out, "the result is right: {} compared", counted(compared, "element"))?;
        } else {
            writeln!(out, "the result was not checked")?;
        }
        Ok(Status::Good)
    }
}

/// Values that no wrong combination of others is likely to equal.
fn value(rank: usize, index: usize) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one((rank, index))
}

/// Returns the number of elements compared.
fn compare(
    plan: &Plan,
    len: usize,
    inputs: &[Vec<u64>],
    outputs: &[Vec<u64>],
) -> Result<usize, Failure> {
    let mut compared = 0;
    for ((rank, share), terms) in plan.results() {
        for offset in 0..len {
            let terms = terms.iter().map(|&(rank, share)| inputs[rank][share * len + offset]);
            let (index, expected) = (share * len + offset, terms.fold(0, u64::wrapping_add));
            let found = outputs[rank][index];
            if found != expected {
                let problem = format!(
                    "element {index} of rank {rank}'s output is {found}, expected {expected}"
                );
                return Err(Failure::new(Status::Wrong, problem));
            }
        }
        compared += len;
    }
    Ok(compared)
}
