//! A recorder shows what a program communicates.

use std::time::Duration;

use ruccl_inprocess::testing::{Record, Recorder, Topology};
use ruccl_inprocess::{
    Collective, CollectiveAlgorithm, Comm, Communicator, ElementType, ErrorKind, ReduceOp, Result,
    Strategy, World,
};
use ruccl_plan::{Cost, CustomCollective, Link, PlanBuilder, algorithms};
use serde_json::Value;

fn record_with<T: Send>(
    recorder: Recorder,
    world: World,
    program: impl Fn(Comm) -> Result<T> + Sync,
) -> Record {
    world.with_recorder(&recorder).run(program).unwrap();
    recorder.record().unwrap()
}

fn record<T: Send>(world: World, program: impl Fn(Comm) -> Result<T> + Sync) -> Record {
    record_with(Recorder::new(), world, program)
}

fn matrix(record: &Record) -> Vec<Vec<usize>> {
    let ranks = || 0..record.world_size();
    ranks().map(|from| ranks().map(|to| record.traffic().bytes(from, to)).collect()).collect()
}

/// The text with every `file:line` of this file replaced by `HERE`.
fn without_sites(text: impl ToString) -> String {
    let text = text.to_string();
    let mut parts = text.split(concat!(file!(), ":"));
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |text, part| text + "HERE" + part.trim_start_matches(char::is_numeric))
}

#[test]
fn a_call_is_recorded_with_its_group_size_algorithm_bytes_and_site() {
    let line = line!() + 3;
    let world = World::cpu(4).with_ranks_per_node(2).with_strategy(Strategy::Ring);
    let record = record(world, |comm| {
        comm.split(comm.rank() % 2, 0)?.all_reduce(&mut [0f32; 10], ReduceOp::Sum)
    });
    let [split, call] = record.calls_of(3) else { panic!("{record}") };
    assert_eq!((split.method, split.element, &*split.group), ("split", None, &[0, 1, 2, 3][..]));
    assert_eq!(
        (call.rank, call.number, call.method, &*call.group),
        (3, 2, "all_reduce", &[1, 3][..])
    );
    assert_eq!(
        (call.collective, call.element),
        (Some(Collective::AllReduce), Some(ElementType::F32))
    );
    assert_eq!((call.bytes, call.site.file(), call.site.line()), (40, file!(), line));
    assert_eq!(call.stats.as_ref().unwrap().algorithm, CollectiveAlgorithm::Ring);
    assert_eq!((record.transferred_bytes(), record.inter_node_bytes()), (160, 160));
    assert_eq!(matrix(&record), [[0, 0, 40, 0], [0, 0, 0, 40], [40, 0, 0, 0], [0, 40, 0, 0]]);
    assert_eq!((record.predicted_time(), call.predicted), (None, None));
    assert!(record.calls_of(4).is_empty() && record.traffic().bytes(0, 4) == 0);
}

#[test]
fn uneven_shares_appear_in_the_matrix_as_they_were_sent() {
    let counts = [[1, 2, 0], [3, 4, 5], [0, 6, 7]];
    let all_to_all = record(World::cpu(3), |comm| {
        let (send, recv) = (counts[comm.rank()], counts.map(|row| row[comm.rank()]));
        let [input, mut output] = [send, recv].map(|counts| vec![0u8; counts.iter().sum()]);
        comm.all_to_all_v(&input, &mut output, &send, &recv)
    });
    assert_eq!(matrix(&all_to_all), [[0, 2, 0], [3, 0, 5], [0, 6, 0]]);

    let counts = [1, 2, 3];
    let rooted = record(World::cpu(3), |comm| {
        let (mut own, mut all) = (vec![0u16; counts[comm.rank()]], [0; 6]);
        comm.gather_v(&own, &mut all, &counts, 0)?;
        comm.scatter_v(&all, &mut own, &counts, 1)
    });
    assert_eq!(matrix(&rooted), [[0, 0, 0], [4 + 2, 0, 6], [6, 0, 0]]);
}

