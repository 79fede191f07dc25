use std::time::Duration;

use ruccl_plan::formats::{
    self, Content, Export, Format, FormatError, FormatErrorKind, ReadOptions, Report, WriteOptions,
};
use ruccl_plan::lockstep::{Algorithm, Conditions, Size};
use ruccl_plan::{Collective, CustomCollective, Goal, Link, Plan, PlanBuilder, algorithms};
use serde_json::{Value, json};

use crate::topology;

fn read(file: &Value) -> Result<Report, FormatError> {
    formats::read(file.to_string().as_bytes(), &ReadOptions::default())
}

fn object(export: Export) -> Value {
    serde_json::from_str(&export.text).unwrap()
}

fn write(plan: &Plan) -> Result<Value, FormatError> {
    formats::write(plan, Format::MscclJson, &WriteOptions::default()).map(object)
}

/// Ring all-reduce on four ranks.
fn ring_file() -> Value {
    let plan = algorithms::ring(Collective::AllReduce, 4).unwrap();
    object((&Algorithm::from_plan(&plan, Some(&topology("ring:4"))).unwrap()).into())
}

/// A file for `collective` on three fully linked ranks, with these steps of one round each.
fn file_with_sends(collective: Collective, steps: &[&[[usize; 3]]]) -> Value {
    let mut file = write(&algorithms::ring(collective, 3).unwrap()).unwrap();
    if collective == Collective::AllReduce {
        file["instance"]["chunks"] = json!(1);
        file["input_map"] = json!({"0": [0], "1": [0], "2": [0]});
        file["output_map"] = file["input_map"].clone();
    }
    file["topology"] = object((&topology("full:3")).into());
    file["instance"]["steps"] = json!(steps.len());
    let step = |sends| json!({"msccl_type": "step", "rounds": 1, "sends": sends});
    file["steps"] = steps.iter().map(step).collect();
    file
}

#[track_caller]
fn assert_refused(file: &Value, kind: FormatErrorKind, words: &str) {
    let error = read(file).unwrap_err();
    assert!(error.kind() == kind && error.message().contains(words), "{}: {error}", error.kind());
}

fn chunks_moved(plan: &Plan) -> usize {
    let transfers = plan.schedule().steps.iter().flatten();
    transfers.map(|transfer| transfer.count * transfer.crossings().count()).sum()
}

#[test]
fn built_in_plans_come_back_with_their_goal_and_traffic() {
    for (nodes, size) in [(1, 1), (1, 2), (2, 2), (2, 3), (3, 2)] {
        for collective in Collective::ALL {
            let (ranks, collective) = (nodes * size, collective.with_root(nodes - 1));
            let plans = [
                algorithms::direct(collective, ranks),
                algorithms::ring(collective, ranks),
                algorithms::binomial_tree(collective, ranks),
                algorithms::halving_doubling(collective, ranks),
                algorithms::hierarchical(collective, nodes, size),
            ];
            for plan in plans.into_iter().flatten() {
                let report = read(&write(&plan).unwrap()).unwrap();
                assert_eq!(report.plan().unwrap().spec(), plan.spec());
                assert_eq!(chunks_moved(report.plan().unwrap()), chunks_moved(&plan));
            }
        }
    }
}

