//! `ruccl plan list`.

use std::io::Write;

use ruccl_plan::formats::ReadOptions;
use ruccl_plan::{PlanStore, Quoted, Spec};

use super::shared::{counted, load, summary};
use crate::exit::{Outcome, Status};

pub(super) fn run(out: &mut dyn Write) -> Outcome {
    let store = PlanStore::from_env()?;
    let files = store.files()?;
    writeln!(out, "{} in {}", counted(files.len(), "plan file"), store.folder().display())?;
    let mut status = Status::Good;
    for file in files {
        match load(&file, &ReadOptions::default()).and_then(|report| Ok(report.plan()?.clone())) {
            Ok(plan) => writeln!(out, "{}\n  {}", summary(&plan), details(plan.spec()))?,
            Err(failure) => status = status.max(failure.report()),
        }
    }
    Ok(status)
}

fn details(spec: &Spec) -> String {
    let sizes = match (*spec.bytes.start(), *spec.bytes.end()) {
        (0, u64::MAX) => "any size".to_owned(),
        (least, u64::MAX) => format!("{} or more", size(least)),
        (least, most) => format!("{} to {}", size(least), size(most)),
    };
    let nodes = spec.ranks_per_node.map(|size| format!("{} a node", counted(size, "rank")));
    let hints = [counted(spec.instances, "instance"), spec.protocol.to_string()];
    let tags = spec.tags.iter().map(|(key, value)| format!("{}: {}", Quoted(key), Quoted(value)));
    [sizes].into_iter().chain(nodes).chain(hints).chain(tags).collect::<Vec<_>>().join(", ")
}

/// In the largest unit that gives a whole number.
fn size(bytes: u64) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    let unit = units.into_iter().find(|&(bits, _)| bytes > 0 && bytes.trailing_zeros() >= bits);
    let (bits, name) = unit.unwrap_or((0, "B"));
    format!("{} {name}", bytes >> bits)
}
