//! Labels, the names of groups, forms made of several calls, and what reports say of the past.

use insta::assert_snapshot;
use ruccl_inprocess::ReduceOp::Sum;
use ruccl_inprocess::testing::Recorder;
use ruccl_inprocess::{Comm, Communicator, ErrorKind, Result, World};

use super::{always_passes, certain_error, full_report, report, shared_error};

#[test]
fn buckets_in_different_orders_mismatch_by_their_labels() {
    let error = shared_error(2, |comm| {
        let mut buckets = [("weight", [1f32; 4]), ("bias", [100.0; 4])];
        buckets.rotate_left(comm.rank());
        buckets
            .iter_mut()
            .try_for_each(|(name, it)| comm.with_label(name).all_reduce(it, Sum).map(drop))
    });
    assert_snapshot!(report(&error), @r#"
    Mismatch [1]
    ranks disagree on the label in call 1 of the world
      rank 0: all_reduce(4 x f32, sum) labelled "weight" at SITE
      rank 1: all_reduce(4 x f32, sum) labelled "bias" at SITE
    "#);
}

#[test]
fn labels_are_compared_on_every_path() {
    let calls: [fn(&Comm) -> Result<()>; 6] = [
        |comm| comm.barrier().map(drop),
        |comm| comm.all_reduce(&mut [1u8; 5000], Sum).map(drop),
        |comm| comm.nonblocking().all_reduce([1u8], Sum).finish().map(drop),
        |comm| comm.broadcast_vec(&[1u8], 0).map(drop),
        |comm| comm.split(0, 0).map(drop),
        |comm| comm.send_recv(&[1u8], &mut [0u8], 1 - comm.rank(), 1 - comm.rank(), 0).map(drop),
    ];
    let long = |end: char| Some(format!("{}{end}", "x".repeat(500)));
    let pairs =
        [[Some("a".into()), Some("b".into())], [Some(String::new()), None], [long('a'), long('b')]];
    for (call, labels) in calls.iter().flat_map(|call| pairs.iter().map(move |it| (call, it))) {
        let label = |comm: &Comm, rank: usize| {
            labels[rank].as_ref().map_or(comm.clone(), |it| comm.with_label(it))
        };
        let error = shared_error(2, |comm| {
            call(&label(&comm, 0)).unwrap();
            call(&label(&comm, comm.rank())).map_err(|it| {
                ruccl_inprocess::Error::new(
                    it.kind(),
                    it.to_string().contains("on the label").to_string(),
                )
            })
        });
        assert_eq!(
            (error.kind(), &*error.to_string()),
            (ErrorKind::Mismatch, "true"),
            "{labels:?}"
        );
    }
}

#[test]
fn a_labelled_call_gives_the_same_result_and_a_new_group_has_no_label() {
    always_passes(World::cpu(3), |comm| {
        let (labelled, mut shares) =
            (comm.with_label("old").with_name("all").with_label("new"), [0u16; 3]);
        labelled.all_gather(&[comm.rank() as u16], &mut shares)?;
        assert_eq!(shares, [0, 1, 2]);
        let twin = labelled.split(0, 0)?;
        if comm.rank() == 0 { twin.with_name("twin") } else { twin }.barrier()?;
        if comm.rank() == 0 { labelled } else { comm.with_label("new") }.barrier().map(drop)
    });
}

#[test]
fn splits_in_different_orders_mismatch_by_their_names() {
    let error = shared_error(2, |comm| {
        comm.split(0, 0)?.with_name(["data", "expert"][comm.rank()]).barrier()
    });
    assert_snapshot!(report(&error), @r#"
    Mismatch [1]
    ranks disagree on the name of the group in call 1 of the group of ranks 0-1
      rank 0: barrier() on "data" at SITE
      rank 1: barrier() on "expert" at SITE
    "#);
}

#[test]
fn records_and_traces_hold_labels_and_names_as_text() {
    let (recorder, label) = (Recorder::new(), "a \"b\"\n");
    let world = World::cpu(1).with_recorder(&recorder);
    world.run(|comm| comm.with_name("data").with_label(label).barrier()).unwrap();
    let record = recorder.record().unwrap();
    let call = &record.calls()[0];
    assert_eq!((call.label.as_deref(), call.group_name.as_deref()), (Some(label), Some("data")));
    let trace: serde_json::Value = serde_json::from_str(&record.chrome_trace()).unwrap();
    let arguments = &trace["traceEvents"][1]["args"];
    assert_eq!((&arguments["label"], &arguments["group_name"]), (&label.into(), &"data".into()));
}

#[test]
fn a_form_made_of_several_calls_matches_only_itself_and_counts_once() {
    let error = shared_error(2, |comm| {
        comm.all_gather_vec(&[1u8])?;
        match comm.rank() {
            0 => comm.broadcast_vec(&[11u64], 0).map(drop),
            _ => comm.broadcast(&mut [0u64], 0).map(drop),
        }
    });
    assert_snapshot!(full_report(&error), @"
    Mismatch [1]
    ranks disagree on the operation in call 2 of the world
      rank 0: broadcast_vec(u64, root 0) at SITE
      rank 1: broadcast(1 x u64, root 0) at SITE
      rank 0: last calls
        1. all_gather_vec(u8) at SITE
        2. broadcast_vec(u64, root 0) at SITE
      rank 1: last calls
        1. all_gather_vec(u8) at SITE
        2. broadcast(1 x u64, root 0) at SITE
    ");
    let error = shared_error(2, |comm| match comm.rank() {
        0 => comm.exchange_counts(&[1, 1]).map(drop),
        _ => comm.all_to_all(&[1u64; 2], &mut [0; 2]).map(drop),
    });
    assert_eq!(error.kind(), ErrorKind::Mismatch);
}

#[test]
fn a_report_names_the_first_call_that_came_from_different_lines() {
    for (ranks, len) in [(2, 1), (2, 5000), (20, 1)] {
        let skipped = line!() + 3;
        let error = certain_error(World::cpu(ranks).with_relaxed_checks(), |comm| {
            if comm.rank() != 1 {
                comm.all_reduce(&mut vec![1u8; len], Sum)?;
            }
            comm.all_reduce(&mut vec![2u8; len], Sum)
        });
        let report = error.to_string();
        let (_, calls) = report
            .split_once("ranks first came from different lines in call 1 of the world\n")
            .unwrap();
        assert!(calls.lines().next().unwrap().ends_with(&format!(":{skipped}")), "{report}");
        assert!(calls.lines().nth(1).unwrap().starts_with("    rank 1: all_reduce"), "{report}");
    }
}
