//! Faults in MSCCL XML are found, and named in its own terms.

use ruccl_plan::formats::FormatErrorKind::{
    Deadlock, Invalid, Malformed, Race, Unmatched, WrongResult,
};
use ruccl_plan::formats::{self, ReadOptions};
use ruccl_plan::{Collective, Goal};

use crate::{SAMPLES, edited, oracle, plan_of, read, refused};

/// A step from its words: `type src srcoff dst dstoff cnt`, then `depid deps hasdep` if any is set.
fn step(number: usize, words: &str) -> String {
    let names = "type srcbuf srcoff dstbuf dstoff cnt depid deps hasdep".split(' ');
    let values = words.split_whitespace().chain(["-1", "-1", "0"]);
    let attributes: String =
        names.zip(values).map(|(name, value)| format!(r#" {name}="{value}""#)).collect();
    format!("<step s=\"{number}\"{attributes}/>\n")
}

/// Two like gpus. Each block talks to the other gpu on a channel of its own; `;` parts its steps.
pub(crate) fn pair(coll: &str, chunks: usize, in_place: bool, blocks: &[&str]) -> String {
    let gpu = |rank: usize| {
        let block = |(id, steps): (usize, &&str)| {
            let steps: String =
                steps.split(';').enumerate().map(|(number, it)| step(number, it)).collect();
            format!(
                "<tb id=\"{id}\" send=\"{0}\" recv=\"{0}\" chan=\"{id}\">\n{steps}</tb>\n",
                1 - rank
            )
        };
        let blocks: String = blocks.iter().enumerate().map(block).collect();
        format!(
            r#"<gpu id="{rank}" i_chunks="{chunks}" o_chunks="{chunks}" s_chunks="{chunks}">{blocks}</gpu>"#
        )
    };
    let header = format!(r#"name="pair" proto="Simple" nchannels="{}" ngpus="2""#, blocks.len());
    let shape =
        format!(r#"nchunksperloop="{chunks}" coll="{coll}" inplace="{}""#, u8::from(in_place));
    format!("<algo {header} {shape}>\n{}\n{}\n</algo>\n", gpu(0), gpu(1))
}

pub(crate) fn all_reduce(blocks: &[&str]) -> String {
    pair("allreduce", 1, true, blocks)
}

const EXCHANGE: &str = "s i 0 i 0 1; rrc i 0 i 0 1";

#[test]
fn an_exchange_is_one_step_that_needs_no_scratch() {
    let plan = plan_of(all_reduce(&[EXCHANGE]));
    assert_eq!((plan.schedule().steps.len(), plan.schedule().scratch_chunks), (1, 1));
}

#[test]
fn a_message_keeps_its_value_when_the_sender_overwrites_its_source() {
    let steps = "s i 0 i 0 1; cpy i 0 s 0 1; re s 0 i 0 1; cpy s 0 i 0 1; rrc i 0 i 0 1";
    oracle::check_plan(&plan_of(all_reduce(&[steps])));
}

#[test]
fn accesses_from_two_blocks_need_a_dependency() {
    let with = |dependency| {
        all_reduce(&["s i 0 s 0 1; r i 0 s 0 1 -1 -1 1", &format!("re s 0 i 0 1 {dependency}")])
    };
    plan_of(with("0 1 0"));
    let words = "gpu 0 tb 0 step 0 (s) reads it and gpu 0 tb 1 step 0 (re) writes it, and nothing orders them";
    refused(with("-1 -1 0"), Race, words);
    refused(
        with("0 0 0"),
        Invalid,
        "gpu 0 tb 1 step 0 (re) depends on tb 0 step 0, which has hasdep=\"0\"",
    );
    refused(with("0 2 0"), Invalid, "which does not exist");
}

#[test]
fn order_may_come_from_messages_through_another_gpu() {
    // Block 1 overwrites what block 0 sent only after the peer has confirmed it.
    let blocks =
        ["s i 0 s 0 1; r i 0 s 0 1 -1 -1 1", "s s 0 o 0 1 0 1 0; r i 0 o 0 1; rrc o 0 i 0 1"];
    refused(
        pair("allreduce", 1, false, &blocks),
        Unmatched,
        "gpu 1 tb 1 step 2 (rrc) waits for one that is never sent",
    );
    let blocks = [blocks[0], "s s 0 o 0 1 0 1 0; r i 0 i 0 1; cpy i 0 o 0 1; re s 0 o 0 1"];
    let report = read(pair("allreduce", 1, false, &blocks)).unwrap();
    assert_eq!(report.warnings, ["it is out of place, yet writes to its input buffer on rank 1"]);
}

#[test]
fn a_range_shifted_onto_itself_is_a_race() {
    refused(
        pair("custom", 3, true, &["cpy i 0 i 1 2"]),
        Race,
        "gpu 0 tb 0 step 0 (cpy) reads and writes overlap",
    );
}

#[test]
fn a_deadlock_names_its_cycle() {
    let words = "deadlock: gpu 0 tb 0 step 0 (rrc) waits on channel 0 from gpu 1 to gpu 0 for gpu 1 tb 0 step 1 (s); \
                 gpu 1 tb 0 step 0 (rrc) waits on channel 0 from gpu 0 to gpu 1 for gpu 0 tb 0 step 1 (s)";
    refused(all_reduce(&["rrc i 0 s 0 1; s i 0 i 0 1"]), Deadlock, words);
    let each_other = all_reduce(&["cpy i 0 s 0 1 1 0 1", "cpy i 0 s 0 1 0 0 1"]);
    refused(each_other, Deadlock, "gpu 0 tb 1 step 0 (cpy) waits for gpu 0 tb 0 step 0 (cpy)");
}

#[test]
fn messages_must_match_in_number_and_length() {
    let surplus = all_reduce(&["s i 0 i 0 1; s i 0 i 0 1; rrc i 0 i 0 1"]);
    refused(surplus, Unmatched, "gpu 0 tb 0 step 1 (s) sends one that is never received");
    let longer = pair("allreduce", 2, true, &["s i 0 i 0 2; rrc i 0 i 0 1"]);
    refused(
        longer,
        Unmatched,
        "sends with cnt 2, but gpu 1 tb 0 step 1 (rrc) receives it with cnt 1",
    );
}

#[test]
fn a_wrong_result_names_the_step_that_wrote_it() {
    let twice = all_reduce(&["s i 0 i 0 1; r i 0 s 0 1; re s 0 i 0 1; re s 0 i 0 1"]);
    refused(
        twice,
        WrongResult,
        "r1[0] counted twice or more; last written by gpu 0 tb 0 step 3 (re)",
    );
    refused(
        all_reduce(&["re s 0 i 0 1"]),
        WrongResult,
        "step 0 (re) reads rank 0 scratch[0] before",
    );
}

#[test]
fn a_fault_in_scratch_that_reaches_no_output_is_called_so() {
    let note = "(it lies only in scratch that reaches no output)";
    let sum = "s i 0 i 0 1 -1 -1 1; rrc i 0 i 0 1 -1 -1 1";
    for (blocks, kind, is_harmless) in [
        // Junk is copied, or travels.
        (&[&*format!("{sum}; cpy s 0 s 1 1")][..], WrongResult, true),
        (&[sum, "s s 0 s 0 1; r s 0 s 1 1"], WrongResult, true),
        (&[&format!("{sum}; re s 0 i 0 1")], WrongResult, false),
        // The junk is harmless, but the sum is missing.
        (&["cpy s 0 s 1 1"], WrongResult, false),
        (&[&format!("{sum}; cpy i 0 s 0 1"), "cpy i 0 s 0 1 0 1 0"], Race, true),
        (&[&format!("{sum}; cpy i 0 s 0 1"), "cpy i 0 s 0 1 0 1 0; cpy s 0 i 0 1"], Race, false),
        // The race is harmless, but another follows it.
        (&[&format!("cpy i 0 s 0 1; {sum}"), "cpy i 0 s 0 1"], Race, false),
    ] {
        let xml = all_reduce(blocks).replace("s_chunks=\"1\"", "s_chunks=\"3\"");
        let error = read(xml).unwrap_err();
        assert_eq!((error.kind(), error.message().contains(note)), (kind, is_harmless), "{error}");
    }
}

#[test]
fn a_file_for_both_kinds_of_call_must_be_right_for_both() {
    let both =
        |steps| edited(&all_reduce(&[steps]), "inplace=\"1\"", "inplace=\"1\" outofplace=\"1\"");
    assert!(!plan_of(both("s i 0 i 0 1; rrc i 0 o 0 1")).spec().in_place);
    refused(both(EXCHANGE), WrongResult, "no step writes it");
    refused(
        both("s i 0 i 0 1; r i 0 o 0 1; re i 0 o 0 1"),
        WrongResult,
        "input and output are one buffer",
    );
}

#[test]
fn contradictions_are_refused() {
    let right = all_reduce(&[EXCHANGE, "nop i -1 o -1 0"]);
    for (old, new, kind, words) in [
        ("ngpus=\"2\"", "ngpus=\"3\"", Invalid, "ngpus is 3, but 2 gpus are listed"),
        ("<gpu id=\"1\"", "<gpu id=\"0\"", Invalid, "has gpu 0 twice"),
        ("<tb id=\"1\"", "<tb id=\"2\"", Invalid, "has tb 2 but no tb 1"),
        ("send=\"1\"", "send=\"0\"", Invalid, "gpu 0 tb 0 has gpu 0 as a peer"),
        ("send=\"1\"", "send=\"-1\"", Invalid, "step 0 (s) is in a block with send=\"-1\""),
        (
            "chan=\"1\"",
            "chan=\"0\"",
            Invalid,
            "gpu 0 tb 1 and tb 0 both use channel 0 from gpu 0 to gpu 1",
        ),
        ("chan=\"1\"", "chan=\"2\"", Invalid, "is on channel 2, but nchannels is 2"),
        (
            "srcoff=\"0\"",
            "srcoff=\"1\"",
            Invalid,
            "uses i[1] with cnt 1, but the input has 1 chunks",
        ),
        ("srcoff=\"0\"", "srcoff=\"-1\"", Invalid, "uses i[-1]"),
        (
            "s=\"1\" type",
            "s=\"0\" type",
            Invalid,
            "line 4, column 1: step 1 of this tb is numbered 0",
        ),
        (
            "coll=\"allreduce\"",
            "coll=\"allgather\"",
            Invalid,
            "needs a positive multiple of 2 chunks",
        ),
        ("type=\"rrc\"", "type=\"ra\"", Invalid, "load but do not carry out"),
        ("type=\"rrc\"", "type=\"add\"", Malformed, "type=\"add\", which is not s, r,"),
        (" cnt=\"1\"", "", Malformed, "line 3, column 1: <step> lacks the attribute cnt"),
    ] {
        refused(edited(&right, old, new), kind, words);
    }
    // The ranges that a step does not use are the peer's business.
    plan_of(edited(&right, "dstoff=\"0\"", "dstoff=\"99\""));
}

#[test]
fn a_result_that_the_file_does_not_state_is_checked_only_on_request() {
    let xml = edited(&pair("custom", 1, true, &[EXCHANGE]), "pair", "Reduce(n=2,root=1)");
    let report = read(&xml).unwrap();
    assert!(!report.plan().unwrap().spec().goal.has_result());
    assert!(report.warnings[0].starts_with("the result was not checked"));
    assert!(report.warnings[0].ends_with("its name suggests reduce with root 1"));

    let expecting = |it| formats::read(xml.as_bytes(), &ReadOptions::default().with_collective(it));
    let report = expecting(Collective::Reduce { root: 1 }).unwrap();
    assert_eq!(report.plan().unwrap().spec().goal, Goal::Standard(Collective::Reduce { root: 1 }));
    assert_eq!(expecting(Collective::Broadcast { root: 1 }).unwrap_err().kind(), WrongResult);
    // A root is never guessed.
    assert!(!plan_of(edited(&xml, "custom", "broadcast")).spec().goal.has_result());
}

#[test]
fn each_runtime_has_its_own_reading_of_the_size_range() {
    let sizes = |attributes: &str| {
        let xml = edited(&all_reduce(&[EXCHANGE]), "<algo", &format!("<algo {attributes}"));
        plan_of(xml).spec().bytes.clone()
    };
    assert_eq!(sizes(""), 0..=(1 << 27) - 1);
    assert_eq!(sizes(r#"minBytes="8" maxBytes="64""#), 8..=63);
    assert_eq!(sizes(r#"outofplace="0" minBytes="8" maxBytes="64""#), 8..=64);
    assert_eq!(sizes(r#"outofplace="0" minBytes="8" maxBytes="0""#), 8..=u64::MAX);
}

#[test]
fn the_forms_of_2021_are_read() {
    let gpu = |rank: usize| {
        let peer = 1 - rank;
        format!(
            r#"<gpu id="{rank}" i_chunks="1" o_chunks="2" s_chunks="1"> <copy i_off="0" o_off="{rank}"/>
                 <tb id="0" send="{peer}" recv="{peer}" chan="0">
                   <op step="0" type="s" buf="o" off="{rank}"/> <op step="1" type="r" buf="o" off="2" hasdep="1"/>
                 </tb>
                 <tb id="1" send="{peer}" recv="{peer}" chan="1">
                   <op step="0" type="s" buf="i" off="0" depid="0" deps="1"/> <op step="1" type="r" buf="o" off="{peer}"/>
                 </tb>
               </gpu>"#
        )
    };
    let xml = format!(r#"<algo name="old" nchannels="2">{}{}</algo>"#, gpu(0), gpu(1));
    let options = ReadOptions::default().with_collective(Collective::AllGather);
    oracle::check_plan(formats::read(xml.as_bytes(), &options).unwrap().plan().unwrap());
}

#[test]
fn deleting_any_step_fails_verification() {
    let lines: Vec<_> = SAMPLES[0].1.lines().collect();
    let steps: Vec<_> = (0..lines.len()).filter(|&at| lines[at].contains("<step")).collect();
    assert!(steps.len() > 10);
    for at in steps {
        let number = lines[at].split('"').nth(1).unwrap().parse().unwrap();
        let nop = step(number, "nop i -1 o -1 0");
        let without = [&lines[..at], &[nop.as_str()], &lines[at + 1..]].concat().join("\n");
        assert!(read(without).unwrap_err().kind().is_wrong_plan(), "{}", lines[at]);
    }
}
