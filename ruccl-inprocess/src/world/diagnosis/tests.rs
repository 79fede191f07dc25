use ruccl_core::backend::{Brief, Call, Form, Operation};
use ruccl_core::{Error, ErrorKind};

use super::Status::{Blocked, Gone, Running};
use super::*;

fn open(kind: Kind, present: &[usize], absent: &[usize]) -> OpenCall {
    let part = Brief::from(&Call::new(Form::new("call", Operation::Barrier)));
    OpenCall {
        group: GroupRef { id: 0, members: (0..4).collect() },
        kind,
        present: present.iter().map(|&rank| (rank, part.clone())).collect(),
        absent: absent.to_vec(),
        waiters: present.to_vec(),
        droppers: Vec::new(),
        alternatives: Vec::new(),
        has_stragglers: false,
    }
}

fn barrier(present: &[usize], absent: &[usize]) -> OpenCall {
    open(Kind::Collective { number: 1 }, present, absent)
}

fn recv(rank: usize, from: &[usize]) -> OpenCall {
    let envelope = Envelope { is_send: false, from_any: from.len() > 1, tag: Some(0) };
    open(Kind::Message(envelope), &[rank], from)
}

/// Each call that fails, with the kind and ranks of its error.
fn failures(ranks: &[Status], calls: &[OpenCall]) -> Vec<(usize, ErrorKind, Vec<usize>)> {
    let snapshot = Snapshot { ranks: ranks.to_vec(), calls: calls.to_vec(), ..Snapshot::default() };
    let Verdict::Fail(failures) = diagnose(&snapshot) else { return Vec::new() };
    failures.into_iter().map(|(call, error)| (call, error.kind(), error.ranks().to_vec())).collect()
}

#[test]
fn nothing_fails_that_a_running_rank_or_a_straggler_can_reach() {
    assert_eq!(failures(&[Blocked, Blocked, Running], &[recv(0, &[1]), recv(1, &[2])]), []);
    let straggling = OpenCall { has_stragglers: true, ..barrier(&[0], &[1]) };
    assert_eq!(failures(&[Blocked, Blocked, Running], &[straggling, recv(1, &[0])]), []);
}

#[test]
fn a_deadlock_blames_its_knot_and_not_those_beside_or_behind_it() {
    let calls = [recv(0, &[3]), barrier(&[1, 2], &[3]), recv(3, &[2])];
    let blame = |call| (call, ErrorKind::Deadlock, vec![2, 3]);
    assert_eq!(failures(&[const { Blocked }; 4], &calls), [blame(1), blame(2)]);
}

#[test]
fn a_crash_is_told_at_once_but_a_return_only_when_the_rest_have_arrived() {
    let lost = vec![(0, ErrorKind::RankLost, vec![1])];
    let (early, late) = ([barrier(&[0], &[1, 2])], [barrier(&[0, 2], &[1])]);
    assert_eq!(failures(&[Blocked, Gone(Fate::crashed(1, "panicked")), Running], &early), lost);
    assert_eq!(failures(&[Blocked, Gone(Fate::Returned), Running], &early), []);
    assert_eq!(failures(&[Blocked, Gone(Fate::Returned), Blocked], &late), lost);
    let leaving = Snapshot {
        ranks: vec![Blocked, Gone(Fate::Leaving), Blocked],
        calls: late.into(),
        ..Snapshot::default()
    };
    assert_eq!(diagnose(&leaving), Verdict::TooEarly(vec![0]));
}

#[test]
fn a_receive_from_any_outlives_a_crash_until_nobody_else_can_send() {
    let (crashed, any) = (|| Gone(Fate::crashed(1, "panicked")), || recv(0, &[0, 1, 2]));
    assert_eq!(failures(&[Blocked, crashed(), Running], &[any()]), []);
    let starved = failures(&[Blocked, crashed(), Blocked], &[any(), recv(2, &[0])]);
    assert_eq!(starved, [(0, ErrorKind::RankLost, vec![1])]);
}

#[test]
fn a_shrink_passes_its_cause_to_the_ranks_that_it_waits_for() {
    let cause = Error::new(ErrorKind::Aborted, "enough").with_ranks([3]);
    let calls = [open(Kind::Shrink { cause }, &[0], &[1]), recv(1, &[0])];
    assert_eq!(failures(&[Blocked, Blocked], &calls), [(1, ErrorKind::Aborted, vec![3])]);
}

#[test]
fn a_wait_for_any_is_lost_only_with_its_last_alternative() {
    let or = |other, call| OpenCall { alternatives: vec![other], ..call };
    let calls = [or(1, recv(0, &[1])), or(0, recv(0, &[2]))];
    assert_eq!(failures(&[Blocked, Gone(Fate::Returned), Running], &calls), []);
    let lost = |call| (call, ErrorKind::RankLost, vec![1, 2]);
    let ranks = [Blocked, Gone(Fate::Returned), Gone(Fate::Returned)];
    assert_eq!(failures(&ranks, &calls), [lost(0), lost(1)]);
}

#[test]
fn a_rank_that_waits_in_a_destructor_is_freed_first() {
    let calls = vec![OpenCall { droppers: vec![0], ..recv(0, &[1]) }, barrier(&[1], &[0])];
    let verdict = diagnose(&Snapshot { ranks: vec![Blocked; 2], calls, ..Snapshot::default() });
    assert!(
        matches!(verdict, Verdict::Free { ranks, calls, .. } if ranks == [0] && calls == [0, 1])
    );
}

#[test]
fn a_join_is_spared_while_the_wait_of_its_thread_fails() {
    let calls = [open(Kind::Join, &[0], &[0]), recv(0, &[1]), recv(1, &[0])];
    let blame = |call| (call, ErrorKind::Deadlock, vec![0, 1]);
    assert_eq!(failures(&[Blocked, Blocked], &calls), [blame(1), blame(2)]);
}

#[test]
fn a_time_out_blames_the_end_of_the_chain() {
    let (ranks, calls) = (vec![Blocked, Blocked, Running], vec![recv(0, &[1]), recv(1, &[2])]);
    let error = time_out(&Snapshot { ranks, calls, ..Snapshot::default() }, 0, Default::default());
    assert_eq!(error.ranks(), [2]);
    assert!(error.to_string().contains("rank 1: waiting for rank 2"), "{error}");
}
