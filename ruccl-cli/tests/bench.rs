//! `ruccl bench`, run as its users run it. No test depends on the times that it prints.

use std::path::Path;
use std::process::{Command, Output};

use ruccl_inprocess::{Collective, ElementType, ReduceOp};
use serde_json::Value;

fn ruccl(words: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ruccl"));
    command.current_dir(Path::new(env!("CARGO_TARGET_TMPDIR"))).args(words.split_whitespace());
    command.output().unwrap()
}

/// The rows of a run that found nothing wrong.
fn rows(words: &str) -> Vec<Value> {
    let output = ruccl(&format!("bench --json {words}"));
    assert!(output.status.success(), "{words}: {output:?}");
    let rows = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let rows: Vec<Value> = rows.map(Result::unwrap).collect();
    assert!(!rows.is_empty() && rows.iter().all(|row| row["wrong"] == 0), "{words}: {rows:?}");
    rows
}

/// The one row of a run whose shares are longer than the pattern that they repeat.
fn row(words: &str) -> Value {
    rows(&format!("{words} --min-bytes 9600 --max-bytes 9600")).remove(0)
}

#[test]
fn the_table_has_a_heading_and_a_row_for_each_size() {
    let text = String::from_utf8(ruccl("bench --max-bytes 32").stdout).unwrap();
    let lines: Vec<Vec<&str>> = text.lines().map(|it| it.split_whitespace().collect()).collect();
    assert_eq!(
        lines[0].join(" "),
        "# all-reduce of f32, sum, out of place, 4 ranks on cpu, mode single, algorithm direct"
    );
    assert_eq!(lines[1], ["#", "size", "count", "time", "algbw", "busbw", "#wrong"]);
    let rows: Vec<_> = lines[3..].iter().map(|row| [row[0], row[1], row[5]]).collect();
    assert_eq!(rows, [["8", "2", "0"], ["16", "4", "0"], ["32", "8", "0"]]);
}

#[test]
fn every_operation_runs_through_both_doors_with_its_own_bus_bandwidth() {
    let factors = [1.0, 1.0, 1.5, 0.75, 0.75, 0.75, 0.75, 0.75, 1.0];
    for (collective, factor) in Collective::ALL.iter().zip(factors) {
        for mode in ["single", "threads"] {
            let root = if collective.root().is_some() { "--root 3" } else { "" };
            let row = row(&format!("{collective} {root} --mode {mode}"));
            let [time, algbw, busbw] =
                ["time_us", "algbw_gb_s", "busbw_gb_s"].map(|key| row[key].as_f64().unwrap());
            assert!((algbw * time - 9.6).abs() < 1e-6, "{row}");
            assert!((busbw / algbw - factor).abs() < 1e-6, "{row}");
            assert!(row["mode"] == mode && row["operation"] == collective.to_string(), "{row}");
        }
    }
}

#[test]
fn every_type_and_operator_is_checked_in_a_world_large_enough_to_overflow() {
    let pairs = ElementType::ALL.iter().zip(ReduceOp::ALL.iter().cycle());
    let more = [
        (&ElementType::Bf16, &ReduceOp::Mean),
        (&ElementType::F16, &ReduceOp::Product),
        (&ElementType::Bool, &ReduceOp::BitXor),
    ];
    for (dtype, op) in pairs.filter(|(dtype, op)| op.check(**dtype).is_ok()).chain(more) {
        let row = row(&format!("--ranks 70 --strategy ring --in-place --dtype {dtype} --op {op}"));
        assert_eq!(row["count"], 9600 / dtype.size());
    }
}

#[test]
fn rows_say_what_ran() {
    let nodes = row("--strategy hierarchical --ranks 6 --ranks-per-node 3");
    assert!(nodes["algorithm"] == "hierarchical" && nodes["inter_node_bytes"] == 2 * 9600);
    assert_eq!(row("scan --strategy ring")["algorithm"], "direct");
}

#[test]
fn sizes_too_small_for_every_share_are_left_out_and_the_rest_round_down() {
    let rows = rows("all-gather --ranks 3 --min-bytes 1 --max-bytes 1k --factor 8");
    assert_eq!(rows.iter().map(|row| &row["size"]).collect::<Vec<_>>(), [60, 504]);
}

#[test]
fn a_plan_file_sets_the_operation_and_the_ranks() {
    let made = ruccl("plan generate ring all-gather --nodes 2 --ranks-per-node 3 -o bench.xml");
    assert!(made.status.success(), "{made:?}");
    for mode in ["single", "threads"] {
        let row = row(&format!("--plan bench.xml --mode {mode}"));
        assert!(row["operation"] == "all-gather" && row["ranks"] == 6, "{row}");
        assert!(row["algorithm"] == "ring all-gather 2x3" && row["steps"] == 5, "{row}");
    }
    for misfit in ["--ranks 4", "all-reduce"] {
        let output = ruccl(&format!("bench --plan bench.xml {misfit}"));
        assert!(!output.status.success() && output.stdout.is_empty(), "{output:?}");
    }
}

#[test]
fn bad_usage_is_refused_with_its_values_before_any_row() {
    for (words, complaint) in [
        ("--ranks 0", "--ranks is 1 to 2048, not 0"),
        ("--ranks 99999999999", "not 99999999999"),
        ("--ranks 6 --ranks-per-node 4", "6 ranks do not divide into nodes of 4"),
        ("--ranks-per-node 0 --mode threads", "nodes of 0"),
        ("gather --root 4", "root 4 is not one of the 4 ranks"),
        ("--root 1", "all-reduce has no root"),
        ("gather --op min", "gather has no operator"),
        ("gather --in-place", "only out of place"),
        ("--dtype bool", "bool has no sum"),
        ("--dtype f8", "choose from f32"),
        ("all-reduse", "choose from broadcast"),
        ("--min-bytes 0", "expected a size"),
        ("--max-bytes 99999999999999G", "expected a size"),
        ("--min-bytes 2K --max-bytes 1K", "2048 is above --max-bytes 1024"),
        ("--min-bytes 1 --max-bytes 3", "needs at least 4 bytes"),
        ("--max-bytes 1024G", "8192 GiB, and the limit is 64"),
        ("--factor 1", "--factor"),
        ("--plan absent.xml", "absent.xml"),
        ("--plan absent.xml --strategy ring", "cannot be used with"),
    ] {
        let output = ruccl(&format!("bench {words}"));
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && output.stdout.is_empty(), "{words}: {output:?}");
        assert!(said.contains(complaint), "{words}: {said}");
    }
}
