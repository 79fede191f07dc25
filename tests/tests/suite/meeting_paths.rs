//! Every way in which ranks can meet gives the same result.

use ruccl_core::backend::{Call, Form, Loans, Operation, Participant};
use ruccl_inprocess::{
    Collective, Communicator, CpuDevice, ErrorKind, InProcessCollective, ReduceOp, Strategy, World,
};

#[test]
fn blocking_and_non_blocking_ranks_meet_in_groups_of_every_size() {
    for (ranks, len) in [1, 2, 5, 20].into_iter().flat_map(|n| [0, 3, 100_000].map(|len| (n, len)))
    {
        for &strategy in Strategy::ALL {
            let inputs: Vec<Vec<u32>> =
                (0..ranks).map(|rank| (0..len).map(|i| rank * 7 + i).collect()).collect();
            let mut expected = inputs.clone();
            let group = InProcessCollective::new(vec![CpuDevice::default(); inputs.len()]).unwrap();
            let stats =
                group.with_strategy(strategy).all_reduce(&mut expected, ReduceOp::Sum).unwrap();
            assert!(
                (0..len).map(|i| ranks * (ranks - 1) / 2 * 7 + ranks * i).eq(expected[0].clone())
            );

            let world = World::cpu(inputs.len()).with_strategy(strategy).with_relaxed_checks();
            let outcome = world.run(|comm| {
                for round in 0..12 {
                    let mut values = inputs[comm.rank()].clone();
                    let found = if (round + comm.rank()) % 7 < round / 4 {
                        comm.nonblocking().all_reduce(values, ReduceOp::Sum).wait()?
                    } else {
                        let stats = comm.all_reduce(&mut values, ReduceOp::Sum)?;
                        (values, stats)
                    };
                    assert!(
                        found.0 == expected[0] && found.1 == stats,
                        "{ranks} x {len}, {strategy}"
                    );
                }
                Ok(())
            });
            outcome.unwrap();
        }
    }
}

/// The host runs the direct algorithm without a plan, from the slots, in stripes, or with a leader.
#[test]
fn direct_calls_give_the_results_and_statistics_of_the_direct_plan() {
    // Nodes of 3, 1 and 1 members, which are not consecutive.
    let members = [0, 3, 1, 6, 2];
    let run = |world: World, collective: Collective, len: usize| {
        let results = world.with_ranks_per_node(3).run(|comm| {
            if !members.contains(&comm.rank()) {
                return Ok(None);
            }
            let comm = comm.group(&members)?;
            let (rank, sum) = (comm.rank(), ReduceOp::Sum);
            let counts = |from: usize, to: usize| (from + 2 * to) % 3 * len;
            let send = [0, 1, 2, 3, 4].map(|to| counts(rank, to));
            let recv = [0, 1, 2, 3, 4].map(|from| counts(from, rank));
            let values = |len| Vec::from_iter((0..len).map(|index| (index * 5 + rank) as u32));
            let input = &values(collective.input_shares(rank, 5) * len)[..];
            let mut output = values(collective.output_shares(rank, 5) * len);
            let mut stats = vec![match collective {
                Collective::Broadcast { root } => comm.broadcast(&mut output[..], root),
                Collective::Reduce { root } => comm.reduce(input, &mut output[..], sum, root),
                Collective::Gather { root } => comm.gather(input, &mut output[..], root),
                Collective::Scatter { root } => comm.scatter(input, &mut output[..], root),
                Collective::AllReduce => comm.all_reduce(&mut output[..], sum),
                Collective::AllGather => comm.all_gather(input, &mut output[..]),
                Collective::ReduceScatter => comm.reduce_scatter(input, &mut output[..], sum),
                Collective::AllToAll => comm.all_to_all(input, &mut output[..]),
                _ => comm.scan(&mut output[..], sum),
            }?];
            if collective == Collective::AllToAll {
                let (input, mut uneven) = (values(send.iter().sum()), values(recv.iter().sum()));
                stats.push(comm.all_to_all_v(&input[..], &mut uneven[..], &send, &recv)?);
                output.extend(uneven);
            }
            let traffic =
                stats.iter().map(|it| [it.steps, it.transferred_bytes, it.inter_node_bytes]);
            Ok(Some((output, Vec::from_iter(traffic))))
        });
        results.unwrap()
    };
    for collective in Collective::ALL.iter().map(|collective| collective.with_root(3)) {
        let plan = ruccl_plan::algorithms::direct_in_shards(collective, 5, 1).unwrap();
        for len in [0, 3, 110, 3001] {
            let planned = run(World::cpu(9).with_plan(plan.clone()), collective, len);
            for world in [World::cpu(9), World::cpu(9).with_window_bytes(4096)] {
                assert!(run(world, collective, len) == planned, "{collective} of {len}");
            }
        }
    }
}

