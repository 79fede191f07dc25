//! Plans written for MSCCL++.

use std::panic::{AssertUnwindSafe, catch_unwind};

use ruccl_plan::formats::FormatErrorKind::{RuntimeLimit, Unsupported};
use ruccl_plan::formats::{self, Export, Format, FormatError, ReadOptions, Runtime, WriteOptions};
use ruccl_plan::{Collective, CustomCollective, Plan, PlanBuilder, Protocol, Spec, algorithms};
use serde_json::Value;

use crate::round_trip::{arbitrary_plan, built_ins, traffic};
use crate::{SAMPLES, edited, executor, read, with_spec};

fn export(plan: &Plan) -> Result<Export, FormatError> {
    formats::write(plan, Format::MscclppJson, &WriteOptions::default())
}

/// The plan in `json`, to which the runtime must have no objection.
#[track_caller]
fn read_back(json: &str) -> Plan {
    let report =
        formats::read(json.as_bytes(), &ReadOptions::default().with_runtime(Runtime::Mscclpp));
    report.unwrap_or_else(|error| panic!("{error}\n{json}")).plan().unwrap().clone()
}

fn on_nodes(plan: &Plan, size: usize, protocol: Protocol) -> Plan {
    with_spec(plan, |spec| (spec.ranks_per_node, spec.protocol) = (Some(size), protocol))
}

#[test]
fn every_built_in_algorithm_is_written_with_the_same_meaning_and_traffic() {
    for (nodes, size) in [(1, 1), (2, 2), (3, 2)] {
        for (seed, plan) in (0..).zip(built_ins(nodes, size)) {
            for protocol in [Protocol::Simple, Protocol::Ll] {
                let plan = on_nodes(&plan, size, protocol);
                let plan = with_spec(&plan, |spec| spec.bytes = 6 << 10..=6 << 16);
                let json = export(&plan).unwrap().text;
                let again = read_back(&json);
                assert_eq!((again.spec(), traffic(&again)), (plan.spec(), traffic(&plan)));
                if nodes < 3 && plan.spec().instances == 1 {
                    executor::check(&json, &plan, seed);
                }
            }
        }
    }
}

#[test]
fn arbitrary_plans_are_written_right() {
    for seed in 0..120 {
        let plan = arbitrary_plan(&mut fastrand::Rng::with_seed(seed));
        let size = if plan.spec().ranks.is_multiple_of(2) { 2 } else { 1 };
        let plan = on_nodes(&plan, size, [Protocol::Simple, Protocol::Ll][seed as usize % 2]);
        let json = export(&plan).unwrap().text;
        // The format cannot state the result, so it is put back.
        with_spec(&read_back(&json), |spec| spec.goal = plan.spec().goal.clone());
        if seed % 3 == 0 {
            executor::check(&json, &plan, seed);
        }
    }
}

#[test]
fn long_and_wide_plans_are_spread_over_blocks_and_operations() {
    let long = algorithms::ring(Collective::AllReduce, 12).unwrap();
    let wide = algorithms::direct(Collective::Reduce { root: 20 }, 40).unwrap();
    for plan in [long, with_spec(&wide, |spec| spec.in_place = true)] {
        for protocol in [Protocol::Simple, Protocol::Ll] {
            let plan = on_nodes(&plan, 4, protocol);
            assert_eq!(read_back(&export(&plan).unwrap().text).spec().goal, plan.spec().goal);
        }
    }
}

/// The model must be able to see the faults that it is there for.
#[test]
fn a_file_is_wrong_without_its_nops_its_barrier_or_its_double_scratch() {
    let fails = |plan: &Plan, json: &str| {
        read(json).unwrap();
        (0..30).any(|seed| {
            catch_unwind(AssertUnwindSafe(|| executor::check(json, plan, seed))).is_err()
        })
    };
    let all_gather = algorithms::direct(Collective::AllGather, 2).unwrap();
    let simple = export(&all_gather).unwrap().text;
    assert!(!fails(&all_gather, &simple));
    assert!(fails(&all_gather, &simple.replace("{\"name\":\"nop\"},", "")));

    let broadcast = algorithms::direct(Collective::Broadcast { root: 0 }, 2).unwrap();
    for protocol in [Protocol::Simple, Protocol::Ll] {
        let plan = on_nodes(&broadcast, 2, protocol);
        let mut file: Value = serde_json::from_str(&export(&plan).unwrap().text).unwrap();
        assert!(!fails(&plan, &file.to_string()));
        for gpu in file["gpus"].as_array_mut().unwrap() {
            let barrier = gpu["threadblocks"][0]["ops"].as_array_mut().unwrap();
            barrier.retain(|op| op["name"] != "signal" && op["name"] != "wait");
        }
        assert!(fails(&plan, &file.to_string()), "{protocol}");
    }

    let plan = on_nodes(&all_gather, 2, Protocol::Ll);
    let single = edited(&export(&plan).unwrap().text, "buffer\":true", "buffer\":false");
    assert!(fails(&plan, &single));
}

