//! Turns the manual's examples into tests. A doctest could not start the simulator without showing it
//! to the reader.

use std::{env, fs, path::Path};

const MANUAL: &str = "../../docs/cuda.md";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={MANUAL}");
    let manual = fs::read_to_string(MANUAL)?;
    let examples = manual.split("```rust").skip(1).filter_map(|rest| rest.split("```").next());
    let modules = examples.enumerate().map(|(n, code)| format!("example!(example_{n}, {code});\n"));
    fs::write(Path::new(&env::var("OUT_DIR")?).join("manual.rs"), modules.collect::<String>())?;
    Ok(())
}
