//! Small random programs whose results depend on timing.
//!
//! A *firm* message is always delivered: a half that is withdrawn is posted again. Both halves of a *loose*
//! one are withdrawn at the end, if they can be. Wildcards can mix the two up, so some programs deadlock.

use fastrand::Rng;

/// The sends and the receives that a rank has started are kept apart.
#[derive(Clone, Copy, Debug)]
pub(super) enum Side {
    Sends,
    Recvs,
}

/// A message as one of its two ranks names it. Only a receive may leave the peer or the tag open.
#[derive(Clone, Copy, Debug)]
pub(super) struct Half {
    pub side: Side,
    pub peer: Option<usize>,
    pub tag: Option<u32>,
    pub is_firm: bool,
}

/// Something to do with the requests of one side. Most act on the oldest.
#[derive(Clone, Copy, Debug)]
pub(super) enum Action {
    /// Tests it from one line, up to this many times.
    Test(usize),
    /// Tests the firm ones in turn until all have ended.
    TestInTurn,
    /// These two act on the oldest firm one.
    TestUntilDone,
    Await,
    WaitAny,
    Cancel,
    /// Drops its future, after polling that this many times.
    Drop(usize),
}

#[derive(Clone, Debug)]
pub(super) enum Step {
    Blocking(Half),
    Start(Half),
    Batch([Half; 2]),
    /// Receives through a probe that claims the message.
    RecvVec(Half),
    /// These two receive the message that a probe finds.
    Probe(Half),
    TryProbeUntilFound(Half),
    /// Probes from one line, up to this many times.
    TryProbe(Half, usize),
    Act(Side, Action),
    Barrier,
    /// Starts a barrier, and leaves it to the background thread.
    DropBarrier,
    Spawn(Box<Step>),
    /// Makes the step only if the last thing that the rank saw was odd.
    IfOdd(Box<Step>),
}

#[derive(Debug)]
pub(super) struct Program {
    /// Each rank's steps.
    pub steps: Vec<Vec<Step>>,
    /// Otherwise each rank returns as soon as it can.
    pub ends_with_a_barrier: bool,
}

impl Program {
    pub(super) fn random(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let steps = vec![Vec::new(); rng.usize(2..=4)];
        let mut program = Self { steps, ends_with_a_barrier: rng.bool() };
        for _ in 0..rng.usize(2..=4) {
            let ranks = program.steps.len();
            // Low ranks receive more, so that messages compete.
            let to = rng.usize(..ranks).min(rng.usize(..ranks));
            let from = (to + rng.usize(1..ranks)) % ranks;
            match rng.u8(..8) {
                0 => program.add_exchange(rng, from, to),
                1..=3 => program.add_message(rng, from, to, false),
                _ => program.add_message(rng, from, to, true),
            }
            if rng.u8(..6) == 0 {
                let barrier = pick(rng, [Step::Barrier, Step::DropBarrier]);
                program.steps.iter_mut().for_each(|steps| steps.push(barrier.clone()));
            }
        }
        program
    }

    fn add_message(&mut self, rng: &mut Rng, from: usize, to: usize, is_firm: bool) {
        let [send, mut recv] = halves(from, to, is_firm);
        recv.peer.take_if(|_| rng.bool());
        recv.tag.take_if(|_| rng.u8(..5) == 0);
        self.steps[from].push(post(rng, send));
        if rng.u8(..4) == 0 {
            self.steps[to].push(Step::TryProbe(recv, rng.usize(1..=2)));
        }
        // A loose send may have no receive at all.
        if is_firm || rng.u8(..4) > 0 {
            self.steps[to].push(post(rng, recv));
        }
        self.add_action(rng, from, Side::Sends);
        self.add_action(rng, to, Side::Recvs);
    }

    /// A message each way, which `batcher` runs as one batch.
    fn add_exchange(&mut self, rng: &mut Rng, batcher: usize, peer: usize) {
        let ([send, peer_recv], [peer_send, recv]) =
            (halves(batcher, peer, true), halves(peer, batcher, true));
        let (batch, [started, blocking]) = match rng.bool() {
            true => ([send, recv], [peer_recv, peer_send]),
            false => ([recv, send], [peer_send, peer_recv]),
        };
        self.steps[batcher].push(Step::Batch(batch));
        self.steps[peer].extend([Step::Start(started), post(rng, blocking)]);
        self.add_action(rng, peer, started.side);
    }

    fn add_action(&mut self, rng: &mut Rng, rank: usize, side: Side) {
        use Action::*;
        let (tries, polls) = (rng.usize(2..=5), rng.usize(..2));
        let actions = [
            Test(1),
            Test(tries),
            TestInTurn,
            TestUntilDone,
            Await,
            WaitAny,
            Cancel,
            Cancel,
            Drop(polls),
            Drop(0),
        ];
        let step = Step::Act(side, pick(rng, actions));
        let step = if rng.u8(..6) == 0 { Step::IfOdd(Box::new(step)) } else { step };
        self.steps[rank].extend((rng.u8(..3) > 0).then_some(step));
    }
}

fn halves(from: usize, to: usize, is_firm: bool) -> [Half; 2] {
    let half = |side, peer| Half { side, peer: Some(peer), tag: Some(is_firm.into()), is_firm };
    [half(Side::Sends, to), half(Side::Recvs, from)]
}

/// One of the steps that post `half`.
fn post(rng: &mut Rng, half: Half) -> Step {
    if !half.is_firm || rng.bool() {
        return Step::Start(half);
    }
    let step = match half.side {
        Side::Sends => Step::Blocking(half),
        Side::Recvs => {
            let steps = [Step::Blocking, Step::RecvVec, Step::Probe, Step::TryProbeUntilFound];
            pick(rng, steps)(half)
        }
    };
    if rng.u8(..4) == 0 { Step::Spawn(Box::new(step)) } else { step }
}

fn pick<T, const N: usize>(rng: &mut Rng, items: [T; N]) -> T {
    rng.choice(items).unwrap()
}
