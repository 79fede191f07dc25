//! One point of the grid.

use std::fmt;

use ruccl_core::{Collective, ElementType, ReduceOp};

use super::buffer::STRUCT;
use super::complex::is_complex;
use crate::random::hash;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CaseOperation {
    Even(Collective),
    Uneven(Collective),
    /// One caller's `send_recv`, of a range in the middle of a buffer.
    CopyRange,
    /// A communicator's `send_recv`, in which each rank sends to the next.
    Shift,
}

impl CaseOperation {
    fn collective(self) -> Option<Collective> {
        match self {
            Self::Even(collective) | Self::Uneven(collective) => Some(collective),
            Self::CopyRange | Self::Shift => None,
        }
    }

    fn reduces(self) -> bool {
        self.collective().is_some_and(Collective::reduces)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CallStyle {
    InPlace,
    Into,
    Allocating,
}

/// One call. Its arguments and values follow from the seed, so ranks agree without sharing memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct Case {
    pub(super) operation: CaseOperation,
    pub(super) style: CallStyle,
    pub(super) element: ElementType,
    /// None in a reduction stands for an operator of the program's own.
    pub(super) op: Option<ReduceOp>,
    /// Whether a scan leaves out each rank's own input.
    pub(super) is_exclusive: bool,
    /// Whether the values are such that the result depends on the order of the fold.
    pub(super) is_order_sensitive: bool,
    pub(super) ranks: usize,
    /// The length of a share, or the greatest if they are uneven.
    pub(super) len: usize,
    seed: u64,
}

/// The independent choices that a case makes from its seed.
#[derive(Clone, Copy)]
pub(super) enum Choice {
    Sample,
    Root,
    Peer,
    Count,
    Placement,
    Input,
    InitialOutput,
}

pub(super) fn grid(
    ranks: usize,
    lengths: &[usize],
    elements: &[ElementType],
    seed: u64,
) -> Vec<Case> {
    let mut cases = Vec::new();
    let seed = hash(seed, ranks);
    for &len in lengths {
        for (operation, style, is_exclusive) in calls() {
            for &element in elements.iter().filter(|&&it| has_call(it, operation, style)) {
                let mut operators = operators(operation, element);
                operators.retain(|&(op, _)| !is_exclusive || op != Some(ReduceOp::Mean));
                // These share their folds with other cases, so one operator keeps the grid short.
                if is_exclusive
                    || !element.is_basic()
                        && operation != CaseOperation::Even(Collective::AllReduce)
                {
                    operators =
                        vec![operators[hash(!seed, cases.len()) as usize % operators.len()]];
                }
                for (op, is_order_sensitive) in operators {
                    let seed = hash(seed, cases.len());
                    cases.push(Case {
                        operation,
                        style,
                        element,
                        op,
                        is_exclusive,
                        is_order_sensitive,
                        ranks,
                        len,
                        seed,
                    });
                }
            }
        }
    }
    cases
}

/// Whether the type is given this form.
fn has_call(element: ElementType, operation: CaseOperation, style: CallStyle) -> bool {
    use CallStyle::{Allocating, InPlace, Into};
    use CaseOperation::{CopyRange, Even};
    use Collective::{AllReduce, Reduce, ReduceScatter, Scan};

    match (operation, style) {
        // These only allocate a buffer, and then use another form.
        (_, Allocating) | (CopyRange, InPlace) => element == ElementType::F32,
        // These take an operator of the program's own.
        (Even(AllReduce | Scan), InPlace) | (Even(Reduce { .. } | ReduceScatter), Into) => true,
        _ => element != STRUCT || !operation.reduces(),
    }
}

/// Every form of every operation that either interface has, and whether it is an exclusive scan.
fn calls() -> Vec<(CaseOperation, CallStyle, bool)> {
    use CallStyle::{Allocating, InPlace, Into};
    use Collective::{AllGather, AllReduce, Broadcast, Reduce, ReduceScatter, Scan};

    let mut calls = vec![
        (CaseOperation::CopyRange, InPlace),
        (CaseOperation::CopyRange, Into),
        (CaseOperation::Shift, Into),
    ];
    for &collective in Collective::ALL {
        let (even, uneven): (&[CallStyle], &[CallStyle]) = match collective {
            Broadcast { .. } => (&[InPlace], &[]),
            AllReduce | Scan => (&[InPlace, Into], &[]),
            Reduce { .. } => (&[InPlace, Into, Allocating], &[]),
            AllGather | ReduceScatter => (&[InPlace, Into, Allocating], &[Into, Allocating]),
            _ => (&[Into, Allocating], &[Into, Allocating]),
        };
        calls.extend(even.iter().map(|&style| (CaseOperation::Even(collective), style)));
        calls.extend(uneven.iter().map(|&style| (CaseOperation::Uneven(collective), style)));
    }
    let inclusive = calls.into_iter().map(|(operation, style)| (operation, style, false));
    inclusive.chain([(CaseOperation::Even(Scan), InPlace, true)]).collect()
}

/// Each operator that applies, with each kind of values that it needs.
fn operators(operation: CaseOperation, element: ElementType) -> Vec<(Option<ReduceOp>, bool)> {
    use ReduceOp::{BitAnd, BitOr, BitXor, Max, Mean, Min, Product, Sum};

    if element == STRUCT || !operation.reduces() {
        return vec![(None, false)];
    }
    let (exact, rounding): (&[ReduceOp], &[ReduceOp]) = match element {
        ElementType::Bool => (&[BitAnd, BitOr, BitXor], &[]),
        _ if is_complex(element) => (&[Sum, Mean], &[Sum, Product, Mean]),
        _ if element.is_float() => (&[Sum, Product, Min, Max, Mean], &[Sum, Product, Mean]),
        _ => (ReduceOp::ALL, &[]),
    };
    let exact = exact.iter().map(|&op| (Some(op), false));
    exact.chain(rounding.iter().map(|&op| (Some(op), true))).collect()
}

impl Case {
    pub(super) fn random(&self, purpose: Choice, index: usize) -> u64 {
        hash(hash(self.seed, purpose as usize), index)
    }

