//! Random programs. Each is one list of steps, of which every rank makes its own in order, so it
//! cannot deadlock unless that is planted.

use std::time::Duration;

use fastrand::Rng;
use ruccl_inprocess::testing::Fault;
use ruccl_inprocess::{Collective, Strategy};

#[derive(Debug)]
pub(super) struct Program {
    pub(super) ranks: usize,
    pub(super) strategy: Strategy,
    pub(super) ranks_per_node: usize,
    pub(super) window_bytes: Option<usize>,
    /// The members of each group. The first is the world, and splits make the others.
    pub(super) groups: Vec<Vec<usize>>,
    pub(super) steps: Vec<Step>,
    pub(super) faults: Vec<Fault>,
    pub(super) exit: Option<Exit>,
    /// Whether ranks that hear of a failure shrink the world.
    pub(super) recovers: bool,
    /// Whether its world has relaxed checks, so that calls meet from different lines without labels.
    pub(super) is_relaxed: bool,
}

#[derive(Debug)]
pub(super) struct Step {
    pub(super) group: usize,
    pub(super) action: Action,
    pub(super) len: usize,
    /// How each member makes its call.
    pub(super) manners: Vec<Manner>,
    /// A member that gets its arguments wrong.
    pub(super) blunderer: Option<usize>,
    /// Whether its calls have a label, which is then what a blunderer gets wrong.
    pub(super) is_labelled: bool,
}

/// Ranks here are the group's.
#[derive(Debug)]
pub(super) enum Action {
    Barrier,
    Collective(Collective),
    UnevenAllToAll,
    Message {
        from: usize,
        to: usize,
        tag: u32,
    },
    /// Everyone sends to the next member and receives from the last.
    Shift,
    /// Everyone else sends to the root, which receives from any.
    FanIn {
        root: usize,
    },
    /// A message whose two ends run on spawned threads, which are joined some steps later.
    Aside {
        from: usize,
        to: usize,
    },
    /// The new groups. A member of none skips the split.
    Split(Vec<usize>),
    /// The new groups, which only their members make.
    List(Vec<usize>),
    /// A planted deadlock: everyone sends to the next member, and nobody receives.
    Standoff,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Manner {
    Blocking,
    /// Blocking, on device memory. A receive learns its length from the sender instead.
    Resident,
    /// Non-blocking, and waited for so many steps later.
    Deferred(usize),
    Polled,
    /// Blocking, on a spawned thread that is joined at once.
    Spawned,
    /// Non-blocking, and dropped without a look at its result. Under default checks it is dropped as a
    /// future, and a receive is then made again.
    Dropped,
    /// Blocking, after a receive that nobody serves has been posted, which is then cancelled. A receive
    /// probes first and takes a longer buffer, or else waits for either of the two.
    BesideADecoy,
}

/// A rank that leaves before a step.
#[derive(Clone, Copy, Debug)]
pub(super) struct Exit {
    pub(super) rank: usize,
    pub(super) step: usize,
    pub(super) how: Leaving,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Leaving {
    Returns,
    Fails,
    Panics,
    Aborts,
}

fn one_in(rng: &mut Rng, odds: usize) -> bool {
    rng.usize(..odds) == 0
}

fn one_of<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

impl Program {
    pub(super) fn new(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        // Large groups meet in another way than small ones.
        let ranks = if one_in(rng, 16) { rng.usize(17..=20) } else { rng.usize(1..=6) };
        let node_sizes: Vec<usize> = (1..=ranks).filter(|size| ranks % size == 0).collect();
        let mut program = Self {
            ranks,
            strategy: one_of(rng, Strategy::ALL),
            ranks_per_node: one_of(rng, &node_sizes),
            window_bytes: one_in(rng, 4).then_some(64),
            groups: vec![(0..ranks).collect()],
            steps: Vec::new(),
            faults: Vec::new(),
            exit: None,
            recovers: rng.bool(),
            is_relaxed: one_in(rng, 4),
        };
        let steps = rng.usize(1..=16);
        let standoff = one_in(rng, 8).then(|| rng.usize(..steps));
        for index in 0..steps {
            let step = program.step(rng, standoff == Some(index));
            program.steps.push(step);
        }
        program.faults =
            (0..one_of(rng, &[0, 0, 0, 0, 1, 1, 2, 3])).map(|_| program.fault(rng)).collect();
        let ways = [Leaving::Returns, Leaving::Fails, Leaving::Panics, Leaving::Aborts];
        program.exit = one_in(rng, 6).then(|| Exit {
            rank: rng.usize(..ranks),
            step: rng.usize(..steps),
            how: one_of(rng, &ways),
        });
        program
    }

