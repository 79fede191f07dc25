//! Programs for a `World`. Those that take any communicator run on the other back ends too.

use std::time::Duration;

use ruccl_inprocess::ErrorKind::*;
use ruccl_inprocess::ReduceOp::*;
use ruccl_inprocess::{
    CollectiveAlgorithm, CollectiveStats, Comm, Communicator, Error, Failed, Mesh, Nonblocking,
    Request, Result, Strategy, World, bf16, f16,
};

use crate::failure;

/// For three ranks.
pub fn every_collective(comm: &impl Communicator) -> Result<()> {
    let rank = comm.rank();
    let own = rank as i32 + 1;
    let _: CollectiveStats = comm.barrier()?;

    let mut one = [own];
    comm.broadcast(&mut one, 2)?;
    assert_eq!(one, [3]);
    comm.all_reduce_into(&[own], &mut one, Product)?;
    assert_eq!(one, [6]);
    comm.scan_into(&[own], &mut one, Sum)?;
    assert_eq!(one, [[1, 3, 6][rank]]);
    comm.scan(&mut one, Sum)?;
    assert_eq!(one, [[1, 4, 10][rank]]);
    comm.reduce_in_place(&mut one, Max, 0)?;
    assert_eq!(one, [[10, 4, 10][rank]]);
    comm.reduce(&[own], &mut one, BitOr, 1)?;
    assert_eq!(one, [[10, 3, 10][rank]]);
    comm.scatter(&[7, 8, 9], &mut one, 1)?;
    assert_eq!(one, [6 + own]);
    comm.reduce_scatter(&[own, 2 * own, 3 * own], &mut one, Mean)?;
    assert_eq!(one, [2 * own]);

    let mut three = vec![0; 3];
    comm.gather(&[own], &mut three, 0)?;
    assert_eq!(three, if rank == 0 { [1, 2, 3] } else { [0; 3] });
    comm.all_gather(&[own], &mut three)?;
    assert_eq!(three, [1, 2, 3]);
    comm.reduce_scatter_in_place(&mut three, Sum)?;
    comm.all_gather_in_place(&mut three)?;
    assert_eq!(three, [3, 6, 9]);
    comm.all_to_all(&[own, 10 * own, 100 * own], &mut three)?;
    assert_eq!(three, [1, 2, 3].map(|it| it * [1, 10, 100][rank]));

    let (counts, mut share) = ([0, 1, 2], vec![own; rank]);
    comm.all_gather_v(&share, &mut three, &counts)?;
    assert_eq!(three, [2, 3, 3]);
    comm.reduce_scatter_v(&three, &mut share, &counts, Sum)?;
    assert_eq!(share, vec![3 * own; rank]);
    comm.scatter_v(&[4, 5, 6], &mut share, &counts, 0)?;
    comm.gather_v(&share, &mut three, &counts, 2)?;
    assert_eq!(three, if rank == 2 { [4, 5, 6] } else { [2, 3, 3] });
    let expected = comm.exchange_counts(&counts)?;
    let mut received = vec![0; expected.iter().sum()];
    comm.all_to_all_v(&[own; 3], &mut received, &counts, &expected)?;
    assert_eq!(received, [&[][..], &[1, 2, 3], &[1, 1, 2, 2, 3, 3]][rank]);
    assert_eq!(comm.broadcast_vec(&share, 2)?, [5, 6]);
    assert_eq!(comm.all_gather_vec(&share)?, [vec![], vec![4], vec![5, 6]]);

    let mut halves = ([f16::from_f32(own as f32)], [bf16::from_f32(own as f32)], [rank == 1]);
    comm.all_reduce(&mut halves.0, Mean)?;
    comm.all_reduce(&mut halves.1, Min)?;
    comm.all_reduce(&mut halves.2, BitXor)?;
    assert_eq!((halves.0[0].to_f32(), halves.1[0].to_f32(), halves.2[0]), (2.0, 1.0, true));
    Ok(())
}

