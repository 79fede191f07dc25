//! What the operations of MSCCL++ do, and the faults that they can have.

use ruccl_plan::formats::FormatErrorKind::{
    Deadlock, Invalid, Race, Unmatched, Unsupported, WrongResult,
};
use serde_json::{Value, json};

use crate::{edited, oracle, plan_of, read, refused};

/// An operand from a word: `i0` is local, `I0` the peer's and `*0` the switch's; `:2` is a size.
fn operand(word: &str) -> Value {
    let (place, size) = word[1..].split_once(':').unwrap_or((&word[1..], "1"));
    let mut operand =
        json!({ "index": place.parse::<u64>().unwrap(), "size": size.parse::<u64>().unwrap() });
    match (&word[..1], "IOS".find(&word[..1])) {
        (_, Some(id)) => operand["buffer_id"] = id.into(),
        ("*", _) => operand["switch_channel_id"] = 0.into(),
        (buffer, _) => operand["type"] = buffer.into(),
    }
    operand
}

/// An operation from words: its name, `sources > destinations`, `port`, an id as in `#1`, and a
/// place in a group as in `0/2`.
fn operation(words: &str) -> Value {
    let mut words = words.split_whitespace();
    let mut op = json!({
        "name": words.next().unwrap(), "src_buff": [], "dst_buff": [], "channel_type": "memory",
        "channel_ids": [0], "semaphore_ids": [0], "barrier_id": 0, "num_threadblocks": 2,
    });
    let (mut side, number) = ("src_buff", |text: &str| text.parse::<u64>().unwrap());
    for word in words {
        if word == ">" {
            side = "dst_buff";
        } else if word == "port" {
            op["channel_type"] = word.into();
        } else if let Some(id) = word.strip_prefix('#') {
            (op["channel_ids"], op["semaphore_ids"]) = (json!([number(id)]), json!([number(id)]));
        } else if let Some((place, size)) = word.split_once('/') {
            op["tbg_info"] = json!({ "tb_id": number(place), "tbg_size": number(size) });
        } else {
            op[side].as_array_mut().unwrap().push(operand(word));
        }
    }
    op
}

/// `;` parts the operations. Those after `pipeline UNIT CHUNKS:` are its body.
fn operations(text: &str) -> Vec<Value> {
    let (plain, pipeline) = text.split_once("pipeline ").unwrap_or((text, ""));
    let mut ops: Vec<_> =
        plain.split(';').filter(|it| !it.trim().is_empty()).map(operation).collect();
    if let Some((context, body)) = pipeline.split_once(": ") {
        let context: Vec<u64> = context.split(' ').map(|it| it.parse().unwrap()).collect();
        let context = json!({ "unit_size": context[0], "num_chunks": context[1] });
        ops.push(json!({ "name": "pipeline", "iter_context": context, "ops": operations(body) }));
    }
    ops
}

/// An in-place all-reduce of two chunks on two like gpus. `r` is a gpu's own rank, and `p` its peer's.
fn file(blocks: &[&str]) -> String {
    let gpu = |rank: usize| {
        let peer = 1 - rank;
        let block = |(id, text): (usize, &&str)| {
            let text = text.replace("{r}", &rank.to_string()).replace("{p}", &peer.to_string());
            let channels = ["memory", "port", "switch"]
                .map(|it| json!({ "channel_type": it, "channel_ids": [0, 1] }));
            let buffers = ["memory", "port"]
                .map(|it| json!({ "access_channel_type": it, "remote_buffer_ids": [0, 1, 2] }));
            json!({ "id": id, "ops": operations(&text), "channels": channels, "remote_buffer_refs": buffers })
        };
        json!({
            "id": rank, "input_chunks": 2, "output_chunks": 2, "scratch_chunks": 6,
            "threadblocks": blocks.iter().enumerate().map(block).collect::<Vec<_>>(),
            "channels": [
                { "channel_type": "memory", "connected_to": [peer, peer] },
                { "channel_type": "port", "connected_to": [peer, peer] },
                { "channel_type": "switch", "buffer_type": "s", "rank_groups": [{ "size": 2, "ranks": [0, 1] }] },
            ],
            "remote_buffers": (["i", "o", "s"].map(|buffer| json!({ "rank": peer, "type": buffer }))),
            "semaphores": [{ "init_value": 0 }, { "init_value": 1 }],
        })
    };
    json!({ "name": "pair", "collective": "allreduce", "protocol": "LL", "inplace": true, "gpus": [gpu(0), gpu(1)] })
        .to_string()
}

