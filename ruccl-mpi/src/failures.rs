//! The groups that have ended, and whether this rank has recovered with `shrink`.

use foldhash::HashMap;
use ruccl_core::Error;

use crate::packet::GroupId;

/// No error here has a source, whose destructor would be a user's.
#[derive(Default)]
pub(crate) struct Failures {
    ended: HashMap<GroupId, Ending>,
    /// The latest generation that has been aborted.
    aborted: Option<(u64, Ending)>,
    /// The latest generation of any group of this process.
    generation: u64,
    /// The first fatal error that this process has heard of since its last shrink.
    heard: Option<Error>,
    /// The first that its program has been given since then.
    delivered: Option<Error>,
    is_left_out: bool,
}

struct Ending {
    error: Error,
    /// The generation in which it happened.
    generation: u64,
}

impl Failures {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.ended.is_empty() && self.aborted.is_none()
    }

    pub(crate) fn generation(&self) -> u64 {
        self.generation
    }

    fn ending(&self, group: GroupId) -> Option<&Ending> {
        let aborted = self.aborted.as_ref().filter(|(latest, _)| group.generation <= *latest);
        self.ended.get(&group).or(aborted.map(|(_, ending)| ending))
    }

    /// Why the group has ended, if it has.
    pub(crate) fn of(&self, group: GroupId) -> Option<&Error> {
        self.ending(group).map(|ending| &ending.error)
    }

    fn hear(&mut self, generation: u64, error: &Error) -> Ending {
        self.heard.get_or_insert_with(|| error.without_source());
        Ending { error: error.without_source(), generation: generation.max(self.generation) }
    }

    pub(crate) fn end(&mut self, group: GroupId, error: &Error) {
        if !self.ended.contains_key(&group) {
            let ending = self.hear(group.generation, error);
            self.ended.insert(group, ending);
        }
    }

    /// Ends every group of this generation or an earlier one.
    pub(crate) fn abort(&mut self, generation: u64, error: &Error) {
        if self.aborted.as_ref().is_none_or(|(known, _)| *known < generation) {
            self.aborted = Some((generation, self.hear(generation, error)));
        }
    }

    /// Notes that the program has been given a fatal `error`, perhaps by a call on `group`. It does
    /// not count if the rank has shrunk since that group ended.
    pub(crate) fn deliver(&mut self, group: Option<GroupId>, error: &Error) {
        let ending = group.and_then(|group| self.ending(group));
        if ending.is_none_or(|ending| ending.generation >= self.generation) {
            self.delivered.get_or_insert_with(|| error.without_source());
        }
    }

    /// Notes a shrink, whose survivors are a group of this generation.
    pub(crate) fn recover(&mut self, generation: u64) {
        self.generation = self.generation.max(generation);
        (self.heard, self.delivered) = (None, None);
    }

    /// Notes that other ranks have shrunk a group without this one.
    pub(crate) fn leave_out(&mut self) {
        self.is_left_out = true;
    }

    pub(crate) fn heard(&self) -> Option<&Error> {
        self.heard.as_ref()
    }

    /// A fatal error of the program's that no shrink has followed, on this rank or without it.
    pub(crate) fn unrecovered(&self) -> Option<&Error> {
        self.delivered.as_ref().filter(|_| !self.is_left_out)
    }
}
