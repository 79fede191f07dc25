//! The JSON of msccl-tools, formerly SCCL: an algorithm, a topology or a collective.

mod algorithm;
mod collective;
mod header;
mod json;
mod taccl;
mod topology;

pub(super) use json::Kind;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::machine::within;
use super::{Content, Export, Format, ReadOptions, Report, Result, keys};
use crate::limits::{MAX_RANKS, MAX_SWITCHES};
use crate::lockstep::{Algorithm, Conditions};
use crate::{Collective, Plan, Protocol, Topology};

pub(super) fn read(text: &str, options: &ReadOptions) -> Result<Report> {
    let (mut warnings, mut lockstep) = (Vec::new(), None);
    let json::TopLevel { kind, topology: mut outline } = serde_json::from_str(text)?;
    if matches!(kind, json::Kind::Topology) {
        outline = serde_json::from_str(text)?;
    }
    within("ranks", outline.links.len().max(outline.node_links.len()), MAX_RANKS)?;
    within("switches", outline.switches.len(), MAX_SWITCHES)?;
    let is_taccl = outline.links.is_empty() && !outline.node_links.is_empty();
    let content = match kind {
        json::Kind::Topology if is_taccl => {
            Content::Topology(parse::<taccl::Topology>(text, &mut warnings)?.read()?)
        }
        json::Kind::Topology => Content::Topology(topology::read(parse(text, &mut warnings)?)?),
        json::Kind::Collective => {
            let object: json::Collective = parse(text, &mut warnings)?;
            if !object.triggers.is_empty() {
                warnings.push("its triggers are ignored: they do not change the result".to_owned());
            }
            Content::Collective(collective::read(object)?)
        }
        json::Kind::Algorithm => {
            let read = if is_taccl {
                let file: taccl::Algorithm = parse(text, &mut warnings)?;
                file.read(|file| algorithm::read(file, options.repair, &mut warnings))?
            } else {
                algorithm::read(parse(text, &mut warnings)?, options.repair, &mut warnings)?
            };
            Content::Plan(computing(lockstep.insert(read).plan().clone(), options.collective)?)
        }
    };
    Ok(Report { lockstep, ..Report::new(Format::MscclJson, content, warnings) })
}

pub(super) fn kind(text: &str) -> Result<Kind> {
    Ok(serde_json::from_str::<json::TopLevel>(text)?.kind)
}

fn parse<T: DeserializeOwned>(text: &str, warnings: &mut Vec<String>) -> Result<T> {
    keys::parse(text, json::KEYS, warnings)
}

/// Proves the plan again for the collective that the caller names, if any.
fn computing(plan: Plan, collective: Option<Collective>) -> Result<Plan> {
    let Some(collective) = collective else { return Ok(plan) };
    let mut schedule = plan.into_schedule();
    schedule.spec.goal = collective.into();
    Ok(schedule.verify()?)
}

pub(super) fn write(plan: &Plan) -> Result<Export> {
    let (spec, mut transfers) = (plan.spec(), plan.schedule().steps.iter().flatten());
    let extras = [
        (spec.in_place, "that it is in place"),
        (spec.instances != 1, "its number of instances"),
        (spec.protocol != Protocol::default(), "its protocol"),
        (spec.bytes != (0..=u64::MAX), "its range of sizes"),
        (!spec.tags.is_empty(), "its tags"),
        (transfers.any(|transfer| transfer.channel.is_some()), "its channels"),
    ];
    let lost: Vec<&str> =
        extras.into_iter().filter_map(|(has, what)| has.then_some(what)).collect();
    let mut export = Export::from(&Algorithm::from_plan(plan, None)?);
    if !lost.is_empty() {
        export.warnings.push(format!("{} leaves out: {}", Format::MscclJson, lost.join(", ")));
    }
    Ok(export)
}

fn export(object: &impl Serialize) -> Export {
    let text = serde_json::to_string(object).expect("these objects have no key that JSON lacks");
    Export { text: text + "\n", warnings: Vec::new() }
}

/// As MSCCL JSON, with its own topology and rounds.
impl From<&Algorithm> for Export {
    fn from(algorithm: &Algorithm) -> Self {
        export(&algorithm::write(algorithm))
    }
}

/// As an MSCCL topology file, laid out for editing.
impl From<&Topology> for Export {
    fn from(topology: &Topology) -> Self {
        Self { text: topology::to_text(topology), warnings: Vec::new() }
    }
}

/// As an MSCCL collective file.
impl From<&Conditions> for Export {
    fn from(conditions: &Conditions) -> Self {
        export(&collective::write(conditions))
    }
}