/// For three ranks.
pub fn every_message(comm: &impl Communicator) -> Result<()> {
    let rank = comm.rank();
    let (next, previous) = ((rank + 1) % 3, (rank + 2) % 3);
    let (mut left, mut right) = ([0u64], [0u64]);
    comm.send_recv(&[rank as u64], &mut left, next, previous, 1)?;
    comm.batch().recv(&mut right, next, 2).send(&left, previous, 2).run()?;
    assert_eq!((left, right), ([previous as u64], [rank as u64]));

    if rank == 0 {
        comm.recv(&mut left, 1, 3)?;
        let (sender, _): (usize, CollectiveStats) = comm.recv_any(&mut right, 4)?;
        assert_eq!((left, right, sender), ([11], [12], 2));
        assert_eq!(comm.recv_vec::<u8>(1, 6)?, [7]);
        assert_eq!(comm.recv_any_vec(7)?, (2, vec![7u8, 7]));
    } else {
        comm.send(&[10 + rank as u64], 0, 2 + rank as u32)?;
        comm.send(&vec![7u8; rank], 0, 5 + rank as u32)?;
    }
    Ok(())
}

/// For three ranks.
pub fn requests<C: Communicator>(comm: &C) -> Result<()> {
    let rank = comm.rank();
    let background: Nonblocking<'static, C::Device> = comm.nonblocking();
    let sum: Request<'static, Vec<f64>> = background.all_reduce(vec![1.5; 2], Sum);
    let gathered = background.all_gather([rank as u8], vec![0; 3]);
    while !sum.test() {
        std::thread::yield_now();
    }
    assert_eq!(sum.wait()?.0, [4.5; 2]);
    let ((_, all), _) = gathered.wait()?;
    assert_eq!(all, [0, 1, 2]);

    let (mut buckets, mut received) = ([1, 2, 3, 4], [0]);
    let sent = [rank as i16];
    comm.scope(|scope| {
        let requests: Vec<_> = buckets.chunks_mut(2).map(|it| scope.all_reduce(it, Sum)).collect();
        let receive = scope.recv(&mut received, (rank + 2) % 3, 0);
        scope.send(&sent, (rank + 1) % 3, 0).wait()?;
        receive.wait()?;
        requests.into_iter().try_for_each(|request| Ok(request.wait().map(drop)?))
    })?;
    assert_eq!((buckets, received), ([3, 6, 9, 12], [(rank as i16 + 2) % 3]));

    let Err(Failed { error, buffers, .. }) = background.broadcast(vec![9], 3).wait() else {
        panic!("there is no rank 3")
    };
    assert_eq!((error.kind(), buffers), (OutOfBounds, vec![9]));
    background.barrier().wait().map(drop).map_err(Error::from)
}

/// For four ranks.
pub fn groups<C: Communicator>(comm: &C) -> Result<()> {
    let rank = comm.rank();
    let pair: C = comm.split(rank % 2, 9 - rank)?;
    assert_eq!((pair.members(), pair.rank()), (&[rank % 2 + 2, rank % 2][..], 1 - rank / 2));
    match rank {
        0 => comm.skip_split()?,
        _ => assert_eq!(comm.split(0, 0)?.to_comm().world_size(), 3),
    }
    let mesh: Mesh<C> = Mesh::new(comm, 1, 2, 2)?;
    assert_eq!(mesh.tensor().all_gather_vec(&[rank as u8])?.concat(), [[0, 1], [2, 3]][rank / 2]);
    assert_eq!((mesh.data().world_size(), mesh.pipeline().rank()), (1, rank / 2));
    assert_eq!(mesh.next_stage().xor(mesh.previous_stage()), Some(1 - rank / 2));
    comm.with_time_limit(Duration::from_secs(3600)).barrier().map(drop)
}

/// For three ranks.
pub fn mistakes(comm: &impl Communicator) -> Result<()> {
    let is_odd_one = comm.rank() == 2;
    let mut values = vec![1; 2 + usize::from(is_odd_one)];
    assert_eq!(failure(comm.all_reduce(&mut values, Sum)), (Mismatch, vec![2]));
    let op = if is_odd_one { Max } else { Min };
    assert_eq!(failure(comm.all_reduce(&mut values[..2], op)), (Mismatch, vec![2]));
    assert_eq!(failure(comm.broadcast(&mut [0], comm.rank() / 2)), (Mismatch, vec![2]));
    assert_eq!(failure(comm.all_reduce(&mut [1.0], BitAnd)).0, UnsupportedOperator);
    let refused = comm.all_gather(&[0], &mut vec![0; 3 + usize::from(is_odd_one)]);
    assert_eq!(failure(refused), (InvalidLength, vec![2]));
    match comm.rank() {
        0 => assert_eq!(failure(comm.send(&[1u8], 1, 0)), (Mismatch, vec![0, 1])),
        1 => assert_eq!(failure(comm.recv(&mut [1i8], 0, 0)), (Mismatch, vec![0, 1])),
        _ => assert_eq!(failure(comm.send(&[1u8], 3, 0)).0, OutOfBounds),
    }
    comm.all_reduce(&mut values[..2], Sum)?;
    assert_eq!(values[..2], [3, 3]);
    Ok(())
}

