//! Each subcommand's output and exit status.

use std::fs;

use serde_json::json;

use crate::Desk;

/// A desk with `right.xml`, `wrong.xml` and `broken.xml`.
fn desk() -> Desk {
    let desk = Desk::new();
    desk.run("generate ring all-reduce --ranks-per-node 4 -o right.xml").ends(0, "wrote right.xml");
    let right = fs::read_to_string(desk.path().join("right.xml")).unwrap();
    fs::write(desk.path().join("wrong.xml"), right.replacen("\"rrcs\"", "\"rcs\"", 1)).unwrap();
    fs::write(desk.path().join("broken.xml"), right + "Done.\n").unwrap();
    desk
}

#[test]
fn verify_reports_every_file_and_exits_with_the_worst() {
    let desk = desk();
    desk.run("verify right.xml").ends(0, "right.xml: valid: MSCCL XML, \"ring all-reduce 1x4\"");
    desk.run("verify wrong.xml right.xml").ends(1, "r0[0] missing").ends(1, "right.xml: valid");
    desk.run("verify broken.xml wrong.xml").ends(2, "broken.xml: unreadable: line 47, column 1");
    desk.run("verify absent.xml").ends(2, "absent.xml: unreadable");
    desk.run("verify right.xml --collective all-gather").ends(1, "invalid");
    desk.run("verify right.xml --collective all-reduce --root 1").ends(2, "all-reduce has no root");
    desk.run("verify").ends(2, "Usage");
}

#[test]
fn a_plan_whose_result_cannot_be_checked_passes_only_when_that_is_allowed() {
    let desk = desk();
    desk.write("typo.xml", &desk.read("wrong.xml").replace("\"allreduce\"", "\"allreduec\""));
    for command in ["verify", "run", "convert -o typo.ruccl.json", "install"] {
        desk.run(&format!("{command} typo.xml"))
            .ends(2, "unchecked")
            .ends(2, r#"the collective "allreduec" is unknown; did you mean "allreduce"?"#);
        desk.run(&format!("{command} typo.xml --collective all-reduce")).ends(1, "missing");
        desk.run(&format!("{command} typo.xml --allow-unchecked")).ends(0, "not checked");
    }
    desk.run("verify typo.ruccl.json").ends(2, "typo.ruccl.json: unchecked");
    let allowed = desk.run("verify --json --allow-unchecked typo.xml");
    assert_eq!(allowed.ends(0, "").verdict()["verdict"], "unchecked");
}

#[test]
fn verify_prints_json_for_scripts() {
    let desk = desk();
    let plan = json!({
        "name": "ring all-reduce 1x4", "collective": "all-reduce", "root": null, "result_checked": true,
        "ranks": 4, "in_place": true, "chunks_per_share": 4, "steps": 6,
    });
    let expected = json!({ "file": "right.xml", "verdict": "valid", "format": "MSCCL XML", "warnings": [], "plan": plan });
    assert_eq!(desk.run("verify --json right.xml").verdict(), expected);
    assert_eq!(
        desk.run("verify --json wrong.xml").ends(1, "").verdict()["error"]["kind"],
        "wrong-result"
    );
    assert_eq!(desk.run("verify --json broken.xml").ends(2, "").verdict()["error"]["line"], 47);
}

#[test]
fn a_closed_pipe_changes_no_verdict() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = desk().command("verify right.xml wrong.xml").stdout(writer).output().unwrap();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(1), &b""[..]));
}

#[test]
fn run_compares_with_the_expected_result() {
    let desk = desk();
    desk.run("run right.xml --elements 10")
        .ends(0, "480 bytes crossed ranks in 6 steps")
        .ends(0, "the result is right: 40 elements compared");
    desk.run("run wrong.xml").ends(1, "missing");
    desk.run("run right.xml --elements 18446744073709551615").ends(2, "the limit is");
}

