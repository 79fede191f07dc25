//! What every fuzz target does: read a file, and distrust it if it is accepted.

#[path = "../../../ruccl-plan/tests/files/oracle.rs"]
mod oracle;

use libfuzzer_sys::Corpus;
use ruccl_plan::formats::{
    self, Content, Export, Format, ReadOptions, Report, Runtime, WriteOptions,
};
use ruccl_plan::{Plan, Topology};

/// The oracles are slow, and a few changed digits can ask for a very large plan.
const MAX_CHUNKS_CHECKED: usize = 2000;
const MAX_RANKS_CHECKED: usize = 32;

/// Panics if a reader does, or if it accepts a wrong plan. Keeps the corpus to files of `format`.
pub fn read(bytes: &[u8], format: Format) -> Corpus {
    let Ok(report) = formats::read(bytes, &ReadOptions::default().with_repair()) else {
        return Corpus::Keep;
    };
    if let Some(plan) = report.plan().ok().filter(|plan| chunks(plan) <= MAX_CHUNKS_CHECKED) {
        oracle::check_plan(plan);
        if let Some(xml) = str::from_utf8(bytes).ok().filter(|text| is_plain_xml(text)) {
            oracle::check_xml(xml, plan);
        }
        check_exports(plan);
        check_runtimes(bytes, &report);
    }
    if let Content::Topology(topology) = &report.content {
        check_topology(topology);
    }
    if let Some(machine) = &report.machine {
        assert!(!machine.to_string().is_empty());
        machine.topology(2).iter().for_each(check_topology);
    }
    if report.format == format { Corpus::Keep } else { Corpus::Reject }
}

/// It can be listed and drawn, and its file holds the same topology.
fn check_topology(topology: &Topology) {
    if topology.ranks() > MAX_RANKS_CHECKED {
        return;
    }
    assert!(topology.to_string().starts_with("Links"));
    topology.to_svg().unwrap();
    let text = Export::from(topology).text;
    let again = formats::read(text.as_bytes(), &ReadOptions::default()).unwrap().content;
    let Content::Topology(again) = again else { panic!("{again:?} is no topology") };
    let bandwidths =
        |it: &Topology| Vec::from_iter(it.links().map(|it| (it.from, it.to, it.bandwidth)));
    assert_eq!((bandwidths(&again), again.switches()), (bandwidths(topology), topology.switches()));
}

fn chunks(plan: &Plan) -> usize {
    let schedule = plan.schedule();
    let buffers = (plan.input_shares() + plan.output_shares()) * schedule.chunks_per_share;
    plan.spec().ranks * (buffers + schedule.scratch_chunks)
}

/// Whether the oracle's simple parser reads it as a full one does: a tag a line, nested by
/// indentation, and nothing that needs XML's finer rules.
fn is_plain_xml(text: &str) -> bool {
    let starts = ["<algo ", "  <gpu ", "    <tb ", "      <step "];
    let ends = ["</algo>", "  </gpu>", "    </tb>"];
    let mut depth = 0;
    let is_plain = |line: &str| {
        if depth > 0 && ends.get(depth - 1) == Some(&line) {
            depth -= 1;
            return true;
        }
        let Some(rest) = starts.get(depth).and_then(|start| line.strip_prefix(start)) else {
            return false;
        };
        depth += usize::from(!line.ends_with("/>"));
        let is_word =
            |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
        let is_attribute = |text: &str| {
            let parts = text.strip_suffix('"').and_then(|it| it.split_once("=\""));
            parts.is_some_and(|(name, value)| is_word(name) && is_word(value) && !is_padded(value))
        };
        line.starts_with("<algo ") && !rest.contains('<')
            || rest.trim_end_matches(['/', '>']).split(' ').all(is_attribute)
    };
    text.contains(" coll=\"") && text.lines().all(is_plain)
}

/// The oracle compares ids as text.
fn is_padded(number: &str) -> bool {
    number.parse::<i64>().is_ok_and(|value| value.to_string() != number)
}

fn check_exports(plan: &Plan) {
    for format in [Format::RucclJson, Format::MscclXml] {
        let text = formats::write(plan, format, &WriteOptions::default()).unwrap().text;
        let report = formats::read(text.as_bytes(), &ReadOptions::default()).unwrap();
        let mut again = report.plan().unwrap().schedule().clone();
        // XML cannot state a custom result.
        (again.spec.goal, again.chunks_per_share) =
            (plan.spec().goal.clone(), plan.schedule().chunks_per_share);
        again.verify().unwrap();
    }
}

/// What is written for a runtime fits it, and a file that fits one can be converted for it.
fn check_runtimes(bytes: &[u8], report: &Report) {
    for (runtime, format) in [
        (Runtime::Msccl, Format::MscclXml),
        (Runtime::Rccl, Format::MscclXml),
        (Runtime::MscclExecutor, Format::MscclXml),
        (Runtime::Mscclpp, Format::MscclppJson),
    ] {
        let read =
            |bytes: &[u8]| formats::read(bytes, &ReadOptions::default().with_runtime(runtime));
        match report.convert(format, &WriteOptions::default().with_runtime(runtime)) {
            Ok(export) => _ = read(export.text.as_bytes()).unwrap(),
            Err(error) => assert!(read(bytes).is_err(), "{error}"),
        }
    }
}
