//! What `-o` does to a file that is already there.

use std::fs;

use super::Desk;

const GENERATE: &str = "generate ring all-gather --ranks-per-node 4";

#[test]
fn a_file_of_another_kind_is_replaced_only_when_forced() {
    let desk = Desk::new();
    desk.run(&format!("{GENERATE} -o gather.msccl.json")).ends(0, "wrote");
    desk.run("generate ring reduce-scatter --ranks-per-node 4 -o scatter.xml").ends(0, "wrote");
    desk.run("topology ring:4 -o ring.json").ends(0, "wrote");
    let [plan, topology] = ["gather.msccl.json", "ring.json"].map(|name| desk.read(name));
    let dump = include_str!("../../../ruccl-plan/tests/files/samples/pairs.topology.xml");
    let (found, unknown) = ("ring-4_broadcast-with-root-0_c1s2r2.msccl.json", "of another kind");
    for (command, name, old, reason) in [
        ("topology a.msccl.json", "a.msccl.json", &plan[..], "holds a plan in MSCCL JSON"),
        ("topology ring:4", "package.json", r#"{"name": "site"}"#, unknown),
        ("topology ring:4", "notes.svg", "to do", unknown),
        (GENERATE, "topo.xml", dump, "holds the description of a machine"),
        (GENERATE, "job.mscclpp.json", r#"{"gpus": 8}"#, unknown),
        ("convert scatter.xml", "pom.xml", "<project/>", unknown),
        ("convert gather.msccl.json", "b.msccl.json", &topology, "holds a topology"),
        ("compose scatter.xml gather.msccl.json", "c.ruccl.json", &plan, "by a plan in ruccl JSON"),
        ("draw scatter.xml", "plan.svg", &plan, "by a picture"),
        ("synthesize ring:4 broadcast", found, &topology, "holds a topology"),
    ] {
        let command = format!("{command} -o {}", if name == found { "." } else { name });
        desk.write(name, old);
        desk.run(&command).ends(2, reason).ends(2, "--force");
        assert_eq!(desk.read(name), old);
        desk.run(&format!("{command} --force")).ends(0, "wrote");
        assert_ne!(desk.read(name), old);
        desk.run(&command).ends(0, "wrote");
    }
}

#[test]
fn an_empty_file_is_replaced() {
    let desk = Desk::new();
    desk.write("empty.xml", "");
    desk.run(&format!("{GENERATE} -o empty.xml")).ends(0, "wrote");
}

#[test]
#[cfg(unix)]
fn a_write_that_fails_leaves_the_old_file_and_nothing_else() {
    let desk = Desk::new();
    for (command, name) in [
        (GENERATE, "plan.xml"),
        ("draw plan.xml", "plan.svg"),
        ("topology full:16", "links.svg"),
        ("topology full:32", "links.json"),
    ] {
        desk.run(&format!("{command} -o {name}")).ends(0, "wrote");
        let old = desk.read(name);
        desk.shell(&format!("trap '' XFSZ; ulimit -f 1; ruccl plan {command} -o {name}"))
            .ends(2, "too large");
        assert_eq!(desk.read(name), old);
    }
    assert_eq!(fs::read_dir(desk.path()).unwrap().count(), 4);
}

#[test]
#[cfg(unix)]
fn an_output_is_written_through_symbolic_links_and_keeps_its_permissions() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let desk = Desk::new();
    let at = |name| desk.path().join(name);
    let mode = || fs::metadata(at("store/real.xml")).unwrap().permissions().mode() & 0o777;
    fs::create_dir(at("store")).unwrap();
    symlink("store/link.xml", at("plan.xml")).unwrap();
    symlink("real.xml", at("store/link.xml")).unwrap();
    desk.shell(&format!("umask 027; ruccl plan {GENERATE} -o plan.xml")).ends(0, "wrote");
    assert_eq!(mode(), 0o640);
    desk.run("generate ring all-gather --ranks-per-node 3 -o plan.xml").ends(0, "wrote");
    desk.run("verify store/real.xml").ends(0, "on 3 ranks");
    assert!(at("plan.xml").is_symlink() && at("store/link.xml").is_symlink());
    assert_eq!(mode(), 0o640);

    symlink("loop.xml", at("loop.xml")).unwrap();
    desk.run(&format!("{GENERATE} -o loop.xml")).ends(2, "loop.xml");
}

#[test]
#[cfg(unix)]
fn a_pipe_or_an_open_descriptor_is_written_to_and_not_replaced() {
    let desk = Desk::new();
    std::os::unix::fs::symlink("/dev/stdout", desk.path().join("out.xml")).unwrap();
    desk.run(&format!("{GENERATE} -o out.xml")).ends(0, "</algo>");
    desk.write("log", "earlier\n");
    desk.shell(&format!("ruccl plan {GENERATE} -o out.xml >> log")).ends(0, "");
    let log = desk.read("log");
    assert!(log.starts_with("earlier\n<algo") && log.contains("</algo>\nwrote"), "{log}");
}
