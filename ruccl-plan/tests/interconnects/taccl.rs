//! TACCL's dialect of MSCCL JSON, and keys that are nearly known.

use ruccl_plan::formats::{self, Content, FormatError, FormatErrorKind, ReadOptions, Report};
use ruccl_plan::{Collective, Goal};
use serde_json::{Value, json};

/// A reduce-scatter of two chunks a share, on two nodes of one rank.
const SAMPLE: &str = include_str!("../files/samples/reduce_scatter.taccl.json");

fn read(text: &str) -> Result<Report, FormatError> {
    formats::read(text.as_bytes(), &ReadOptions::default())
}

fn edited(edit: impl FnOnce(&mut Value)) -> String {
    let mut file = serde_json::from_str(SAMPLE).unwrap();
    edit(&mut file);
    file.to_string()
}

#[test]
fn a_collective_that_is_stored_in_chunks_is_recognised() {
    let report = read(SAMPLE).unwrap();
    let plan = report.plan().unwrap();
    assert_eq!(plan.spec().goal, Goal::Standard(Collective::ReduceScatter));
    assert_eq!((plan.schedule().chunks_per_share, plan.spec().ranks_per_node), (2, Some(1)));
    assert_eq!(report.warnings, [""; 0]);
    assert_eq!(report.lockstep.unwrap().size().rounds, 2);
}

#[test]
fn a_wrong_send_is_found() {
    for (send, kind, words) in [
        (
            json!([0, 1, 0, 0, 0, null]),
            FormatErrorKind::WrongResult,
            "rank 0 stores it, and so loses",
        ),
        (json!([1, 1, 0, 0, 0, "rrc"]), FormatErrorKind::WrongResult, "at address 0"),
        (json!([0, 1, 1, 0, 0, "rrc"]), FormatErrorKind::Invalid, "no link from rank 1 to rank 1"),
        (json!([0, 1, 0, 0, 0, "max"]), FormatErrorKind::Malformed, "expected `rrc`"),
        (json!([0, 1]), FormatErrorKind::Malformed, "a send of 3 to 6 entries"),
    ] {
        let error = read(&edited(|file| file["steps"][0]["sends"][0] = send)).unwrap_err();
        assert!(error.kind() == kind && error.message().contains(words), "{error:?}");
    }
    let twice = edited(|file| {
        file["steps"][0]["sends"].as_array_mut().unwrap().push(json!([0, 1, 0, 5, 0, "rrc"]));
    });
    assert!(read(&twice).unwrap_err().message().contains("counts some data twice"));
}

/// Its `combine` command keeps the addresses of one share in the collective and the maps.
#[test]
fn the_header_of_its_all_reduce_can_be_mended() {
    let text = edited(|file| {
        let part =
            |rank, addr| json!({"sccl_type": "chunk", "pre": [rank], "post": [0, 1], "addr": addr});
        file["collective"]["name"] = json!("Allreduce(n=2),chunks=2");
        file["collective"]["chunks"] = json!([part(0, 0), part(0, 1), part(1, 0), part(1, 1)]);
        file["input_map"] = json!({"0": [0, 1], "1": [0, 1]});
        file["output_map"] = file["input_map"].clone();
        (file["instance"]["steps"], file["instance"]["chunks"]) = (json!(2), json!(4));
        let sends = [0, 1, 2, 3].map(|it| json!([it, it / 2, 1 - it / 2, 9, 0, null]));
        file["steps"].as_array_mut().unwrap().push(json!({"rounds": 9, "sends": sends}));
    });
    assert!(read(&text).unwrap_err().message().contains("The schedule is right"));
    let mended = formats::read(text.as_bytes(), &ReadOptions::default().with_repair()).unwrap();
    assert_eq!(mended.plan().unwrap().spec().goal, Goal::Standard(Collective::AllReduce));
}

#[test]
fn a_topology_is_its_node_copied_and_joined() {
    let text = json!({
        "sccl_type": "topology", "name": "t", "copies": 3, "ngpus_per_node": 2,
        "node_links": [[0, 2], [2, 0]], "node_invbws": [[0, 20], [20, 0]], "remote_invbw": 100,
        "internode_conn": {"1": [0]}, "local_switches": [[0, 1], [0, 1]],
    });
    let Content::Topology(topology) = read(&text.to_string()).unwrap().content else { panic!() };
    let bandwidth = |from, to| topology.link(from, to).map(|link| link.bandwidth);
    assert_eq!([bandwidth(2, 3), bandwidth(3, 4), bandwidth(4, 3)], [Some(10), Some(1), None]);
    let listed = topology.to_string();
    assert!(
        listed.contains("rank 2 -> ranks 2, 3: 100 GB/s (10), \"rank 2 switch out\""),
        "{listed}"
    );
    assert!(listed.contains("rank 3 -> ranks 0, 1, 4, 5: 10 GB/s (1), \"rank 3 network out\""));
}

#[test]
fn a_key_that_is_nearly_known_draws_a_warning() {
    let topology = |key: &str| {
        format!(
            r#"{{"msccl_type": "topology", "name": "", "switches": [], "links": [[0]], "{key}": 1}}"#
        )
    };
    for (key, meant) in [
        ("unit_bytes_per_sec", "unit_bytes_per_second"),
        ("unitBytesPerSecond", "unit_bytes_per_second"),
        ("latency", "latencies_us"),
        ("rank_per_node", "ranks_per_node"),
    ] {
        let expected = format!("the key {key:?} is ignored; did you mean {meant:?}?");
        assert_eq!(read(&topology(key)).unwrap().warnings, [expected]);
    }
    for key in ["note", "comment", "author", "version", "$schema"] {
        assert_eq!(read(&topology(key)).unwrap().warnings, [""; 0]);
    }
    let error = read(&topology("a").replace("links", "link")).unwrap_err();
    assert!(
        error.message().contains("missing field `links` (the key \"link\" is ignored"),
        "{error}"
    );

    let plan = include_str!("../files/samples/version_1.ruccl.json");
    let warnings = read(&plan.replacen('{', r#"{"maxbytes": 4, "#, 1)).unwrap().warnings;
    assert_eq!(warnings, [r#"the key "maxbytes" is ignored; did you mean "max_bytes"?"#]);
}
