//! A call as reports show it.

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use crate::communicator::Communicator;
use crate::entry::Entry;
use crate::stack::Stack;
use crate::wire::{Call, Frame, Request};
use crate::{Result, link};

/// It prints as in `MPI_Send(8 x MPI_FLOAT, to 1, tag 0) at src/main.rs:12`.
#[derive(Debug)]
pub(crate) struct Heading {
    pub(crate) entry: Entry,
    /// The number by which the checker knows its request.
    pub(crate) request: usize,
    group: usize,
    /// With the name of the communicator, if the program gave it one.
    arguments: String,
    stack: Stack,
    /// Whether another call has been allowed to use its buffer, and so may change that.
    pub(crate) shares_buffer: AtomicBool,
}

impl Heading {
    pub(crate) fn new(entry: Entry, comm: &Communicator, arguments: impl fmt::Display) -> Self {
        // The world is group 0, and every other group has the number of its request.
        static REQUESTS: AtomicUsize = AtomicUsize::new(1);
        let arguments = match comm.given_name() {
            Some(name) => format!("({arguments}) on {name:?}"),
            None => format!("({arguments})"),
        };
        let request = REQUESTS.fetch_add(1, Ordering::Relaxed);
        let (group, stack) = (comm.membership.group, Stack::capture());
        Self { entry, request, group, arguments, stack, shares_buffer: false.into() }
    }

    /// The call for the checker, as yet without terms or data.
    pub(crate) fn call(&self) -> Call {
        Call {
            request: self.request,
            group: self.group,
            name: self.entry.name.to_owned(),
            arguments: self.arguments.clone(),
            stack: self.stack.0,
            is_immediate: self.entry.is_immediate,
            terms: Vec::new(),
            is_root: false,
            sends: Vec::new(),
            receives: Vec::new(),
        }
    }

    /// Starts its `request`. That of a blocking call goes out with the wait that follows.
    pub(crate) fn start(&self, request: Request) -> Result<()> {
        if self.entry.is_immediate {
            return link::tell(request);
        }
        link::queue(&Frame::Ask { request });
        Ok(())
    }
}

impl fmt::Display for Heading {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{} {}", self.entry.name, self.arguments, self.stack)
    }
}
