//! Where non-blocking collectives queue.

use std::collections::BTreeMap;
use std::sync::Arc;

use ruccl_core::Error;
use ruccl_core::backend::Call;

use super::caller::{Caller, Ticket};
use super::meeting::Meeting;
use super::wait::Target;
use crate::sync::{AtomicU64, Mutex, Ordering};

#[derive(Default)]
pub(super) struct Board {
    /// The highest number that has been posted.
    latest: AtomicU64,
    /// Whoever takes an entry out leads its meeting.
    entries: Mutex<BTreeMap<u64, Entry>>,
}

struct Entry {
    calls: Vec<Option<Call<'static>>>,
    missing: usize,
    meeting: Arc<Meeting>,
}

impl Board {
    /// Whether some member has posted this number or a later one.
    #[inline]
    pub(super) fn has_reached(&self, number: u64) -> bool {
        self.latest.load(Ordering::Acquire) >= number
    }

    /// Gives `look` a test for whether a member has yet to post `number`, unless all have.
    pub(super) fn with_absent<R>(
        &self,
        number: u64,
        look: impl FnOnce(&dyn Fn(usize) -> bool) -> R,
    ) -> Option<R> {
        self.entries.lock().get(&number).map(|entry| look(&|member| entry.calls[member].is_none()))
    }

    /// The members that have posted `number`, with their calls in words.
    pub(super) fn posted(&self, number: u64) -> Vec<(usize, String)> {
        let entries = self.entries.lock();
        let calls = entries.get(&number).into_iter().flat_map(|entry| &entry.calls).enumerate();
        calls.filter_map(|(member, call)| Some((member, call.as_ref()?.to_string()))).collect()
    }

    pub(super) fn cancel(&self, cause: &Error) {
        for entry in std::mem::take(&mut *self.entries.lock()).into_values() {
            // SAFETY: this thread took the entry out.
            unsafe { entry.meeting.conclude(Err(cause.clone())) };
        }
    }
}

impl Caller {
    /// Posts this member's call `number`, and leads it if it is the last.
    ///
    /// # Safety
    ///
    /// The call stays lent until the ticket is finished. Each number is posted once.
    pub(super) unsafe fn post_on_board(
        &self,
        number: u64,
        call: Call<'static>,
        background: bool,
    ) -> Ticket {
        let (group, board) = (&self.group, &self.group.board);
        let mut entries = board.entries.lock();
        if let Err(cause) = group.gate.check() {
            return Ticket::failed(self.clone(), cause);
        }
        let entry = entries.entry(number).or_insert_with(|| Entry {
            calls: vec![None; group.members.len()],
            missing: group.members.len(),
            meeting: Arc::new(Meeting::new()),
        });
        let is_first = entry.missing == group.members.len();
        let ticket = Ticket {
            caller: self.clone(),
            meeting: Arc::clone(&entry.meeting),
            target: Target::Board(number, Arc::clone(&entry.meeting)),
            doing: self.describe_call(&call, number),
            bytes: call.input.len().max(call.output.len()) * call.element.size(),
            entered: call.entered.clone(),
            polled: false,
        };
        entry.calls[self.member] = Some(call);
        entry.missing -= 1;
        let complete = if entry.missing == 0 { entries.remove(&number) } else { None };
        board.latest.fetch_max(number, Ordering::AcqRel);
        drop(entries);

        if let Some(Entry { calls, meeting, .. }) = complete {
            let calls = |member: usize| calls[member].as_ref().expect("every member has posted");
            // SAFETY: this thread took the entry out, and each member keeps its call lent.
            let led = unsafe {
                group.lead((&meeting, Meeting::ONCE), &group.members, |job| {
                    group.bind(job, number, calls, true)
                })
            };
            if background {
                group.world.progress.adopt(led, group, meeting);
            }
        } else if is_first {
            // Members that are seated for this number must move here.
            group.world.monitor.wake(group.members.iter().copied());
        }
        ticket
    }
}