#[test]
fn explain_follows_the_chunk_that_is_asked_for() {
    let desk = desk();
    desk.run("explain right.xml --chunk 2")
        .ends(
            0,
            "chunk 3 is the sum of input[3] of ranks 0 to 3, and ends in output[3] of ranks 0 to 3",
        )
        .ends(0, "step 0: rank 0 adds up input[2] of ranks 0, 3 into")
        .ends(
            0,
            "step 5: rank 1 copies output[2] of rank 0 to output[2] of rank 1 (the whole sum)",
        );
    desk.run("explain right.xml --chunk 4").ends(2, "the ids are 0 to 3");
    desk.run("explain wrong.xml").ends(1, "missing");
}

#[test]
fn convert_goes_through_every_format_and_writes_no_wrong_plan() {
    let desk = desk();
    desk.run("convert right.xml -o a.ruccl.json").ends(0, "wrote");
    desk.run("convert a.ruccl.json -o a.msccl.json").ends(0, "leaves out: that it is in place");
    desk.run("convert a.msccl.json -o a.xml --runtime rccl").ends(0, "wrote");
    desk.run("verify a.xml --runtime rccl").ends(0, "all-reduce on 4 ranks");
    desk.run("convert wrong.xml -o b.xml --repair").ends(1, "missing");
    desk.run("convert right.xml -o b.json")
        .ends(2, "must end in .xml, .msccl.json, .mscclpp.json or .ruccl.json");
    assert!(!desk.path().join("b.xml").exists());
}

#[test]
fn generate_takes_its_hints_and_refuses_what_does_not_exist() {
    let desk = Desk::new();
    let generate = |words| desk.run(&format!("generate {words} -o out.xml"));
    generate("hierarchical all-reduce --nodes 2 --ranks-per-node 4 --instances 2 --protocol LL128 --schedule manual")
        .ends(0, "all-reduce on 8 ranks, in place, 16 chunks a share, 8 steps");
    assert!(
        fs::read_to_string(desk.path().join("out.xml"))
            .unwrap()
            .contains(r#"proto="LL128" nchannels="6""#)
    );
    generate("two-step all-to-all --nodes 3 --ranks-per-node 2").ends(0, "out of place");
    generate("tree reduce --root 2 --ranks-per-node 5").ends(0, "reduce with root 2");
    generate("two-step all-reduce --ranks-per-node 2")
        .ends(2, "no two-step algorithm for all-reduce");
    generate("ring all-reduce --ranks-per-node 2 --schedule manual").ends(2, "only hierarchical");
    generate("ring all-reduce --ranks-per-node 0").ends(2, "at least one rank");
    generate("ring all-reduce --nodes 99999999999 --ranks-per-node 99999999999")
        .ends(2, "the limit is");
    generate("direct all-to-all --ranks-per-node 70")
        .ends(0, "warning: out.xml: rccl cannot run this");
    generate("direct all-to-all --ranks-per-node 70 --runtime rccl").ends(1, "70 thread blocks");
}

#[test]
fn install_verifies_first_and_list_shows_the_result() {
    let desk = desk();
    desk.run("list").ends(0, "0 plan files in cache");
    desk.run("install right.xml wrong.xml").ends(1, "missing");
    assert!(!desk.path().join("cache").exists());

    desk.run("install").ends(0, "all-reduce 8x8 1K-8M");
    desk.run("install right.xml --name mine").ends(0, "installed");
    desk.run("list")
        .ends(0, "5 plan files")
        .ends(0, "\"mine\"")
        .ends(0, "128 KiB to 2 MiB, 8 ranks a node");

    fs::write(desk.path().join("cache/stray.ruccl.json"), "{").unwrap();
    desk.run("install").ends(0, "installed");
    desk.run("list").ends(2, "stray.ruccl.json: line 1").ends(2, "\"mine\"");
}

#[test]
fn install_fails_where_it_cannot_write() {
    let desk = Desk::new();
    fs::write(desk.path().join("cache"), "a file, not a folder").unwrap();
    desk.run("install").ends(2, "cache");
}
