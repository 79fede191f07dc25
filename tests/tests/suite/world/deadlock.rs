//! Ranks that wait for each other.

use std::sync::Barrier;

use insta::assert_snapshot;
use ruccl_inprocess::ReduceOp::Sum;
use ruccl_inprocess::{CollectiveStats, Comm, Communicator, ErrorKind, Result, World};

use super::{certain_error, dawdle, report, shared_error, the_same};

/// The report that every rank gets, which must be the same whichever rank is late.
#[track_caller]
fn deadlock<T: std::fmt::Debug + Send>(
    ranks: usize,
    program: impl Fn(&Comm) -> Result<T> + Sync,
) -> String {
    report(&the_same((0..4).map(|late| {
        shared_error(ranks, |comm| {
            if comm.rank() == late {
                dawdle();
            }
            program(&comm)
        })
    })))
}

fn send_then_receive(comm: &Comm, len: usize) -> Result<()> {
    let (rank, ranks) = (comm.rank(), comm.world_size());
    comm.send(&vec![1u8; len], (rank + 1) % ranks, 0)?;
    comm.recv(&mut vec![0u8; len], (rank + ranks - 1) % ranks, 0).map(drop)
}

#[test]
fn two_ranks_that_send_first_deadlock_at_every_size() {
    let small = deadlock(2, |comm| send_then_receive(comm, 1));
    assert_snapshot!(small, @"
    Deadlock [0, 1]
    deadlock in the cycle 0 -> 1 -> 0
      rank 0: waiting for rank 1 in send(1 x u8, to 1, tag 0) at SITE
      rank 1: waiting for rank 0 in send(1 x u8, to 0, tag 0) at SITE
      hint: a send waits for its receive, however small it is; use `send_recv` or a `batch`, with tags that match
    ");
    let large = deadlock(2, |comm| send_then_receive(comm, 1 << 20));
    assert_eq!(large, small.replace("1 x u8", "1048576 x u8"));
}

#[test]
fn a_long_cycle_is_shown_by_its_ends() {
    let error = shared_error(100, |comm| send_then_receive(&comm, 1));
    assert!(error.ranks().iter().copied().eq(0..100));
    assert_snapshot!(
        error.to_string().lines().next().unwrap(),
        @"deadlock in the cycle 0 -> 1 -> 2 -> 3 -> 4 -> 5 -> ... -> 95 -> 96 -> 97 -> 98 -> 99 -> 0"
    );
}

#[test]
fn a_rank_that_sends_to_itself_waits_for_itself() {
    let report = deadlock(1, |comm| send_then_receive(comm, 1));
    assert!(report.starts_with("Deadlock [0]\ndeadlock in the cycle 0 -> 0\n"), "{report}");
}

#[test]
fn different_tags_are_pointed_out() {
    let report = deadlock(2, |comm| match comm.rank() {
        0 => comm.send(&[1u8], 1, 7),
        _ => comm.recv(&mut [0u8], 0, 8),
    });
    assert_snapshot!(report, @"
    Deadlock [0, 1]
    deadlock in the cycle 0 -> 1 -> 0
      rank 0: waiting for rank 1 in send(1 x u8, to 1, tag 7) at SITE
      rank 1: waiting for rank 0 in recv(1 x u8, from 0, tag 8) at SITE
      hint: rank 0 sends tag 7, but rank 1 expects tag 8
    ");
}

#[test]
fn a_message_does_not_cross_groups() {
    let report = deadlock(2, |comm| {
        let twin = comm.split(0, 0)?;
        match comm.rank() {
            0 => comm.send(&[1u8], 1, 0),
            _ => twin.recv(&mut [0u8], 0, 0),
        }
    });
    assert_snapshot!(report, @"
    Deadlock [0, 1]
    deadlock in the cycle 0 -> 1 -> 0
      rank 0: waiting for rank 1 in send(1 x u8, to 1, tag 0) at SITE
      rank 1: waiting for rank 0 in recv(1 x u8, from 0, tag 0) at SITE, in the group of ranks 0-1
      hint: rank 0 sends in one group, but rank 1 receives in another
    ");
}

#[test]
fn receives_from_any_rank_deadlock_when_nobody_is_left_to_send() {
    assert_snapshot!(deadlock(3, |comm| comm.recv_any_vec::<u8>(0)), @"
    Deadlock [0, 1, 2]
    deadlock in the cycle 0 -> 1 -> 0
      rank 0: waiting for any of ranks 1-2 in recv_vec(u8, from any, tag 0) at SITE
      rank 1: waiting for any of ranks 0, 2 in recv_vec(u8, from any, tag 0) at SITE
      rank 2: waiting for any of ranks 0-1 in recv_vec(u8, from any, tag 0) at SITE
      hint: every rank here receives, and only a thread from `spawn` or `fork` could send meanwhile
    ");
}

#[test]
fn collectives_of_two_groups_in_opposite_orders() {
    let report = deadlock(4, |comm| {
        let twin = comm.split(0, 0)?;
        if comm.rank() < 3 {
            return comm.barrier();
        }
        twin.all_reduce(&mut [0u8], Sum)
    });
    assert_snapshot!(report, @"
    Deadlock [0, 1, 2, 3]
    deadlock in the cycle 0 -> 3 -> 0
      ranks 0-2: waiting for rank 3 in barrier() at SITE, call 2 of the world
      rank 3: waiting for ranks 0-2 in all_reduce(1 x u8, sum) at SITE, call 1 of the group of ranks 0-3
      hint: ranks that share several groups must call their collectives in one order, and skip none
    ");
}

#[test]
fn everyone_in_a_collective_is_listed_whenever_they_arrive() {
    let against_a_receive = |barrier: fn(&Comm) -> Result<CollectiveStats>| {
        deadlock(24, |comm| match comm.rank() {
            1 => comm.recv(&mut [0u8], 0, 0),
            _ => barrier(comm),
        })
    };
    let blocking = against_a_receive(|comm| comm.barrier());
    assert_snapshot!(blocking.split_once('\n').unwrap().1, @"
    deadlock in the cycle 0 -> 1 -> 0
      ranks 0, 2-23: waiting for rank 1 in barrier() at SITE, call 1 of the world
      rank 1: waiting for rank 0 in recv(1 x u8, from 0, tag 0) at SITE
    ");
    assert_eq!(against_a_receive(|comm| Ok(comm.nonblocking().barrier().wait()?.1)), blocking);
}

#[test]
fn ranks_that_wait_behind_a_deadlock_hear_of_it_but_are_not_part_of_it() {
    let report = deadlock(4, |comm| comm.recv(&mut [0u8], [1, 2, 3, 2][comm.rank()], 0));
    assert!(report.starts_with("Deadlock [2, 3]\ndeadlock in the cycle 2 -> 3 -> 2\n"), "{report}");
}

#[test]
fn a_deadlock_is_found_while_other_ranks_run_and_spares_their_group() {
    let found = Barrier::new(4);
    let results = World::cpu(4).run_each(|comm| {
        let pair = comm.split(comm.rank() / 2, 0)?;
        let result = if comm.rank() < 2 { send_then_receive(&pair, 1) } else { Ok(()) };
        found.wait();
        result.and_then(|()| pair.barrier())
    });
    let kinds = results.unwrap().into_iter().map(|result| result.err().map(|error| error.kind()));
    assert!(kinds.eq([Some(ErrorKind::Deadlock), Some(ErrorKind::Deadlock), None, None]));
}

#[test]
fn a_deadlock_is_found_when_its_last_missing_rank_only_polls() {
    let report = deadlock(3, |comm| match comm.rank() {
        0 => comm.barrier(),
        1 => comm.recv(&mut [0u8], 0, 0),
        _ => {
            let request = comm.nonblocking().barrier();
            while !request.test() {
                std::thread::yield_now();
            }
            Ok(request.wait()?.1)
        }
    });
    assert!(report.starts_with("Deadlock [0, 1]\ndeadlock in the cycle 0 -> 1 -> 0"), "{report}");
}

#[test]
fn a_slow_rank_is_never_a_deadlock() {
    let passed_on = World::cpu(5).run(|comm| {
        let (rank, mut token) = (comm.rank(), [7u8]);
        if rank == 0 {
            (0..10).for_each(|_| dawdle());
        } else {
            token = [0];
            comm.recv(&mut token, rank - 1, 0)?;
        }
        if rank < 4 {
            comm.send(&token, rank + 1, 0)?;
        }
        comm.barrier().map(|_| token[0])
    });
    assert_eq!(passed_on.unwrap(), [7; 5]);
}

#[test]
fn a_long_chain_of_waiting_ranks_unwinds_in_either_direction() {
    const RANKS: usize = 512;
    for key in [|rank| rank, |rank| RANKS - rank] {
        let hops = World::cpu(RANKS).run(|comm| {
            let (chain, mut hops) = (comm.split(0, key(comm.rank()))?, [0u32]);
            match chain.rank().checked_sub(1) {
                Some(previous) => _ = chain.recv(&mut hops, previous, 0)?,
                None => dawdle(),
            }
            if chain.rank() + 1 < RANKS {
                chain.send(&[hops[0] + 1], chain.rank() + 1, 0)?;
            }
            Ok(hops[0] as usize == chain.rank())
        });
        assert!(hops.unwrap() == [true; RANKS]);
    }
}

/// Two stages pass three micro-batches forward and back, the first stage running one ahead. Returns
/// the gradients that reach the first.
fn one_forward_one_backward(comm: &Comm, relies_on_buffering: bool) -> Result<Vec<u32>> {
    let (mut gradients, mut received) = (Vec::new(), [0u32]);
    if comm.rank() == 1 {
        for _ in 0..3 {
            comm.recv(&mut received, 0, 0)?;
            comm.send(&[received[0] * 10], 0, 0)?;
        }
        return Ok(gradients);
    }
    comm.send(&[1u32], 1, 0)?;
    for batch in 2..=3u32 {
        if relies_on_buffering {
            comm.send(&[batch], 1, 0)?;
            comm.recv(&mut received, 1, 0)?;
        } else {
            comm.send_recv(&[batch], &mut received, 1, 1, 0)?;
        }
        gradients.extend(received);
    }
    comm.recv(&mut received, 1, 0)?;
    gradients.extend(received);
    Ok(gradients)
}

#[test]
fn a_pipeline_that_relies_on_buffering_is_rejected_and_a_correct_one_passes() {
    let report = deadlock(2, |comm| one_forward_one_backward(comm, true));
    assert!(report.contains("0 -> 1 -> 0") && report.contains("hint: a send waits"), "{report}");
    let gradients = World::cpu(2).run(|comm| one_forward_one_backward(&comm, false)).unwrap();
    assert_eq!(gradients[0], [10, 20, 30]);
}

#[test]
fn the_wrong_group_on_one_rank_is_not_blamed_on_the_order_of_calls() {
    let report = deadlock(2, |comm| {
        let data = comm.split(0, 0)?.with_name("data");
        let experts = comm.split(0, 0)?.with_name("expert");
        [data, experts][comm.rank()].all_reduce(&mut [0f32], Sum)
    });
    assert_snapshot!(report, @r#"
    Deadlock [0, 1]
    deadlock in the cycle 0 -> 1 -> 0
      rank 0: waiting for rank 1 in all_reduce(1 x f32, sum) on "data" at SITE, call 1 of the group of ranks 0-1
      rank 1: waiting for rank 0 in all_reduce(1 x f32, sum) on "expert" at SITE, call 1 of the group of ranks 0-1
      hint: these calls come from one line, but the ranks pass it different groups
    "#);
}

#[test]
fn ranks_that_are_only_in_a_barrier_beside_a_cycle_are_not_at_fault() {
    let error = certain_error(World::cpu(8), |comm| match comm.rank() {
        6 => comm.recv(&mut [0u8], 5, 0),
        7 => comm.recv(&mut [0u8], 6, 0),
        _ => comm.barrier(),
    });
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Deadlock, &[5, 6, 7][..]));
}
