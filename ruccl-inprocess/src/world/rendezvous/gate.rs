//! Whether a group may still start meetings.

use ruccl_core::Error;

use crate::sync::{AtomicU64, Mutex, Ordering};

const CLOSED: u64 = 1;

/// One word with the closed bit and the number of the last seated meeting that started, so that a
/// start and a failure cannot both win.
#[derive(Debug, Default)]
pub(crate) struct Gate {
    word: AtomicU64,
    cause: Mutex<Option<Error>>,
}

/// The gate at one moment.
#[derive(Clone, Copy)]
pub(crate) struct GateState(u64);

impl GateState {
    #[inline]
    pub(crate) fn is_closed(self) -> bool {
        self.0 & CLOSED != 0
    }

    #[inline]
    pub(crate) fn has_started(self, number: u64) -> bool {
        self.0 >> 1 >= number
    }
}

impl Gate {
    #[inline]
    pub(crate) fn state(&self) -> GateState {
        GateState(self.word.load(Ordering::Acquire))
    }

    /// Starts meeting `number`. It succeeds for at most one caller, who must lead it unless it is striped.
    #[inline]
    pub(crate) fn start(&self, number: u64) -> bool {
        let advance = |word| {
            let state = GateState(word);
            (!state.is_closed() && !state.has_started(number)).then_some(number << 1)
        };
        self.word.fetch_update(Ordering::AcqRel, Ordering::Acquire, advance).is_ok()
    }

    /// Closes it for good, and returns whether it was open. The first cause stands.
    pub(crate) fn close(&self, cause: &Error) -> bool {
        self.cause.lock().get_or_insert_with(|| cause.clone());
        self.word.fetch_or(CLOSED, Ordering::AcqRel) & CLOSED == 0
    }

    /// Why it is closed, if it is.
    #[inline]
    pub(crate) fn check(&self) -> Result<(), Error> {
        if self.state().is_closed() { Err(self.cause()) } else { Ok(()) }
    }

    #[cold]
    pub(crate) fn cause(&self) -> Error {
        self.cause.lock().clone().expect("the cause is stored before the gate closes")
    }
}
