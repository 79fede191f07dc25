//! The limits and the finite buffers of MSCCL and RCCL.

use ruccl_plan::formats::{
    self, Export, Format, FormatError, FormatErrorKind, ReadOptions, Runtime, WriteOptions,
};
use ruccl_plan::{Collective, Plan, algorithms};

use crate::xml::{all_reduce, pair};
use crate::{SAMPLES, edited, plan_of, read, write};

/// Why `runtime` cannot run a right plan.
fn objection(xml: &str, runtime: Runtime) -> Option<String> {
    let error =
        formats::read(xml.as_bytes(), &ReadOptions::default().with_runtime(runtime)).err()?;
    assert_eq!(error.kind(), FormatErrorKind::RuntimeLimit, "{error}");
    Some(error.to_string())
}

fn write_for(plan: &Plan, runtime: Runtime) -> Result<Export, FormatError> {
    formats::write(plan, Format::MscclXml, &WriteOptions::default().with_runtime(runtime))
}

fn exchange(chunks: usize) -> String {
    pair("allreduce", chunks, true, &[&format!("s i 0 i 0 {chunks}; rrc i 0 i 0 {chunks}")])
}

#[test]
fn a_plan_that_stalls_in_finite_buffers_is_a_warning_or_under_a_runtime_an_error() {
    for (protocol, capacity) in [("Simple", 2), ("LL", 8)] {
        let xml = |chunks| edited(&exchange(chunks), "Simple", protocol);
        assert_eq!(read(xml(capacity)).unwrap().warnings, [""; 0]);
        assert_eq!(objection(&xml(capacity), Runtime::Msccl), None);

        let stall =
            "gpu 0 tb 0 step 0 (s) waits for ever for room on channel 0 from gpu 0 to gpu 1";
        assert!(read(xml(capacity + 1)).unwrap().warnings[0].ends_with(stall));
        assert!(objection(&xml(capacity + 1), Runtime::Msccl).unwrap().ends_with(stall));
    }
}

#[test]
fn exporting_a_plan_that_stalls_mends_it() {
    let again = write_for(&plan_of(exchange(100)), Runtime::Msccl).unwrap().text;
    assert_eq!(objection(&again, Runtime::Msccl), None);
}

#[test]
fn what_a_runtime_cannot_load_is_named() {
    let with = |more: &str| all_reduce(&[&format!("s i 0 i 0 1; rrc i 0 i 0 1{more}")]);
    let right = with("");
    let merged = "cpy i 0 s 0 2; re i 0 s 0 2; re i 0 s 0 1";
    for (xml, words) in [
        (edited(&right, " proto=\"Simple\"", ""), "<algo> lacks proto"),
        (
            edited(&right, "nchannels=\"1\"", "nchannels=\"33\""),
            "has 33 channels, and the limit is 32",
        ),
        (edited(&right, "<algo", "<algo nthreads=\"100\""), "nthreads 100"),
        (edited(&right, "\"pair\"", "'pair'"), "cannot read single quotes"),
        (format!("<?xml version=\"1.0\"?>{right}"), "cannot read an XML declaration"),
        (
            edited(&right, "o_chunks=\"1\"", "o_chunks=\"2\""),
            "o_chunks 2, and the loader requires 1",
        ),
        (edited(&right, "i_chunks=\"1\"", "i_chunks=\"0\""), "uses i[0], but i_chunks is 0"),
        (with(&"; cpy i 0 s 0 1".repeat(255)), "gpu 0 tb 0 has 257 steps, and the limit is 256"),
        (with("; nop i -1 o -1 0"), "step 2 (nop) has no dependency"),
        (pair("custom", 72, true, &["cpy i 0 s 0 72"]), "has 72 chunks, and the limit is 71"),
        (pair("custom", 40000, true, &["cpy i 32768 s 0 1"]), "16 signed bits"),
        (pair("custom", 2, true, &[merged]), "step 2 (re) would be merged with the step before"),
    ] {
        plan_of(&xml);
        let objection = objection(&xml, Runtime::Msccl).unwrap_or_default();
        assert!(objection.contains(words), "{words}: {objection}");
    }
    assert!(
        objection(&right, Runtime::Rccl).unwrap().ends_with("lacks outofplace, minBytes, maxBytes")
    );
}

#[test]
fn written_xml_has_all_that_its_runtime_needs() {
    let collectives = [
        Collective::AllReduce,
        Collective::AllGather,
        Collective::ReduceScatter,
        Collective::AllToAll,
    ];
    for runtime in [Runtime::Msccl, Runtime::Rccl] {
        for collective in collectives {
            let plan = algorithms::hierarchical(collective, 4, 8).unwrap();
            let xml = write_for(&plan, runtime).unwrap().text;
            assert_eq!(objection(&xml, runtime), None);
            assert_eq!(plan_of(xml).spec(), plan.spec());
        }
        assert_eq!(objection(SAMPLES[0].1, runtime), None);
    }
}

#[test]
fn long_and_crowded_plans_are_spread_over_channels() {
    let long = algorithms::ring(Collective::AllReduce, 40).unwrap();
    let crowded = algorithms::direct(Collective::AllToAll, 40).unwrap();
    for plan in [long, crowded] {
        assert_eq!(objection(&write_for(&plan, Runtime::Rccl).unwrap().text, Runtime::Rccl), None);
    }
}

#[test]
fn passing_a_limit_is_a_warning_or_under_that_runtime_an_error() {
    let plan = algorithms::direct(Collective::AllToAll, 70).unwrap();
    let export = formats::write(&plan, Format::MscclXml, &WriteOptions::default()).unwrap();
    let message = "rccl cannot run this: gpu 0 has 70 thread blocks, and the limit is 64";
    assert_eq!(export.warnings, [message]);
    assert_eq!(write_for(&plan, Runtime::Rccl).unwrap_err().to_string(), message);
    write_for(&plan, Runtime::Msccl).unwrap();
}

#[test]
fn a_ring_is_one_block_of_fused_steps() {
    let xml = write(&algorithms::ring(Collective::AllReduce, 4).unwrap(), Format::MscclXml);
    let first_gpu = xml.split("</gpu>").next().unwrap();
    let kinds: Vec<_> =
        first_gpu.split("type=\"").skip(1).flat_map(|it| it.split('"').next()).collect();
    assert_eq!(kinds, ["s", "rrs", "rrs", "rrcs", "rcs", "rcs", "r"]);
}

#[test]
fn a_runtime_applies_only_to_xml() {
    let options = ReadOptions::default().with_runtime(Runtime::Rccl);
    let error = formats::read(SAMPLES[3].1.as_bytes(), &options).unwrap_err();
    assert_eq!(error.kind(), FormatErrorKind::Unsupported);
}
