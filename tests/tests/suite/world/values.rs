//! Calls whose receivers know neither how much is coming, nor its layout.

use std::cell::Cell;
use std::collections::{BTreeMap, BinaryHeap, HashMap, HashSet};
use std::fmt::Debug;
use std::net::IpAddr;

use insta::assert_snapshot;
use ruccl_inprocess::{Comm, Communicator, ErrorKind, Result, World};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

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
fn failure<T: Debug + Send>(program: impl Fn(&Comm) -> Result<T> + Sync) -> String {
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
      rank 0: send_value(9 x u8, to 1, tag 0) labelled "step, a value of type u32" at SITE
      rank 1: recv_value(9 x u8, from 0, tag 0) labelled "step, a value of type u64" at SITE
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
    InvalidArgument [1]
    rank 1, gather_value(root 0) at SITE: cannot deserialize a value of type Awkward: unknown variant `Unreadable`, expected `Fine` or `Unwritable`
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

/// What a second rank gets for `value`.
fn carry<T: Serialize + DeserializeOwned + Send + Sync>(value: &T) -> Result<T> {
    Ok(World::cpu(2).run(|comm| comm.broadcast_value(Some(value), 0))?.remove(1))
}

#[track_caller]
fn assert_arrives<T: Serialize + DeserializeOwned + Send + Sync + PartialEq + Debug>(value: T) {
    assert_eq!(carry(&value), Ok(value));
}

/// Why `value` is refused, which must be on both ranks.
#[track_caller]
fn refusal<T: Serialize + DeserializeOwned + Send + Sync>(value: T) -> String {
    let report = failure(|comm| comm.broadcast_value(Some(&value), 0).map(drop));
    let (call, cause) = report.split_once(" a value of type ").expect(&report);
    assert!(call.starts_with("InvalidArgument [0]"), "{report}");
    cause.split_once(": ").expect(&report).1.to_owned()
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Config {
    limit: Option<Option<u8>>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Untagged {
    Narrow(u8),
    Wide(u64),
    Single(f32),
    Double(f64),
    Few { a: u8 },
    More { a: u8, b: u8 },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind")]
enum Tagged {
    Stop,
    Train {
        rate: f32,
        #[serde(flatten)]
        config: Config,
    },
}

/// Each level is one of CBOR's. Its drop does not recurse.
#[derive(Default, Serialize, Deserialize)]
struct Chain {
    next: Option<Box<Chain>>,
}

impl Chain {
    fn new(levels: usize) -> Self {
        (1..levels).fold(Self::default(), |next, _| Self { next: Some(Box::new(next)) })
    }
}

impl Drop for Chain {
    fn drop(&mut self) {
        while let Some(mut next) = self.next.take() {
            self.next = next.next.take();
        }
    }
}

#[test]
fn values_of_every_shape_arrive_as_they_were_sent() {
    assert_arrives((Some(Some(1u8)), None::<Option<u8>>, None::<()>, (), 'é'));
    assert_arrives((i128::MIN, -1i128, u128::MAX, i64::MIN, IpAddr::from([10, 0, 0, 1])));
    assert_arrives(BTreeMap::from([((None, vec![]), 1), ((Some(true), vec![-1i8]), 2)]));
    assert_arrives([Untagged::Narrow(1), Untagged::Wide(256), Untagged::Single(0.1)]);
    let config = Config { limit: Some(Some(3)) };
    assert_arrives([Tagged::Stop, Tagged::Train { rate: 0.1, config }]);
    assert_arrives(json!({ "a": [null, 1, -1, 0.5, "", {}, []] }));
}

#[test]
fn collections_arrive_whatever_order_they_keep_inside() {
    let sets = (0..50).map(|key| (key, HashSet::<u32>::from_iter(0..key)));
    assert_arrives(HashMap::<_, _>::from_iter(sets));
    let mut heap = BinaryHeap::new();
    (0..50).for_each(|item| heap.push(item));
    assert_eq!(carry(&heap).unwrap().into_sorted_vec(), Vec::from_iter(0..50));
}

#[test]
fn floats_keep_every_bit_or_are_refused() {
    let doubles = [1 << 63, 1, 0x7ff8 << 48 | 5, 0xfff0 << 48 | 1, 0x7ff4 << 48];
    assert_eq!(carry(&doubles.map(f64::from_bits)).unwrap().map(f64::to_bits), doubles);
    let singles = [1 << 31, 1, 0x7fc0_0005, 0xffc0_0000];
    assert_eq!(carry(&singles.map(f32::from_bits)).unwrap().map(f32::to_bits), singles);
    // Whether widening quiets a signalling NaN depends on the processor.
    match carry(&f32::from_bits(0x7f80_0001)) {
        Ok(nan) => assert_eq!(nan.to_bits(), 0x7f80_0001),
        Err(error) => assert!(error.to_string().contains("`f32::from_bits(0x7f800001)` would")),
    }
}

#[test]
fn an_option_that_would_become_none_is_refused() {
    assert_snapshot!(refusal(Some(None::<u8>)), @"`Some(None)` would arrive as `None`");
    assert_snapshot!(refusal((1, Some(()))), @"`(_, Some(()))` would arrive as `(_, None)`");
    assert_snapshot!(refusal(HashMap::from([(1, Some(json!(null)))])), @"`{_: Some(())}` would arrive as `{_: None}`");
    assert_snapshot!(refusal(vec![Config { limit: None }, Config { limit: Some(None) }]), @"`[Config { limit: Some(None) }]` would arrive as `[Config { limit: None }]`");
    assert_snapshot!(refusal(BTreeMap::from([(None, 1), (Some(()), 2)])), @"it would arrive without `{_: 1i32}`");
}

#[test]
fn a_value_that_its_own_type_reads_as_another_is_refused() {
    #[derive(Serialize, Deserialize)]
    struct Cached {
        #[serde(skip_deserializing)]
        hits: u8,
    }
    assert_snapshot!(refusal(Cached { hits: 3 }), @"`Cached { hits: 3u8 }` would arrive as `Cached { hits: 0u8 }`");
    assert_snapshot!(refusal(Untagged::Wide(1)), @"`1u64` would arrive as `1u8`");
    assert_snapshot!(refusal(Untagged::Double(0.1)), @"`0.1f64` would arrive as `0.1f32`");
    assert_snapshot!(refusal(Untagged::More { a: 1, b: 2 }), @"it would arrive without `Untagged { b: 2u8 }`");
}

#[test]
fn a_value_of_any_depth_arrives_or_is_refused() {
    let chain = carry(&Chain::new(256)).unwrap();
    assert_eq!(std::iter::successors(Some(&chain), |it| it.next.as_deref()).count(), 256);
    for levels in [257, 100_000] {
        assert_eq!(refusal(Chain::new(levels)), "it has more than 256 levels");
    }
}

#[test]
fn a_message_that_would_change_fails_its_sender_and_its_receiver() {
    assert_snapshot!(failure(|comm| match comm.rank() {
        0 => comm.send_value(&Config { limit: Some(None) }, 1, 0),
        _ => comm.recv_value::<Config>(0, 0).map(drop),
    }), @r#"
    InvalidArgument [0]
    rank 0, send_value(u8, to 1, tag 0) labelled "a value of type Config" at SITE: cannot send a value of type Config: `Config { limit: Some(None) }` would arrive as `Config { limit: None }`
    "#);
}

#[test]
fn a_value_that_only_its_receiver_reads_differently_is_refused() {
    thread_local!(static LIMIT: Cell<u8> = const { Cell::new(u8::MAX) });

    #[derive(Debug, Serialize, Deserialize)]
    struct Clamped(#[serde(deserialize_with = "clamp")] u8);

    fn clamp<'de, D: serde::Deserializer<'de>>(from: D) -> std::result::Result<u8, D::Error> {
        Ok(u8::deserialize(from)?.min(LIMIT.get()))
    }

    let set_limit = |comm: &Comm| LIMIT.set([9, 1][comm.rank()]);
    let report = failure(|comm| {
        set_limit(comm);
        comm.broadcast_value(Some(&Clamped(5)), 0)
    });
    assert!(report.starts_with("InvalidArgument [1]"), "{report}");
    assert!(report.ends_with("what this rank reads is not what was sent"), "{report}");

    let results = World::cpu(2).run_each(|comm| {
        set_limit(&comm);
        match comm.rank() {
            0 => comm.send_value(&Clamped(5), 1, 0),
            _ => comm.recv_value::<Clamped>(0, 0).map(drop),
        }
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
