//! `topology`, and the commands that take a machine's own description.

use std::fs;
use std::path::PathBuf;

use super::Desk;

fn desk_with_machine() -> Desk {
    let desk = Desk::new();
    let samples = concat!(env!("CARGO_MANIFEST_DIR"), "/../ruccl-plan/tests/files/samples");
    for (sample, name) in [("pairs.topology.xml", "topo.xml"), ("pairs.topology.txt", "smi.txt")] {
        fs::copy(format!("{samples}/{sample}"), desk.path().join(name)).unwrap();
    }
    desk
}

#[test]
fn a_machine_is_listed_with_its_assumptions_drawn_and_written_to_edit() {
    let desk = desk_with_machine();
    desk.run("topology topo.xml")
        .ends(0, "rank 0 is GPU 0000:1a:00.0 on socket 0; NVLink to rank 1; network through mlx5_0")
        .ends(0, "rank 0 -> ranks 2, 3: 16 GB/s (1), 1µs")
        .ends(0, "ranks 0, 1 -> ranks 2, 3: 16 GB/s (1), \"socket 0 to socket 1\"")
        .ends(0, "An NVLink carries 20 GB/s");
    desk.run("topology smi.txt --nodes 2 -o two.json").ends(0, "all are guesses");
    desk.run("topology two.json -o two.svg").ends(0, "8 ranks in 2 nodes");
    let picture = fs::read_to_string(desk.path().join("two.svg")).unwrap();
    assert_eq!(picture.matches(r#"class="link""#).count(), 8 * 7 / 2);
    desk.run("topology topo.xml -o two.png").ends(2, "must end in .svg");
    desk.run("topology two.json --nodes 2").ends(2, "--nodes needs a machine");
    desk.run("topology topo.xml --nodes 0").ends(2, "--nodes");
}

#[test]
fn algorithms_are_found_and_compared_on_copies_of_a_machine() {
    let desk = desk_with_machine();
    desk.run("synthesize topo.xml all-gather --nodes 2 --greedy -o .")
        .ends(0, "2x4-GPUs_all-gather");
    desk.run("simulate smi.txt all-reduce --nodes 4").ends(0, "16 ranks").ends(0, "hierarchical");
    desk.run("generate ring all-gather --ranks-per-node 4 -o ring.xml").ends(0, "wrote");
    desk.run("simulate ring.xml topo.xml")
        .ends(2, "this is a plan in MSCCL XML, and holds no topology");
    desk.run("explain topo.xml").ends(2, "this is a topology, not a plan");
}

fn field(name: &str) -> PathBuf {
    let folder = std::env::var_os("RUCCL_PLAN_SAMPLES").expect("RUCCL_PLAN_SAMPLES is not set");
    std::path::absolute(folder).unwrap().join("field").join(name)
}

#[test]
#[ignore = "needs the folder that RUCCL_PLAN_SAMPLES names"]
fn every_real_machine_has_the_links_that_its_file_shows() {
    let expected = [
        ("topology_aws_p4de.xml", 8, "rank 0 -> ranks 4 to 7: 10 GB/s", "NCCL_TOPO_DUMP_FILE"),
        ("topology_rccl_16p1h.xml", 16, "rank 0 -> rank 1: 144 GB/s", "xGMI to ranks 1, 2, 4;"),
        ("topology_rccl_8p_940.xml", 8, "rank 0 -> ranks 1 to 7: 48 GB/s", "through mlx5_7"),
        (
            "topology_rccl_8p_pcie.xml",
            8,
            "rank 0 -> ranks 1 to 7: 12 GB/s",
            "ranks 0 to 3 -> ranks 4 to 7: 12",
        ),
        ("topology_rccl_8p_rome.xml", 8, "rank 0 -> ranks 4, 6, 7: 16 GB/s", "xGMI to ranks 1, 3;"),
        (
            "topology_smi_8gpu_nvswitch.txt",
            8,
            "rank 0 -> ranks 1 to 7: 360 GB/s",
            "NVLink to a switch",
        ),
    ];
    let names = fs::read_dir(field("")).unwrap().map(|it| it.unwrap().file_name());
    let topologies = names.filter(|name| name.to_string_lossy().starts_with("topology_"));
    assert_eq!(topologies.count(), expected.len());
    for (name, ranks, link, words) in expected {
        let desk = Desk::new();
        fs::copy(field(name), desk.path().join("machine")).unwrap();
        desk.run("topology machine")
            .ends(0, &format!("{ranks} ranks in 1 node"))
            .ends(0, link)
            .ends(0, words);
        desk.run("synthesize machine all-reduce --greedy -o .").ends(0, "wrote");
        let (status, words) = match name.contains("smi") {
            true => (2, "no network card"),
            false => (0, "hierarchical all-reduce"),
        };
        desk.run("simulate machine all-reduce --nodes 2").ends(status, words);
    }
}

#[test]
#[ignore = "needs the folder that RUCCL_PLAN_SAMPLES names"]
fn an_all_gather_for_a_real_machine_becomes_a_file_for_rccl() {
    let desk = Desk::new();
    fs::copy(field("topology_rccl_8p_rome.xml"), desk.path().join("rome.xml")).unwrap();
    desk.run("synthesize rome.xml all-gather -o found").ends(0, "proved optimal");
    let found = fs::read_dir(desk.path().join("found")).unwrap().next().unwrap().unwrap().path();
    desk.run_on("convert --runtime rccl -o plan.xml", Some(found)).ends(0, "wrote");
    desk.run("verify --runtime rccl plan.xml").ends(0, "valid");
    desk.run("run plan.xml").ends(0, "all-gather on 8 ranks").ends(0, "the result is right");
}

#[test]
#[ignore = "needs the folder that RUCCL_PLAN_SAMPLES names"]
fn a_real_algorithm_of_taccl_is_proved_and_runs() {
    let (desk, file) = (Desk::new(), field("taccl_alltoall_8.sccl.json"));
    let verdict = desk.run_on("verify --json", Some(&file)).ends(0, "").verdict();
    assert_eq!(verdict["plan"]["collective"], "all-to-all");
    assert_eq!(verdict["warnings"], serde_json::json!([]));
    desk.run_on("run", Some(&file)).ends(0, "the result is right");
    desk.run_on("topology", Some(&file)).ends(0, "8 ranks in 2 nodes");
}

#[test]
#[ignore = "needs the folder that RUCCL_PLAN_SAMPLES names"]
fn a_real_small_file_of_a_wide_plan_is_valid_but_not_expanded() {
    let (desk, file) = (Desk::new(), field("wide.ruccl.json"));
    desk.run_on("verify", Some(&file)).ends(0, "3000000 chunks a share");
    for words in ["explain", "run", "draw -o wide.svg", "convert -o wide.msccl.json"] {
        desk.run_on(words, Some(&file)).ends(2, "the limit is");
    }
}