/// Plans in which every operation is needed. Together they use all that the runtime loads.
const RIGHT: &[&[&str]] = &[
    &["rlxsignal; rlxwait; rres i{r} I{r} > i{r} I{r}; signal; wait"],
    &["put i0:2 > S0:2; signal; wait; re i0:2 s0:2 > i0:2"],
    &["signal; wait; get I{r} > s0; res i{r} s0 > i{r} I{r}; signal; wait"],
    &["copy i0:2 > s0:2; signal; wait; rre i0:2 S0:2 > o0:2"],
    &["pwsf i0:2 > S0:2 port; wait port; re i0:2 s0:2 > i0:2"],
    &["pws i0:2 > S0:2 port; flush port; wait port; re i0:2 s0:2 > i0:2"],
    &["copy i0:2 > s0:2; signal; wait; glres *{r} > *{r}; signal; wait; copy s0:2 > o0:2"],
    &[
        "put i{p} > S2; signal; wait; re i{r} s2 > s3; gstore s3 > *{r}; signal; wait; copy s0:2 > o0:2",
    ],
    &["ppkt i0:2 > S0:2; repkt i0:2 s0:2 > i0:2"],
    &["ppkt i{p} > S0; respkt i{r} s0 > i{r} S1; upkt s1 > i{p}"],
    &[
        "cpkt i{p} > s2; ppkt s2 > S0 port; recpkt i{r} s0 > i{r} s3; rppkt s3 > S1 port; upkt s1 > i{p}",
    ],
    &["ppkt i{p} > S0; recspkt i{r} s0 > i{r} s2 S1; upkt s1 > i{p}"],
    &["ppkt i{p} > S2; recpkt i{r} s2 > i{r} s{r}; gstorepkt s{r} > *{r}; upkt s{p} > i{p}"],
    &["put i0:2 > S0:2; signal; wait; sem_release", "sem_acquire; re i0:2 s0:2 > i0:2"],
    &[
        "put i0:2 > S0:2 0/2; barrier; signal; wait; re i0:2 s0:2 > i0:2",
        "put i0:2 > S0:2 1/2; barrier",
    ],
    &[
        "pipeline 64 2: put i0:2 > S0:2; signal; sem_release",
        "pipeline 64 2: sem_acquire; wait; re i0:2 s0:2 > i0:2",
    ],
];

#[test]
fn every_operation_does_what_the_format_says() {
    for blocks in RIGHT {
        let report = read(file(blocks)).unwrap_or_else(|error| panic!("{blocks:?}: {error}"));
        oracle::check_plan(report.plan().unwrap());
        assert_eq!(
            report.plan().unwrap().schedule().chunks_per_share,
            2,
            "slices are joined again"
        );
    }
}

#[test]
fn deleting_any_operation_or_pair_of_signals_fails_verification() {
    for blocks in RIGHT {
        let all = blocks.join(";|");
        let ops: Vec<_> = all.split(';').collect();
        for (at, op) in ops.iter().enumerate() {
            // What opens a block or a pipeline stays.
            let opening =
                op.rfind(": ").map(|it| it + 2).or(op.find('|').map(|it| it + 1)).unwrap_or(0);
            let (mut ops, nop) = (ops.clone(), format!("{}nop", &op[..opening]));
            ops[at] = &nop;
            if op.ends_with("signal") && ops.get(at + 1).is_some_and(|next| next.ends_with("wait"))
            {
                ops[at + 1] = "nop";
            }
            let without = ops.join(";");
            let verdict = read(file(&without.split(";|").collect::<Vec<_>>()));
            assert!(verdict.is_err_and(|error| error.kind().is_wrong_plan()), "{without}");
        }
    }
}

