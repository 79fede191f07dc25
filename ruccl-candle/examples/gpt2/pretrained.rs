//! Finding a GPT-2 model's files, and reading them.

use std::collections::HashMap;
use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use candle_core::{DType, Device, Tensor};
use tokenizers::Tokenizer;

use crate::model::Config;

pub(crate) type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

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

fn read(folder: &Path, file: &str) -> Result<Vec<u8>> {
    let path = folder.join(file);
    Ok(fs::read(&path).map_err(|error| format!("cannot read {}: {error}", path.display()))?)
}

pub(crate) fn config_and_tokenizer(folder: &Path) -> Result<(Config, Tokenizer)> {
    let json: serde_json::Value = serde_json::from_slice(&read(folder, FILES[0])?)?;
    if json["model_type"] != "gpt2" {
        return Err(format!("the model's type is {}, not \"gpt2\"", json["model_type"]).into());
    }
    let size = |name: &str| {
        json[name].as_u64().map(|it| it as usize).ok_or(format!("config.json has no {name}"))
    };
    let config = Config {
        words: size("vocab_size")?,
        positions: size("n_positions")?,
        width: size("n_embd")?,
        heads: size("n_head")?,
        layers: size("n_layer")?,
        epsilon: json["layer_norm_epsilon"].as_f64().unwrap_or(1e-5) as f32,
    };
    Ok((config, Tokenizer::from_bytes(read(folder, FILES[1])?)?))
}

/// The weights as the model asks for them. The file has the linear layers transposed, and those for the queries,
/// keys and values joined.
pub(crate) fn weights(folder: &Path) -> Result<HashMap<String, Tensor>> {
    let mut weights = HashMap::new();
    for (name, tensor) in
        candle_core::safetensors::load_buffer(&read(folder, FILES[2])?, &Device::Cpu)?
    {
        let (name, mut tensor) =
            (name.trim_start_matches("transformer."), tensor.to_dtype(DType::F32)?);
        if name.contains(".c_") && name.ends_with("weight") {
            tensor = tensor.t()?.contiguous()?;
        }
        if name.contains("c_attn") {
            let names = ["query", "key", "value"].map(|part| name.replace("c_attn", part));
            weights.extend(names.into_iter().zip(tensor.chunk(3, 0)?));
        } else {
            weights.insert(name.to_owned(), tensor);
        }
    }
    Ok(weights)
}
