//! Real files of other tools get the verdicts that separate interpreters gave them.
//!
//! `RUCCL_PLAN_SAMPLES` names a folder with a `MANIFEST.tsv`, whose columns are the file, its format,
//! collective, ranks, whether it is in place, how it was made, its verdict, and notes.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::Desk;

/// The collectives that do not say what a plan should compute.
const NO_RESULT: [&str; 3] = ["custom", "sendrecv", "test"];

pub(crate) fn folder() -> PathBuf {
    let folder = std::env::var_os("RUCCL_PLAN_SAMPLES").expect("RUCCL_PLAN_SAMPLES is not set");
    std::path::absolute(folder).unwrap()
}

#[test]
#[ignore = "needs the folder that RUCCL_PLAN_SAMPLES names"]
fn every_file_gets_its_verdict_for_its_reason() {
    let manifest = std::fs::read_to_string(folder().join("MANIFEST.tsv")).unwrap();
    let desk = Desk::new();
    assert!(manifest.lines().count() > 1);
    for line in manifest.lines().skip(1) {
        let columns: Vec<_> = line.split('\t').collect();
        let [file, format, collective, ranks, in_place, _, verdict, notes] = columns[..] else {
            panic!("a line without 8 columns: {line}");
        };
        println!("{file}");
        let (path, options) = (folder().join(file), options(collective));
        let ran = desk.run_on(&format!("verify --json --allow-unchecked {options}"), Some(&path));
        let (verdict, reason) = verdict.split_once(": ").unwrap_or((verdict, ""));
        let status = ["valid", "invalid", "unsupported"].iter().position(|&it| it == verdict);
        let found = ran.ends(status.unwrap() as i32, "").verdict();
        let is_unchecked = verdict == "valid" && NO_RESULT.contains(&collective);
        assert_eq!(found["verdict"], if is_unchecked { "unchecked" } else { verdict });
        if verdict != "valid" {
            check_reason(&found["error"], reason);
        } else if notes.ends_with(" only") {
            assert_eq!(found["plan"], Value::Null);
        } else {
            check_shape(&found["plan"], collective, ranks, in_place);
            check_notes(&desk, &path, &found, notes, format);
            check_use(&desk, &path, &options, &found["plan"]);
        }
    }
}

/// The options for a collective such as `custom (gather, root 3)`.
fn options(collective: &str) -> String {
    let stated = collective.strip_prefix("custom (").and_then(|it| it.strip_suffix(')'));
    stated.map(|it| format!("--collective {}", it.replace(", root", " --root"))).unwrap_or_default()
}

fn check_reason(error: &Value, reason: &str) {
    let message = error["message"].as_str().unwrap();
    let word_after = |words| reason.split(words).nth(1).and_then(|rest| rest.split(' ').next());
    let (kind, words) = if reason.contains(" races") {
        ("race", "nothing orders them".to_owned())
    } else if reason.contains("deadlock") {
        ("deadlock", format!("({})", word_after("op0 ").unwrap()))
    } else if let Some(count) = word_after("wrong result in ") {
        // ruccl stops at the first read of a chunk that holds nothing, where others compute on junk.
        let junk = "before anything is written there";
        (
            "wrong-result",
            if message.ends_with(junk) {
                junk.to_owned()
            } else {
                format!("; {count} wrong in all")
            },
        )
    } else if let Some((counts, _)) = reason.split_once(" use addresses") {
        ("invalid", format!("{counts} use addresses"))
    } else if let Some(operation) = word_after("; op ") {
        ("invalid", format!("is {operation:?}, which is not an operation that the runtime loads"))
    } else if reason.contains("pre-0.8") {
        ("unsupported", "before 0.8".to_owned())
    } else {
        panic!("this test does not know the reason {reason:?}")
    };
    assert_eq!(error["kind"], kind, "{message}");
    assert!(message.contains(&words), "no {words:?} in {message}");
}

fn check_shape(plan: &Value, collective: &str, ranks: &str, in_place: &str) {
    let has_no_result = NO_RESULT.contains(&collective);
    assert_eq!(plan["result_checked"], !has_no_result);
    assert_eq!(plan["ranks"].to_string(), ranks);
    assert_eq!(plan["in_place"], in_place == "yes");
    let found = plan["collective"].as_str().unwrap().replace('-', "");
    let is_custom = has_no_result || collective.starts_with("multiroot");
    assert!(if is_custom { found == "custom" } else { collective.contains(&found) }, "{found}");
}

fn check_notes(desk: &Desk, path: &Path, found: &Value, notes: &str, format: &str) {
    let warnings = found["warnings"].to_string();
    for (note, warning) in [
        ("FIFO holds only 2 single chunks", "can stall on large messages"),
        ("writes to its input buffer", "writes to its input buffer"),
        ("get with differing offsets", "exchanges the source and destination offsets"),
    ] {
        assert_eq!(warnings.contains(warning), notes.contains(note), "{warnings}");
    }
    assert!(!warnings.contains("nop"), "{warnings}");
    if format == "xml" {
        let objections = desk.run_on("verify --runtime msccl", Some(path)).out;
        assert_eq!(
            objections.contains("the loader requires"),
            notes.contains("loader consistency rule")
        );
    }
}

/// It runs to its result, and so does what is exported from it.
fn check_use(desk: &Desk, path: &Path, options: &str, plan: &Value) {
    let result = if plan["result_checked"] == true { "the result is right" } else { "not checked" };
    desk.run_on(&format!("run --allow-unchecked {options}"), Some(path)).ends(0, result);
    desk.run_on(&format!("explain {options}"), Some(path)).ends(0, "step by step");
    let is_standard = plan["collective"] != "custom";
    let exports = [("out.ruccl.json", true), ("out.xml", is_standard)];
    for (export, keeps_result) in
        exports.into_iter().chain(is_standard.then_some(("out.mscclpp.json", true)))
    {
        desk.run_on(&format!("convert --allow-unchecked {options} -o {export}"), Some(path))
            .ends(0, "wrote");
        let ran = desk
            .run(&format!("run --allow-unchecked {export}"))
            .ends(0, if keeps_result { result } else { "" });
        assert!(!ran.err.contains("stall"), "{ran:#?}");
    }
}

#[test]
#[ignore = "needs the folder that RUCCL_PLAN_SAMPLES names"]
fn a_composed_all_reduce_with_a_wrong_header_is_explained_and_mended() {
    let (desk, file) =
        (Desk::new(), folder().join("sccl-json/ring4_allreduce_question.msccl.json"));
    desk.run_on("verify", Some(&file)).ends(1, "The schedule is right and the header is wrong");
    desk.run_on("explain", Some(&file)).ends(1, "chunk 7 is the sum of input[7] of ranks 0 to 3");
    for mended in ["mended.msccl.json", "mended.xml"] {
        desk.run_on(&format!("convert -o {mended}"), Some(&file)).ends(1, "--repair");
        desk.run_on(&format!("convert --repair -o {mended}"), Some(&file)).ends(0, "wrote");
        desk.run(&format!("run {mended}"))
            .ends(0, "all-reduce on 4 ranks, out of place, 8 chunks a share")
            .ends(0, "the result is right");
    }
    desk.run("verify --runtime msccl mended.xml").ends(0, "valid");
}