#[test]
fn a_peers_buffers_may_be_touched_only_while_it_is_in_the_call() {
    let work = "rres i{r} I{r} > i{r} I{r}";
    refused(
        file(&[&format!("{work}; signal; wait")]),
        Race,
        "op 0 (rres) may touch it before its owner has entered",
    );
    refused(
        file(&[&format!("signal; wait; {work}")]),
        Race,
        "op 2 (rres) may touch it after its owner has left",
    );
}

#[test]
fn a_port_reads_its_source_until_a_flush_or_a_reply() {
    let sum = "re i0:2 s0:2 > i0:2";
    refused(
        file(&[&format!("pws i0:2 > S0:2 port; wait port; {sum}")]),
        Race,
        "op 0 (pws) reads it and gpu",
    );
    plan_of(file(&[&format!("pws i0:2 > S0:2 port; wait port; signal; wait; {sum}")]));
    // A signal on another channel can overtake the transfer.
    refused(
        file(&[&format!("put i0:2 > S0:2 port; signal port #1; wait port #1; flush port; {sum}")]),
        Race,
        "scratch[0]",
    );
    // One port keeps the order in which two blocks ask.
    plan_of(file(&[
        "put i0:2 > S0:2 port; barrier",
        &format!("barrier; signal port; flush port; wait port; {sum}"),
    ]));
}

#[test]
fn slices_of_different_groups_must_line_up() {
    let block = |place, first: &str| {
        format!(
            "put {first} {place}/2; signal #{place}; wait #{place}; re i0:2 s0:2 > i0:2 {place}/2"
        )
    };
    let with = |first| file(&[&block(0, first), &block(1, first)]);
    plan_of(with("i0:2 > S0:2"));
    refused(with("i0 i1 > S0 S1"), Race, "and nothing orders them");
}

#[test]
fn a_signal_does_not_say_which_of_two_blocks_sent_it() {
    let with = |last: &str| {
        file(&["put i0 > S0; signal; sem_release", "put i1 > S1; signal; sem_release", last])
    };
    plan_of(with("sem_acquire; sem_acquire; wait; wait; re i0:2 s0:2 > i0:2"));
    for first in 0..2 {
        let sums = format!("re i{first} s{first} > i{first}; wait; re i{0} s{0} > i{0}", 1 - first);
        refused(with(&format!("sem_acquire; sem_acquire; wait; {sums}")), Race, "(put) writes it");
    }
}

#[test]
fn blocks_that_compete_for_a_signal_may_deadlock() {
    let blocks =
        ["sem_acquire #1; barrier; sem_release #1", "sem_acquire #1; sem_release #1; barrier"];
    refused(file(&blocks), Deadlock, "waits on semaphore 1 of gpu 0");
    refused(file(&[blocks[1], blocks[0]]), Deadlock, "possible deadlock");
}

#[test]
fn a_barrier_must_always_join_the_same_blocks() {
    refused(
        file(&["barrier", "barrier", "barrier", "barrier"]),
        Race,
        "use barrier 0 in different meetings",
    );
    refused(file(&["barrier"]), Deadlock, "gpu 0 tb 0 op 0 (barrier) waits at barrier 0");
}

#[test]
fn pipelines_are_checked_over_several_passes() {
    let with = |first, second| {
        file(&[
            &format!("pipeline {first}: put i0:2 > S0:2; signal; sem_release"),
            &format!("pipeline {second}: sem_acquire; wait; re i0:2 s0:2 > i0:2"),
        ])
    };
    refused(with("64 2", "128 2"), Unmatched, "pipelines make several passes");
    refused(with("64 1", "64 1"), WrongResult, "rank 0 output[1] ends as r0[1]");
    plan_of(edited(
        &with("64 1", "64 1"),
        "\"name\":\"pair\"",
        "\"name\":\"pair\",\"max_message_size\":64",
    ));
}

