//! Plan files: reading, proving, writing and keeping them.

mod executor;
mod limits;
mod mscclpp;
mod mscclpp_export;
mod mutation;
mod oracle;
mod released;
mod round_trip;
mod runtimes;
mod saved;
mod store;
mod xml;

use ruccl_plan::formats::{
    self, Format, FormatError, FormatErrorKind, ReadOptions, Report, WriteOptions,
};
use ruccl_plan::{Plan, Spec};

/// One small right plan in each format.
const SAMPLES: [(Format, &str); 4] = [
    (Format::MscclXml, include_str!("samples/ring.xml")),
    (Format::MscclJson, include_str!("samples/ring.msccl.json")),
    (Format::MscclppJson, include_str!("samples/one_sided.json")),
    (Format::RucclJson, include_str!("samples/version_1.ruccl.json")),
];

fn read(text: impl AsRef<[u8]>) -> Result<Report, FormatError> {
    formats::read(text.as_ref(), &ReadOptions::default())
}

#[track_caller]
fn plan_of(text: impl AsRef<[u8]>) -> Plan {
    read(text).unwrap().plan().unwrap().clone()
}

#[track_caller]
fn write(plan: &Plan, format: Format) -> String {
    formats::write(plan, format, &WriteOptions::default()).unwrap().text
}

#[track_caller]
fn with_spec(plan: &Plan, change: impl FnOnce(&mut Spec)) -> Plan {
    let mut schedule = plan.schedule().clone();
    change(&mut schedule.spec);
    schedule.verify().unwrap()
}

/// Asserts that `text` is refused with an error of this kind that contains `words`.
#[track_caller]
fn refused(text: impl AsRef<[u8]>, kind: FormatErrorKind, words: &str) {
    let error = read(text).unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(words), "{error}");
}

/// Replaces the first `old`, which must be there.
#[track_caller]
fn edited(text: &str, old: &str, new: &str) -> String {
    assert!(text.contains(old), "no {old} in {text}");
    text.replacen(old, new, 1)
}
