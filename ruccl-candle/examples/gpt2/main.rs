//! Generates text with a pretrained GPT-2, on one rank and then tensor-parallel, and checks that the
//! tokens are the same.
//!
//! ```text
//! cargo run --release -p ruccl-candle --example gpt2 -- "The best way to learn is"
//! ```

mod model;
mod pretrained;

use std::path::PathBuf;
use std::process::ExitCode;

use candle_core::{DType, Device, Tensor, bail};
use candle_nn::VarBuilder;
use clap::Parser;
use ruccl_candle::{TensorParallel, to_ruccl_error};
use ruccl_inprocess::{Comm, World};

use crate::model::{Block, Config, Embeddings, Head};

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

/// The `count` tokens that follow `prompt`, each the likeliest.
fn generate(
    comm: &Comm,
    (config, vb): (Config, &VarBuilder<'_>),
    prompt: &[u32],
    count: usize,
) -> candle_core::Result<Vec<u32>> {
    let (len, room) = (prompt.len(), config.positions);
    if len == 0 || len.saturating_add(count) > room {
        bail!("the model needs a prompt, and holds {room} tokens, not {len} and {count} more");
    }
    let split = &TensorParallel::new(comm);
    let (embeddings, head) =
        (Embeddings::new(split, config, vb.clone())?, Head::new(split, config, vb.clone())?);
    let blocks = (0..config.layers).map(|layer| Block::new(split, config, vb.pp("h").pp(layer)));
    let (blocks, mut tokens) = (blocks.collect::<candle_core::Result<Vec<_>>>()?, prompt.to_vec());
    for last in len - 1..len - 1 + count {
        let x = Tensor::new(&tokens[..], vb.device())?.unsqueeze(0)?.apply(&embeddings)?;
        let x = blocks.iter().try_fold(x, |x, block| x.apply(block))?;
        tokens.push(x.narrow(1, last, 1)?.apply(&head)?.flatten_all()?.argmax(0)?.to_scalar()?);
    }
    Ok(tokens.split_off(len))
}

fn run(Arguments { prompt, model, ranks, tokens }: Arguments) -> pretrained::Result<()> {
    let folder = model.map_or_else(pretrained::download, Ok)?;
    let (config, tokenizer) = pretrained::config_and_tokenizer(&folder)?;
    let vb = VarBuilder::from_tensors(pretrained::weights(&folder)?, DType::F32, &Device::Cpu);
    let encoded = tokenizer.encode(prompt.as_str(), false)?;
    let on = |ranks| {
        World::cpu(ranks).run(|comm| {
            generate(&comm, (config, &vb), encoded.get_ids(), tokens).map_err(to_ruccl_error)
        })
    };

    let expected = on(1)?.remove(0);
    println!("one rank: {prompt:?} {:?}", tokenizer.decode(&expected, false)?);
    for ranks in ranks {
        if let Some(other) = on(ranks)?.iter().find(|tokens| **tokens != expected) {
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
