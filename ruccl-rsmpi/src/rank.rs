//! What MPI keeps for a process, which here is kept for a thread.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::fmt::Write;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ruccl_core::backend::Backend;

use crate::claims::Claims;
use crate::communicator::Communicator;
use crate::handles::Table;
use crate::message::{Attached, Held};
use crate::request::Request;
use crate::sys::MPI_Comm;
use crate::{Error, ErrorKind, Result, invalid, regroup};

/// Detached sends are left alone until they hold this much, since a wait for one tells a search
/// for schedules that the rank knows more than it does.
const DETACHED_BYTES: usize = 16 << 20;

/// About what a request costs beyond its data.
const REQUEST_BYTES: usize = 1 << 10;

/// Leftovers that a report lists.
const LEFTOVERS_SHOWN: usize = 8;

thread_local! {
    static RANK: RefCell<Option<Rc<Rank>>> = const { RefCell::new(None) };
}

/// Whether any rank has called `MPI_Init`.
static IS_INITIALIZED: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Fresh,
    Initialized,
    /// It uses a `Universe` that another rank put in a static.
    Sharing,
    Finalized,
}

pub(crate) struct Rank {
    pub(crate) number: usize,
    pub(crate) world: Arc<dyn Backend>,
    /// It is here to have an address, which the program is given.
    pub(crate) universe_size: c_int,
    pub(crate) stage: Cell<Stage>,
    pub(crate) communicators: RefCell<Table<Rc<Communicator>>>,
    pub(crate) requests: RefCell<Table<Request>>,
    pub(crate) messages: RefCell<Table<Held>>,
    pub(crate) claims: RefCell<Claims>,
    pub(crate) attached: RefCell<Attached>,
    /// Sends that are buffered, or whose requests were freed, and the bytes that may yet be added.
    detached: RefCell<(Vec<Request>, usize)>,
    /// Its latest panic, unless it has been seen to outlive that.
    panic: RefCell<Option<Error>>,
}

impl Rank {
    /// Makes this thread the rank of `world`, while it runs `program`.
    pub(crate) fn run<T>(world: Arc<dyn Backend>, program: impl FnOnce(&Self) -> T) -> T {
        let mut communicators = Table::new();
        communicators.define(MPI_Comm::WORLD, Rc::new(Communicator::new(Arc::clone(&world))));
        let rank = Rc::new(Self {
            number: world.rank(),
            universe_size: world.members().len() as c_int,
            world,
            stage: Cell::new(Stage::Fresh),
            communicators: RefCell::new(communicators),
            requests: RefCell::default(),
            messages: RefCell::default(),
            claims: RefCell::default(),
            attached: RefCell::default(),
            detached: RefCell::new((Vec::new(), DETACHED_BYTES)),
            panic: RefCell::default(),
        });
        RANK.set(Some(Rc::clone(&rank)));
        let value = program(&rank);
        RANK.take();
        value
    }

    pub(crate) fn of_this_thread() -> Option<Rc<Self>> {
        RANK.try_with(|rank| rank.borrow().clone()).ok().flatten()
    }

    pub(crate) fn current() -> Result<Rc<Self>> {
        let problem = "this thread is not a rank; ranks are threads here, and ruccl cannot tell whose \
            helper another thread is, so make the call where the rank's `main` or `on_ranks` body runs";
        Self::of_this_thread().ok_or_else(|| Error::new(ErrorKind::Unsupported, problem))
    }

    pub(crate) fn is_any_initialized() -> bool {
        IS_INITIALIZED.load(Ordering::Acquire)
    }

    pub(crate) fn initialize(&self) -> Result<()> {
        if self.stage.replace(Stage::Initialized) != Stage::Fresh {
            return Err(invalid("MPI has been initialized before"));
        }
        IS_INITIALIZED.store(true, Ordering::Release);
        Ok(())
    }

