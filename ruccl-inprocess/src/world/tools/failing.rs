//! What the tools add when a leader finds that a meeting must fail.
//!
//! A rank that fails inside a call posts it with a refusal of kind `RankLost`. The leader then runs
//! half of the job that the calls would have made, so that outputs really are half written.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use ruccl_core::backend::{Call, Message, agree};
use ruccl_core::{Error, ErrorKind, Result};

use crate::executor::{Bound, Job};
use crate::planner::Planner;
use crate::settings::Settings;
use crate::world::group::Group;

/// The job is cut into at least this many items, where there are that many elements.
const PIECES: usize = 64;

pub(super) fn looks_injected(error: &Error) -> bool {
    error.kind() == ErrorKind::RankLost
}

impl Group {
    /// Gives the tools their part in the `error` of calls that were refused or do not agree.
    ///
    /// # Safety
    ///
    /// The calls are lent, and the caller is their leader.
    #[cold]
    pub(in crate::world) unsafe fn reject_calls<'a>(
        &self,
        calls: impl Fn(usize) -> &'a Call<'a>,
        error: Error,
    ) -> Error {
        if self.is_injected(&error) {
            let mut calls: Vec<_> = (0..self.members.len()).map(|at| calls(at).clone()).collect();
            calls.iter_mut().for_each(|call| drop(call.refusal.take_if(|it| looks_injected(it))));
            if agree(|at| &calls[at], &self.members, "").is_ok() {
                // SAFETY: the calls are as they were lent, they agree, and they are this thread's.
                unsafe {
                    self.run_half(&calls, |job, planner| job.bind(planner, |at| &calls[at], false));
                }
            }
        }
        self.with_history(error, &self.members)
    }

    /// Like [`reject_calls`](Self::reject_calls), for a send and its receive, which `members` made.
    ///
    /// # Safety
    ///
    /// As for [`reject_calls`](Self::reject_calls).
    #[cold]
    pub(in crate::world) unsafe fn reject_pair(
        &self,
        halves: [&Message; 2],
        members: [usize; 2],
        error: Error,
    ) -> Error {
        let ranks = members.map(|member| self.members[member]);
        if self.is_injected(&error) {
            let mut halves = halves.map(Message::clone);
            halves.iter_mut().for_each(|half| drop(half.refusal.take_if(|it| looks_injected(it))));
            if Message::check_pair(&halves[0], &halves[1], ranks).is_ok() {
                let calls = halves.each_ref().map(Message::to_call);
                // SAFETY: the halves are as they were lent, they agree, and they are this thread's.
                unsafe {
                    self.run_half(&calls, |job, planner| {
                        job.bind_message(planner, &calls, members, false)
                    });
                }
            }
        }
        self.with_history(error, &ranks[..if ranks[0] == ranks[1] { 1 } else { 2 }])
    }

    /// Whether refusals like `error` were all put on calls that had none.
    fn is_injected(&self, error: &Error) -> bool {
        let tools = self.world.tools.as_ref();
        looks_injected(error) && tools.is_some_and(|it| !it.has_impostor.load(Ordering::Relaxed))
    }

    /// # Safety
    ///
    /// `bind` binds `calls`, which are lent to this thread alone.
    unsafe fn run_half(
        &self,
        calls: &[Call<'_>],
        bind: impl FnOnce(&mut Job, &Planner) -> Result<Bound>,
    ) {
        // Binding device memory would launch the whole job.
        if calls.iter().any(|call| call.input.on_device() || call.output.on_device()) {
            return;
        }
        let bytes = calls.iter().map(|call| call.input.len() * call.element.size()).max();
        let window_bytes = Some((bytes.unwrap_or(0) / PIECES).max(1));
        let settings = Settings { window_bytes, ..Settings::clone(&self.world.settings) };
        let planner = Planner::new(Arc::new(settings), &self.members, self.world.ranks);
        let mut job = Job::default();
        if bind(&mut job, &planner).is_ok() && job.items() > 1 {
            // SAFETY: the caller's promise, and each item is run once.
            unsafe { job.run(0..job.items() / 2) };
        }
    }

    fn with_history(&self, error: Error, ranks: &[usize]) -> Error {
        if error.kind() != ErrorKind::Mismatch {
            return error;
        }
        let report = format!("{error}{}", self.world.history(ranks.iter().copied()));
        Error::new(error.kind(), report).with_ranks(error.ranks().iter().copied())
    }
}
