//! Programs that use `ruccl_inprocess::testing`.

use std::panic::Location;
use std::time::Duration;

use ruccl_inprocess::testing::{
    Counterexample, FallibleDevice, Fault, RecordedCall, Recorder, explore, try_every_fault,
};
use ruccl_inprocess::{
    Collective, Comm, Communicator, ElementType, Error, ErrorKind, ReduceOp, Result, World,
};

use crate::failure;

fn count_ranks(comm: &impl Communicator) -> Result<u32> {
    let mut count = comm.upload(&[1u32])?;
    comm.all_reduce(&mut count, ReduceOp::Sum)?;
    let count = count.download()?[0];
    comm.barrier()?;
    Ok(count)
}

#[test]
fn faults_are_injected() {
    let (rank, number) = (1, 1);
    for (fault, kind) in [
        (Fault::BeforeCall { rank, number }, ErrorKind::RankLost),
        (Fault::InsideCall { rank, number }, ErrorKind::RankLost),
        (Fault::Allocation { rank, number }, ErrorKind::Device),
        (Fault::Copy { rank, number }, ErrorKind::Device),
    ] {
        let world = World::cpu(2).with_fallible_devices().with_fault(fault);
        let mut results = world.run_each(|comm| count_ranks(&comm)).unwrap();
        assert_eq!(failure(results.remove(1)).0, kind);
        assert_eq!(failure(results.remove(0)), (ErrorKind::RankLost, vec![1]));
    }
    let delay = Fault::Delay { rank, number, duration: Duration::from_secs(3600) };
    let world = World::cpu(2).with_seed(1).with_fault(delay);
    let late = world.run(|comm| comm.with_time_limit(Duration::from_secs(1)).barrier());
    assert_eq!(failure(late), (ErrorKind::TimedOut, vec![1]));
}

#[test]
fn every_fault_is_tried() -> Result<()> {
    let resilient = |comm: Comm<FallibleDevice>| match count_ranks(&comm) {
        Err(error) if error.ranks() != [comm.rank()] => count_ranks(&comm.shrink()?),
        result => result,
    };
    let world = World::cpu(3).with_fallible_devices();
    let tried = try_every_fault(&world, resilient, |fault, mut results| {
        assert!(results.remove(fault.rank()).is_err());
        assert_eq!(results, [Ok(2), Ok(2)]);
        Ok(())
    })?;
    assert!(tried >= 27);
    Ok(())
}

#[test]
fn a_race_is_found_and_replayed() {
    let assumes_an_order = |world: &World| {
        world.run(|comm| {
            if comm.rank() > 0 {
                return comm.send(&[0u8], 0, 0).map(drop);
            }
            let senders = [comm.recv_any(&mut [0u8], 0)?.0, comm.recv_any(&mut [0u8], 0)?.0];
            if senders == [1, 2] { Ok(()) } else { Err(Error::other("out of order")) }
        })
    };
    let Counterexample { seed, fault, error, .. } =
        explore(&World::cpu(3), 0..100, assumes_an_order).unwrap_err();
    assert_eq!((fault, error.kind()), (None, ErrorKind::Other));
    assert_eq!(assumes_an_order(&World::cpu(3).with_seed(seed.unwrap())), Err(error));
}

#[test]
fn calls_are_recorded() -> Result<(), Box<dyn std::error::Error>> {
    let recorder = Recorder::new().with_topology("ring:2".parse()?);
    let lines = World::cpu(2)
        .with_recorder(&recorder)
        .run(|comm| comm.broadcast(&mut [0f32; 4], 1).map(|_| line!()))?;
    let record = recorder.record()?;
    let [RecordedCall { rank, number, method, site, collective, element, group, error, .. }] =
        record.calls_of(1)
    else {
        panic!("rank 1 made one call")
    };
    let (method, site): (&'static str, &'static Location<'static>) = (method, site);
    assert_eq!((*rank, *number, method, site.file()), (1, 1, "broadcast", file!()));
    assert_eq!((site.line(), &group[..], error), (lines[1], &[0, 1][..], &None));
    assert_eq!(*collective, Some(Collective::Broadcast { root: 1 }));
    assert_eq!(*element, Some(ElementType::F32));
    assert_eq!((record.traffic().bytes(1, 0), record.transferred_bytes()), (16, 16));
    assert!(record.predicted_time() > Some(Duration::ZERO));
    Ok(())
}
