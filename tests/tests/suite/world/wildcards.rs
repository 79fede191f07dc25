//! Any sender, any tag, shorter messages, probes, waiting for any, and cancelling.

use insta::assert_snapshot;
use ruccl_inprocess::{Communicator, Error, ErrorKind, Request, World};

use super::{always_passes, certain_error, report, shared_error};

#[test]
fn one_senders_messages_never_overtake_each_other() {
    always_passes(World::cpu(3), |comm| {
        if comm.rank() > 0 {
            let sends =
                [9, 3, 5].map(|tag| comm.nonblocking().send(vec![tag as u8; tag as usize], 0, tag));
            return sends.into_iter().try_for_each(|send| send.finish().map(drop));
        }
        let mut tags = [vec![], vec![], vec![]];
        for round in 0..6 {
            let (values, status) = match round % 2 {
                0 => comm.nonblocking().recv_up_to([0u8; 10], None, None).finish()?,
                _ => {
                    let (offer, mut values) = (comm.probe(None, None)?, [0u8; 10]);
                    assert_eq!(comm.recv_up_to(&mut values, Some(offer.sender), None)?, offer);
                    (values, offer)
                }
            };
            assert_eq!(status.len, status.tag as usize);
            assert!(
                values[..status.len].iter().all(|&it| it == status.tag as u8)
                    && values[status.len] == 0
            );
            tags[status.sender].push(status.tag);
        }
        assert_eq!(tags[1..], [[9, 3, 5]; 2]);
        Ok(())
    });
}

#[test]
fn a_message_may_be_shorter_but_not_longer_or_of_another_type() {
    let error = shared_error(2, |comm| match comm.rank() {
        0 => comm.send(&[1u8; 5], 1, 7).map(drop),
        _ => comm.recv_up_to(&mut [0u8; 4], None, None).map(drop),
    });
    assert_snapshot!(report(&error), @"
    Mismatch [0, 1]
    a send and its receive disagree on the length
      rank 0: send(5 x u8, to 1, tag 7) at SITE
      rank 1: recv_up_to(4 x u8, from any, any tag) at SITE
    ");
    let error = shared_error(2, |comm| match comm.rank() {
        0 => comm.send(&[1u8], 1, 7).map(drop),
        _ => comm.recv_up_to(&mut [0i8; 4], Some(0), Some(7)).map(drop),
    });
    assert!(error.to_string().contains("on the element type"), "{error}");
}

#[test]
fn a_sparse_exchange_ends_although_nobody_knows_who_will_write() {
    always_passes(World::cpu(4).with_strict_checks(), |comm| {
        let peers: &[usize] = [&[1, 2][..], &[], &[1], &[3]][comm.rank()];
        let sends = Vec::from_iter(
            peers.iter().map(|&to| comm.nonblocking().send([comm.rank() as u8], to, 0)),
        );
        let (mut heard, mut barrier) = (Vec::new(), None::<Request<()>>);
        while !barrier.as_ref().is_some_and(Request::test) {
            if let Some(status) = comm.try_probe(None, Some(0))? {
                heard.extend(comm.recv_vec::<u8>(status.sender, 0)?);
            }
            if barrier.is_none() && sends.iter().all(Request::test) {
                barrier = Some(comm.nonblocking().barrier());
            }
        }
        heard.sort_unstable();
        assert_eq!(heard, [&[][..], &[0, 2], &[0], &[3]][comm.rank()]);
        Ok(())
    });
}

#[test]
fn a_loop_of_probes_hears_of_a_crashed_sender() {
    let results = World::cpu(2).run_each(|comm| {
        while comm.rank() == 0 && comm.try_probe(Some(1), None)?.is_none() {}
        Err::<(), _>(Error::other("no disk"))
    });
    assert_eq!(results.unwrap()[0].as_ref().unwrap_err().kind(), ErrorKind::RankLost);
}

#[test]
fn a_receive_for_a_stop_message_is_given_up_at_shutdown() {
    always_passes(World::cpu(2).with_strict_checks(), |comm| {
        let stop = comm.nonblocking().recv([7u8], 1 - comm.rank(), 99);
        comm.barrier()?;
        // The peer may have returned by now.
        stop.test();
        assert!(stop.cancel() && stop.cancel() && stop.test());
        if comm.rank() == 0 {
            let failed = stop.wait().unwrap_err();
            assert_eq!((failed.error.kind(), failed.buffers), (ErrorKind::Cancelled, [7]));
        }
        Ok(())
    });
}

#[test]
fn only_an_unmatched_message_can_be_cancelled_and_no_peer_then_sees_it() {
    always_passes(World::cpu(2), |comm| {
        let (calls, peer) = (comm.nonblocking(), 1 - comm.rank());
        let [withdrawn, kept] = [1u8, 2].map(|value| calls.send([value], peer, 0));
        assert!(withdrawn.cancel());
        let barrier = calls.barrier();
        assert!(!barrier.cancel());
        barrier.finish()?;
        assert_eq!(comm.recv_vec::<u8>(peer, 0)?, [2]);
        comm.barrier()?;
        assert!(!kept.cancel());
        kept.finish().map(drop)
    });
}

#[test]
fn wait_any_returns_whichever_ends_although_another_never_can() {
    always_passes(World::cpu(3), |comm| {
        match comm.rank() {
            0 => {
                let requests =
                    [1, 2].map(|peer| comm.nonblocking().recv(vec![0u8; 1 << 17], peer, 0));
                assert_eq!(Request::wait_any(&requests)?, 1);
                let [unsent, sent] = requests;
                assert!(sent.test() && unsent.cancel() && sent.finish()? == vec![2; 1 << 17]);
            }
            2 => drop(comm.send(&vec![2u8; 1 << 17], 0, 0)?),
            _ => {}
        }
        Ok(())
    });
    assert_eq!(Request::<()>::wait_any(&[]).unwrap_err().kind(), ErrorKind::InvalidArgument);
}

#[test]
fn wait_any_is_a_deadlock_when_none_can_end() {
    let error = certain_error(World::cpu(2), |comm| {
        let mut requests =
            Vec::from([0, 1].map(|tag| comm.nonblocking().recv([0u8], 1 - comm.rank(), tag)));
        let index = Request::wait_any(&requests)?;
        requests.remove(index).finish()
    });
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Deadlock, &[0, 1][..]));
    assert_eq!(report(&error).matches("waiting for").count(), 4, "{error}");
}

#[test]
fn wait_any_takes_requests_of_different_worlds() {
    let [[first], [second]] =
        [(); 2].map(|()| <[_; 1]>::try_from(World::cpu(1).handles().unwrap()).unwrap());
    let requests = [&first, &second].map(|comm| comm.nonblocking().recv([0u8], 0, 0));
    second.send(&[1u8], 0, 0).unwrap();
    assert_eq!(Request::wait_any(&requests), Ok(1));
    assert!(requests[0].cancel());
}
