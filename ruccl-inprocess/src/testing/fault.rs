//! Faults, and the counters that say when each is due.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use ruccl_core::{Error, ErrorKind, Result};

use crate::settings::invalid;

/// Something that goes wrong on one rank of the world; see
/// [`World::with_fault`](crate::World::with_fault). The errors that it causes include its text.
///
/// Each rank numbers its calls from 1, across all of its groups, as a [`Record`](super::Record)
/// shows. `split`, `shrink` and each message of a batch count as calls. A method that sends
/// sizes first, such as `recv_vec`, counts as two. Allocations and copies are numbered from 1 too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fault {
    /// The rank is lost just before a call. That call and all its later ones fail with
    /// [`RankLost`](ErrorKind::RankLost), and so do its peers' calls that need it.
    BeforeCall {
        /// The rank that is lost.
        rank: usize,
        /// The number of the call.
        number: usize,
    },
    /// Like `BeforeCall`, but the call meets its peers, and about half of its work is done: outputs
    /// in host memory are left partly written.
    InsideCall {
        /// The rank that is lost.
        rank: usize,
        /// The number of the call.
        number: usize,
    },
    /// The rank pauses before a call. In a seeded world it gives up its turns, and takes no real
    /// time.
    Delay {
        /// The rank that pauses.
        rank: usize,
        /// The number of the call.
        number: usize,
        /// How long it pauses.
        duration: Duration,
    },
    /// One allocation on the rank's [`FallibleDevice`](super::FallibleDevice) fails with
    /// [`Device`](ErrorKind::Device). Later ones work.
    Allocation {
        /// The rank whose device fails.
        rank: usize,
        /// The number of the allocation.
        number: usize,
    },
    /// Like `Allocation`, for a copy to or from the device.
    Copy {
        /// The rank whose device fails.
        rank: usize,
        /// The number of the copy.
        number: usize,
    },
}

/// The kinds of event that a fault's number counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    Call,
    Allocation,
    Copy,
}

impl Fault {
    /// The rank on which the fault occurs.
    pub fn rank(self) -> usize {
        self.moment().0
    }

    fn moment(self) -> (usize, Event, usize) {
        match self {
            Self::BeforeCall { rank, number }
            | Self::InsideCall { rank, number }
            | Self::Delay { rank, number, .. } => (rank, Event::Call, number),
            Self::Allocation { rank, number } => (rank, Event::Allocation, number),
            Self::Copy { rank, number } => (rank, Event::Copy, number),
        }
    }

    /// Checks that it can happen in a world of `ranks`.
    pub(crate) fn check(self, ranks: usize, has_fallible_devices: bool) -> Result<()> {
        let (rank, event, number) = self.moment();
        let problem = if rank >= ranks {
            format!("the world has {ranks} ranks")
        } else if number == 0 {
            "numbers start at 1".to_owned()
        } else if event != Event::Call && !has_fallible_devices {
            "it needs a world made by `with_fallible_devices`".to_owned()
        } else {
            return Ok(());
        };
        Err(invalid(format!("cannot inject {self:?}: {problem}")))
    }

    pub(crate) fn error(self) -> Error {
        let (rank, event, _) = self.moment();
        let kind = if event == Event::Call { ErrorKind::RankLost } else { ErrorKind::Device };
        Error::new(kind, format!("injected fault: {self}")).with_ranks([rank])
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rank, _, number) = self.moment();
        match self {
            Self::BeforeCall { .. } => write!(f, "rank {rank} fails before its call {number}"),
            Self::InsideCall { .. } => write!(f, "rank {rank} fails inside its call {number}"),
            Self::Delay { duration, .. } => {
                write!(f, "rank {rank} pauses for {duration:?} before its call {number}")
            }
            Self::Allocation { .. } => write!(f, "allocation {number} of rank {rank} fails"),
            Self::Copy { .. } => write!(f, "copy {number} of rank {rank} fails"),
        }
    }
}

/// The faults of one run, and how far each rank has got.
#[derive(Debug)]
pub(crate) struct Injector {
    faults: Vec<Fault>,
    /// For each rank, a count of each kind of event.
    counts: Box<[[AtomicUsize; 3]]>,
}

impl Injector {
    pub(crate) fn new(faults: Vec<Fault>, ranks: usize) -> Self {
        Self { faults, counts: (0..ranks).map(|_| Default::default()).collect() }
    }

    /// Counts an event, and returns its number and the faults that are due at it.
    pub(crate) fn count(&self, rank: usize, event: Event) -> (usize, impl Iterator<Item = Fault>) {
        let number = self.counts[rank][event as usize].fetch_add(1, Ordering::Relaxed) + 1;
        let is_due = move |fault: &Fault| fault.moment() == (rank, event, number);
        (number, self.faults.iter().copied().filter(is_due))
    }

    /// The error for the first fault whose event has not come.
    pub(crate) fn unstruck(&self) -> Option<Error> {
        self.faults.iter().find_map(|fault| {
            let (rank, event, number) = fault.moment();
            let count = self.counts[rank][event as usize].load(Ordering::Relaxed);
            let problem =
                || format!("the fault \"{fault}\" never struck: that rank made only {count}");
            (count < number).then(|| invalid(problem()).with_ranks([rank]))
        })
    }

    /// Every failure that could have struck at the events counted so far.
    pub(super) fn possible_failures(&self) -> impl Iterator<Item = Fault> {
        self.counts.iter().enumerate().flat_map(|(rank, counts)| {
            let numbers = |event: Event| 1..=counts[event as usize].load(Ordering::Relaxed);
            let around = move |number| {
                [Fault::BeforeCall { rank, number }, Fault::InsideCall { rank, number }]
            };
            (numbers(Event::Call).flat_map(around))
                .chain(
                    numbers(Event::Allocation)
                        .map(move |number| Fault::Allocation { rank, number }),
                )
                .chain(numbers(Event::Copy).map(move |number| Fault::Copy { rank, number }))
        })
    }
}
