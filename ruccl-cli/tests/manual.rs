//! Command lines with every option that the manual shows.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

/// Checks the exit status of `ruccl WORDS` in `folder`, and returns what it printed.
#[track_caller]
fn ruccl(folder: &Path, words: &str, status: i32) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ruccl"));
    command.current_dir(folder).env("RUCCL_CACHE_DIR", "cache").args(words.split_whitespace());
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(status), "ruccl {words}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn plans_are_generated_checked_converted_and_installed() {
    let folder = tempfile::tempdir().unwrap();
    let plan = |words: &str, status| ruccl(folder.path(), &format!("plan {words}"), status);
    for words in [
        "generate ring all-reduce --ranks-per-node 4 --in-place --name mine -o ring.xml",
        "generate hierarchical all-reduce --nodes 2 --ranks-per-node 2 --schedule manual \
         --instances 2 --protocol LL128 --out-of-place --runtime msccl --output nodes.xml",
        "generate tree broadcast --root 1 --ranks-per-node 3 -o tree.ruccl.json",
        "generate binomial-tree reduce --ranks-per-node 3 -o other.xml",
        "generate direct scan --ranks-per-node 2 -o other.ruccl.json",
        "generate two-step all-to-all --nodes 2 --ranks-per-node 2 --runtime rccl -o other.xml",
        "generate halving-doubling all-gather --ranks-per-node 2 --schedule auto -o other.xml",
        "generate recursive-halving-doubling all-reduce --ranks-per-node 2 -o other.xml",
        "verify ring.xml nodes.xml --collective all-reduce --runtime msccl",
        "run tree.ruccl.json --elements 12 --collective broadcast --root 1",
        "explain tree.ruccl.json --chunk 0 --collective broadcast --root 1",
        "convert ring.xml --repair --collective all-reduce --output ring.ruccl.json",
        "convert tree.ruccl.json --collective broadcast --root 1 --runtime rccl -o tree.xml",
        "draw ring.xml --ranks-per-node 2 --collective all-reduce -o ring.svg",
        "install tree.ruccl.json --name kept --collective broadcast --root 1",
    ] {
        plan(words, 0);
    }
    assert!(plan("list", 0).contains("kept"));

    let verdicts: Value = serde_json::from_str(&plan("verify --json ring.xml no.xml", 2)).unwrap();
    assert_eq!([&verdicts[0]["file"], &verdicts[0]["verdict"]], ["ring.xml", "valid"]);
    assert_eq!(verdicts[1]["verdict"], "unreadable");
    assert!(verdicts[0]["plan"].is_object() && verdicts[1]["error"]["message"].is_string());
    plan("verify tree.ruccl.json --collective broadcast --root 2", 1);
    plan("generate ring all-reduce", 2);
}

#[test]
fn plans_are_synthesized_composed_and_simulated() {
    let folder = tempfile::tempdir().unwrap();
    let plan = |words: &str| ruccl(folder.path(), &format!("plan {words}"), 0);
    let synthesize = |words: &str, output: &str| {
        plan(&format!("synthesize ring:4 {words} --budget 3600 --output {output}"));
        let file = folder.path().join(output).read_dir().unwrap().next().unwrap().unwrap();
        format!("{output}/{}", file.file_name().display())
    };
    let first = synthesize("reduce-scatter --chunks 1 --steps 2 --rounds 2", "exact");
    let second = synthesize("all-gather --greedy", "greedy");
    synthesize("broadcast --root 1 --pareto --chunks 2", "pareto");
    plan(&format!("compose {first} {second} -o both.ruccl.json"));
    plan("verify both.ruccl.json --collective all-reduce");
    plan("simulate ring:4 both.ruccl.json --sizes 1KiB,1M --bandwidth 25 --latency 2");
    plan("simulate cluster:2x2 broadcast --root 1 --algorithm ring,tree");
}

#[test]
fn benchmarks_run() {
    let folder = tempfile::tempdir().unwrap();
    ruccl(folder.path(), "--version", 0);
    ruccl(folder.path(), "devices --help", 0);
    ruccl(folder.path(), "plan generate ring all-reduce --ranks-per-node 2 -o ring.xml", 0);
    for options in [
        "reduce --ranks 4 --ranks-per-node 2 --root 1 --strategy hierarchical --op max --dtype i64",
        "--plan ring.xml --in-place --mode threads --device cpu",
    ] {
        let words = format!("bench {options} --min-bytes 1K --max-bytes 2K --factor 4 --json");
        let row: Value = serde_json::from_str(&ruccl(folder.path(), &words, 0)).unwrap();
        assert_eq!([&row["size"], &row["wrong"]], [1024, 0], "{row}");
    }
}
