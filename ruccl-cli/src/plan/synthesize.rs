//! `ruccl plan synthesize`.

use std::cell::Cell;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ruccl_plan::formats::{Content, Export, ReadOptions};
use ruccl_plan::lockstep::{Algorithm, Conditions, Size};
use ruccl_plan::synthesis::{Finding, Progress, Solution, SynthesisError, Synthesizer};
use ruccl_plan::{Collective, Goal, Topology};

use super::interconnect::{Interconnect, name_or_file};
use super::saving::Saving;
use super::shared::{counted, load, with_root};
use crate::exit::{Failure, Outcome, Status};
use crate::output::complain;

/// The chunks that `--pareto` tries, as a multiple of the fewest.
const FRONTIER_CHUNKS: usize = 8;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    interconnect: Interconnect,
    /// broadcast, reduce, all-reduce, gather, scatter, all-gather, reduce-scatter, all-to-all, or
    /// an MSCCL JSON file that holds a collective.
    collective: PathBuf,
    /// The root of that collective [default: 0].
    #[arg(long)]
    root: Option<usize>,
    /// Find every best trade-off between latency and bandwidth, not just the fewest steps.
    #[arg(long, conflicts_with_all = ["steps", "greedy"])]
    pareto: bool,
    /// Do without the solver, as happens anyway on large topologies.
    #[arg(long, conflicts_with = "steps")]
    greedy: bool,
    /// The pieces to cut each share into; for all-reduce, a multiple of the ranks. With --pareto,
    /// the most to try [default: the fewest; with --pareto, 8 times that].
    #[arg(long, value_name = "C")]
    chunks: Option<usize>,
    /// Ask for at most this many steps.
    #[arg(long, value_name = "S")]
    steps: Option<usize>,
    /// Ask for at most this many rounds, in all steps together [default: the steps].
    #[arg(long, value_name = "R", requires = "steps")]
    rounds: Option<usize>,
    /// Stop searching after this long, and keep the best so far.
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    budget: Duration,
    /// The folder that gets a .msccl.json file for each result.
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    #[command(flatten)]
    saving: Saving,
}

fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().map_err(|_| "expected a number of seconds")?;
    Duration::try_from_secs_f64(seconds).map_err(|error| error.to_string())
}

impl From<SynthesisError> for Failure {
    fn from(error: SynthesisError) -> Self {
        let is_refuted = matches!(error, SynthesisError::Impossible { .. });
        Self::new(if is_refuted { Status::Wrong } else { Status::Trouble }, error)
    }
}

impl Args {
    pub(super) fn run(self, out: &mut dyn Write) -> Outcome {
        let synthesizer = self.synthesizer(&self.interconnect.load()?.0)?;
        let synthesizer = synthesizer.with_budget(self.budget).with_progress(progress_printer());
        // Made first, so that a long search is not lost for want of it.
        fs::create_dir_all(&self.output).map_err(|error| {
            Failure::trouble(format!("cannot make the folder {}: {error}", self.output.display()))
        })?;

        let fewest = synthesizer.least_chunks();
        let chunks =
            self.chunks.unwrap_or(if self.pareto { FRONTIER_CHUNKS * fewest } else { fewest });
        let only = |solution| (vec![solution], true);
        let (solutions, is_complete) = match self.steps {
            Some(steps) => {
                only(synthesizer.exact(Size::new(chunks, steps, self.rounds.unwrap_or(steps)))?)
            }
            None if self.pareto => {
                synthesizer.pareto(chunks).map(|it| (it.solutions, it.is_complete))?
            }
            None if self.greedy => only(synthesizer.greedy(chunks)?),
            None => only(synthesizer.least_steps(chunks)?),
        };
        for solution in &solutions {
            let path = self.output.join(file_name(&solution.algorithm));
            self.saving.text(&path, &Export::from(&solution.algorithm).text)?;
            describe(solution, &path, out)?;
        }
        if !is_complete {
            writeln!(out, "The frontier is not proved complete: there may be better algorithms.")?;
        } else if self.chunks.is_none() && !self.pareto && solutions[0].bandwidth_gap() > 1.05 {
            writeln!(out, "More chunks may come nearer to the bound: try --pareto.")?;
        }
        Ok(Status::Good)
    }

    fn synthesizer(&self, topology: &Topology) -> Result<Synthesizer<'static>, Failure> {
        enum Wanted {
            Named(Collective),
            Stated(Conditions),
        }
        let open = |path: &Path| match load(path, &ReadOptions::default())?.content {
            Content::Collective(conditions) => Ok(Wanted::Stated(conditions)),
            _ => Err(Failure::trouble(format!("{}: this is no collective file", path.display()))),
        };
        Ok(match name_or_file(&self.collective, |text| text.parse().map(Wanted::Named), open)? {
            Wanted::Named(collective) => {
                Synthesizer::new(topology, with_root(collective, self.root)?)?
            }
            Wanted::Stated(_) if self.root.is_some() => {
                return Err(Failure::trouble("--root does not apply to a collective file"));
            }
            Wanted::Stated(conditions) => Synthesizer::from_conditions(topology, conditions)?,
        })
    }
}

/// Prints every find, and other news at most once a second after the first screenful.
fn progress_printer() -> impl Fn(&Progress) {
    let (lines, quiet_until) = (Cell::new(0), Cell::new(Duration::ZERO));
    move |progress| {
        if lines.get() < 24
            || progress.finding == Finding::Found
            || progress.elapsed >= quiet_until.get()
        {
            complain("search", progress);
            lines.set(lines.get() + 1);
            quiet_until.set(progress.elapsed + Duration::from_secs(1));
        }
    }
}

/// Names come from files, so only their letters and digits are used.
fn file_name(algorithm: &Algorithm) -> String {
    let plain = |text: &str| {
        let words = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|it| !it.is_empty());
        words.collect::<Vec<_>>().join("-").chars().take(60).collect::<String>()
    };
    let goal = match &algorithm.plan().spec().goal {
        Goal::Custom(custom) => plain(&custom.name),
        goal => plain(&goal.to_string()),
    };
    let (topology, Size { chunks, steps, rounds }) =
        (algorithm.topology().name(), algorithm.size());
    format!("{}_{goal}_c{chunks}s{steps}r{rounds}.msccl.json", plain(topology))
}

fn describe(solution: &Solution, path: &Path, out: &mut dyn Write) -> io::Result<()> {
    let (size, bound) = (solution.algorithm.size(), solution.bound);
    let scope = if solution.is_composed { " as reduce-scatter then all-gather" } else { "" };
    writeln!(out, "(chunks, steps, rounds) = {size}: {}{scope}", solution.optimality)?;
    writeln!(
        out,
        "  {:.3} rounds a chunk, {:.3}x the lower bound of {:.3}; the latency bound is {}",
        size.rounds_per_chunk(),
        solution.bandwidth_gap(),
        bound.rounds_per_chunk,
        counted(bound.steps, "step"),
    )?;
    writeln!(out, "  wrote {}", path.display())
}