#[test]
fn packets_are_written_once_waited_for_and_kept_apart() {
    refused(
        file(&["upkt s0 > i0"]),
        Deadlock,
        "op 0 (upkt) waits on the packets in rank 0 scratch[0] for something that never",
    );
    refused(file(&["ppkt i0 > S0; ppkt i1 > S0"]), Race, "both write them");
    refused(file(&["cpkt i0 > s0", "ppkt s0 > S1 port"]), Race, "the packets in rank 0 scratch[0]");
    let mixed =
        |plain| file(&[&format!("ppkt i0:2 > S0:2; copy i0 > s{plain}; repkt i0:2 s0:2 > i0:2")]);
    refused(mixed(3), Invalid, "rank 0 scratch[3] holds plain data and also packets");
    plan_of(mixed(4));
}

#[test]
fn contradictions_are_refused() {
    for (ops, words) in [
        ("glre", "is \"glre\", which is not an operation that the runtime loads"),
        (
            "copy i0 > s6",
            "gpu 0 tb 0 op 0 (copy) uses rank 0 scratch[6] with size 1, but that buffer has 6",
        ),
        ("copy i0 > s0:2", "has operands of 1 and of 2 chunks"),
        ("copy i0 i1 > s0", "cannot take 2 operands in src_buff"),
        ("put i0 > s0", "without the buffer_id"),
        ("pws i0 > S0", "needs a port channel"),
        ("ppkt i0 > I0", "has packets in the input"),
        ("signal #2", "uses memory channel 2, but its block lists 2"),
        ("sem_release #2", "uses semaphore 2, but its gpu has 2"),
        ("copy i0 > s0 2/2", "is block 2 of a group of 2"),
        ("pipeline 0 1: nop", "needs a positive unit_size"),
    ] {
        refused(file(&[ops]), Invalid, words);
    }
    refused(edited(&file(RIGHT[8]), "\"LL\"", "\"Simple\""), Invalid, "need the protocol LL");
    refused(
        file(&["signal"]),
        Unmatched,
        "memory channel 0 from gpu 0 to gpu 1 has 1 sent and 0 received",
    );
}

#[test]
fn quirks_of_the_runtime_are_warnings() {
    let warnings = read(file(&[&RIGHT[2][0].replace(';', "; nop;")])).unwrap().warnings;
    assert_eq!(
        warnings,
        [
            "gpu 1 tb 0 op 4 (get): the MSCCL++ runtime exchanges the source and destination offsets of a get"
        ]
    );
    let long = format!("{}{}", "nop;".repeat(64), RIGHT[1][0]);
    assert!(
        read(file(&[&long])).unwrap().warnings[0].ends_with("loads at most 64 operations a block")
    );
}

#[test]
fn the_interim_dialect_is_read_and_the_old_one_refused() {
    let interim = file(RIGHT[6])
        .replace("buffer_type", "buff")
        .replace("\"output_chunks\":2", "\"output_chunks\":0");
    assert_eq!(plan_of(interim), plan_of(file(RIGHT[6])));
    refused(file(RIGHT[0]).replace("input_chunks", "inputChunks"), Unsupported, "before 0.8");
}

#[test]
fn every_nop_that_keeps_threads_in_step_is_needed() {
    let races = |blocks: &str| {
        let report = read(file(&Vec::from_iter(blocks.split('|')))).unwrap();
        report.warnings.iter().any(|it| it.starts_with("a nop is missing"))
    };
    for blocks in [
        "put i0:2 > S0:2; nop; signal; wait; nop; re i0:2 s0:2 > i0:2",
        "rlxsignal; rlxwait; nop; rres i{r} I{r} > i{r} I{r}; nop; signal; wait",
        "copy i0:2 > s2:2; nop; pwsf s2:2 > S0:2 port; wait port; nop; re i0:2 s0:2 > i0:2",
        "put i0:2 > S0:2; nop; signal; wait; sem_release | sem_acquire; nop; re i0:2 s0:2 > i0:2",
        "put i0:2 > S0:2; nop; signal; wait; nop; re i0:2 s0:2 > s2:2; copy s2 > o0; nop; copy s3 > o1",
        "pipeline 64 2: put i0:2 > S0:2; nop; signal; wait; nop; re i0:2 s0:2 > i0:2",
    ] {
        assert!(!races(blocks), "{blocks}");
        for (at, nop) in blocks.match_indices("nop;") {
            let without = format!("{}{}", &blocks[..at], &blocks[at + nop.len()..]);
            assert!(races(&without), "{without}");
        }
    }
}
