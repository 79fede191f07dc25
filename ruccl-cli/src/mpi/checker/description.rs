//! A call as the program made it, which the world compares with its peers' and prints in reports.

use std::any::Any;
use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use ruccl_core::backend::{Conflict, Form, Mistake, Names, Operation, Original};
use ruccl_inprocess::{Error, ErrorKind};
use ruccl_mpi_sys::wire::{Call, list};

use super::lock;
use super::notes::{Notes, Topic};
use super::signature::Items;
use super::stack::Stack;

/// It prints as in `MPI_Send(8 x MPI_FLOAT, to 1, tag 0) at src/main.rs:12`.
#[derive(Debug)]
pub(super) struct Description {
    name: &'static str,
    arguments: String,
    stack: AssertUnwindSafe<&'static Stack>,
    /// The rank of the world that made it.
    rank: usize,
    terms: Vec<(&'static str, String)>,
    is_root: bool,
    pub(super) data: Data,
    /// Whether a message has met its other half.
    is_matched: AtomicBool,
    /// Whether it has met a call that differs from it only in its callers.
    shows_callers: AtomicBool,
    notes: &'static Notes,
}

/// What a call sends and expects.
#[derive(Debug)]
pub(super) enum Data {
    None,
    Send {
        items: Items,
        is_buffered: bool,
    },
    Receive(Items),
    /// The parts of a collective that `member` of the group makes, ordered by peer.
    Parts {
        member: usize,
        sends: Vec<(usize, Items)>,
        receives: Vec<(usize, Items)>,
    },
}

/// The one copy of `name`, of which the standard has few.
fn intern(name: &str) -> &'static str {
    static NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut names = lock(&NAMES);
    let known = names.get(name).copied().unwrap_or_else(|| name.to_owned().leak());
    names.insert(known);
    known
}

impl Description {
    pub(super) fn new(
        call: &Call,
        (rank, stack): (usize, &'static Stack),
        data: Data,
        notes: &'static Notes,
    ) -> Arc<Self> {
        Arc::new(Self {
            name: intern(&call.name),
            arguments: call.arguments.clone(),
            stack: AssertUnwindSafe(stack),
            rank,
            terms: call.terms.iter().map(|(name, value)| (intern(name), value.clone())).collect(),
            is_root: call.is_root,
            data,
            is_matched: false.into(),
            shows_callers: false.into(),
            notes,
        })
    }

    pub(super) fn is_message(&self) -> bool {
        matches!(self.data, Data::Send { .. } | Data::Receive(_))
    }

    pub(super) fn is_matched(&self) -> bool {
        self.is_matched.load(Ordering::Acquire)
    }

    /// Notes that a message needs its other half no more.
    pub(super) fn set_matched(&self) {
        self.is_matched.store(true, Ordering::Release);
    }

    pub(super) fn names(self: &Arc<Self>, label: Option<&str>) -> Names {
        Names::of_original(Arc::clone(self) as _, label)
    }

    /// The form of the collective that it becomes.
    pub(super) fn form(
        self: &Arc<Self>,
        operation: Operation<'static>,
        label: Option<&str>,
    ) -> Form<'static> {
        let mut form = Form::new(self.name, operation);
        form.names = self.names(label);
        form
    }

    /// The error for a `problem` with this call alone.
    pub(super) fn refuse(&self, problem: impl Display) -> Error {
        let report = format!("rank {}, {} {}: {problem}", self.rank, self.name, *self.stack);
        Error::new(ErrorKind::InvalidArgument, report)
    }

    fn carries_data(&self) -> bool {
        let Data::Parts { sends, receives, .. } = &self.data else { return false };
        sends.iter().chain(receives).any(|(_, items)| items.count > 0)
    }

    /// Notes it if this collective has met `other`, which comes from another place in the program.
    fn compare_places(&self, other: &Self) {
        if self.is_root
            || other.is_root
            || self.place() == other.place()
            || self.lines() == other.lines()
        {
            return;
        }
        if self.lines().first() == other.lines().first() {
            self.shows_callers.store(true, Ordering::Relaxed);
        }
        if self.carries_data() {
            self.notes.add(Topic::DifferentLines, self.rank, (self.name, self.place()), || {
                self.to_string()
            });
        }
    }
}

impl Original for Description {
    fn method(&self) -> &'static str {
        self.name
    }

    fn place(&self) -> usize {
        self.stack.0.place()
    }

    fn lines(&self) -> &[(String, u32)] {
        self.stack.lines()
    }

    fn is_root(&self) -> bool {
        self.is_root
    }

    fn terms(&self) -> &[(&'static str, String)] {
        &self.terms
    }

    fn meet(&self, sender: &dyn Original) -> Result<(), Conflict> {
        let Some(sender) = (sender as &dyn Any).downcast_ref::<Self>() else { return Ok(()) };
        match (&sender.data, &self.data) {
            (Data::Send { items, .. }, Data::Receive(room)) => {
                [self, sender].into_iter().for_each(Self::set_matched);
                room.accept(items, true)
            }
            (Data::Parts { member: from, sends, .. }, Data::Parts { member: to, receives, .. }) => {
                self.compare_places(sender);
                accept_parts(parts_of(sends, *to), parts_of(receives, *from))
            }
            _ => Ok(()),
        }
    }

    fn advice(&self, mistake: Mistake) -> Option<&'static str> {
        match mistake {
            Mistake::AllSend if matches!(self.data, Data::Send { is_buffered: true, .. }) => None,
            Mistake::AllSend => {
                Some("even a small send may wait for its receive; use MPI_Sendrecv or MPI_Isend")
            }
            Mistake::AllReceive => Some("every rank here receives before it sends"),
            Mistake::DifferentLines => {
                Some("if these are meant to meet, make the call in one place")
            }
        }
    }
}

/// The parts for `peer`. Only neighbours that are joined by several edges have more than one.
fn parts_of(parts: &[(usize, Items)], peer: usize) -> &[(usize, Items)] {
    let parts = &parts[parts.partition_point(|part| part.0 < peer)..];
    &parts[..parts.partition_point(|part| part.0 == peer)]
}

fn accept_parts(sent: &[(usize, Items)], due: &[(usize, Items)]) -> Result<(), Conflict> {
    if sent.len() == due.len() {
        return sent.iter().zip(due).try_for_each(|(sent, due)| due.1.accept(&sent.1, false));
    }
    let text = |parts: &[(usize, Items)]| match parts {
        [] => "nothing".to_owned(),
        parts => list(parts.iter().map(|part| &part.1)),
    };
    Err(Conflict { aspect: "peers", given: text(sent), expected: text(due) })
}

impl Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, arguments, stack: AssertUnwindSafe(stack), .. } = self;
        match self.shows_callers.load(Ordering::Relaxed) {
            true => write!(f, "{name}{arguments} {stack:#}"),
            false => write!(f, "{name}{arguments} {stack}"),
        }
    }
}