/// No method makes such a call, but a layer above a back end can. Its input must stay out of the slots.
#[test]
fn a_barrier_may_be_lent_a_long_input() {
    let world = World::cpu(2).run(|comm| {
        let (input, mut output) = (vec![0xffu8; 1 << 20], [7u8]);
        let (mut loans, mut call) =
            (Loans::default(), Call::new(Form::new("barrier", Operation::Barrier)));
        let participant = Participant { rank: comm.rank(), ranks: 2, device: comm.device() };
        loans.out_of_place(&mut call, participant, &input, &mut output);
        // SAFETY: the loans made the call for this rank, and are dropped after it.
        let stats = unsafe { comm.backend().run(&call) }?;
        drop(loans);
        comm.all_reduce(&mut output, ReduceOp::Sum)?;
        Ok((stats.transferred_bytes, output))
    });
    assert_eq!(world.unwrap(), [(0, [14]); 2]);
}

/// Blocking messages meet in channels, and move to the mailbox when their other half is there, is
/// late, or differs. Tags 0 and 7 share a channel, and long messages do not fit in its slots.
#[test]
fn messages_keep_their_order_however_each_side_makes_them() {
    let world = World::cpu(2).run(|comm| {
        let mut random = fastrand::Rng::with_seed(comm.rank() as u64);
        for round in 0..3000u32 {
            let tags = [[0, 1], [0, 7], [1, 1]][round as usize % 3];
            let len = [1, 1, 1025, 5001][round as usize % 4];
            let values = [round, !round].map(|it| Vec::from_iter((0..len).map(|at| at ^ it)));
            let mut got = [(); 2].map(|()| vec![0; len as usize]);
            let [first, second] = &mut got;
            if random.u32(..500) == 0 {
                std::thread::sleep(std::time::Duration::from_millis(2));
            }
            match (comm.rank(), random.u8(..4)) {
                (0, 0) => {
                    let early = comm.nonblocking().send(values[0].clone(), 1, tags[0]);
                    comm.send(&values[1], 1, tags[1]).and(early.finish())?;
                }
                (0, 1) => {
                    _ = (comm.send(&values[0], 1, tags[0])?, comm.send(&values[1], 1, tags[1])?)
                }
                (0, _) => {
                    _ = comm
                        .batch()
                        .send(&values[0], 1, tags[0])
                        .send(&values[1], 1, tags[1])
                        .run()?
                }
                (_, 0) => {
                    let early = comm.nonblocking().recv(first.clone(), 0, tags[0]);
                    *first = comm.recv(second, 0, tags[1]).and(early.finish())?;
                }
                (_, 1) => _ = (comm.recv_up_to(first, None, None)?, comm.recv(second, 0, tags[1])?),
                (_, 2) => _ = (comm.recv(first, 0, tags[0])?, comm.recv(second, 0, tags[1])?),
                _ => _ = comm.batch().recv(first, 0, tags[0]).recv(second, 0, tags[1]).run()?,
            }
            assert!(comm.rank() == 0 || got == values, "round {round}");
        }
        Ok(())
    });
    world.unwrap();
}

