//! What a file or an argument must not be able to do to the program, the terminal or other files.

use std::fs;

use super::Desk;

#[test]
fn what_is_too_large_is_refused_with_its_limit() {
    let desk = Desk::new();
    let wide = r#"{"ruccl_plan": 1, "name": "", "collective": "broadcast", "root": 0, "ranks": 1,
                   "in_place": true, "chunks_per_share": 3000001, "steps": []}"#;
    let wrong_header = r#"{"msccl_type": "algorithm", "name": "", "input_map": {}, "output_map": {},
        "instance": {"msccl_type": "instance", "steps": 0, "extra_rounds": 0, "chunks": 8000000},
        "steps": [], "topology": {"msccl_type": "topology", "name": "", "switches": [], "links": [[0]]},
        "collective": {"msccl_type": "collective", "name": "", "nodes": 1,
                       "chunks": [{"msccl_type": "chunk", "pre": [0], "post": [0], "addr": 0}]}}"#;
    let switches =
        format!(r#"{{"msccl_type": "topology", "switches": [{}0]}}"#, "0,".repeat(1 << 18));
    for (name, text) in [("wide", wide), ("header", wrong_header), ("switches", &switches)] {
        fs::write(desk.path().join(name), text).unwrap();
    }
    for (words, limit) in [
        ("generate ring all-reduce --ranks-per-node 2048 -o a.xml", "is 6000000"),
        ("generate ring all-reduce --ranks-per-node 8 --instances 30000 -o a.xml", "is 6000000"),
        ("generate direct all-to-all --ranks-per-node 2048 -o a.xml", "is 6000000"),
        ("synthesize ring:1024 all-to-all -o found", "chunks times ranks; the limit is 67108864"),
        ("explain wide", "the limit is 2097152"),
        ("run wide", "the limit is 6000000"),
        ("verify header", "the limit is 1048576"),
        ("topology switches", "262145 switches; the limit is 262144"),
    ] {
        desk.run(words).ends(2, limit);
    }
}

#[test]
fn control_characters_from_a_file_are_printed_as_escapes() {
    let desk = Desk::new();
    let clear = r"\u001b[2J\u009b2J\u202e";
    let plan = format!(
        r#"{{"ruccl_plan": 1, "name": "{clear}", "collective": "all-reduce", "ranks": 1,
             "in_place": true, "chunks_per_share": 1, "steps": []}}"#
    );
    let machine = "<system><cpu numaid='0'><pci busid='0:1' class='0x03'/>\
                   <nic><net name='\u{1b}[2J'/></nic></cpu></system>";
    let unknown_tag = format!(r#"{{"msccl_type": "{clear}"}}"#);
    for (name, text) in [("plan", &plan[..]), ("machine", machine), ("tag", &unknown_tag)] {
        fs::write(desk.path().join(name), text).unwrap();
    }
    for words in ["verify --json plan", "verify tag", "explain tag", "topology machine"] {
        let ran = desk.run(words);
        let printed = ran.out + &ran.err;
        assert!(printed.contains(r"\u001b[2J"), "{printed}");
        assert!(!printed.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{printed:?}");
    }
    let verdict = desk.run("verify --json plan").verdict();
    assert_eq!(verdict["plan"]["name"], "\u{1b}[2J\u{9b}2J\u{202e}");
}

#[test]
#[cfg(target_os = "linux")]
fn a_command_that_runs_out_of_memory_or_threads_ends_with_the_reason() {
    let desk = Desk::new();
    desk.run("generate ring all-reduce --ranks-per-node 2 -o ring.xml").ends(0, "wrote");
    let reasons = ["error: out of memory: ", "error: cannot start a thread"];
    for words in [
        "plan run ring.xml --elements 67108864",
        "plan generate ring all-reduce --ranks-per-node 1000 -o a.xml",
        "bench --min-bytes 1G --max-bytes 1G",
        "bench --ranks 2048 --mode threads --max-bytes 1K",
    ] {
        let ran = desk.shell(&format!("ulimit -v 100000; ruccl {words}")).ends(2, "");
        assert!(reasons.iter().any(|it| ran.err.contains(it)), "{ran:#?}");
    }
}

#[test]
fn accents_in_names_are_printed_as_they_are() {
    let (desk, name) = (Desk::new(), "Zoe\u{308}'s-हिन्दी");
    let quoted = format!("\"{name}\"");
    desk.run(&format!("generate ring all-gather --ranks-per-node 2 --name {name} -o a.xml"))
        .ends(0, &quoted);
    desk.run("simulate ring:3 a.xml").ends(2, &quoted);
    desk.write(
        "a.json",
        &format!(
            r#"{{"msccl_type": "topology", "name": {quoted}, "links": [[0, 1], [1, 0]],
                "switches": [[[0], [1], 1, {quoted}]]}}"#
        ),
    );
    desk.run("verify a.json").ends(0, &quoted);
    assert_eq!(desk.run("topology a.json").out.matches(&quoted).count(), 2);
}
