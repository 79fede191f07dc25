//! Jobs at their real size: buffers with no memory, and more ranks than a plan can have.

use std::time::Duration;

use ruccl_inprocess::ReduceOp::{Max, Mean, Sum};
use ruccl_inprocess::testing::{MetaDevice, Record, Recorder, Topology};
use ruccl_inprocess::{
    CollectiveStats, Comm, Communicator, ErrorKind, InProcessCollective, InProcessDevice,
    MAX_COROUTINE_RANKS, MAX_RANKS, Mesh, Result, Strategy, World,
};
use ruccl_plan::{Cost, Link};

/// More ranks than a plan can have, in nodes of 8.
const MANY: usize = MAX_RANKS + 8;

fn meta(ranks: usize) -> World<MetaDevice> {
    World::new(vec![MetaDevice::default(); ranks])
}

fn every_call<D: InProcessDevice>(comm: Comm<D>) -> Result<Vec<CollectiveStats>> {
    let (rank, ranks) = (comm.rank(), comm.world_size());
    let [mut one, mut other] = [comm.allocate::<f32>(24)?, comm.allocate(24)?];
    let [mut all, mut others] = [comm.allocate::<f32>(24 * ranks)?, comm.allocate(24 * ranks)?];
    Ok(vec![
        comm.all_reduce(&mut one, Mean)?,
        comm.broadcast(&mut one, 1)?,
        comm.reduce(&one, &mut other, Max, 2)?,
        comm.scan(&mut one, Sum)?,
        comm.gather(&one, &mut all, 3)?,
        comm.scatter(&all, &mut one, 0)?,
        comm.all_gather(&one, &mut all)?,
        comm.reduce_scatter(&all, &mut one, Sum)?,
        comm.all_to_all(&all, &mut others)?,
        comm.send_recv(&one, &mut other, (rank + 1) % ranks, (rank + ranks - 1) % ranks, 0)?,
        comm.nonblocking().all_reduce(all, Sum).wait()?.1,
    ])
}

#[test]
fn calls_without_memory_are_counted_and_priced_as_those_with_it() {
    fn run<D: InProcessDevice>(world: World<D>, strategy: Strategy) -> String {
        let recorder = Recorder::new().with_topology(Topology::cluster(2, 2).unwrap());
        let world = world.with_ranks_per_node(2).with_strategy(strategy).with_recorder(&recorder);
        let (stats, record) = (world.run(every_call).unwrap(), recorder.record().unwrap());
        format!("{stats:?}\n{record}\n{:#}", record.traffic())
    }
    for strategy in [Strategy::Direct, Strategy::Ring, Strategy::Hierarchical] {
        assert_eq!(run(meta(4), strategy), run(World::cpu(4), strategy));
    }
}

#[test]
fn calls_without_memory_are_checked() {
    let error = meta(3)
        .run(|comm| comm.all_reduce(&mut comm.allocate::<f32>((1 << 30) + comm.rank() / 2)?, Sum));
    let error = error.unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Mismatch, &[2][..]));
    let error = meta(1).run(|comm| comm.allocate::<u8>(usize::MAX / 2).map(drop)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
}

#[test]
fn a_buffer_without_memory_cannot_be_read_and_host_buffers_work() {
    let ran = meta(2).run(|comm| {
        let (mut empty, mut host) = (comm.upload(&[1u32, 2])?, [7u32; 2]);
        let (is_first, peer) = (comm.rank() == 0, 1 - comm.rank());
        let kept = comm.with_label("mixed");
        let reads = [
            empty.download().map(drop),
            comm.all_reduce_into(&empty, &mut host, Sum).map(drop),
            comm.send_recv(&empty, &mut host, peer, peer, 0).map(drop),
            comm.check_replicated(&empty).map(drop),
            if is_first {
                kept.all_reduce(&mut empty, Sum)
            } else {
                kept.all_reduce(&mut host, Sum)
            }
            .map(drop),
        ];
        assert_eq!(reads.map(|it| it.unwrap_err().kind()), [ErrorKind::Unsupported; 5]);
        comm.all_reduce_into(&host, &mut empty, Sum)?;
        comm.all_reduce(&mut host, Sum).map(|_| host)
    });
    assert_eq!(ran.unwrap(), [[14; 2]; 2]);

    let group = InProcessCollective::new(vec![MetaDevice::default(); 2]).unwrap();
    let mut buffer = group.upload(&[[1u8; 4]; 2]).unwrap();
    assert_eq!(group.all_reduce(&mut buffer, Sum).unwrap().transferred_bytes, 8);
    assert_eq!(group.download_rank(&buffer, 0).unwrap_err().kind(), ErrorKind::Unsupported);
}

#[test]
fn a_dropped_future_gives_back_a_message_without_memory() {
    let ran = meta(1).run(|comm| {
        let buffer = || comm.allocate::<u8>(1 << 30);
        let sent = comm.nonblocking().send(buffer()?, 0, 0);
        drop(comm.nonblocking().recv(buffer()?, 0, 0).into_future());
        comm.recv(&mut buffer()?, 0, 0).and(sent.finish()).map(drop)
    });
    ran.unwrap();
}