#[test]
fn every_call_works_with_every_strategy() -> Result<()> {
    for strategy in [Strategy::Auto, Strategy::Direct, Strategy::Ring, Strategy::Hierarchical] {
        let world = |ranks| World::cpu(ranks).with_strategy(strategy).with_ranks_per_node(ranks);
        world(3).with_window_bytes(64).run(|comm| every_collective(&comm))?;
        world(3).run(|comm| every_message(&comm).and_then(|()| requests(&comm)))?;
        world(3).run(|comm| mistakes(&comm))?;
        world(4).run(|comm| groups(&comm))?;
    }
    Ok(())
}

#[test]
fn the_default_folds_in_rank_order_and_ring_counts_its_steps() -> Result<()> {
    let program = |comm: Comm| {
        let mut values = [[1e8f32, 1.0, -1e8, 1.0][comm.rank()]; 4];
        comm.all_reduce(&mut values, Sum).map(|stats| (values, stats))
    };
    assert_eq!(World::cpu(4).run(program)?[3].0, [1.0; 4]);
    let (_, stats) = World::cpu(4).with_strategy("ring".parse()?).run(program)?.remove(0);
    assert_eq!((stats.algorithm, stats.steps), (CollectiveAlgorithm::Ring, 6));
    Ok(())
}

#[test]
fn deadlocks_lost_ranks_and_aborts_are_errors() {
    let both_send = World::cpu(2).run(|comm| comm.send(&[0], 1 - comm.rank(), 0));
    assert_eq!(failure(both_send), (Deadlock, vec![0, 1]));
    let leaves = World::cpu(3).run(|comm| match comm.rank() {
        1 => Ok(()),
        _ => comm.barrier().map(drop),
    });
    assert_eq!(failure(leaves), (RankLost, vec![1]));
    let aborts = World::cpu(2).run(|comm| {
        if comm.rank() == 1 {
            comm.abort("enough");
        }
        comm.barrier()
    });
    assert_eq!(failure(aborts), (Aborted, vec![1]));
    assert_eq!(failure(World::cpu(0).run(|_| Ok(()))).0, InvalidArgument);
}

#[test]
fn survivors_shrink() -> Result<()> {
    let results: Vec<Result<Vec<usize>>> = World::cpu(3).run_each(|comm| {
        if comm.rank() == 0 {
            return Err(Error::other("out of disk"));
        }
        assert!(comm.barrier().unwrap_err().kind().is_fatal());
        Ok(comm.shrink()?.members().to_vec())
    })?;
    assert_eq!(failure(results[0].clone()).0, Other);
    assert_eq!(results[1..], [Ok(vec![1, 2]), Ok(vec![1, 2])]);
    Ok(())
}

#[test]
fn programs_may_have_their_own_errors() {
    type Boxed = Box<dyn std::error::Error + Send + Sync>;
    let result = World::cpu(2).run_with(|comm| -> Result<u8, Boxed> {
        comm.scope_with(|scope| Ok::<_, Boxed>(scope.barrier().wait().map_err(Error::from)?))?;
        Ok("x".parse()?)
    });
    assert!(result.unwrap_err().is::<std::num::ParseIntError>());
}

#[test]
fn programs_may_bring_their_own_threads() -> Result<()> {
    let start = |comm: Comm| {
        std::thread::spawn(move || {
            let fork = comm.split(0, 0)?.fork();
            std::thread::spawn(move || every_collective(&fork)).join().unwrap()?;
            every_message(&comm)
        })
    };
    let threads: Vec<_> = World::cpu(3).handles()?.into_iter().map(start).collect();
    threads.into_iter().try_for_each(|thread| thread.join().unwrap())
}
