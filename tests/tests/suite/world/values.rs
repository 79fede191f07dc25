//! Calls whose receivers know neither how much is coming, nor its layout.

use std::collections::BTreeMap;

use insta::assert_snapshot;
use ruccl_inprocess::{Comm, Communicator, ErrorKind, Result, World};
use serde::{Deserialize, Serialize};

use super::{report, shared_error};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Metrics {
    name: String,
    by_step: BTreeMap<(u8, u8), f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    tokens: Option<u128>,
}

fn metrics(rank: u8) -> Metrics {
    Metrics {
        name: "é".repeat(5000 * usize::from(rank)),
        by_step: (0..rank).map(|step| ((rank, step), 0.1 / f64::from(step))).collect(),
        tokens: (rank == 1).then_some(u128::MAX),
    }
}

#[derive(Debug, Serialize, Deserialize)]
enum Awkward {
    Fine,
    #[serde(skip_serializing)]
    Unwritable,
    #[serde(skip_deserializing)]
    Unreadable,
}

/// The report without this binary's name, which is in the names of its types.
fn failure<T: std::fmt::Debug + Send>(program: impl Fn(&Comm) -> Result<T> + Sync) -> String {
    let error = shared_error(2, |comm| {
        let result = program(&comm);
        comm.barrier().expect("the group goes on");
        result
    });
    report(&error).replace(concat!(module_path!(), "::"), "")
}