#[test]
fn a_message_counts_once_and_names_its_peer_in_the_world() {
    let record = record(World::cpu(3), |comm| {
        let reversed = comm.split(0, 2 - comm.rank())?;
        match comm.rank() {
            0 => reversed.recv_any_vec::<u64>(9).map(drop),
            2 => reversed.send(&[1u64; 5], 2, 9).map(drop),
            _ => Ok(()),
        }
    });
    let seen = |rank| record.calls_of(rank)[1..].iter().map(|it| (it.method, it.peer, it.tag));
    assert!(seen(0).eq([("probe", Some(2), Some(9)), ("recv", Some(2), Some(9))]));
    assert!(seen(2).eq([("send", Some(0), Some(9))]));
    assert_eq!((record.transferred_bytes(), record.traffic().bytes(2, 0)), (40, 40));
}

#[test]
fn the_summary_has_a_line_for_each_site_and_the_matrix_a_row_for_each_rank() {
    let recorder = Recorder::new().with_topology("full:2".parse().unwrap());
    let record = record_with(recorder, World::cpu(2).with_ranks_per_node(1), |comm| {
        for _ in 0..3 {
            comm.all_reduce(&mut vec![0f32; 250_000], ReduceOp::Sum)?;
        }
        comm.broadcast(&mut [0u8; 10], comm.rank()).unwrap_err();
        comm.broadcast(&mut [0u8; 500_000], 0)
    });
    let summary = without_sites(&record);
    let lines: Vec<_> =
        summary.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")).collect();
    assert_eq!(
        lines,
        [
            "10 calls on 2 ranks moved 6.5 MB, 6.5 MB between nodes, in a predicted 147.0µs; 2 failed",
            "call ranks times largest algorithm moved inter-node predicted",
            "all_reduce at HERE 2 3 1.0 MB direct 6.0 MB 6.0 MB 126.0µs",
            "broadcast at HERE 2 1 10 B 0 B 0 B -",
            "broadcast at HERE 2 1 500.0 kB direct 500.0 kB 500.0 kB 21.0µs",
        ]
    );
    assert_eq!(
        record.traffic().to_string(),
        "from\\to       0       1\n0           0 B  3.5 MB\n1        3.0 MB     0 B"
    );
}

#[test]
fn a_step_on_512_ranks_carries_the_time_of_the_cost_model() {
    let topology: Topology = "cluster:64x8".parse().unwrap();
    let time = |ranks: &[usize], bytes| {
        let plan = algorithms::direct(Collective::AllReduce, ranks.len()).unwrap();
        Cost::on_ranks(&plan, &topology, ranks).unwrap().time(bytes)
    };
    let (node, everyone) = (Vec::from_iter(8..16), Vec::from_iter(0..512));
    let expected = [time(&node, 4096), time(&everyone, 2048)];
    let hop = Cost::of_message(&topology, 9, 17).unwrap().time(100);

    let recorder = Recorder::new().with_topology(topology);
    let record = record_with(recorder, World::cpu(512).with_ranks_per_node(8), |comm| {
        let rank = comm.rank();
        comm.split(rank / 8, 0)?.all_reduce(&mut [0f32; 1024], ReduceOp::Sum)?;
        comm.all_reduce(&mut [0f32; 512], ReduceOp::Sum)?;
        comm.send_recv(&[0u8; 100], &mut [0u8; 100], (rank + 8) % 512, (rank + 504) % 512, 0)
    });
    let predicted: Vec<Duration> =
        record.calls_of(9).iter().filter_map(|it| it.predicted).collect();
    assert_eq!(predicted, [expected[0], expected[1], hop, hop]);
    assert_eq!(record.predicted_time(), Some(predicted.into_iter().sum()));
    assert_eq!(record.traffic().to_string().lines().count(), 17);
    assert_eq!(record.traffic().bytes(0, 511), 8);
}

#[test]
fn a_topology_that_does_not_fit_is_an_error() {
    let recorder = Recorder::new().with_topology("ring:3".parse().unwrap());
    let error = World::cpu(2).with_recorder(&recorder).run(|comm| comm.barrier()).unwrap_err();
    assert_eq!(error.to_string(), "topology \"ring:3\" has 3 ranks, but the world has 2");
    assert_eq!(recorder.record().unwrap_err().kind(), ErrorKind::InvalidArgument);

    let mut one_way = Topology::new("one way", 2).unwrap();
    one_way.add_link(Link::new(0, 1, 1)).unwrap();
    let recorder = Recorder::new().with_topology(one_way);
    World::cpu(2).with_recorder(&recorder).run(|comm| comm.broadcast(&mut [0u8], 1)).unwrap();
    assert!(recorder.record().unwrap_err().to_string().starts_with("cannot predict times"));
}

