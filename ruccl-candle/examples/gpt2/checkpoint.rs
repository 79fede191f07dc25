//! Finding a GPT-2 model's files, and reading them.

use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use candle_core::Device;
use tokenizers::Tokenizer;

use crate::model::Weights;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const MODEL: &str = "distilbert/distilgpt2";
const FILES: [&str; 3] = ["config.json", "tokenizer.json", "model.safetensors"];

/// Fetches distilgpt2 (350 MB) with `curl` to a folder beside this program, unless it is there.
pub(crate) fn download() -> Result<PathBuf> {
    let folder = std::env::current_exe()?.with_file_name("distilgpt2");
    fs::create_dir_all(&folder)?;
    for file in FILES.into_iter().filter(|file| !folder.join(file).exists()) {
        let url = format!("https://huggingface.co/{MODEL}/resolve/main/{file}");
        eprintln!("downloading {url}");
        let partial = folder.join(format!("{file}.partial"));
        let status = Command::new("curl").args(["-fsSL", &url, "-o"]).arg(&partial).status();
        if !status.map_err(|error| format!("cannot run curl: {error}"))?.success() {
            return Err(format!("cannot download {url}; name a folder with --model").into());
        }
        fs::rename(partial, folder.join(file))?;
    }
    Ok(folder)
}

pub(crate) fn read(folder: &Path) -> Result<(Weights, Tokenizer)> {
    let [config, tokenizer, tensors] = FILES.map(|file| {
        let path = folder.join(file);
        fs::read(&path).map_err(|error| format!("cannot read {}: {error}", path.display()))
    });
    let config: serde_json::Value = serde_json::from_slice(&config?)?;
    if config["model_type"] != "gpt2" {
        return Err(format!("the model's type is {}, not \"gpt2\"", config["model_type"]).into());
    }
    let size = |name: &str| config[name].as_u64().ok_or(format!("config.json has no {name}"));
    let weights = Weights {
        tensors: candle_core::safetensors::load_buffer(&tensors?, &Device::Cpu)?,
        layers: size("n_layer")?.try_into()?,
        heads: size("n_head")?.try_into()?,
        epsilon: config["layer_norm_epsilon"].as_f64().unwrap_or(1e-5),
    };
    Ok((weights, Tokenizer::from_bytes(tokenizer?)?))
}
