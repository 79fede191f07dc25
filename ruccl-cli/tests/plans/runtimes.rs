//! Writing and checking files for the GPU runtimes.

use std::path::{Path, PathBuf};
use std::{fs, io};

use flate2::read::GzDecoder;

use crate::Desk;
use crate::manifest::folder;

const XML_RUNTIMES: [&str; 3] = ["msccl", "rccl", "msccl-executor"];

#[test]
fn a_ring_on_two_nodes_is_written_for_each_runtime() {
    let desk = Desk::new();
    let generate = "generate ring all-reduce --nodes 2 --ranks-per-node 3";
    let files = XML_RUNTIMES.map(|runtime| (runtime, "ring.xml"));
    for (runtime, file) in files.into_iter().chain([("mscclpp", "ring.mscclpp.json")]) {
        desk.run(&format!("{generate} --runtime {runtime} -o {file}")).ends(0, "wrote");
        desk.run(&format!("verify --runtime {runtime} {file}")).ends(0, "valid");
        desk.run(&format!("run {file}")).ends(0, "the result is right");
    }
    assert!(has_ports(&desk, "ring.mscclpp.json"));
    desk.run("verify --runtime rccl ring.mscclpp.json").ends(2, "loads MSCCL XML");
    desk.run("verify --runtime nccl ring.xml").ends(2, "msccl, rccl, msccl-executor, mscclpp");
}

#[test]
fn the_versions_of_rccl_that_load_a_file_are_named() {
    let (desk, versions) = (Desk::new(), "RCCL loads XML in ROCm 5.5 to 7.2; from ROCm 7.13");
    desk.run("generate ring all-gather --ranks-per-node 2 --runtime rccl -o a.xml")
        .ends(0, versions);
    desk.run("convert a.xml --runtime rccl -o b.xml").ends(0, versions);
    desk.run("verify b.xml --runtime rccl").ends(0, versions);
    assert!(!desk.run("verify b.xml --runtime msccl").ends(0, "valid").out.contains("ROCm"));
}

fn has_ports(desk: &Desk, file: &str) -> bool {
    fs::read_to_string(desk.path().join(file)).unwrap().contains("\"port\"")
}

#[test]
fn convert_is_told_the_node_size_that_a_file_lacks() {
    let desk = Desk::new();
    desk.run("generate ring all-gather --ranks-per-node 4 -o ring.xml").ends(0, "wrote");
    let convert = |options| desk.run(&format!("convert ring.xml {options} -o a.mscclpp.json"));
    convert("").ends(0, "taken to share a node");
    assert!(!has_ports(&desk, "a.mscclpp.json"));
    convert("--ranks-per-node 2").ends(0, "wrote");
    assert!(has_ports(&desk, "a.mscclpp.json"));
    convert("--ranks-per-node 3").ends(2, "4 ranks do not divide into nodes of 3");
}

#[test]
fn install_writes_the_default_set_where_mscclpp_looks() {
    let desk = Desk::new();
    let mut install = desk.command("install --runtime mscclpp");
    let output = install.env("MSCCLPP_CACHE_DIR", "theirs").output().unwrap();
    assert!(output.status.success());
    assert!(String::from_utf8(output.stdout).unwrap().contains("none has run on a GPU"));
    desk.run("verify --runtime mscclpp theirs/default/allreduce_2nodes_1K_64K.json")
        .ends(0, "valid");
    desk.run("list").ends(0, "0 plan files");
    desk.run("install --runtime rccl").ends(2, "only mscclpp has a cache");
    desk.run("install --runtime mscclpp a.xml").ends(2, "cannot be used with");
}

/// `file` itself or, since no runtime reads gzip, an unpacked copy.
fn unpacked(desk: &Desk, file: PathBuf) -> PathBuf {
    if file.extension().is_none_or(|ending| ending != "gz") {
        return file;
    }
    let text = io::read_to_string(GzDecoder::new(fs::File::open(file).unwrap())).unwrap();
    desk.write("unpacked", &text);
    desk.path().join("unpacked")
}

/// What each XML plan in the folder `field` is warned of, and why each of [`XML_RUNTIMES`] refuses it.
const FIELD_FILES: [(&str, &str, [&str; 3]); 5] = [
    ("rccl_allreduce-allpairs-8n-simple-op.xml.gz", "", ["", "", ""]),
    ("rccl_allreduce-allpairs-8n-ll-64tb-op.xml.gz", "", ["", "", ""]),
    ("teccl_amd_32.xml.gz", "", ["", "", ""]),
    ("taccl_alltoall_8_needs_copy.xml", "today's runtimes skip", ["needs its <copy>"; 3]),
    ("long_reduce_chain.xml.gz", "", ["would be merged", "lacks outofplace", "would be merged"]),
];

#[test]
#[ignore = "needs the folder that RUCCL_PLAN_SAMPLES names"]
fn xml_from_the_field_gets_its_outcome_and_converts_for_each_runtime() {
    let (desk, field) = (Desk::new(), folder().join("field"));
    for name in fs::read_dir(&field).unwrap().map(|entry| entry.unwrap().file_name()) {
        let name = name.into_string().unwrap();
        let is_xml_plan = name.contains(".xml") && !name.starts_with("topology_");
        assert_eq!(is_xml_plan, FIELD_FILES.iter().any(|file| file.0 == name), "{name}");
    }
    for (name, warning, refusals) in FIELD_FILES {
        let file = unpacked(&desk, field.join(name));
        let run = |words: &str| desk.run_on(words, Some(&file));
        let ran = run("verify").ends(0, warning);
        assert_eq!(ran.out.contains("warning"), !warning.is_empty(), "{ran:#?}");
        for (runtime, refusal) in XML_RUNTIMES.into_iter().zip(refusals) {
            run(&format!("verify --runtime {runtime}")).ends((!refusal.is_empty()).into(), refusal);
            run(&format!("convert --runtime {runtime} -o out.xml")).ends(0, "wrote");
            desk.run(&format!("verify --runtime {runtime} out.xml")).ends(0, "valid");
        }
        desk.run("run out.xml").ends(0, "the result is right");
    }
}

#[test]
#[ignore = "needs the folder that RUCCL_PLAN_SAMPLES names"]
fn the_plans_that_rccl_ships_still_fit_it_after_any_conversion() {
    let (desk, folder) = (Desk::new(), folder());
    let files =
        ["thirdparty", "field"].into_iter().flat_map(|it| fs::read_dir(folder.join(it)).unwrap());
    let is_rccls = |path: &Path| path.file_name().unwrap().to_str().unwrap().starts_with("rccl_");
    let files: Vec<_> =
        files.map(|entry| entry.unwrap().path()).filter(|it| is_rccls(it)).collect();
    assert!(files.len() > 2);
    for file in files {
        let file = unpacked(&desk, file);
        desk.run_on("verify --runtime rccl", Some(&file)).ends(0, "valid");
        desk.run_on("convert -o kept.xml", Some(&file)).ends(0, "wrote");
        // This format has no thread blocks, so they must be found again.
        desk.run_on("convert -o steps.ruccl.json", Some(&file)).ends(0, "wrote");
        desk.run("convert steps.ruccl.json --runtime rccl -o new.xml").ends(0, "wrote");
        desk.run("verify --runtime rccl kept.xml new.xml").ends(0, "valid");
    }
}