    fn step(&mut self, rng: &mut Rng, is_standoff: bool) -> Step {
        let group = rng.usize(..self.groups.len());
        let size = self.groups[group].len();
        let (root, other) = (rng.usize(..size), rng.usize(..size));
        let action = match rng.usize(..18) {
            _ if is_standoff => Action::Standoff,
            0 => Action::Barrier,
            1 => Action::UnevenAllToAll,
            2 => Action::Shift,
            3 => Action::FanIn { root },
            4 | 5 => Action::Split(self.split(rng, group)),
            16 => Action::List(self.split(rng, group)),
            17 => Action::Aside { from: root, to: other },
            6..10 if root != other => Action::Message { from: root, to: other, tag: rng.u32(..2) },
            _ => Action::Collective(one_of(rng, Collective::ALL).with_root(root)),
        };
        let len = if one_in(rng, 24) { 40_000 / size } else { one_of(rng, &[0, 1, 3, 50, 1100]) };
        let can_blunder =
            size > 1 && matches!(action, Action::Collective(_) | Action::Message { .. });
        let manner = |rng: &mut Rng| {
            let deferred = Manner::Deferred(rng.usize(..4));
            let rare = one_of(rng, &[Manner::Spawned, Manner::Dropped, Manner::BesideADecoy]);
            one_of(rng, &[Manner::Blocking, Manner::Resident, deferred, Manner::Polled, rare, rare])
        };
        let manners = if rng.bool() {
            vec![manner(rng); size]
        } else {
            (0..size).map(|_| manner(rng)).collect()
        };
        Step {
            group,
            action,
            len,
            manners,
            blunderer: (can_blunder && one_in(rng, 12)).then_some(root),
            is_labelled: one_in(rng, 3),
        }
    }

    /// Deals the members of `parent` into new groups, and returns those.
    fn split(&mut self, rng: &mut Rng, parent: usize) -> Vec<usize> {
        let mut members = self.groups[parent].clone();
        rng.shuffle(&mut members);
        members.truncate(members.len() - usize::from(one_in(rng, 4)));
        let first = self.groups.len();
        let size = rng.usize(1..=members.len().max(1));
        self.groups.extend(members.chunks(size).map(<[usize]>::to_vec));
        (first..self.groups.len()).collect()
    }

    fn fault(&self, rng: &mut Rng) -> Fault {
        let (rank, number) = (rng.usize(..self.ranks), rng.usize(1..=self.steps.len() + 2));
        let duration = Duration::from_micros(rng.u64(..2000));
        let faults = [
            Fault::BeforeCall { rank, number },
            Fault::InsideCall { rank, number },
            Fault::Delay { rank, number, duration },
            Fault::Allocation { rank, number: number.div_ceil(2) },
            Fault::Copy { rank, number },
        ];
        one_of(rng, &faults)
    }

    pub(super) fn failures(&self) -> impl Iterator<Item = &Fault> {
        self.faults.iter().filter(|fault| !matches!(fault, Fault::Delay { .. }))
    }

    pub(super) fn standoff(&self) -> Option<&Step> {
        self.steps.iter().find(|step| matches!(step.action, Action::Standoff))
    }

    /// Whether `rank` drops the request of a call that is refused, and so fails without knowing it.
    pub(super) fn ignores_a_mistake(&self, rank: usize) -> bool {
        self.steps.iter().filter(|step| step.blunderer.is_some()).any(|step| {
            self.groups[step.group].iter().position(|&it| it == rank).is_some_and(|member| {
                let takes_part = !matches!(step.action, Action::Message { from, to, .. } if member != from && member != to);
                takes_part && step.manners[member] == Manner::Dropped
            })
        })
    }

    /// How many things are planted that can end a communicator.
    pub(super) fn hazards(&self) -> usize {
        self.failures().count() + self.exit.iter().count() + self.standoff().iter().count()
    }
}
