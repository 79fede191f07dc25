//! Error handlers, which decide whether a call that fails ends the job or returns a code.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::Mutex;

use crate::argument::Arg;
use crate::handles::{Handle, Table, lock};
use crate::stack::Stack;
use crate::sys::{MPI_Comm, MPI_Comm_errhandler_function, MPI_Errhandler};
use crate::wire::Request;
use crate::{Error, Result, communicator, invalid, link};

#[derive(Clone, Copy, Default)]
pub(crate) enum Handler {
    #[default]
    Fatal,
    Return,
    User(<MPI_Comm_errhandler_function as IntoIterator>::Item),
}

static USER_HANDLERS: Mutex<Table<Handler>> = Mutex::new(Table::new());

thread_local! {
    /// The first communicator that the current call was given. Its handler is the call's.
    pub(crate) static SUBJECT: Cell<Option<MPI_Comm>> = const { Cell::new(None) };
}

impl Handler {
    /// The handler of the current call, with its communicator. A call without one has the world's.
    pub(crate) fn current() -> (Self, MPI_Comm) {
        let handle = SUBJECT.get().unwrap_or(MPI_Comm::WORLD);
        (communicator::find(handle).map(|comm| *lock(&comm.handler)).unwrap_or_default(), handle)
    }

    pub(crate) fn of_function(function: Arg<MPI_Comm_errhandler_function>) -> Result<Self> {
        function.value().map(Self::User).ok_or_else(|| invalid("the function is null"))
    }

    /// A handle that the program must free.
    pub(crate) fn to_handle(self) -> MPI_Errhandler {
        match self {
            Self::Fatal => MPI_Errhandler::FATAL,
            Self::Return => MPI_Errhandler::RETURN,
            Self::User(_) => lock(&USER_HANDLERS).add(self),
        }
    }
}

/// Passes the `error` of the call `name` to its handler, and returns the call's code.
pub(crate) fn raise(name: &str, error: Error) -> c_int {
    let (stack, (handler, mut comm)) = (Stack::capture(), Handler::current());
    let report = format!("rank {}, {name} {stack}: {}", link::welcome().rank, error.text);
    let mut code = match (handler, error.class) {
        (Handler::Return | Handler::User(_), Some(class)) if !crate::process::is_finalized() => {
            class as c_int
        }
        _ => link::fail(report),
    };
    if let Handler::User(function) = handler {
        // SAFETY: the program gave this function as the handler of this communicator.
        unsafe { function(&mut comm, &mut code) };
    } else if link::ask::<()>(Request::ReturnError { stack: stack.0, report: report.clone() })
        .is_err()
    {
        link::fail(report);
    }
    code
}

impl Arg<MPI_Errhandler> {
    pub(crate) fn handler(self) -> Result<Handler> {
        match self.value() {
            MPI_Errhandler::FATAL => Ok(Handler::Fatal),
            MPI_Errhandler::RETURN => Ok(Handler::Return),
            _ => lock(&USER_HANDLERS).get(self).copied(),
        }
    }
}

pub(crate) fn free(handle: Arg<*mut MPI_Errhandler>) -> Result<()> {
    match handle.get()?.handler()? {
        Handler::User(_) => lock(&USER_HANDLERS).free(handle).map(drop),
        _ => handle.set(MPI_Errhandler::NULL),
    }
}
