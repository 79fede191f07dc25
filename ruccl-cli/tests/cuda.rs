//! `ruccl devices` and `ruccl bench --device cuda`, on two simulated GPUs and on none.

#![cfg(target_os = "linux")]

use std::process::{Command, Output};

use serde_json::Value;

fn ruccl(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ruccl"));
    command.args(words.split(' '));
    command
}

fn simulated(words: &str) -> String {
    let output = ruccl(words).env("LD_PRELOAD", ruccl_cuda_sim::library_path()).output().unwrap();
    assert!(output.status.success(), "{words}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// With no driver, or with a real one that is told to show no GPU.
fn without_a_gpu(words: &str) -> Output {
    ruccl(words).env("CUDA_VISIBLE_DEVICES", "").output().unwrap()
}

#[test]
fn devices_lists_each_gpu_and_its_peers() {
    assert_eq!(
        simulated("devices").lines().skip(1).collect::<Vec<_>>(),
        [
            "cuda    driver for CUDA 11.8",
            "cuda:0  Simulated GPU, compute capability 7.0, 16.0 GiB, peer access to 1",
            "cuda:1  Simulated GPU, compute capability 7.0, 16.0 GiB, peer access to 0",
        ]
    );
}

#[test]
fn having_no_gpu_is_an_answer_for_devices_and_an_error_for_bench() {
    let (devices, bench) = (without_a_gpu("devices"), without_a_gpu("bench --device cuda"));
    let listed = String::from_utf8(devices.stdout).unwrap();
    let (_, why) = listed.split_once("cuda    none: ").unwrap();
    assert!(devices.status.success() && why.contains("driver"), "{listed}");
    assert_eq!(bench.status.code(), Some(2));
    assert_eq!(String::from_utf8(bench.stderr).unwrap(), format!("error: {why}"));
}

#[test]
fn bench_checks_results_and_times_a_copy_beside_them() {
    let small = "--device cuda --min-bytes 64 --max-bytes 64";
    for words in ["all-reduce --mode single", "broadcast --root 3 --mode threads"] {
        let row: Value =
            serde_json::from_str(&simulated(&format!("bench {words} {small} --json"))).unwrap();
        let [time, copy, percent] =
            ["time_us", "copy_time_us", "percent_of_copy"].map(|key| row[key].as_f64().unwrap());
        assert!(row["device"] == "cuda" && row["wrong"] == 0, "{row}");
        assert!(copy > 0.0 && (percent - 100.0 * copy / time).abs() < 1e-6, "{row}");
    }
    let table = simulated(&format!("bench {small}"));
    let lines: Vec<&str> = table.lines().skip(1).collect();
    assert!(lines[0].ends_with("copy  of-copy"), "{table}");
    assert!(lines.iter().all(|line| line.len() == lines[0].len()), "{table}");
}
