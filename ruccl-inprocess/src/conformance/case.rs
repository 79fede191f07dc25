//! One point of the grid.

use std::fmt;

use ruccl_core::{Collective, ElementType, ReduceOp};

use super::values::hash;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operation {
    Even(Collective),
    Uneven(Collective),
    /// One caller's `send_recv`, of a range in the middle of a buffer.
    CopyRange,
    /// A communicator's `send_recv`, in which each rank sends to the next.
    Shift,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Form {
    InPlace,
    Into,
    Allocating,
}

/// Everything about a call follows from these, so ranks need not share memory to agree on it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Case {
    pub(super) operation: Operation,
    pub(super) form: Form,
    pub(super) element: ElementType,
    pub(super) op: Option<ReduceOp>,
    /// Whether the values are such that the result depends on the order of the fold.
    pub(super) rounds: bool,
    pub(super) ranks: usize,
    /// The length of a share, or the greatest if they are uneven.
    pub(super) len: usize,
    seed: u64,
}

/// The independent choices that a case makes from its seed.
#[derive(Clone, Copy)]
pub(super) enum Draw {
    Sample,
    Root,
    Peer,
    Count,
    Placement,
    Input,
    Litter,
}

pub(super) fn grid(
    ranks: usize,
    lengths: &[usize],
    elements: &[ElementType],
    seed: u64,
) -> Vec<Case> {
    let mut cases = Vec::new();
    for &len in lengths {
        for (operation, form) in calls() {
            for &element in elements {
                for (op, rounds) in operators(operation, element) {
                    let seed = hash(hash(seed, ranks), cases.len());
                    cases.push(Case { operation, form, element, op, rounds, ranks, len, seed });
                }
            }
        }
    }
    cases
}

/// Every form of every operation that either door has.
fn calls() -> Vec<(Operation, Form)> {
    use Collective::{AllGather, AllReduce, Broadcast, Reduce, ReduceScatter, Scan};
    use Form::{Allocating, InPlace, Into};

    let mut calls = vec![
        (Operation::CopyRange, InPlace),
        (Operation::CopyRange, Into),
        (Operation::Shift, Into),
    ];
    for &collective in Collective::ALL {
        let (even, uneven): (&[Form], &[Form]) = match collective {
            Broadcast { .. } => (&[InPlace], &[]),
            AllReduce | Scan => (&[InPlace, Into], &[]),
            Reduce { .. } => (&[InPlace, Into, Allocating], &[]),
            AllGather | ReduceScatter => (&[InPlace, Into, Allocating], &[Into, Allocating]),
            _ => (&[Into, Allocating], &[Into, Allocating]),
        };
        calls.extend(even.iter().map(|&form| (Operation::Even(collective), form)));
        calls.extend(uneven.iter().map(|&form| (Operation::Uneven(collective), form)));
    }
    calls
}

/// Each operator that applies, with each kind of values that it needs.
fn operators(operation: Operation, element: ElementType) -> Vec<(Option<ReduceOp>, bool)> {
    use ReduceOp::{BitAnd, BitOr, BitXor, Max, Mean, Min, Product, Sum};

    if !matches!(operation, Operation::Even(it) | Operation::Uneven(it) if it.reduces()) {
        return vec![(None, false)];
    }
    let (exact, rounding): (&[ReduceOp], &[ReduceOp]) = match element {
        ElementType::Bool => (&[BitAnd, BitOr, BitXor], &[]),
        _ if element.is_float() => (&[Sum, Product, Min, Max, Mean], &[Sum, Product, Mean]),
        _ => (ReduceOp::ALL, &[]),
    };
    let exact = exact.iter().map(|&op| (Some(op), false));
    exact.chain(rounding.iter().map(|&op| (Some(op), true))).collect()
}

impl Case {
    pub(super) fn draw(&self, purpose: Draw, index: usize) -> u64 {
        hash(hash(self.seed, purpose as usize), index)
    }

    fn below(&self, limit: usize, purpose: Draw, index: usize) -> usize {
        (self.draw(purpose, index) % limit.max(1) as u64) as usize
    }

    pub(super) fn is_sampled(&self, one_in: usize) -> bool {
        self.below(one_in, Draw::Sample, 0) == 0
    }

    pub(super) fn suits_one_caller(&self) -> bool {
        self.operation != Operation::Shift
    }

    pub(super) fn suits_communicator(&self) -> bool {
        self.operation != Operation::CopyRange && self.form != Form::Allocating
    }

    /// The root, or the rank that sends a range.
    pub(super) fn root(&self) -> usize {
        self.below(self.ranks, Draw::Root, 0)
    }

    /// The rank that receives a range.
    pub(super) fn peer(&self) -> usize {
        self.below(self.ranks, Draw::Peer, 0)
    }

    /// The length of the share that goes from one rank to another. A quarter of the uneven ones
    /// are empty.
    pub(super) fn count(&self, from: usize, to: usize) -> usize {
        let share = match self.operation {
            Operation::Uneven(Collective::AllToAll) => from * self.ranks + to,
            Operation::Uneven(Collective::Gather { .. } | Collective::AllGather) => from,
            Operation::Uneven(_) => to,
            _ => return self.len,
        };
        match self.below(4, Draw::Count, 2 * share) {
            0 => 0,
            _ => self.len - self.below(self.len, Draw::Count, 2 * share + 1),
        }
    }

    pub(super) fn counts(&self, count: impl Fn(usize) -> (usize, usize)) -> Vec<usize> {
        (0..self.ranks).map(count).map(|(from, to)| self.count(from, to)).collect()
    }

    /// Whether the input and the output of `rank` live on its device.
    pub(super) fn resident(&self, rank: usize) -> [bool; 2] {
        match self.placement() {
            Placement::Host => [false; 2],
            Placement::Resident => [true; 2],
            Placement::Mixed => [1, 2].map(|n| self.below(2, Draw::Placement, 2 * rank + n) == 0),
        }
    }

    fn placement(&self) -> Placement {
        use Placement::{Host, Mixed, Resident};
        [Host, Resident, Resident, Mixed][self.below(4, Draw::Placement, 0)]
    }
}

#[derive(Clone, Copy)]
enum Placement {
    Host,
    Resident,
    Mixed,
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.operation {
            Operation::Even(collective) => write!(f, "{collective}"),
            Operation::Uneven(collective) => write!(f, "uneven {collective}"),
            Operation::CopyRange => write!(f, "send_recv from {} to {}", self.root(), self.peer()),
            Operation::Shift => write!(f, "send_recv to the next rank"),
        }?;
        let form = match self.form {
            Form::InPlace => "in place",
            Form::Into => "out of place",
            Form::Allocating => "allocating",
        };
        write!(f, " ({form}, {} x {}", self.len, self.element)?;
        if let Some(op) = self.op {
            write!(f, ", {op}")?;
        }
        if matches!(self.operation, Operation::Even(it) | Operation::Uneven(it) if it.root().is_some())
        {
            write!(f, ", root {}", self.root())?;
        }
        f.write_str(match self.placement() {
            Placement::Host => ", host buffers)",
            Placement::Resident => ", resident buffers)",
            Placement::Mixed => ", host and resident buffers)",
        })
    }
}
