//! Generates text with a pretrained GPT-2, whole and then tensor-parallel, and checks that the
//! tokens are the same.
//!
//! ```text
//! cargo run --release -p ruccl-candle --example gpt2 -- "The best way to learn is"
//! ```

mod checkpoint;
mod layers;
mod model;

use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use ruccl_candle::to_ruccl_error;
use ruccl_inprocess::World;

use crate::model::Gpt2;

#[derive(Parser)]
struct Arguments {
    /// The text to continue
    #[arg(default_value = "The history of distributed computing begins with")]
    prompt: String,
    /// A folder with config.json, tokenizer.json and model.safetensors [default: download distilgpt2]
    #[arg(long)]
    model: Option<PathBuf>,
    /// The numbers of ranks to run on
    #[arg(long, value_delimiter = ',', default_value = "2,3,4")]
    ranks: Vec<usize>,
    /// How many tokens to generate
    #[arg(long, default_value_t = 24)]
    tokens: usize,
}

fn run(
    Arguments { prompt, model, ranks, tokens }: Arguments,
) -> Result<(), Box<dyn Error + Send + Sync>> {
    let (weights, tokenizer) = checkpoint::read(&model.map_or_else(checkpoint::download, Ok)?)?;
    let encoded = tokenizer.encode(prompt.as_str(), false)?;
    let generate =
        |comm: Option<&_>| Gpt2::new(comm, &weights)?.generate(encoded.get_ids(), tokens);

    let expected = generate(None)?;
    println!("unsharded: {prompt:?} {:?}", tokenizer.decode(&expected, false)?);
    for ranks in ranks {
        let generated =
            World::cpu(ranks).run(|comm| generate(Some(&comm)).map_err(to_ruccl_error))?;
        if let Some(other) = generated.iter().find(|tokens| **tokens != expected) {
            return Err(format!("{ranks} ranks wrote {:?}", tokenizer.decode(other, false)?).into());
        }
        println!("{ranks} ranks: the same {tokens} tokens");
    }
    Ok(())
}

fn main() -> ExitCode {
    let result = run(Arguments::parse()).inspect_err(|error| eprintln!("error: {error}"));
    result.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
