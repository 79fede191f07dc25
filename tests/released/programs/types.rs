//! What programs rely on without making a call: casts, names, auto traits and variance.

use std::collections::HashSet;
use std::panic::{RefUnwindSafe, UnwindSafe, catch_unwind};
use std::sync::Arc;

use ruccl_core::backend::{
    Backend, Call, Direction, Entered, Form, Loans, Message, Outcome, Pending, RankList, Summary,
};
use ruccl_core::engine::{Area, Engine, Fence, Job, Region};
use ruccl_inprocess::testing::{Counterexample, Fault, Record, Recorder};
use ruccl_inprocess::*;
use ruccl_plan::{PlanBuilder, PlanError, Topology};

#[test]
fn enums_cast_to_the_same_numbers_and_parse_from_the_same_names() -> Result<()> {
    let operators = "sum product min max mean bit-and bit-or bit-xor";
    for (number, name) in operators.split(' ').enumerate() {
        let op: ReduceOp = name.parse()?;
        assert_eq!((op as usize, ReduceOp::ALL[number], op.to_string()), (number, op, name.into()));
    }
    let types = "f32 f64 f16 bf16 i8 i16 i32 i64 u8 u16 u32 u64 bool";
    for (number, name) in types.split(' ').enumerate() {
        let element: ElementType = name.parse()?;
        assert_eq!((element as usize, ElementType::ALL[number]), (number, element));
        assert_eq!(element.to_string(), name);
    }
    let collectives =
        "broadcast reduce all-reduce gather scatter all-gather reduce-scatter all-to-all scan";
    for (name, collective) in collectives.split(' ').zip(Collective::ALL) {
        assert_eq!(name.parse::<Collective>()?, *collective);
    }
    let kinds = [ErrorKind::InvalidArgument, ErrorKind::Mismatch, ErrorKind::Other];
    assert_eq!(kinds.map(|kind| kind as u8), [0, 10, 16]);
    assert_eq!(
        (Strategy::Hierarchical as u8, Direction::Probe as u8, Area::Scratch as u8),
        (3, 2, 2)
    );
    Ok(())
}

#[test]
fn constants_are_usable_in_constants_and_patterns() {
    const BYTES: [u8; ElementType::Bf16.size()] = [0; 2];
    const NOTHING: Region = Region::EMPTY;
    assert!(matches!(NOTHING, Region::EMPTY) && matches!(f32::TYPE, <f32 as Element>::TYPE));
    assert_eq!((BYTES.len(), HashSet::from([ReduceOp::Sum, ReduceOp::Sum]).len()), (2, 1));
    let RankList(ranks) = RankList(&[0, 1]);
    assert_eq!(ranks, [0, 1]);
}

#[test]
fn errors_convert_and_keep_their_source() {
    use std::error::Error as _;
    let error = Error::device(std::io::Error::other("cut")).context(7).with_ranks([2, 0, 2]);
    assert!(matches!((error.kind(), error.ranks()), (ErrorKind::Device, [0, 2])));
    assert!(error.source().unwrap().is::<std::io::Error>());
    let boxed: Box<dyn std::error::Error + Send + Sync> = error.clone().into();
    assert_eq!(boxed.downcast_ref(), Some(&error));
    assert_eq!(Error::from(PlanError::Invalid("empty".into())).kind(), ErrorKind::Plan);
}

#[test]
fn a_world_crosses_catch_unwind_by_reference() {
    let world = World::cpu(2).with_recorder(&Recorder::new());
    assert_eq!(catch_unwind(|| world.run(|comm| Ok(comm.rank()))).unwrap(), Ok(vec![0, 1]));
}

/// Compiling this is the test.
fn auto_traits() {
    fn sendable<T: Send + Unpin>() {}
    fn shareable<T: Send + Sync + Unpin>() {}
    fn unwind_safe<T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe>() {}

    sendable::<(Loans<'_>, Box<dyn Pending>)>();
    shareable::<(Comm, Mesh, InProcessCollective, Nonblocking<'_, CpuDevice>, Failed<Vec<u8>>)>();
    shareable::<(Error, Call<'_>, Message, Summary, Job, Entered, Arc<dyn Backend>)>();
    shareable::<(Record, Counterexample, DistributedBuffer<f32>)>();
    unwind_safe::<(World, Recorder, Fault, CollectiveStats, Outcome, Form<'_>, DeviceBuffer<u8>)>();
    unwind_safe::<(Plan, PlanBuilder, PlanError, Registry, Topology)>();
    unwind_safe::<Request<'_, Vec<std::cell::Cell<u8>>>>();
}

/// Compiling this is the test.
fn lifetimes_shrink<'short, 'long: 'short>(
    call: Call<'long>,
    form: Form<'long>,
) -> (Call<'short>, Form<'short>) {
    (call, form)
}

/// Compiling this is the test.
fn literals(engine: Arc<dyn Engine>, fence: Fence) -> Arc<dyn std::any::Any + Send + Sync> {
    let Entered { engine: _, fence } = Entered { engine, fence };
    fence
}