#[test]
fn a_file_is_written_back_as_it_was_read_under_either_tag() {
    let mut file = ring_file();
    file["steps"][2]["rounds"] = json!(3);
    file["instance"]["extra_rounds"] = json!(2);
    let legacy = file.to_string().replace("msccl_type", "sccl_type");
    let legacy = legacy.replace(r#""runtime_name":"allreduce","#, "");
    for read_from in [file.clone(), serde_json::from_str(&legacy).unwrap()] {
        assert_eq!(object((&read(&read_from).unwrap().lockstep.unwrap()).into()), file);
    }
}

#[test]
fn a_composed_all_reduce_with_the_header_of_one_half_is_explained_and_mended() {
    let mut file = ring_file();
    file["instance"]["chunks"] = json!(1);
    file["input_map"] = json!({"0": [0], "1": [0], "2": [0], "3": [0]});
    file["output_map"] = file["input_map"].clone();
    assert_refused(&file, FormatErrorKind::Invalid, "18 of 24 sends use addresses");
    assert_refused(&file, FormatErrorKind::Invalid, "schedule is right and the header is wrong");

    let repair = ReadOptions::default().with_repair();
    let mended = formats::read(file.to_string().as_bytes(), &repair).unwrap();
    assert!(mended.warnings[0].contains("both maps should list 0..3"), "{:?}", mended.warnings);
    assert_eq!(object((&mended.lockstep.unwrap()).into()), ring_file());

    file["steps"][0]["sends"].as_array_mut().unwrap().pop();
    let error = formats::read(file.to_string().as_bytes(), &repair).unwrap_err();
    assert!(error.message().contains("The schedule is wrong too"), "{error}");
}

#[test]
fn each_rule_of_the_format_is_checked() {
    use FormatErrorKind::{Invalid, Malformed, TooLarge, WrongResult};
    let damage = [
        ("/instance/steps", json!(5), Invalid, "instance.steps is 5, but the file has 6"),
        ("/steps/0/rounds", json!(2), Invalid, "the steps have 7 rounds"),
        ("/steps/1/rounds", json!(0), Invalid, "step 1 has 1 sends on the link"),
        ("/instance/pipeline", json!(2), Invalid, "pipeline = 2 puts beside it, has 3 sends"),
        ("/instance/pipeline", json!(0), Invalid, "cannot be 0"),
        ("/instance/chunks", json!(0), Invalid, "cannot be 0"),
        ("/instance/chunks", json!(u64::MAX), TooLarge, "chunks over all ranks"),
        ("/input_map/2", json!([0, 1, 2]), Invalid, "input_map gives rank 2 the addresses"),
        ("/output_map/0", json!([0, 1, 2, 2]), Invalid, "output_map gives rank 0"),
        ("/steps/0/sends/0", json!([0, 1, 3]), Invalid, "no link from rank 1 to rank 3"),
        ("/steps/0/sends/0", json!([0, 1, 99]), Invalid, "no link from rank 1 to rank 99"),
        ("/steps/0/sends/0", json!([u64::MAX, 1, 2]), Invalid, "1 of 24 sends"),
        ("/steps/5/sends", json!([]), WrongResult, "but needs the data of ranks 0 to 3"),
        ("/topology/switches", json!([[[0, 1], [1, 2], 1, "s"]]), Invalid, "on switch \"s\""),
        ("/topology/switches", json!([[[9], [1], 1, "s"]]), Malformed, "names rank 9"),
        ("/topology/links/1", json!([1]), Malformed, "row 1 has 1 entries"),
        ("/topology/links", json!([[0]]), Invalid, "the collective has 4 ranks"),
        ("/collective/nodes", json!(1u64 << 40), TooLarge, "ranks"),
        ("/collective/chunks/1/pre", json!([4]), Invalid, "chunk 1 of collective"),
        ("/collective/chunks/1/pre", json!([]), Invalid, "starts on no rank"),
        ("/collective/chunks", json!([]), Invalid, "has no input"),
        ("/steps/0/msccl_type", json!("chunk"), Malformed, "expected `step`"),
        ("/steps/0/sends/0", json!([0, -1, 2]), Malformed, "-1"),
    ];
    for (place, value, kind, words) in damage {
        let mut file = ring_file();
        *file.pointer_mut(place).unwrap() = value;
        assert_refused(&file, kind, words);
    }
}

#[test]
fn a_send_stores_adds_overwrites_or_is_dropped() {
    let all_reduce = |steps: &[&[[usize; 3]]]| file_with_sends(Collective::AllReduce, steps);
    let exchange = [[0, 0, 1], [0, 0, 2], [0, 1, 0], [0, 1, 2], [0, 2, 0], [0, 2, 1]];
    read(&all_reduce(&[&exchange])).unwrap();
    let twice = [&exchange[..], &exchange];
    assert_eq!(chunks_moved(read(&all_reduce(&twice)).unwrap().plan().unwrap()), 6);
    read(&all_reduce(&[&[[0, 1, 0], [0, 2, 0]], &[[0, 0, 1], [0, 0, 2]]])).unwrap();

    assert_refused(
        &all_reduce(&[&[[0, 1, 0], [0, 1, 2]], &[[0, 2, 0]]]),
        FormatErrorKind::WrongResult,
        "step 1, send [0, 2, 0]: rank 0 holds the data of ranks 0, 1 and gets the data of \
         ranks 1, 2, so the data of rank 1 would count twice",
    );
    let too_early = file_with_sends(Collective::Broadcast { root: 0 }, &[&[[0, 0, 1], [0, 1, 2]]]);
    assert_refused(&too_early, FormatErrorKind::WrongResult, "rank 1 does not hold address 0 yet");
}

#[test]
fn no_send_can_be_removed_or_turned_round() {
    let file = ring_file();
    for step in 0..6 {
        for index in 0..4 {
            let (mut removed, mut turned) = (file.clone(), file.clone());
            removed["steps"][step]["sends"].as_array_mut().unwrap().remove(index);
            turned["steps"][step]["sends"][index].as_array_mut().unwrap().swap(1, 2);
            assert!(read(&removed).is_err() && read(&turned).is_err(), "{step}/{index}");
        }
    }
}

#[test]
fn a_collective_is_known_by_its_chunks_and_not_by_its_name_or_numbering() {
    let mut file = object((&Conditions::new(Collective::AllToAll, 3).unwrap()).into());
    file["name"] = json!("Allgather(n=3)");
    for chunk in file["chunks"].as_array_mut().unwrap() {
        let address = chunk["addr"].as_u64().unwrap();
        chunk["addr"] = json!(10 * (address % 3) + address / 3);
    }
    let Content::Collective(found) = read(&file).unwrap().content else { panic!("{file}") };
    assert_eq!(found.goal(), &Goal::Standard(Collective::AllToAll));
}

#[test]
fn the_callers_collective_overrides_the_files() {
    let read_as = |collective| {
        let options = ReadOptions::default().with_collective(collective);
        formats::read(ring_file().to_string().as_bytes(), &options)
    };
    let report = read_as(Collective::Reduce { root: 2 }).unwrap();
    assert_eq!(report.plan().unwrap().spec().goal, Collective::Reduce { root: 2 }.into());
    assert_eq!(read_as(Collective::Scan).unwrap_err().kind(), FormatErrorKind::WrongResult);
}

#[test]
fn data_that_starts_on_two_ranks_may_come_from_either() {
    let mut file = file_with_sends(Collective::Broadcast { root: 0 }, &[&[[0, 1, 2]]]);
    file["collective"]["chunks"][0]["pre"] = json!([1, 0]);
    file["input_map"]["1"] = json!([0]);
    let Goal::Custom(goal) = read(&file).unwrap().plan().unwrap().spec().goal.clone() else {
        panic!("{file}")
    };
    assert_eq!(goal.results.values().flatten().collect::<Vec<_>>(), [&(0, 0), &(1, 0), &(1, 0)]);
}

/// Rank 1 gets these shares of rank 0.
fn custom_plan(shares: [usize; 2]) -> Plan {
    let goal = CustomCollective::new("pick", 3, 2);
    let goal = goal.with_result(1, 0, [(0, shares[0])]).with_result(1, 1, [(0, shares[1])]);
    let mut plan = PlanBuilder::new("pick", goal, 2, 2);
    for (place, share) in shares.into_iter().enumerate() {
        let range = |share| 2 * share..2 * share + 2;
        plan.copy(plan.input().chunks(0, range(share)), plan.output().chunks(1, range(place)));
    }
    plan.build().unwrap()
}

#[test]
fn a_custom_collective_is_written_if_addresses_can_state_it() {
    for plan in [custom_plan([0, 2]), custom_plan([0, 1])] {
        assert_eq!(read(&write(&plan).unwrap()).unwrap().plan().unwrap().spec(), plan.spec());
    }
    for shares in [[2, 0], [1, 1]] {
        assert_eq!(write(&custom_plan(shares)).unwrap_err().kind(), FormatErrorKind::Unsupported);
    }
}

#[test]
fn a_plan_that_keeps_two_partial_sums_on_a_rank_is_not_written() {
    // Rank 1 passes rank 0's input on to rank 2, but keeps its own out of it.
    let mut plan = PlanBuilder::new("apart", Collective::Reduce { root: 3 }, 4, 1);
    let (input, relay) = (plan.input(), plan.scratch("relay", 1));
    let relayed = plan.copy(input.chunk(0, 0), relay.chunk(1, 0));
    plan.transfer(2, [relayed, input.chunk(2, 0)], [relay.chunk(2, 0)]);
    plan.transfer(3, [input.chunk(1, 0), input.chunk(3, 0)], [plan.output().chunk(3, 0)]);
    plan.reduce(relay.chunk(2, 0), plan.output().chunk(3, 0));
    let error = write(&plan.build().unwrap()).unwrap_err();
    assert_eq!(error.kind(), FormatErrorKind::Unsupported, "{error}");
}

#[test]
fn a_topology_keeps_its_directions_switches_and_speeds() {
    let mut written = topology("cluster:2x2");
    written.add_link(Link::new(0, 3, 7).with_latency(Duration::from_nanos(700))).unwrap();
    written.set_unit_bandwidth(1e9).unwrap();
    let file = object((&written).into());
    assert_eq!((&file["links"][3][0], &file["links"][0][3]), (&json!(7), &json!(1)));
    assert!(matches!(read(&file).unwrap().content, Content::Topology(found) if found == written));
    assert!(read(&file).unwrap().plan().is_err());
}

#[test]
fn halves_with_different_chunks_are_cut_to_match() {
    let mut gather = PlanBuilder::new("thirds", Collective::AllGather, 2, 3);
    for (from, to) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        let share = gather.output().chunks(to, 3 * from..3 * from + 3);
        gather.copy(gather.input().chunks(from, 0..3), share);
    }
    let gather = gather.build().unwrap();
    let scatter = algorithms::ring(Collective::ReduceScatter, 2).unwrap();
    assert_eq!(Algorithm::compose(&scatter, &gather, None).unwrap().size(), Size::new(6, 2, 6));
    let swapped = Algorithm::compose(&gather, &scatter, None).unwrap_err().to_string();
    assert!(swapped.starts_with("the first plan must be reduce-scatter"), "{swapped}");
}