    /// Lets a call in, if MPI is running.
    pub(crate) fn admit(&self) -> Result<()> {
        if !std::thread::panicking() {
            self.panic.take();
        }
        match self.stage.get() {
            Stage::Fresh if Self::is_any_initialized() => self.stage.set(Stage::Sharing),
            Stage::Fresh => return Err(invalid("MPI has not been initialized")),
            Stage::Finalized => {
                return Err(invalid(
                    "MPI has been finalized; keep the `Universe` alive until all else is dropped",
                ));
            }
            Stage::Initialized | Stage::Sharing => {}
        }
        Ok(())
    }

    /// It must not wait, since the `mpi` crate calls it with a lock held that all ranks need.
    pub(crate) fn finalize(&self) -> Result<()> {
        for handle in [MPI_Comm::SELF, MPI_Comm::WORLD] {
            let comm = self.communicators.borrow().find(handle).cloned();
            comm.map_or(Ok(()), |comm| comm.attributes.clear(handle))?;
        }
        self.stage.set(Stage::Finalized);
        self.leftovers().map_or(Ok(()), |list| Err(invalid(format!("not all is complete{list}"))))
    }

    /// Sees out the sends that nobody waits for, once the program has returned.
    pub(crate) fn conclude(&self) -> Result<()> {
        if let Some(list) = self.leftovers() {
            return Err(invalid(format!(
                "rank {} ended, and not all is complete{list}",
                self.number
            )));
        }
        let context = |error: Error| error.context("a message is left over at finalize");
        let (sends, _) = self.detached.take();
        sends.into_iter().try_for_each(|send| send.finish().map(drop).map_err(context))
    }

    /// A line for each request and matched message that the program holds, if it holds any.
    pub(crate) fn leftovers(&self) -> Option<String> {
        let (requests, messages) =
            (self.requests.try_borrow().ok()?, self.messages.try_borrow().ok()?);
        let requests = requests.objects().map(|it| ("the request of", &it.description.heading));
        let messages = messages.objects().map(|it| ("the probed message of", &it.send));
        let (mut all, mut list) = (requests.chain(messages), String::new());
        for (what, call) in all.by_ref().take(LEFTOVERS_SHOWN) {
            let _ = write!(list, "\n  {what} {call}");
        }
        if let more @ 1.. = all.count() {
            let _ = write!(list, "\n  and {more} more");
        }
        (!list.is_empty()).then_some(list)
    }

    /// Keeps `send` until it has been received.
    pub(crate) fn detach(&self, send: Request) -> Result<()> {
        let cost = |send: &Request| send.bytes() + REQUEST_BYTES;
        let (sends, allowance) = &mut *self.detached.borrow_mut();
        *allowance = allowance.saturating_sub(cost(&send));
        sends.push(send);
        if *allowance == 0 {
            sends
                .extract_if(.., |send| !send.is_unmatched())
                .try_for_each(|it| it.finish().map(drop))?;
            *allowance = DETACHED_BYTES.max(sends.iter().map(cost).sum());
        }
        Ok(())
    }

    pub(crate) fn comm_world(&self) -> Rc<Communicator> {
        self.communicators.borrow().find(MPI_Comm::WORLD).cloned().expect("it cannot be freed")
    }

    /// Makes `MPI_COMM_SELF` if need be. Most programs never use it, and it would be in their reports.
    pub(crate) fn make_comm_self(&self) -> Result<()> {
        if self.communicators.borrow().find(MPI_Comm::SELF).is_none() {
            let comm = Rc::new(regroup::alone(self)?);
            self.communicators.borrow_mut().define(MPI_Comm::SELF, comm);
        }
        Ok(())
    }

    /// Notes a panic, and returns the one before it, if that may still be unwinding.
    pub(crate) fn note_panic(&self, panic: Error) -> Option<Error> {
        self.panic.replace(Some(panic))
    }

    pub(crate) fn last_panic(&self) -> Option<Error> {
        self.panic.borrow().clone()
    }

    pub(crate) fn panic_under_way(&self) -> Option<Error> {
        self.last_panic().filter(|_| std::thread::panicking())
    }
}
