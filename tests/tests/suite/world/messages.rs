//! Sends, receives and batches, and the forms for receivers who do not know the size.

use insta::assert_snapshot;
use ruccl_inprocess::{Communicator, ErrorKind, World};

use super::{dawdle, report, shared_error};

#[test]
fn messages_are_matched_in_order_for_each_peer_and_tag() {
    let received = World::cpu(3).run(|comm| {
        let mut received = Vec::new();
        if comm.rank() == 0 {
            for (peer, tag) in [(2, 1), (1, 1), (1, 0), (2, 0), (1, 1), (1, 0), (2, 0), (2, 1)] {
                received.extend(comm.recv_vec::<u32>(peer, tag)?);
            }
        } else {
            let values = [0, 1, 2, 3].map(|index| [comm.rank() as u32 * 10 + index]);
            values.iter().fold(comm.batch(), |batch, one| batch.send(one, 0, one[0] % 2)).run()?;
        }
        Ok(received)
    });
    assert_eq!(received.unwrap()[0], [21, 11, 10, 20, 13, 12, 22, 23]);
}

#[test]
fn a_message_of_any_length_arrives_whole_and_is_counted() {
    for len in [0, 1, 4097, 1 << 20] {
        let sent: Vec<u32> = (0..len).collect();
        let world = World::cpu(2).with_ranks_per_node(1);
        let stats = world.run(|comm| {
            if comm.rank() == 0 {
                return comm.send(&comm.upload(&sent)?, 1, u32::MAX);
            }
            let mut received = comm.allocate::<u32>(sent.len())?;
            let stats = comm.recv(&mut received, 0, u32::MAX)?;
            assert!(received.download()? == sent);
            Ok(stats)
        });
        for stats in stats.unwrap() {
            assert_eq!([stats.transferred_bytes, stats.inter_node_bytes], [4 * sent.len(); 2]);
        }
    }
}

#[test]
fn a_receive_from_any_rank_names_the_sender() {
    let results = World::cpu(4).run(|comm| {
        let mut heard = Vec::new();
        if comm.rank() > 0 {
            comm.send(&[comm.rank() as u8], 0, 0)?;
            comm.send(&vec![9u8; comm.rank()], 0, 1)?;
            return Ok(heard);
        }
        for _ in 1..4 {
            let mut value = [0u8];
            let (sender, _) = comm.recv_any(&mut value, 0)?;
            assert_eq!(comm.recv_any_vec(1)?, (sender, vec![9u8; sender]));
            heard.push((sender, value[0]));
        }
        heard.sort_unstable();
        Ok(heard)
    });
    assert_eq!(results.unwrap()[0], [(1, 1), (2, 2), (3, 3)]);
}

#[test]
fn send_recv_passes_data_round_a_ring_of_any_size() {
    for (ranks, len) in [(1, 3), (2, 1), (2, 1 << 20), (5, 100)] {
        let world = World::cpu(ranks).run(|comm| {
            let (next, previous) = ((comm.rank() + 1) % ranks, (comm.rank() + ranks - 1) % ranks);
            let mut received = vec![u8::MAX; len];
            comm.send_recv(&vec![comm.rank() as u8; len], &mut received, next, previous, 0)?;
            Ok(received == vec![previous as u8; len])
        });
        assert_eq!(world.unwrap(), vec![true; ranks]);
    }
}

#[test]
fn a_batch_gives_one_result_in_every_order() {
    let orders: Vec<[usize; 4]> = (0..256)
        .map(|digits| [0, 2, 4, 6].map(|shift| digits >> shift & 3))
        .filter(|order| (0..4).all(|step| order.contains(&step)))
        .collect();
    assert_eq!(orders.len(), 24);
    for ranks in [2, 3] {
        // A tiny window makes the two elements of a message work that either rank may do.
        let world = World::cpu(ranks).with_window_bytes(1);
        let result = world.run(|comm| {
            let (rank, own) = (comm.rank(), [comm.rank() as u8; 2]);
            let neighbours = [(rank + 1) % ranks, (rank + ranks - 1) % ranks];
            for round in 0..24 * 24 {
                let mut received = [[9; 2]; 2];
                let mut outputs = received.each_mut().map(Some);
                let mut batch = comm.batch();
                for step in orders[[round % 24, round / 24, round * 7 % 24][rank]] {
                    let side = step % 2;
                    batch = match outputs[side].take_if(|_| step < 2) {
                        Some(output) => batch.recv(output, neighbours[side], side as u32),
                        None => batch.send(&own, neighbours[1 - side], side as u32),
                    };
                }
                assert_eq!(batch.run()?.transferred_bytes, 8);
                assert_eq!(received, neighbours.map(|peer| [peer as u8; 2]));
            }
            Ok(())
        });
        result.unwrap();
    }
}

