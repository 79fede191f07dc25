//! Machines, as NCCL, RCCL and nvidia-smi describe them.

use ruccl_plan::Topology;
use ruccl_plan::formats::{self, Content, Export, FormatErrorKind, Machine, ReadOptions, Report};

/// Two sockets, each with a PCI switch that holds two GPUs, which NVLink joins. One has the card.
const PAIRS_XML: &str = include_str!("../files/samples/pairs.topology.xml");
/// The same machine, as far as nvidia-smi shows it.
const PAIRS_TABLE: &str = include_str!("../files/samples/pairs.topology.txt");

fn read(text: &str) -> Report {
    formats::read(text.as_bytes(), &ReadOptions::default()).unwrap()
}

fn machine(text: &str) -> Machine {
    read(text).machine.unwrap()
}

#[track_caller]
fn refused(text: &str, kind: FormatErrorKind, words: &str) {
    let error = formats::read(text.as_bytes(), &ReadOptions::default()).unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

/// The GB/s that some links, each `(from, to)`, can carry together.
fn speed(topology: &Topology, links: &[(usize, usize)]) -> f64 {
    let own = links.iter().filter_map(|&(from, to)| topology.link(from, to)).map(|it| it.bandwidth);
    let shared = topology.switches().iter().filter(|switch| {
        links
            .iter()
            .all(|(from, to)| switch.sources().contains(from) && switch.destinations().contains(to))
    });
    let bandwidth = shared.map(|switch| switch.bandwidth()).fold(own.sum(), u32::min);
    (f64::from(bandwidth) * topology.unit_bandwidth() / 1e8).round() / 10.0
}

/// A dump of one socket that holds `devices`.
fn dump(devices: impl IntoIterator<Item = String>) -> String {
    let devices = String::from_iter(devices);
    format!(r#"<system version="1"><cpu numaid="0" arch="arm64">{devices}</cpu></system>"#)
}

/// A device on 16 lanes of PCI Express 4.0.
fn pci(bus: usize, class: &str, inside: &str) -> String {
    format!(
        r#"<pci busid="0000:{bus:02x}:00.0" class="{class}" link_speed="16.0 GT/s PCIe" link_width="16">{inside}</pci>"#
    )
}

fn gpu(rank: usize, attributes: &str, links: &str) -> String {
    pci(rank, "0x030200", &format!(r#"<gpu rank="{rank}" {attributes}>{links}</gpu>"#))
}

fn card(bus: usize, megabits: u32) -> String {
    pci(bus, "0x020700", &format!(r#"<nic><net name="mlx5_{bus}" speed="{megabits}"/></nic>"#))
}

#[test]
fn nvlink_joins_pairs_and_pci_joins_the_rest() {
    for text in [PAIRS_XML, PAIRS_TABLE] {
        let topology = machine(text).topology(1).unwrap();
        assert_eq!(speed(&topology, &[(0, 1)]), 80.0);
        assert_eq!(speed(&topology, &[(0, 2)]), 16.0);
        assert_eq!(speed(&topology, &[(0, 2), (1, 3)]), 16.0, "they share the sockets' link");
        assert_eq!(speed(&topology, &[(0, 2), (2, 0)]), 32.0, "each direction has its own");
        assert_eq!(speed(&topology, &[(0, 1), (0, 2)]), 96.0, "NVLink is not PCI");
    }
}

#[test]
fn copies_are_joined_through_their_cards() {
    for text in [PAIRS_XML, PAIRS_TABLE] {
        let cluster = machine(text).topology(3).unwrap();
        assert_eq!((cluster.ranks(), cluster.ranks_per_node()), (12, Some(4)));
        assert_eq!(speed(&cluster, &[(4, 5)]), 80.0);
        assert_eq!(speed(&cluster, &[(0, 4)]), 24.0);
        assert_eq!(speed(&cluster, &[(0, 6)]), 16.0, "the receiver is on the far socket");
        assert_eq!(speed(&cluster, &[(4, 0), (5, 8)]), 24.0, "one card sends both");
        assert_eq!(speed(&cluster, &[(0, 4), (8, 5)]), 24.0, "one card receives both");
        assert_eq!(speed(&cluster, &[(0, 4), (4, 8)]), 48.0);
        assert_eq!(speed(&cluster, &[(2, 4), (3, 0)]), 16.0, "both cross to the card's socket");
        assert!(cluster.link(0, 4).unwrap().latency > cluster.link(0, 2).unwrap().latency);
    }
    let no_card = machine(&dump([gpu(0, "", "")]));
    assert!(no_card.topology(2).unwrap_err().message().contains("no network card"));
    assert_eq!(machine(PAIRS_XML).topology(513).unwrap_err().kind(), FormatErrorKind::TooLarge);
    assert!(machine(PAIRS_XML).topology(0).is_err());
}

#[test]
fn cards_are_dealt_out_and_spare_ones_add_their_speed() {
    let gpus = || (0..2).map(|rank| gpu(rank, "", ""));
    let sent = |cards: &[u32]| {
        let cards = cards.iter().enumerate().map(|(index, &megabits)| card(10 + index, megabits));
        let cluster = machine(&dump(gpus().chain(cards))).topology(2).unwrap();
        (speed(&cluster, &[(0, 2)]), speed(&cluster, &[(0, 2), (1, 3)]))
    };
    assert_eq!(sent(&[96_000]), (12.0, 12.0));
    assert_eq!(sent(&[96_000; 2]), (12.0, 24.0));
    assert_eq!(sent(&[96_000; 4]), (24.0, 48.0));
    assert_eq!(sent(&[400_000]), (24.0, 24.0), "its PCI link is slower");
}

#[test]
fn a_gpu_shares_its_links_to_the_nvswitches_among_all_peers() {
    let to_switch = r#"<nvlink target="fffffff:ffff:ff" count="6" tclass="0x068000"/>"#.repeat(2);
    let xml = dump((0..3).map(|rank| gpu(rank, r#"sm="80""#, &to_switch)));
    let table = "GPU0 GPU1 GPU2\nGPU0 X NV12 NV12\nGPU1 NV12 X NV12\nGPU2 NV12 NV12 X";
    for text in [&xml, table] {
        let topology = machine(text).topology(1).unwrap();
        assert_eq!(speed(&topology, &[(0, 1)]), 240.0);
        assert_eq!(speed(&topology, &[(0, 1), (0, 2)]), 240.0);
        assert_eq!(speed(&topology, &[(0, 1), (1, 2)]), 480.0);
    }
    let direct = machine(&table.replace("NV12", "NV6")).topology(1).unwrap();
    assert_eq!(speed(&direct, &[(0, 1), (0, 2)]), 240.0);
    assert_eq!(speed(&direct, &[(0, 1)]), 120.0);
}

#[test]
fn gpus_on_one_fabric_forward_and_do_not_use_pci() {
    let link =
        |to: usize| format!(r#"<xgmi target="0000:0{to}:00.0" count="2" tclass="0x038000"/>"#);
    // GPU 9 is not in the file, as when a program uses only some.
    let links = [link(1) + &link(9), link(0) + &link(2), link(1)];
    for (architecture, expected) in
        [("906", 48.0), ("910", 72.0), ("gfx90a", 72.0), ("gfx942", 96.0), ("gfx1250", 128.0)]
    {
        let attributes = format!(r#"gcn="{architecture}""#);
        let line = machine(&dump((0..3).map(|rank| gpu(rank, &attributes, &links[rank]))));
        let topology = line.topology(1).unwrap();
        assert_eq!((speed(&topology, &[(0, 1)]), topology.link(0, 2)), (expected, None));
        assert!(
            line.to_string().contains("rank 1 is GPU 0000:01:00.0 on socket 0; xGMI to ranks 0, 2")
        );
    }
}

#[test]
fn speeds_follow_the_generation_of_the_processor_and_the_gpu() {
    for (processor, expected) in [
        (r#""AuthenticAMD" familyid="23" modelid="49""#, 16),
        (r#""AuthenticAMD" familyid="25" modelid="17""#, 24),
        (r#""AuthenticAMD" familyid="175" modelid="1""#, 24),
        (r#""AuthenticAMD" familyid="26" modelid="2""#, 32),
        (r#""AuthenticAMD" familyid="191" modelid="2""#, 32),
        (r#""GenuineIntel" familyid="6" modelid="143""#, 22),
        (r#""GenuineIntel" familyid="6" modelid="173""#, 40),
    ] {
        let text = PAIRS_XML.replace(r#""AuthenticAMD" familyid="143" modelid="49""#, processor);
        let assumed = machine(&text).assumptions().concat();
        assert!(assumed.contains(&format!("Sockets exchange {expected} GB/s")), "{assumed}");
    }
    for (sm, expected) in [(100, 40.1), (103, 40.1), (107, 31.2)] {
        let text = PAIRS_XML.replace(r#"sm="80""#, &format!(r#"sm="{sm}""#));
        let assumed = machine(&text).assumptions().concat();
        assert!(assumed.contains(&format!("An NVLink carries {expected} GB/s")), "{assumed}");
    }
}

/// A table of four GPUs and two cards in which every path is `SYS`.
fn table_of_sys(affinities: [&str; 4]) -> Machine {
    let row = |(gpu, affinity)| {
        let cells = (0..6).map(|column| if column == gpu { " X" } else { " SYS" });
        format!("GPU{gpu}{} {affinity}\n", String::from_iter(cells))
    };
    let rows = String::from_iter(affinities.into_iter().enumerate().map(row));
    machine(&format!("GPU0 GPU1 GPU2 GPU3 NIC0 NIC1 CPU Affinity NUMA Affinity\n{rows}"))
}

#[test]
fn gpus_with_one_affinity_share_a_socket_whatever_their_path() {
    for [near, far] in [["0-15,32-47 0", "16-31,48-63 1"], ["0,2,4", "1,3,5"], ["N/A 0", "N/A 1"]] {
        let topology = table_of_sys([near, near, far, far]).topology(1).unwrap();
        assert_eq!(speed(&topology, &[(0, 1)]), 24.0);
        assert_eq!(speed(&topology, &[(0, 2), (1, 3)]), 16.0, "they share the sockets' link");
    }
    let unknown = table_of_sys(["N/A N/A"; 4]).topology(1).unwrap();
    assert_eq!(speed(&unknown, &[(0, 1)]), 16.0);
}

#[test]
fn cards_that_are_near_no_gpu_do_not_get_a_socket_each() {
    let cluster = table_of_sys(["0", "0", "1", "1"]).topology(2).unwrap();
    assert_eq!(speed(&cluster, &[(0, 4), (1, 5)]), 16.0);
}

#[test]
fn hosts_of_one_nvlink_domain_have_no_pci_path() {
    let host = |hash: u8, rank: usize, links: &str| {
        let gpu = pci(1, "0x030200", &format!(r#"<gpu rank="{rank}" sm="100">{links}</gpu>"#));
        format!(r#"<cpu host_hash="{hash}" numaid="0">{gpu}</cpu>"#)
    };
    let links = |links| {
        let text = format!("<system>{}{}</system>", host(1, 0, links), host(2, 1, links));
        speed(&machine(&text).topology(1).unwrap(), &[(0, 1)])
    };
    assert_eq!(
        links(r#"<nvlink count="18" tclass="0x068000"/><c2c bw="44712" count="5"/>"#),
        721.8
    );
    assert_eq!(links(""), 0.0);
}

#[test]
fn ranks_keep_their_order_and_gpus_without_one_are_left_out() {
    let text = PAIRS_XML.replace(r#"rank="0""#, r#"rank="11""#).replace(r#" rank="3""#, "");
    let listed = machine(&text).to_string();
    let bus_ids: Vec<_> = listed.lines().map(|line| line.split(' ').nth(4).unwrap()).collect();
    assert_eq!(bus_ids, ["0000:1b:00.0", "0000:8a:00.0", "0000:1a:00.0"]);
}

#[test]
fn a_bare_pci_tree_is_read_with_advice() {
    let report =
        read(&dump([pci(1, "0x030200", ""), pci(2, "0x030200", ""), pci(3, "0x020000", "")]));
    assert!(report.warnings[0].contains("NCCL_TOPO_DUMP_FILE"));
    assert_eq!(speed(&report.machine.unwrap().topology(2).unwrap(), &[(0, 3)]), 24.0);
    refused(&dump([]), FormatErrorKind::Unsupported, "has no GPU");
}

#[test]
fn the_file_to_edit_holds_the_same_topology() {
    let topology = machine(PAIRS_XML).topology(2).unwrap();
    let text = Export::from(&topology).text;
    assert!(text.contains("\n    [0, 10, 2, 2, 3, 3, 2, 2],\n"), "{text}");
    assert!(matches!(read(&text).content, Content::Topology(again) if again == topology));
}

#[test]
fn a_table_reads_the_same_however_it_was_pasted() {
    let each_line =
        |change: fn(&str) -> String| Vec::from_iter(PAIRS_TABLE.lines().map(change)).join("\n");
    let underlined =
        PAIRS_TABLE.replacen("GPU0", "\x1b[4mGPU0", 1).replacen("ID\n", "ID\x1b[0m\n", 1);
    let p2p = " \tGPU0\tGPU1\n GPU0\tX\tOK\n GPU1\tOK\tX\n";
    let expected = read(PAIRS_TABLE);
    for text in [
        format!("me@gpu7:~$ nvidia-smi topo -m\n{PAIRS_TABLE}me@gpu7:~$ "),
        format!("GPU 0: NVIDIA A100\nGPU Topology:\n```\n{PAIRS_TABLE}```\n{p2p}"),
        format!("<details><summary>GPUs</summary>\n\n```\n{PAIRS_TABLE}```\n</details>\n"),
        format!("<!-- Paste it here. -->\n<pre>{PAIRS_TABLE}</pre>"),
        underlined.replace('\x1b', ""),
        underlined.replace('\x1b', "\u{fffd}"),
        underlined,
        each_line(|line| format!("\x1b[1;32m{line}\x1b[m")),
        PAIRS_TABLE.replace('\t', "    ").replace('\n', "\r\n\r\n"),
        PAIRS_TABLE.replace(['\t', ' '], "\u{a0}").replace('\n', "\r"),
        PAIRS_TABLE.replace('\t', ";").to_lowercase().replace("gpu", "GPU"),
        each_line(|line| format!("> | {} |", line.replace('\t', " | "))),
        each_line(|line| format!("[2024-05-01 12:00:00] 0: {line}")),
    ] {
        let report = read(&text);
        assert_eq!(report.warnings, expected.warnings);
        let [found, expected] =
            [&report, &expected].map(|it| it.machine.as_ref().unwrap().topology(2).unwrap());
        assert!(found.to_string().eq_ignore_ascii_case(&expected.to_string()), "{text}");
    }
    assert!(read(&PAIRS_TABLE.repeat(2)).warnings[1].contains("only the first table"));
}

#[test]
fn a_dump_reads_the_same_however_it_was_pasted() {
    for (before, after) in [
        ("```xml\r\n", "```\r\n"),
        ("me@gpu7:~$ cat topo.xml\n", "me@gpu7:~$ "),
        ("/home/me/*> cat topo.xml\n", "/home/me> "),
        ("Voilà the <system> of my machine & its GPUs:\n", "Is 2 < 3?"),
        ("<details><summary>topo.xml</summary>\n", "</details>"),
    ] {
        let pasted = format!("{before}{PAIRS_XML}{after}");
        assert_eq!(machine(&pasted).topology(2), machine(PAIRS_XML).topology(2));
        refused(&pasted.replacen("count", "x", 1), FormatErrorKind::Malformed, "line 7, column 11");
    }
}

#[test]
fn a_second_dump_in_one_paste_is_pointed_out() {
    for between in ["\n", "And the other node:\n"] {
        let place = format!("line {}, column 1: a second dump", PAIRS_XML.lines().count() + 2);
        refused(&[PAIRS_XML, PAIRS_XML].join(between), FormatErrorKind::Malformed, &place);
    }
}

#[test]
fn a_whole_number_may_be_written_as_a_float() {
    let file = |two: &str| {
        format!(
            r#"{{"msccl_type": "topology", "name": "2.0", "links": [[0, {two}], [{two}, 0]],
                "switches": [[[0], [1], {two}, "a"]], "ranks_per_node": {two}}}"#
        )
    };
    for two in ["2", "2.0", "2.000000000000000000e+00", "20e-1"] {
        let Content::Topology(topology) = read(&file(two)).content else { panic!("no topology") };
        assert_eq!((topology.name(), topology.link(0, 1).unwrap().bandwidth), ("2.0", 2));
    }
    refused(&file("2.5"), FormatErrorKind::Malformed, "line 1, column 59: invalid type");
    refused(&file("-2.0"), FormatErrorKind::Malformed, "-2.0");
}

#[test]
fn a_damaged_table_is_refused_at_its_line() {
    let lines: Vec<&str> = PAIRS_TABLE.lines().collect();
    for (text, words) in [
        (lines[1..].join("\n"), "line 1, column 1: the table lacks its heading"),
        (format!("$ smi\n{}\n", lines[0]), "line 2, column 1: this heading of a table"),
        (format!("<pre>\n{}\n</pre>", lines[0]), "has no rows under it"),
        (lines[..4].join("\n"), "line 4, column 1: the table ends before the row of GPU3"),
        ([lines[0], lines[1], lines[3]].join("\n"), "the row of GPU1 should be here"),
        (
            PAIRS_TABLE.replacen("\tPIX", "\nPIX", 1),
            "line 2, column 1: the row of GPU0 has 4 connections",
        ),
        (PAIRS_TABLE.replacen("SYS", "OK", 1), "2 connections before \"OK\""),
        (
            PAIRS_TABLE.replacen("NV4", "NV2", 1),
            "line 3, column 1: the rows of GPU0 and GPU1 disagree",
        ),
        (PAIRS_TABLE.replacen("NV4", "X", 1), "an X in its own column, and only there"),
    ] {
        refused(&text, FormatErrorKind::Malformed, words);
    }
}

#[test]
fn a_damaged_dump_is_refused() {
    for (old, new, words) in [
        (r#"rank="1""#, r#"rank="0""#, "both have rank 0"),
        (r#"busid="0000:1b"#, r#"busid="0000:1A"#, "GPU 0000:1a:00.0 is listed twice"),
        (r#"count="4""#, r#"count="-4""#, "line 6, column 11: <nvlink> has count=\"-4\""),
        (r#"busid="0000:1a:00.0""#, r#"busid="GPU""#, "not a PCI bus id"),
        ("</system>", "", "ends before <system> is closed"),
        ("</cpu>", "</cpu></system>", "this <cpu> is outside the <system> element"),
    ] {
        refused(&PAIRS_XML.replacen(old, new, 1), FormatErrorKind::Malformed, words);
    }
    refused(&dump((0..129).map(|rank| gpu(rank, "", ""))), FormatErrorKind::TooLarge, "129 GPUs");
}

#[test]
fn a_file_of_another_kind_is_named() {
    for (text, words) in [
        (r#"<graphs version="1"><graph id="0"/></graphs>"#, "NCCL's rings and trees"),
        (r#"<?xml version="1.0"?><!DOCTYPE topology SYSTEM "hwloc2.dtd"><topology/>"#, "hwloc"),
        ("<!DOCTYPE html>\n<html lang=\"en\"><head>", "a web page"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("==== ROCm System Management Interface ====\nGPU0 0 XGMI", "rocm-smi"),
        (r#"{"nnodes": 2, "intranode_sketch": {}}"#, "an input of TACCL"),
        ("PK\x03\x04", "a zip archive"),
    ] {
        refused(text, FormatErrorKind::Unsupported, words);
    }
    assert_eq!(read(PAIRS_XML).plan().unwrap_err().message(), "this is a topology, not a plan");
}
