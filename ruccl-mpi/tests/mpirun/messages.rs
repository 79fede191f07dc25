//! Sends and receives.

use ruccl_core::backend::Description;
use ruccl_mpi::{Communicator, ErrorKind};

use crate::launch::{BOTH, in_job, in_jobs, run};

#[test]
fn a_ring_passes_short_and_long_messages_with_any_tag() {
    in_jobs(&[1, 3], BOTH, || {
        run(|comm| {
            let (rank, ranks) = (comm.rank(), comm.world_size());
            let (to, from) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
            let values =
                |rank: usize, len: usize| (rank..rank + len).map(|i| i as u32).collect::<Vec<_>>();
            for (len, tag) in [(0, 0), (3, 1 << 31), (300_001, u32::MAX)] {
                let mut received = vec![0u32; len];
                let stats = comm.send_recv(&values(rank, len), &mut received, to, from, tag)?;
                assert!(received == values(from, len));
                assert_eq!(stats.transferred_bytes, if ranks == 1 { 0 } else { 8 * len });
            }
            Ok(())
        });
    });
}

#[test]
fn messages_match_by_group_and_tag_and_then_in_order() {
    in_job(2, || {
        run(|comm| {
            let reversed = comm.split(0, 1 - comm.rank())?;
            if comm.rank() == 0 {
                let other = reversed.nonblocking().send([9u8], 0, 1);
                comm.batch().send(&[1u8], 1, 1).send(&[2u8], 1, 1).send(&[3u8, 4], 1, 2).run()?;
                other.wait()?;
            } else {
                assert_eq!(comm.recv_any_vec::<u8>(2)?, (0, vec![3, 4]));
                let [first, second] = [(); 2].map(|()| comm.nonblocking().recv([0u8], 0, 1));
                assert_eq!((second.wait()?.0, first.wait()?.0), ([2], [1]));
                assert_eq!(reversed.recv_any_vec::<u8>(1)?, (1, vec![9]));
            }
            Ok(())
        });
    });
}

#[test]
fn even_the_shortest_send_waits_for_its_receive() {
    in_job(2, || {
        run(|comm| {
            let send = (comm.rank() == 0).then(|| comm.nonblocking().send([7u8], 1, 0));
            comm.barrier()?;
            assert!(send.as_ref().is_none_or(|send| !send.test()));
            comm.barrier()?;
            match send {
                Some(send) => assert_eq!(send.wait()?.1.transferred_bytes, 1),
                None => assert_eq!(comm.recv_vec::<u8>(0, 0)?, [7]),
            }
            Ok(())
        });
    });
}

#[test]
fn a_receive_of_another_type_fails_on_both_ranks_and_changes_nothing() {
    in_job(2, || {
        run(|comm| {
            let mut flags = [false; 4];
            let result = if comm.rank() == 0 {
                comm.send(&[9u8; 4], 1, 0)
            } else {
                comm.recv(&mut flags, 0, 0)
            };
            let error = result.unwrap_err();
            assert_eq!(
                (error.kind(), error.ranks(), flags),
                (ErrorKind::Mismatch, &[0, 1][..], [false; 4])
            );
            let report = error.to_string();
            assert!(
                report.contains("send(4 x u8, to 1, tag 0) at") && report.contains("recv(4 x bool")
            );
            assert_eq!(comm.send(&[1u8], 2, 0).unwrap_err().kind(), ErrorKind::OutOfBounds);
            comm.barrier().map(drop)
        });
    });
}

#[test]
fn a_claim_gives_the_header_of_a_short_or_long_send() {
    in_job(2, || {
        run(|comm| {
            for len in [0, 3, 300_001] {
                let (description, sent) = (Description::new("").with("len", len), vec![7u32; len]);
                if comm.rank() == 0 {
                    let header = description.with_header(vec![len as u64, 9]);
                    comm.with_description(header).send(&sent, 1, u32::MAX)?;
                    continue;
                }
                let (offer, mut received) = (comm.claim(0, u32::MAX)?, vec![0; len]);
                assert_eq!(offer.header.as_deref(), Some(&vec![len as u64, 9]));
                comm.with_description(description.with_claim(offer.claim)).recv(
                    &mut received,
                    0,
                    u32::MAX,
                )?;
                assert!(received == sent);
            }
            Ok(())
        });
    });
}