    fn random_below(&self, limit: usize, purpose: Choice, index: usize) -> usize {
        (self.random(purpose, index) % limit.max(1) as u64) as usize
    }

    pub(super) fn is_sampled(&self, one_in: usize) -> bool {
        self.random_below(one_in, Choice::Sample, 0) == 0
    }

    pub(super) fn suits_one_caller(&self) -> bool {
        self.operation != CaseOperation::Shift
    }

    pub(super) fn suits_communicator(&self) -> bool {
        self.operation != CaseOperation::CopyRange && self.style != CallStyle::Allocating
    }

    pub(super) fn has_own_operator(&self) -> bool {
        self.operation.reduces() && self.op.is_none()
    }

    /// The root, or the rank that sends a range.
    pub(super) fn root(&self) -> usize {
        self.random_below(self.ranks, Choice::Root, 0)
    }

    /// The rank that receives a range.
    pub(super) fn peer(&self) -> usize {
        self.random_below(self.ranks, Choice::Peer, 0)
    }

    /// The length of the share that goes from one rank to another. A quarter of the uneven ones
    /// are empty.
    pub(super) fn count(&self, from: usize, to: usize) -> usize {
        let share = match self.operation {
            CaseOperation::Uneven(Collective::AllToAll) => from * self.ranks + to,
            CaseOperation::Uneven(Collective::Gather { .. } | Collective::AllGather) => from,
            CaseOperation::Uneven(_) => to,
            _ => return self.len,
        };
        match self.random_below(4, Choice::Count, 2 * share) {
            0 => 0,
            _ => self.len - self.random_below(self.len, Choice::Count, 2 * share + 1),
        }
    }

    pub(super) fn counts(&self, count: impl Fn(usize) -> (usize, usize)) -> Vec<usize> {
        (0..self.ranks).map(count).map(|(from, to)| self.count(from, to)).collect()
    }

    /// What `rank` sends to each rank in an uneven all-to-all, and what it receives from each.
    pub(super) fn pairwise_counts(&self, rank: usize) -> [Vec<usize>; 2] {
        [self.counts(|to| (rank, to)), self.counts(|from| (from, rank))]
    }

    /// Whether the input and the output of `rank` live on its device.
    pub(super) fn resident(&self, rank: usize) -> [bool; 2] {
        match self.placement() {
            Placement::Host => [false; 2],
            Placement::Resident => [true; 2],
            Placement::Mixed => {
                [1, 2].map(|n| self.random_below(2, Choice::Placement, 2 * rank + n) == 0)
            }
        }
    }

    fn placement(&self) -> Placement {
        use Placement::{Host, Mixed, Resident};
        [Host, Resident, Resident, Mixed][self.random_below(4, Choice::Placement, 0)]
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
            _ if self.is_exclusive => write!(f, "exclusive scan"),
            CaseOperation::Even(collective) => write!(f, "{collective}"),
            CaseOperation::Uneven(collective) => write!(f, "uneven {collective}"),
            CaseOperation::CopyRange => {
                write!(f, "send_recv from {} to {}", self.root(), self.peer())
            }
            CaseOperation::Shift => write!(f, "send_recv to the next rank"),
        }?;
        let style = match self.style {
            CallStyle::InPlace => "in place",
            CallStyle::Into => "out of place",
            CallStyle::Allocating => "allocating",
        };
        write!(f, " ({style}, {} x {}", self.len, self.element)?;
        if let Some(op) = self.op {
            write!(f, ", {op}")?;
        }
        if self.operation.collective().and_then(Collective::root).is_some() {
            write!(f, ", root {}", self.root())?;
        }
        f.write_str(match self.placement() {
            Placement::Host => ", host buffers)",
            Placement::Resident => ", resident buffers)",
            Placement::Mixed => ", host and resident buffers)",
        })
    }
}