#[test]
fn the_trace_is_json_whatever_a_plan_is_called_and_no_track_overlaps() {
    let name = "a \"plan\"\\\n\t\u{1}é🦀";
    let goal = CustomCollective::new("second share", 2, 1).with_result(1, 0, [(0, 1)]);
    let mut plan = PlanBuilder::new(name, goal, 2, 1);
    plan.copy(plan.input().chunk(0, 1), plan.output().chunk(1, 0));
    let record = record(World::cpu(2).with_plan(plan.build().unwrap()), |comm| {
        let requests = [(); 2].map(|()| comm.nonblocking().barrier());
        comm.custom(&[1u8; 6], &mut [0u8; 3], name, ReduceOp::Sum)?;
        drop(requests);
        comm.barrier()
    });
    assert_eq!(matrix(&record), [[0, 3], [0, 0]]);

    let trace: Value = serde_json::from_str(&record.chrome_trace()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let of_rank_1: Vec<&Value> = events.iter().filter(|event| event["pid"] == 2).collect();
    let [title, first, second, custom, last] = of_rank_1[..] else { panic!("{trace}") };
    assert_eq!(title["args"]["name"], "rank 1");
    assert!(custom["name"] == "custom" && custom["args"]["algorithm"] == name);
    assert_eq!([first, second, custom, last].map(|event| &event["tid"]), [2, 4, 6, 2]);
    let number = |event: &Value, key: &str| event[key].as_f64().unwrap();
    assert!(number(first, "ts") + number(first, "dur") <= number(last, "ts") + 1e-6);
}

#[test]
fn a_mismatch_shows_the_last_calls_of_each_rank() {
    let error = World::cpu(3).with_recorder(&Recorder::new()).run(|comm| {
        for len in 1..=5 {
            comm.broadcast(&mut vec![0u8; len + usize::from(comm.rank() == 2 && len == 5)], 0)?;
        }
        Ok(())
    });
    let error = error.unwrap_err();
    let history = |last| {
        let line = |(n, len)| format!("\n    {n}. broadcast({len} x u8, root 0) at HERE");
        [(2, 2), (3, 3), (4, 4), (5, last)].map(line).concat()
    };
    let end =
        format!("\n  ranks 0-1: last calls{}\n  rank 2: last calls{}", history(5), history(6));
    assert!(without_sites(&error).ends_with(&end), "{error}");
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Mismatch, &[2][..]));
}

#[test]
fn a_deadlock_shows_the_last_calls_of_each_rank_recorded_or_not() {
    let program = |comm: Comm| {
        comm.barrier()?;
        comm.send(&[0u8], 1 - comm.rank(), 0)
    };
    let error = World::cpu(2).with_recorder(&Recorder::new()).run(program).unwrap_err();
    for (rank, peer) in [(0, 1), (1, 0)] {
        let history = format!(
            "rank {rank}: last calls\n    1. barrier() at HERE\n    2. send(1 x u8, to {peer}, tag 0) at HERE"
        );
        assert!(without_sites(&error).contains(&history), "{error}");
    }
    assert!(World::cpu(2).run(program).unwrap_err().to_string().contains("last calls"));
}

#[test]
fn a_recorder_follows_handles_and_forks_and_holds_the_latest_run() {
    let recorder = Recorder::new();
    let world = World::cpu(2).with_recorder(&recorder.clone());
    world.run(|comm| comm.barrier()).unwrap();

    let handles = world.handles().unwrap();
    let request = handles[0].fork().nonblocking().send([1u8; 3], 1, 0);
    let record = recorder.record().unwrap();
    assert!(matches!(record.calls(), [call] if call.duration.is_none()));
    handles[1].with_time_limit(Duration::MAX).recv(&mut [0u8; 3], 0, 0).unwrap();
    request.wait().unwrap();
    assert_eq!(matrix(&recorder.record().unwrap()), [[0, 3], [0, 0]]);
}
