//! Trains a GPT-2 in any layout, and fails unless its losses and gradients are those of one rank.
//!
//! ```text
//! cargo run --release -p ruccl-candle --example train -- --layout shard=2,tensor=2,pipe=2
//! ```

#[path = "../gpt2/model.rs"]
mod model;
#[path = "../gpt2/pretrained.rs"]
mod pretrained;
mod trainer;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;
use ruccl_candle::to_ruccl_error;
use ruccl_inprocess::testing::Comparison;
use ruccl_inprocess::{Comm, Communicator, Grid, World};

use crate::model::Config;
use crate::pretrained::Result;
use crate::trainer::{Job, LENGTH};

const TEXT: &str = "A model that is too large for one device is cut into pieces. Some ranks hold different \
    examples, some hold different rows of each weight, and some hold different layers. However it is cut, \
    every step should give the loss and the gradients that one rank would have found. When it does not, \
    a sum has usually been taken for a mean, or a piece has been counted twice.";

/// A model that reads bytes. Its heads divide among 2 or 3 ranks, and its vocabulary does not.
const SMALL: Config =
    Config { words: 127, positions: LENGTH, width: 48, heads: 6, layers: 4, epsilon: 1e-5 };

#[derive(Parser)]
struct Arguments {
    /// The size of any of the axes data, shard, tensor and pipe
    #[arg(long, value_delimiter = ',', value_parser = axis, default_value = "data=2")]
    layout: Vec<(&'static str, usize)>,
    /// How many steps to take
    #[arg(long, default_value_t = 20)]
    steps: usize,
    /// Into how many parts each rank cuts its batch
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..))]
    micro_batches: u16,
    /// Fine-tune the GPT-2 in this folder, or with no folder distilgpt2, which is downloaded
    #[arg(long, value_name = "FOLDER")]
    pretrained: Option<Option<PathBuf>>,
    /// Go on from this checkpoint, which any layout may have saved
    #[arg(long, value_name = "FILE")]
    resume: Option<PathBuf>,
    /// Save a checkpoint at the end
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Be one process of a job that mpirun has started. Nothing is compared
    #[cfg(feature = "mpi-example")]
    #[arg(long)]
    mpi: bool,
}

fn axis(text: &str) -> std::result::Result<(&'static str, usize), String> {
    let (name, size) = text.split_once('=').ok_or("write it as data=2")?;
    let names = [("data", "data"), ("shard", "shard"), ("tensor", "tensor"), ("pipe", "pipeline")];
    let name =
        names.iter().find(|it| it.0 == name).ok_or("the axes are data, shard, tensor and pipe")?.1;
    Ok((
        name,
        size.parse().ok().filter(|size| (1..=16).contains(size)).ok_or("a size is from 1 to 16")?,
    ))
}

/// A file of the weights in `folder` under the model's own names. It is written once, so that each rank can then
/// read just its pieces.
fn converted_weights(folder: &Path) -> Result<PathBuf> {
    let path = folder.join("converted.safetensors");
    if !path.exists() {
        // Under mpirun, several processes may do this at once.
        let partial = tempfile::NamedTempFile::new_in(folder)?.into_temp_path();
        candle_core::safetensors::save(&pretrained::weights(folder)?, &partial)?;
        partial.persist(&path)?;
    }
    Ok(path)
}

fn run(arguments: Arguments) -> Result<()> {
    let mut job = Job {
        config: SMALL,
        tokens: TEXT.bytes().map(u32::from).collect(),
        steps: arguments.steps,
        micro_batches: arguments.micro_batches.into(),
        learning_rate: 3e-3,
        weights: None,
        resume: arguments.resume,
    };
    if let Some(folder) = arguments.pretrained {
        let folder = folder.map_or_else(pretrained::download, Ok)?;
        let (config, tokenizer) = pretrained::config_and_tokenizer(&folder)?;
        let (tokens, weights) =
            (tokenizer.encode(TEXT, false)?.get_ids().to_vec(), Some(converted_weights(&folder)?));
        job = Job { config, tokens, weights, learning_rate: 2e-5, ..job };
    }
    let (layout, save) = (&arguments.layout[..], arguments.save.as_ref());
    let train = |comm: &Comm, layout, save| {
        job.train(&Grid::new(comm, layout)?, save).map_err(to_ruccl_error)
    };

    #[cfg(feature = "mpi-example")]
    if arguments.mpi {
        return Ok(ruccl_mpi::MpiWorld::cpu().run(|comm| train(&comm, layout, save))?);
    }
    let world = World::cpu(layout.iter().map(|axis| axis.1).product());
    if world.world_size() == 1 {
        return Ok(world.run(|comm| train(&comm, layout, save)).map(drop)?);
    }
    // One rank's gradients of a pretrained model take 8 bytes a weight for each step.
    let comparison = Comparison::new().with_memory_limit(8 << 30);
    let agreement = comparison.run([world], |comm| match comm.world_size() {
        1 => train(&comm, &[], None),
        _ => train(&comm, layout, save),
    })?;
    println!("{agreement}");
    Ok(())
}

fn main() -> ExitCode {
    let result = run(Arguments::parse()).inspect_err(|error| eprintln!("error: {error}"));
    result.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