#[test]
fn the_size_range_is_cut_to_what_the_runtime_can_address() {
    let plan =
        on_nodes(&algorithms::direct(Collective::AllGather, 4).unwrap(), 4, Protocol::Simple);
    // Four chunks below 4 GiB in all; and three chunks of packets in half of the shared scratch.
    for (protocol, most) in
        [(Protocol::Simple, (1 << 32) - 64), (Protocol::Ll, (32 << 20) / 48 * 64)]
    {
        let Export { text, warnings, .. } = export(&on_nodes(&plan, 4, protocol)).unwrap();
        assert_eq!(read_back(&text).spec().bytes, 0..=most);
        assert!(warnings[0].starts_with(&format!("it takes messages of at most {most} bytes")));
    }
    let huge = with_spec(&plan, |spec| spec.bytes = 1 << 31..=1 << 32);
    assert!(export(&huge).unwrap_err().message().ends_with("min_message_size in 32 signed bits"));
}

#[test]
fn what_is_assumed_or_lost_is_a_warning() {
    let ring = algorithms::ring(Collective::ReduceScatter, 4).unwrap();
    let warnings = |change: fn(&mut Spec)| {
        let plan = with_spec(&ring, |spec| (spec.ranks_per_node, spec.bytes) = (Some(4), 0..=4096));
        export(&with_spec(&plan, change)).unwrap().warnings.concat()
    };
    assert_eq!(warnings(|_| {}), "");
    assert!(warnings(|spec| spec.ranks_per_node = None).contains("taken to share a node"));
    assert!(warnings(|spec| spec.protocol = Protocol::Ll128).contains("written for Simple"));
    assert!(warnings(|spec| spec.protocol = Protocol::Ll).contains("plain data in scratch"));
}

#[test]
fn what_the_runtime_cannot_hold_is_refused() {
    let error =
        export(&algorithms::ring(Collective::AllGather, 2).unwrap().replicate(110).unwrap());
    assert_eq!(error.as_ref().unwrap_err().kind(), RuntimeLimit);
    assert!(error.unwrap_err().message().contains("more than 108 thread blocks"));

    let no_output = PlanBuilder::new("nothing", CustomCollective::new("nothing", 1, 0), 1, 1);
    assert_eq!(export(&no_output.build().unwrap()).unwrap_err().kind(), Unsupported);
}

#[test]
fn converting_keeps_a_file_that_the_runtime_can_run_and_rewrites_one_that_it_cannot() {
    let convert = |json: &str| {
        read(json).unwrap().convert(Format::MscclppJson, &WriteOptions::default()).unwrap().text
    };
    let json = export(&algorithms::ring(Collective::AllReduce, 2).unwrap()).unwrap().text;
    let tuned = edited(&json, "{", "{\"num_threads_per_block\":512,");
    assert_eq!(convert(&tuned), tuned);
    read_back(&convert(&json.replace("\"output_chunks\":2", "\"output_chunks\":0")));
    read_back(&convert(SAMPLES[2].1));
}

#[test]
fn what_the_runtime_cannot_load_or_gets_wrong_is_named() {
    let json = export(&algorithms::ring(Collective::AllReduce, 2).unwrap()).unwrap().text;
    for (old, new, words) in [
        ("\"output_chunks\":2", "\"output_chunks\":0", "neither may be 0"),
        ("buffer\":false", "buffer\":true", "the first half of a double scratch"),
        (
            "\"access_channel_types\":[\"memory\"]",
            "\"access_channel_types\":[]",
            "only through its",
        ),
        ("\"wait\",\"channel_type\":\"memory\"", "\"wait\"", "needs a channel_type"),
    ] {
        let json = edited(&json, old, new);
        read(&json).unwrap();
        let options = ReadOptions::default().with_runtime(Runtime::Mscclpp);
        let error = formats::read(json.as_bytes(), &options).unwrap_err();
        assert!(error.kind() == RuntimeLimit && error.message().contains(words), "{error}");
    }
}

#[test]
fn a_file_without_its_nops_is_refused_for_the_runtime_and_mended_by_converting() {
    let plan = on_nodes(&algorithms::ring(Collective::AllReduce, 2).unwrap(), 2, Protocol::Simple);
    let racy = export(&plan).unwrap().text.replace(r#"{"name":"nop"},"#, "");
    let for_runtime = ReadOptions::default().with_runtime(Runtime::Mscclpp);
    let error = formats::read(racy.as_bytes(), &for_runtime).unwrap_err();
    assert!(error.message().contains("cannot run this: a nop is missing"), "{error}");

    let mended = read(racy).unwrap().convert(Format::MscclppJson, &WriteOptions::default());
    let report = formats::read(mended.unwrap().text.as_bytes(), &for_runtime).unwrap();
    assert_eq!(report.warnings, [""; 0]);
}
