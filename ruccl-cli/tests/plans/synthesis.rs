//! `synthesize`, `compose`, `simulate` and `draw`.

use std::fs;

use super::Desk;

fn files_in(desk: &Desk, folder: &str) -> Vec<String> {
    let entries = fs::read_dir(desk.path().join(folder)).unwrap();
    let mut names: Vec<_> =
        entries.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn a_frontier_is_a_file_for_each_result() {
    let desk = Desk::new();
    let ran = desk.run("synthesize dgx1 all-gather --pareto --budget 1000 -o new/found");
    ran.ends(0, "(6, 3, 7): proved optimal up to 8 chunks").ends(0, "(3, 2, 4) proved impossible");
    let names = files_in(&desk, "new/found");
    assert_eq!(names, ["dgx1_all-gather_c2s2r3.msccl.json", "dgx1_all-gather_c6s3r7.msccl.json"]);
    let files = format!("new/found/{} new/found/{}", names[0], names[1]);
    desk.run(&format!("verify {files}")).ends(0, "all-gather");
    desk.run(&format!("simulate dgx1 all-gather {files}"))
        .ends(0, "from 585.9 KiB   new/found/dgx1_all-gather_c6");
}

#[test]
fn a_search_with_no_result_says_why_and_writes_nothing() {
    let desk = Desk::new();
    let islands = r#"{"msccl_type": "topology", "name": "", "switches": [],
                      "links": [[0, 1, 0], [1, 0, 0], [0, 0, 0]]}"#;
    fs::write(desk.path().join("islands.json"), islands).unwrap();
    let cases = [
        ("dgx1 all-gather --chunks 3 --steps 2 --rounds 4", 1, "(3, 2, 4) is proved impossible"),
        ("islands.json all-gather", 2, "no path leads from ranks 0, 1 to rank 2"),
        ("ring:4 islands.json", 2, "this is no collective file"),
        ("mesh:4 all-gather", 2, "choose from ring:N"),
        ("ring:4 allgather", 2, "choose from broadcast"),
        ("ring:4 all-gather --root 1", 2, "has no root"),
        ("ring:4 all-reduce --chunks 2", 2, "a multiple of 4"),
        ("ring:4 all-gather --budget nan", 2, "--budget"),
        ("ring:4 all-gather --pareto --steps 2", 2, "cannot be used with"),
    ];
    for (words, status, message) in cases {
        desk.run(&format!("synthesize {words} -o found")).ends(status, message);
        assert!(files_in(&desk, "found").is_empty());
    }
}

#[test]
fn names_in_a_users_files_do_not_choose_the_folder() {
    let desk = Desk::new();
    let line = r#"{"msccl_type": "topology", "name": "../up", "switches": [],
                   "links": [[0, 1, 0], [1, 0, 1], [0, 1, 0]]}"#;
    let either = r#"{"msccl_type": "collective", "name": "/a b", "nodes": 3,
                     "chunks": [{"msccl_type": "chunk", "pre": [0, 2], "post": [1], "addr": 0}]}"#;
    fs::write(desk.path().join("line.json"), line).unwrap();
    fs::write(desk.path().join("either.json"), either).unwrap();
    desk.run("synthesize line.json either.json --chunks 2 -o found").ends(0, "(2, 1, 1)");
    assert_eq!(files_in(&desk, "found"), ["up_a-b_c2s1r1.msccl.json"]);
    desk.run("verify found/up_a-b_c2s1r1.msccl.json").ends(0, "custom collective");
}

#[test]
fn two_halves_compose_into_an_all_reduce_that_can_be_explained_and_drawn() {
    let desk = Desk::new();
    desk.run("synthesize ring:4 reduce-scatter --pareto -o .").ends(0, "(2, 2, 3)");
    desk.run("synthesize ring:4 all-gather --pareto -o .").ends(0, "(2, 2, 3)");
    let [first, second] =
        ["reduce-scatter", "all-gather"].map(|it| format!("ring-4_{it}_c2s2r3.msccl.json"));
    desk.run(&format!("compose {second} {first} -o both.xml")).ends(2, "must be reduce-scatter");
    for file in ["both.msccl.json", "both.xml"] {
        desk.run(&format!("compose {first} {second} -o {file}"))
            .ends(0, "8 chunks a share, 4 steps");
        desk.run(&format!("explain {file}")).ends(0, "all-reduce");
        desk.run(&format!("draw {file} -o both.svg --ranks-per-node 2")).ends(0, "wrote both.svg");
        assert!(fs::read_to_string(desk.path().join("both.svg")).unwrap().contains(">node 1<"));
    }
    desk.run("draw both.xml -o both.png").ends(2, "must end in .svg");
    desk.run("draw both.xml -o both.svg --ranks-per-node 3").ends(2, "do not divide");
    desk.run("simulate ring:5 both.xml").ends(2, "has 4 ranks");
}

#[test]
fn a_simulation_calls_itself_a_model_and_takes_the_users_speeds() {
    let desk = Desk::new();
    let words =
        "simulate ring:4 all-reduce --algorithm ring --sizes 1,4000 --bandwidth 1 --latency 10";
    desk.run(words).ends(0, "model, not from a measurement").ends(0, "60.0µs     66.0µs");
    desk.run("simulate cluster:4x8 all-reduce").ends(0, "KiB   hierarchical all-reduce");
    desk.run("simulate ring:4 scan --algorithm ring").ends(2, "no ring algorithm for scan");
    desk.run("simulate ring:4 all-reduce --sizes 1KB").ends(2, "expected a size");
    desk.run("simulate ring:4 all-reduce --latency=-1").ends(2, "--latency");
}
