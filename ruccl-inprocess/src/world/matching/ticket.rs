//! A rank's handle on something that it has posted.

use std::collections::VecDeque;
use std::sync::Arc;

use ruccl_core::backend::{Call, Message, Outcome, Pending};
use ruccl_core::{Error, ErrorKind, Result};

use super::caller::Caller;
use super::posting::{Part, Posting};
use super::wait::Target;
use super::{collectives, messages};
use crate::sync::{plain::Mutex, thread};
use crate::world::diagnosis::Occasion;

/// How many finished tickets are kept, so that a repeated call allocates nothing.
const SPARE_TICKETS: usize = 64;

/// A caller, and its finished tickets, oldest first.
pub(super) struct Issuer {
    pub(super) caller: Caller,
    spares: Mutex<VecDeque<Box<Ticket>>>,
}

#[derive(Default)]
pub(crate) struct Ticket {
    /// None while it is a spare.
    issuer: Option<Arc<Issuer>>,
    posting: Arc<Posting>,
    /// The number of its call, if it is a collective.
    number: Option<u64>,
    is_tested: bool,
}

impl Issuer {
    pub(super) fn new(caller: Caller) -> Arc<Self> {
        Arc::new(Self { caller, spares: Mutex::default() })
    }

    fn issue(self: &Arc<Self>, part: Part, doom: Option<Error>) -> Box<Ticket> {
        // A peer may hold the latest spare's posting for a moment longer.
        let mut spares = self.spares.lock();
        let is_free = spares.front_mut().is_some_and(|it| Arc::get_mut(&mut it.posting).is_some());
        let spare = is_free.then(|| spares.pop_front()).flatten();
        drop(spares);
        let mut ticket = spare.unwrap_or_default();
        Posting::new(self.caller.member, part, doom).replace(&mut ticket.posting);
        (ticket.issuer, ticket.number, ticket.is_tested) = (Some(Arc::clone(self)), None, false);
        ticket
    }

    /// # Safety
    ///
    /// The call was lent for this member, and stays so until the ticket has been waited for.
    pub(super) unsafe fn start(
        self: &Arc<Self>,
        call: Call<'static>,
        doom: Option<Error>,
    ) -> Box<Ticket> {
        let mut ticket = self.issue(Part::Call(call), doom);
        let (caller, posting) = (&self.caller, &ticket.posting);
        let number = collectives::with_turn(caller, posting.call(), |turn| {
            let number = turn.next_number();
            // SAFETY: the number is new, and waiting for the ticket is waiting for the posting.
            unsafe { collectives::post(caller, number, posting, true) };
            Ok(number)
        });
        ticket.number = number.map_err(|refusal| posting.fail(refusal)).ok();
        ticket
    }

    /// A receive from any takes the send of `sender`, if there is one.
    ///
    /// # Safety
    ///
    /// The message was lent for this member, and stays so until the ticket has been waited for.
    pub(super) unsafe fn post(
        self: &Arc<Self>,
        message: Message,
        doom: Option<Error>,
        sender: Option<usize>,
    ) -> Box<Ticket> {
        let ticket = self.issue(Part::Message(message), doom);
        match self.caller.admit(ticket.posting.brief()) {
            // SAFETY: waiting for the ticket is waiting for the posting.
            Ok(()) => unsafe { messages::post(&self.caller, &ticket.posting, sender) },
            Err(refusal) => ticket.posting.fail(refusal),
        }
        ticket
    }
}

impl Ticket {
    fn caller(&self) -> &Caller {
        &self.issuer.as_ref().expect("a ticket in use has an issuer").caller
    }

    fn target(&self) -> Target {
        self.number.map_or_else(|| Target::Mailbox(Arc::clone(&self.posting)), Target::Board)
    }

    /// Closes the group, whose other members may be waiting for a call that will now never be made.
    #[cold]
    fn report_panic(&self) {
        let Caller { rank, group, .. } = self.caller();
        let place = self.number.map(|it| format!(", {}", Occasion(&group.name, it)));
        let (call, place) = (self.posting.brief(), place.unwrap_or_default());
        let report = format!("rank {rank} panicked\n  it left unfinished {call}{place}");
        self.caller().close_group(&Error::new(ErrorKind::RankLost, report).with_ranks([*rank]));
    }

    fn recycle(mut self: Box<Self>) {
        let issuer = self.issuer.take().expect("a ticket in use has an issuer");
        if let Some(posting) = Arc::get_mut(&mut self.posting) {
            *posting = Posting::default();
        }
        let mut spares = issuer.spares.lock();
        if spares.len() < SPARE_TICKETS {
            spares.push_back(self);
        } else {
            drop(spares);
        }
    }
}

impl Pending for Ticket {
    fn test(&mut self) -> bool {
        // Its own arrival may have been the last that a deadlock among the others was lacking.
        let is_first = !std::mem::replace(&mut self.is_tested, true);
        let (caller, monitor) = (self.caller(), &self.caller().shared.monitor);
        if self.posting.resolution().is_none() && (is_first || monitor.has_departures()) {
            monitor.examine(&caller.wait(self.target(), self.posting.brief()), false);
        }
        self.posting.is_done()
    }

    fn wait(self: Box<Self>) -> Result<Outcome> {
        if self.posting.resolution().is_none() && thread::panicking() {
            self.report_panic();
        }
        let result = self.caller().deliver(self.caller().finish(&self.posting, || self.target()));
        self.recycle();
        result
    }
}
