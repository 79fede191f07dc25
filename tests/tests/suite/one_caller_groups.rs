//! One caller's subgroups, and its records.

use ruccl_inprocess::ReduceOp::Sum;
use ruccl_inprocess::testing::{Record, Recorder, Topology};
use ruccl_inprocess::{
    CollectiveAlgorithm, Communicator, ElementType, ErrorKind, InProcessCollective,
    PointToPointTransfer, Result, Strategy, World,
};

use crate::elements::assert_reports;

#[test]
fn subgroups_keep_their_nodes_and_settings() -> Result<()> {
    let world = InProcessCollective::cpu(9)?.with_ranks_per_node(3);
    let world = world.with_strategy(Strategy::Hierarchical);
    let group = world.group(&[7, 8, 0, 2])?;
    let mut values = [[1u32; 4]; 4];
    let stats = group.all_reduce(&mut values, Sum)?;
    assert_eq!(values, [[4; 4]; 4]);
    assert_eq!((stats.algorithm, stats.inter_node_bytes), (CollectiveAlgorithm::Hierarchical, 32));

    let within = group.group(&[3, 2])?.with_strategy(Strategy::Ring);
    assert_eq!(within.members(), [2, 0]);
    let stats = within.all_reduce(&mut values[..2], Sum)?;
    assert_eq!((stats.transferred_bytes, stats.inter_node_bytes), (32, 0));
    Ok(())
}

#[test]
fn errors_of_a_subgroup_name_ranks_of_the_world() -> Result<()> {
    let world = InProcessCollective::cpu(6)?;
    let group = world.group(&[1, 3, 5])?;
    let error = group.all_reduce(&mut [vec![1], vec![1], vec![1, 2]], Sum).unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Mismatch, &[5][..]));
    let beyond = PointToPointTransfer::new(1, 0..2, 0, 0);
    assert_eq!(group.send_recv_within(&mut [0u8; 3], &beyond).unwrap_err().ranks(), [3]);
    assert_eq!(group.allocate::<u64>(usize::MAX).unwrap_err().ranks(), [1]);

    assert_reports(
        group.group(&[3]),
        ErrorKind::OutOfBounds,
        &["rank 3 is not one of the 3 ranks"],
    );
    assert_reports(world.group(&[2, 2]), ErrorKind::InvalidArgument, &["rank 2 is listed twice"]);
    assert_reports(world.group(&[]), ErrorKind::InvalidArgument, &["at least one rank"]);
    Ok(())
}

#[test]
fn one_caller_leaves_the_record_that_a_world_does() -> Result<()> {
    let recorder = Recorder::new().with_topology("ring:4".parse::<Topology>().unwrap());
    let group = InProcessCollective::cpu(4)?.with_recorder(&recorder).with_ranks_per_node(2);
    group.all_reduce(&mut [[1usize; 8]; 4], Sum)?;
    group.scan_with(&mut [[1u8; 6]; 4], u8::max)?;
    group.send_recv_within(
        &mut [[0u8; 5]; 4],
        &PointToPointTransfer::new(3, 0..5, 0, 0).with_tag(9),
    )?;
    group.group(&[2, 1])?.broadcast(&mut [[0u8; 7]; 2], 0)?;
    let one_caller = recorder.record()?;

    World::cpu(4).with_recorder(&recorder).with_ranks_per_node(2).run(|comm| {
        comm.all_reduce(&mut [1usize; 8], Sum)?;
        comm.scan_with(&mut [1u8; 6], u8::max)?;
        match comm.rank() {
            3 => comm.send(&[0u8; 5], 0, 9).and_then(|_| comm.skip_split()),
            0 => comm.recv(&mut [0u8; 5], 3, 9).and_then(|_| comm.skip_split()),
            rank => comm.split(0, 9 - rank)?.broadcast(&mut [0u8; 7], 0).map(drop),
        }
    })?;
    let threads = recorder.record()?;

    let calls = |record: &Record| {
        let calls = record.calls().iter().filter(|call| call.element.is_some()).cloned();
        Vec::from_iter(
            calls
                .map(|it| (it.rank, it.method, it.tag, it.group, it.bytes, it.stats, it.predicted)),
        )
    };
    assert_eq!(calls(&one_caller), calls(&threads));
    assert_eq!(one_caller.traffic(), threads.traffic());
    assert!(one_caller.calls_of(2).iter().map(|call| call.number).eq(1..=4));
    let first = &one_caller.calls()[0];
    assert_eq!((first.site.file(), first.element), (file!(), Some(ElementType::Usize)));
    Ok(())
}

#[test]
fn refusals_are_recorded_and_a_wrong_topology_is_refused() -> Result<()> {
    let recorder = Recorder::new();
    let group = InProcessCollective::cpu(2)?.with_recorder(&recorder);
    let error = group.all_reduce(&mut [true; 2], Sum).unwrap_err();
    assert!(recorder.record()?.calls().iter().map(|it| it.error.as_ref()).eq([Some(&error); 2]));

    let group = group.with_recorder(&recorder.with_topology("ring:3".parse::<Topology>().unwrap()));
    assert_reports(group.broadcast(&mut [0u8; 2], 0), ErrorKind::InvalidArgument, &["has 3 ranks"]);
    Ok(())
}