#[test]
fn an_uneven_gather_needs_no_counts() {
    let gathered =
        World::cpu(3).run(|comm| comm.gather_vec(&vec![comm.rank() as u8; comm.rank()], 1));
    assert_eq!(gathered.unwrap(), [None, Some(vec![vec![], vec![1], vec![2, 2]]), None]);
    assert_snapshot!(failure(|comm| comm.gather_vec(&[0u8], comm.rank())), @"
    Mismatch [1]
    ranks disagree on the root in call 1 of the world
      rank 0: gather_vec(u8, root 0) at SITE
      rank 1: gather_vec(u8, root 1) at SITE
    ");
    assert_snapshot!(failure(|comm| comm.gather_vec(&[0u8], 2)), @"
    OutOfBounds [0, 1]
    ranks 0-1, gather_vec(u8, root 2) at SITE: root 2 is not one of the 2 ranks
    ");
}

#[test]
fn values_are_broadcast_gathered_and_sent() {
    let result = World::cpu(3).run(|comm| {
        let (rank, all) = (comm.rank(), Vec::from([0, 1, 2].map(metrics)));
        assert_eq!(comm.broadcast_value((rank != 0).then_some(&all[rank]), 2)?, all[2]);
        assert_eq!(comm.all_gather_value(&all[rank])?, all);
        assert_eq!(comm.gather_value(&all[rank], 1)?.as_ref(), (rank == 1).then_some(&all));
        match rank {
            0 => assert_eq!(comm.with_label("loss").recv_value::<Metrics>(1, 7)?, all[1]),
            1 => comm.with_label("loss").send_value(&all[1], 0, 7)?,
            _ => {}
        }
        Ok(())
    });
    result.unwrap();
}

#[test]
fn values_of_different_types_mismatch_even_if_one_could_be_read_as_the_other() {
    assert_snapshot!(failure(|comm| match comm.rank() {
        0 => comm.broadcast_value(Some(&1u32), 0).map(drop),
        _ => comm.broadcast_value::<u64>(None, 0).map(drop),
    }), @"
    Mismatch [1]
    ranks disagree on the element type in a call of broadcast_value
      rank 0: broadcast_value(u32, root 0) at SITE
      rank 1: broadcast_value(u64, root 0) at SITE
    ");
    assert_snapshot!(failure(|comm| match comm.rank() {
        0 => comm.with_label("step").send_value(&1u32, 1, 0),
        _ => comm.with_label("step").recv_value::<u64>(0, 0).map(drop),
    }), @r#"
    Mismatch [0, 1]
    a send and its receive disagree on the label
      rank 0: send_value(1 x u8, to 1, tag 0) labelled "step, a value of type u32" at SITE
      rank 1: recv_value(1 x u8, from 0, tag 0) labelled "step, a value of type u64" at SITE
    "#);
}

#[test]
fn a_value_does_not_match_a_message_of_bytes() {
    let report = failure(|comm| match comm.rank() {
        0 => comm.send_value(&1u32, 1, 0),
        _ => comm.recv_vec::<u8>(0, 0).map(drop),
    });
    assert!(report.starts_with("Mismatch"), "{report}");
}

#[test]
fn a_value_that_cannot_be_written_or_read_fails_the_call_on_all_ranks() {
    let on_rank_1 = |comm: &Comm, value| if comm.rank() == 1 { value } else { Awkward::Fine };
    assert_snapshot!(failure(|comm| comm.all_gather_value(&on_rank_1(comm, Awkward::Unwritable))), @"
    InvalidArgument [1]
    rank 1, all_gather_value() at SITE: cannot serialize a value of type Awkward: the enum variant Awkward::Unwritable cannot be serialized
    ");
    assert_snapshot!(failure(|comm| comm.gather_value(&on_rank_1(comm, Awkward::Unreadable), 0)), @"
    InvalidArgument [0]
    rank 0, gather_value(root 0) at SITE: cannot deserialize a value of type Awkward: unknown variant `Unreadable`, expected `Fine` or `Unwritable`
    ");
    assert_snapshot!(failure(|comm| comm.broadcast_value::<Awkward>(None, 1)), @"
    InvalidArgument [1]
    rank 1, broadcast_value(root 1) at SITE: the root gave no value
    ");
    assert_snapshot!(failure(|comm| match comm.rank() {
        0 => comm.send_value(&Awkward::Unwritable, 1, 0),
        _ => comm.recv_value::<Awkward>(0, 0).map(drop),
    }), @r#"
    InvalidArgument [0]
    rank 0, send_value(u8, to 1, tag 0) labelled "a value of type Awkward" at SITE: cannot serialize a value of type Awkward: the enum variant Awkward::Unwritable cannot be serialized
    "#);
}

#[test]
fn a_message_that_cannot_be_read_fails_its_receiver() {
    let results = World::cpu(2).run_each(|comm| match comm.rank() {
        0 => comm.send_value(&Awkward::Unreadable, 1, 0),
        _ => comm.recv_value::<Awkward>(0, 0).map(drop),
    });
    let kinds = results.unwrap().into_iter().map(|result| result.err().map(|error| error.kind()));
    assert_eq!(Vec::from_iter(kinds), [None, Some(ErrorKind::InvalidArgument)]);
}

#[test]
fn under_strict_checks_only_the_root_may_call_from_another_line() {
    let broadcast = |other_line| {
        World::cpu(3).with_strict_checks().run(|comm| match comm.rank() == other_line {
            true => comm.broadcast_value(Some(&7u32), 1),
            false => comm.broadcast_value(Some(&8u32), 1),
        })
    };
    assert_eq!(broadcast(1), Ok(vec![7; 3]));
    assert_eq!(broadcast(2).unwrap_err().kind(), ErrorKind::Mismatch);
}

#[test]
fn a_method_matches_no_other_that_begins_with_the_same_call() {
    assert_snapshot!(failure(|comm| match comm.rank() {
        0 => comm.all_gather_value(&0u32).map(drop),
        _ => comm.barrier().map(drop),
    }), @"
    Mismatch [1]
    ranks disagree on the operation in call 1 of the world
      rank 0: all_gather_value() at SITE
      rank 1: barrier() at SITE
    ");
}

#[test]
fn scatter_vec_needs_counts_only_on_the_root() {
    let parts = vec![vec![1usize, 2, 3], Vec::new(), vec![4]];
    let scatter = |given: usize| {
        World::cpu(3)
            .run(|comm| comm.scatter_vec(&parts[..if comm.rank() == 1 { given } else { 0 }], 1))
    };
    assert_eq!(scatter(3).as_ref(), Ok(&parts));
    let error = scatter(2).unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::InvalidLength, &[1][..]));
    assert!(error.to_string().ends_with("there are 2 parts for 3 ranks"), "{error}");
}
