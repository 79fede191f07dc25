//! The XML of MSCCL and RCCL: on each gpu, thread blocks that exchange messages through FIFOs.

mod element;
mod export;
mod header;
mod import;
mod model;
mod parse;
mod print;
mod runtime;
pub(super) mod system;

use header::Dialect;
use model::Algo;
use runtime::{Profile, stall};

use super::{Export, ReadOptions, Result, Runtime, purpose};
use crate::Plan;

pub(super) fn read(text: &str, options: &ReadOptions) -> Result<(Plan, Vec<String>)> {
    let mut algo = parse::parse(text)?;
    let plan = import::import(&algo, options.collective)?;
    import::drop_needless_copies(&mut algo, &plan);
    let mut warnings = Vec::from_iter(purpose::overwrites_input(&plan));
    warnings.extend(algo.coll.as_deref().and_then(purpose::misspelt));
    match options.runtime.and_then(Profile::of) {
        Some(profile) => {
            profile.runtime.require(&runtime::objections(&algo, profile))?;
            warnings.extend(purpose::only_for_root(&plan));
        }
        None => {
            warnings.extend(runtime::silent_faults(&algo));
            let is_for_rccl = algo.dialect() == Dialect::Rccl;
            let likely = if is_for_rccl { &Profile::RCCL } else { &Profile::MSCCL };
            warnings.extend(stall::find(&algo, likely));
        }
    }
    Ok((plan, warnings))
}

/// `original` is the XML that `plan` was read from. Its thread blocks are kept if they can run.
pub(super) fn write(
    plan: &Plan,
    runtime: Option<Runtime>,
    original: Option<&str>,
) -> Result<Export> {
    let target = runtime.and_then(Profile::of);
    let kept = original.and_then(|text| export::keep(parse::parse(text).ok()?, plan, target));
    let algo = kept.map_or_else(|| export::export(plan, target), Ok)?;
    let mut warnings = losses(plan, &algo);
    warnings.extend(purpose::overwrites_input(plan));
    let check = |it: &Profile| it.runtime.require(&runtime::objections(&algo, it));
    match target {
        Some(profile) => check(profile)?,
        None => {
            warnings.extend(Profile::ALL.iter().filter_map(|it| Some(check(it).err()?.to_string())))
        }
    }
    Ok(Export { text: algo.to_string(), warnings })
}

/// Warnings about what the file cannot say.
fn losses(plan: &Plan, algo: &Algo) -> Vec<String> {
    let narrowed = algo.extras.max_bytes.map(|_| {
        "msccl allocates scratch for the largest size at once, so it will use this only below \
         128 MiB; add maxBytes to change that"
            .to_owned()
    });
    purpose::losses(plan, "XML").chain(narrowed).collect()
}