#[test]
fn the_largest_world_makes_a_mesh_and_reduces() {
    let sums = World::cpu(MAX_COROUTINE_RANKS).with_coroutines().run(|comm| {
        let (mesh, mut ones) = (Mesh::new(&comm, 128, 8, 16)?, [1u32; 2]);
        mesh.data().all_reduce(&mut ones[..1], Sum)?;
        comm.all_reduce(&mut ones[1..], Sum).map(|_| ones)
    });
    assert!(sums.unwrap() == [[128, 16_384]; MAX_COROUTINE_RANKS]);

    let error = World::cpu(MAX_COROUTINE_RANKS + 1).with_coroutines().run(|_| Ok(())).unwrap_err();
    assert_eq!(error.to_string(), "a world has at most 16384 ranks, and this has 16385");
}

#[test]
fn a_large_world_reports_a_deadlock_and_a_rank_that_left() {
    let world = World::cpu(MANY).with_coroutines();
    let error = world.run(|comm| comm.send(&[0u8], (comm.rank() + 1) % MANY, 0)).unwrap_err();
    assert_eq!((error.kind(), error.ranks().len()), (ErrorKind::Deadlock, MANY));
    for absent in [0, 1000, MANY - 1] {
        let error = world.run(|comm| (comm.rank() != absent).then(|| comm.barrier()).transpose());
        let error = error.unwrap_err();
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankLost, &[absent][..]));
    }
}

#[test]
fn a_rank_of_a_large_world_is_not_starved_by_two_that_keep_talking() {
    let ran = World::cpu(100).with_coroutines().run(|comm| {
        let mut stop = [0u8];
        while comm.rank() < 2 && stop == [0] {
            if comm.rank() == 0 {
                let (sender, _) = comm.recv_any(&mut [0u8], 0)?;
                if sender == 99 {
                    comm.recv(&mut [0u8], 1, 0)?;
                }
                stop = [u8::from(sender == 99)];
                comm.send(&stop, 1, 0)?;
            } else {
                comm.send(&[0u8], 0, 0)?;
                comm.recv(&mut stop, 0, 0)?;
            }
        }
        (comm.rank() == 99).then(|| comm.send(&[0u8], 0, 0)).transpose()
    });
    ran.unwrap();
}

fn record_of_many(call: fn(&Comm<MetaDevice>) -> Result<CollectiveStats>) -> Result<Record> {
    let recorder = Recorder::new().with_topology(Topology::cluster(MANY, 1).unwrap());
    meta(MANY).with_coroutines().with_recorder(&recorder).run(|comm| call(&comm))?;
    recorder.record()
}

#[test]
fn a_group_too_large_for_a_plan_is_counted_and_priced() {
    const LEN: usize = 1 << 30;
    const SHARE: usize = 1 << 20;
    let check = |call, bytes: usize, latencies: u32| {
        let record = record_of_many(call).unwrap();
        let sent = |from| (0..MANY).map(move |to| (from, to));
        let pairs = (0..MANY).flat_map(sent).map(|(from, to)| record.traffic().bytes(from, to));
        assert_eq!(pairs.sum::<usize>(), record.transferred_bytes());
        let time =
            Duration::from_secs_f64(bytes as f64 / 25e9) + latencies * Duration::from_micros(5);
        assert!(
            record.predicted_time().unwrap().abs_diff(time) < Duration::from_micros(1),
            "{record}"
        );
    };
    let others = MANY - 1;
    check(|it| it.all_reduce(&mut it.allocate::<u8>(LEN)?, Sum), 2 * LEN * others / MANY, 24);
    check(|it| it.all_gather_in_place(&mut it.allocate::<u8>(SHARE * MANY)?), SHARE * others, 12);
    check(|it| it.broadcast(&mut it.allocate::<u8>(SHARE)?, 7), SHARE * others, 1);

    let error = record_of_many(|it| it.scan(&mut it.allocate::<u8>(1)?, Sum)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TooLarge);
}

#[test]
fn a_large_cluster_prices_a_plan_as_a_small_one_does() {
    let plan = ruccl_plan::algorithms::direct(ruccl_inprocess::Collective::AllToAll, 12).unwrap();
    let cost = |topology: &Topology| {
        let last = Vec::from_iter(topology.ranks() - 12..topology.ranks());
        Cost::on_ranks(&plan, topology, &last).unwrap()
    };
    let mut large = Topology::cluster(MANY / 8, 8).unwrap();
    assert_eq!(cost(&large), cost(&"cluster:2x8".parse().unwrap()));
    assert!(large.add_link(Link::new(0, 1, 1)).is_err());
    assert!(
        [(0, 8), (2049, 8), (usize::MAX, 2)]
            .iter()
            .all(|it| Topology::cluster(it.0, it.1).is_err())
    );
}
