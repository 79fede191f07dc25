//! The XML of MSCCL and RCCL: on each gpu, thread blocks that exchange messages through FIFOs.

mod element;
mod export;
mod import;
mod model;
mod parse;
mod print;
mod runtime;
mod stall;
pub(super) mod system;

use super::{Export, FormatError, FormatErrorKind, ReadOptions, Result, Runtime, purpose};
use crate::Plan;

pub(super) fn read(text: &str, options: &ReadOptions) -> Result<(Plan, Vec<String>)> {
    let algo = parse::parse(text)?;
    let plan = import::import(&algo, options.collective)?;
    let mut warnings = Vec::from_iter(purpose::overwrites_input(&plan));
    let stall = stall::find(&algo);
    match options.runtime {
        Some(runtime) => {
            require(runtime, runtime::objections(&algo, runtime).into_iter().chain(stall))?
        }
        None => warnings.extend(stall),
    }
    Ok((plan, warnings))
}

pub(super) fn write(plan: &Plan, runtime: Option<Runtime>) -> Result<Export> {
    let algo = export::export(plan, runtime)?;
    let mut warnings = export::losses(plan, &algo);
    warnings.extend(purpose::overwrites_input(plan));
    match runtime {
        Some(runtime) => require(runtime, runtime::objections(&algo, runtime))?,
        None => warnings.extend(
            Runtime::ALL
                .into_iter()
                .filter_map(|runtime| refusal(runtime, runtime::objections(&algo, runtime))),
        ),
    }
    Ok(Export { text: algo.to_string(), warnings })
}

fn refusal(runtime: Runtime, objections: impl IntoIterator<Item = String>) -> Option<String> {
    let objections: Vec<_> = objections.into_iter().collect();
    (!objections.is_empty())
        .then(|| format!("{runtime} cannot run this: {}", objections.join("; ")))
}

fn require(runtime: Runtime, objections: impl IntoIterator<Item = String>) -> Result<()> {
    refusal(runtime, objections)
        .map_or(Ok(()), |message| Err(FormatError::new(FormatErrorKind::RuntimeLimit, message)))
}
