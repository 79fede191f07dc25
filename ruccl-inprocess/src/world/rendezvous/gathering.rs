//! Ranks that find each other outside a group's order of calls, as the members of a list and
//! the survivors of a failure do.

use std::sync::Arc;

use ruccl_core::Result;

use crate::sync::{AtomicBool, Mutex, Ordering};

/// It is decided once, with a `T` for all who joined or with an error.
pub(crate) struct Gathering<T> {
    /// The ranks of the world that are expected.
    pub(crate) ranks: Arc<[usize]>,
    is_decided: AtomicBool,
    state: Mutex<State<T>>,
}

struct State<T> {
    joined: Vec<bool>,
    /// Every rank before this index has joined or gone, so each is looked at about once.
    settled: usize,
    result: Option<Result<T>>,
}

impl<T: Clone> Gathering<T> {
    /// Adds the rank at `index` to `current`, or to a new gathering of `ranks` if that has been decided.
    pub(crate) fn join_or_begin(
        current: Option<Arc<Self>>,
        ranks: &Arc<[usize]>,
        index: usize,
    ) -> Arc<Self> {
        let join = |gathering: &Arc<Self>| {
            let mut state = gathering.state.lock();
            state.joined[index] |= state.result.is_none();
            state.result.is_none()
        };
        current.filter(join).unwrap_or_else(|| {
            let joined = (0..ranks.len()).map(|other| other == index).collect();
            let state = Mutex::new(State { joined, settled: 0, result: None });
            Arc::new(Self { ranks: Arc::clone(ranks), is_decided: AtomicBool::new(false), state })
        })
    }

    pub(crate) fn is_decided(&self) -> bool {
        self.is_decided.load(Ordering::Acquire)
    }

    /// Whether every rank has joined, or is one that it can `do_without`.
    pub(crate) fn is_complete(&self, do_without: impl Fn(usize) -> bool) -> bool {
        let State { joined, settled, .. } = &mut *self.state.lock();
        let rest = joined.iter().zip(&*self.ranks).skip(*settled);
        *settled += rest.take_while(|&(&joined, &rank)| joined || do_without(rank)).count();
        *settled == joined.len()
    }

    /// Shows `look` which ranks have joined, by index.
    pub(crate) fn with_joined<R>(&self, look: impl FnOnce(&[bool]) -> R) -> R {
        look(&self.state.lock().joined)
    }

    /// The result, and whether this call decided it from the ranks that had joined. The one that did
    /// must wake them.
    pub(crate) fn decide(
        &self,
        result: impl FnOnce(Arc<[usize]>) -> Result<T>,
    ) -> (Result<T>, bool) {
        let state = &mut *self.state.lock();
        let is_first = state.result.is_none();
        let joined = self.ranks.iter().zip(&state.joined).filter(|(_, joined)| **joined);
        let result = state.result.get_or_insert_with(|| result(joined.map(|it| *it.0).collect()));
        self.is_decided.store(true, Ordering::Release);
        (result.clone(), is_first)
    }
}