#[test]
fn a_batch_wakes_the_receiver_of_a_message_that_it_has_yet_to_wait_for() {
    let replies = World::cpu(2).with_window_bytes(1).run(|comm| {
        let mut values = [0u8; 2];
        if comm.rank() == 0 {
            comm.barrier()?;
            dawdle();
            comm.batch().recv(&mut values, 1, 1).send(&[3u8, 4], 1, 0).run()?;
        } else {
            dawdle();
            comm.barrier()?;
            comm.recv(&mut values, 0, 0)?;
            comm.send(&values, 0, 1)?;
        }
        Ok(values)
    });
    assert_eq!(replies.unwrap(), [[3, 4]; 2]);
}

#[test]
fn one_bad_message_of_a_batch_spares_the_others() {
    let results = World::cpu(2).run(|comm| {
        let (mut short, mut fitting) = ([0u8], [0u8; 2]);
        let batch = match comm.rank() {
            0 => comm.batch().send(&[1u8, 2], 1, 0).send(&[3u8, 4], 1, 1),
            _ => comm.batch().recv(&mut short, 0, 0).recv(&mut fitting, 0, 1),
        };
        Ok((batch.run().unwrap_err().kind(), short, fitting))
    });
    assert_eq!(results.unwrap()[1], (ErrorKind::Mismatch, [0], [3, 4]));
}

#[test]
fn a_peer_outside_the_group_is_refused_at_once() {
    let error = shared_error(1, |comm| {
        let result = comm.send(&[0u8; 3], 4, 0);
        assert_eq!(comm.recv_vec::<u8>(usize::MAX, 0).unwrap_err().kind(), ErrorKind::OutOfBounds);
        comm.barrier().unwrap();
        result
    });
    assert_snapshot!(report(&error), @"
    OutOfBounds [0]
    rank 0, send(u8, to 4, tag 0) at SITE: peer 4 is not one of the 1 ranks
    ");
}

#[test]
fn vec_forms_carry_their_own_lengths() {
    let results = World::cpu(3).run(|comm| {
        let own = vec![comm.rank() as i64; comm.rank() * 2];
        Ok((comm.broadcast_vec(&own, 2)?, comm.broadcast_vec(&own, 0)?, comm.all_gather_vec(&own)?))
    });
    let expected = (vec![2; 4], vec![], vec![vec![], vec![1; 2], vec![2; 4]]);
    assert_eq!(results.unwrap(), vec![expected; 3]);
}

#[test]
fn exchanged_counts_route_tokens_to_their_experts() {
    let routed = World::cpu(3).run(|comm| {
        let send_counts = [[0, 2, 1], [0, 0, 0], [0, 1, 3]][comm.rank()];
        let tokens: Vec<u8> = (comm.rank() as u8 * 10..).take(send_counts.iter().sum()).collect();
        let recv_counts = comm.exchange_counts(&send_counts)?;
        let mut routed = vec![0; recv_counts.iter().sum()];
        comm.all_to_all_v(&tokens, &mut routed, &send_counts, &recv_counts)?;
        Ok(routed)
    });
    assert_eq!(routed.unwrap(), [vec![], vec![0, 1, 20], vec![2, 21, 22, 23]]);
}

#[test]
fn too_few_counts_to_exchange_are_refused() {
    let error = shared_error(2, |comm| comm.exchange_counts(&[1, 2][comm.rank()..]));
    assert_snapshot!(report(&error), @"
    InvalidLength [1]
    rank 1, exchange_counts() at SITE: there are 1 counts for 2 ranks
    ");
}
