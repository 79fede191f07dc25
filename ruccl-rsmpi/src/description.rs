//! A call as the program made it, which the world compares with its peers' and prints in reports.

use std::any::Any;
use std::fmt::{self, Display};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use ruccl_core::backend::{Conflict, Form, Mistake, Names, Operation, Original};

use crate::communicator::Communicator;
use crate::datatype::Items;
use crate::entry::Entry;
use crate::stack::Stack;

/// Lists in reports show this many entries.
const ENTRIES_SHOWN: usize = 8;

#[derive(Debug)]
pub(crate) struct Description {
    pub(crate) heading: Heading,
    pub(crate) data: Data,
    terms: Vec<(&'static str, String)>,
    is_root: bool,
    /// Whether a message has met its other half.
    is_matched: AtomicBool,
}

/// It prints as in `MPI_Send(8 x MPI_FLOAT, to 1, tag 0) at src/main.rs:12`.
#[derive(Clone, Debug)]
pub(crate) struct Heading {
    name: &'static str,
    arguments: String,
    /// The name of its communicator, if the program gave that one.
    communicator: Option<String>,
    stack: &'static Stack,
}

/// What a call sends and expects.
#[derive(Debug)]
pub(crate) enum Data {
    None,
    Send {
        items: Items,
        is_buffered: bool,
    },
    Receive(Items),
    /// A receive for a matched probe. It takes anything, and notes the send for a later check.
    Hold(OnceLock<(Heading, Items)>),
    /// The parts of a collective that `member` of the world's group makes, ordered by peer.
    Parts {
        member: usize,
        sends: Vec<(usize, Items)>,
        receives: Vec<(usize, Items)>,
    },
}

impl Heading {
    pub(crate) fn new(call: Entry, comm: &Communicator, arguments: String) -> Self {
        Self {
            name: call.name,
            arguments,
            communicator: comm.given_name(),
            stack: Stack::capture(),
        }
    }
}

impl Description {
    pub(crate) fn new(heading: Heading, data: Data) -> Self {
        Self { heading, data, terms: Vec::new(), is_root: false, is_matched: false.into() }
    }

    /// Adds something that every rank must give alike.
    pub(crate) fn with_term(mut self, aspect: &'static str, value: impl Display) -> Self {
        self.terms.push((aspect, value.to_string()));
        self
    }

    pub(crate) fn with_root(self, is_root: bool) -> Self {
        Self { is_root, ..self }
    }

    pub(crate) fn is_matched(&self) -> bool {
        self.is_matched.load(Ordering::Acquire)
    }

    pub(crate) fn names(self: &Arc<Self>, label: Option<&str>) -> Names {
        Names::of_original(Arc::clone(self) as _, label)
    }

    /// The form of the collective that it becomes.
    pub(crate) fn form(self: &Arc<Self>, operation: Operation<'static>) -> Form<'static> {
        let mut form = Form::new(self.heading.name, operation);
        form.names = self.names(None);
        form
    }
}

impl Original for Description {
    fn method(&self) -> &'static str {
        self.heading.name
    }

    fn place(&self) -> usize {
        self.heading.stack.place()
    }

    fn line(&self) -> Option<(&str, u32)> {
        self.heading.stack.line()
    }

    fn is_root(&self) -> bool {
        self.is_root
    }

    fn is_continuation(&self) -> bool {
        matches!(self.data, Data::Hold(_))
    }

    fn terms(&self) -> &[(&'static str, String)] {
        &self.terms
    }

    fn meet(&self, sender: &dyn Original) -> Result<(), Conflict> {
        let Some(sender) = (sender as &dyn Any).downcast_ref::<Self>() else { return Ok(()) };
        if let Data::Send { .. } = sender.data {
            [self, sender].iter().for_each(|half| half.is_matched.store(true, Ordering::Release));
        }
        match (&sender.data, &self.data) {
            (Data::Send { items, .. }, Data::Receive(room)) => room.accept(items, true),
            (Data::Send { items, .. }, Data::Hold(send)) => {
                send.get_or_init(|| (sender.heading.clone(), items.clone()));
                Ok(())
            }
            (Data::Parts { member: from, sends, .. }, Data::Parts { member: to, receives, .. }) => {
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

/// The first few `entries`, with commas.
pub(crate) fn list(entries: impl ExactSizeIterator<Item = impl Display>) -> String {
    let more = entries.len().checked_sub(ENTRIES_SHOWN).filter(|&more| more > 0);
    let shown = entries.take(ENTRIES_SHOWN).map(|entry| entry.to_string());
    Vec::from_iter(shown.chain(more.map(|more| format!("and {more} more")))).join(", ")
}

impl Display for Heading {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}({})", self.name, self.arguments)?;
        self.communicator.iter().try_for_each(|name| write!(f, " on {name:?}"))?;
        write!(f, " {}", self.stack)
    }
}

impl Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.heading.fmt(f)
    }
}