/// The threads of a rank sleep on one signal, each for its own tag. Tags 0 and 61 share a flag.
#[test]
fn each_thread_of_a_rank_is_woken_by_its_own_message() {
    let tags = [0, 1, 61, u32::MAX];
    let world = World::cpu(2).run(|comm| {
        let mut threads = Vec::new();
        for tag in tags {
            let link = comm.split(0, 0)?;
            if comm.rank() == 0 {
                threads.push(link.spawn(move |link| {
                    let mut value = 0u32;
                    link.recv(&mut value, 1, tag)?;
                    link.send(&!value, 1, tag).map(drop)
                }));
            } else {
                threads.push(link.spawn(move |link| {
                    std::thread::sleep(std::time::Duration::from_millis(u64::from(5 + tag % 7)));
                    let mut answer = 0;
                    link.send(&tag, 0, tag).and_then(|_| link.recv(&mut answer, 0, tag))?;
                    assert_eq!(answer, !tag);
                    Ok(())
                }));
            }
        }
        threads.into_iter().try_for_each(|thread| thread.join())
    });
    world.unwrap();
}

/// A member that is about to leave must not have a part of its buffers still in another's hands, and one that
/// has left must not be written to. Each overwrites its buffers as soon as it can, while an abort strikes.
#[test]
fn lent_buffers_are_finished_or_untouched_when_a_call_returns() {
    const LEN: usize = 3001;
    for (ranks, attempt) in [2, 3, 6].into_iter().flat_map(|n| (0..30).map(move |it| (n, it))) {
        let results = World::cpu(ranks).run_each(|comm| -> ruccl_inprocess::Result<()> {
            let (left, right) = ((comm.rank() + ranks - 1) % ranks, (comm.rank() + 1) % ranks);
            if comm.rank() == 0 {
                let fork = comm.fork();
                std::thread::spawn(move || {
                    std::thread::sleep(std::time::Duration::from_micros(100 * attempt));
                    fork.abort("enough");
                });
            }
            let (mut input, mut output) = (vec![0; LEN], vec![0; LEN]);
            for round in 1.. {
                input.fill(round);
                output.fill(0);
                let (result, due) = match round % 2 {
                    0 => (comm.all_reduce_into(&input, &mut output, ReduceOp::Sum), round * ranks),
                    _ => (comm.send_recv(&input, &mut output, right, left, 0), round),
                };
                input.fill(usize::MAX / 8);
                // One half of an exchange may succeed although the other fails.
                let may_be_filled = result.is_ok() || round % 2 == 1;
                let is_all = |value| output.iter().all(|&it| it == value);
                assert!(may_be_filled && is_all(due) || result.is_err() && is_all(0), "{round}");
                result?;
            }
            Ok(())
        });
        for result in results.unwrap() {
            assert_eq!(result.unwrap_err().kind(), ErrorKind::Aborted);
        }
    }
}

/// A long queue is searched by an index, for each kind of wildcard.
#[test]
fn each_half_takes_the_oldest_that_fits_in_a_long_queue() {
    let tag_of = |index: usize| (index % 5) as u32;
    let world = World::cpu(1).run(|comm| {
        let calls = comm.nonblocking();
        let pattern = |index: usize| {
            (
                index.is_multiple_of(2).then_some(0),
                Some(tag_of(index * 3)).filter(|_| index % 7 < 5),
            )
        };
        for sends_first in [true, false] {
            let send = || Vec::from_iter((0..200).map(|it| calls.send([it as u32], 0, tag_of(it))));
            let recv = || {
                Vec::from_iter(
                    (0..100).map(pattern).map(|(peer, tag)| calls.recv_up_to([0u32], peer, tag)),
                )
            };
            let (sends, recvs) = if sends_first {
                (send(), recv())
            } else {
                let recvs = recv();
                (send(), recvs)
            };
            let mut left = Vec::from_iter(0..200);
            for (index, request) in recvs.into_iter().enumerate() {
                let fits = |&it: &usize| pattern(index).1.is_none_or(|tag| tag == tag_of(it));
                let oldest = left.remove(left.iter().position(fits).unwrap());
                assert_eq!(request.finish()?.0, [oldest as u32], "receive {index}");
            }
            assert_eq!(Vec::from_iter((0..200).filter(|&it| sends[it].cancel())), left);
        }
        Ok(())
    });
    world.unwrap();
}
