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
        has_stragglers: false,
    }
}

fn barrier(present: &[usize], absent: &[usize]) -> OpenCall {
    open(Kind::Collective { number: 1 }, present, absent)
}

fn recv(rank: usize, from: &[usize]) -> OpenCall {
    let envelope = Envelope { is_send: false, from_any: from.len() > 1, tag: 0 };
    open(Kind::Message(envelope), &[rank], from)
}

/// Each call that fails, with the kind and ranks of its error.
fn failures(ranks: &[Status], calls: &[OpenCall]) -> Vec<(usize, ErrorKind, Vec<usize>)> {
    let snapshot = Snapshot { ranks: ranks.to_vec(), calls: calls.to_vec() };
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
    let leaving =
        Snapshot { ranks: vec![Blocked, Gone(Fate::Leaving), Blocked], calls: late.into() };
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
