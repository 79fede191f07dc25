//! The happens-before relation between operations.
//!
//! Vector clocks would need memory quadratic in the number of blocks. This module stores only the
//! edges, and searches backwards along them. Searches are usually short, because a plan
//! synchronises close to the accesses that it protects.

use std::collections::{HashMap, VecDeque};

use crate::formats::Result;
use crate::limits::{MAX_ORDER_SEARCH, within};

/// A moment in a run. An event has a higher number than all that happen before it.
pub(super) type Event = u32;

/// A chain of events, each after the one before, such as the operations of one block.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Timeline(u32);

#[derive(Default)]
pub(super) struct Order {
    /// For each event, its timeline and the end of its run of `causes`.
    events: Vec<(Timeline, usize)>,
    causes: Vec<Event>,
    /// For each timeline, its latest event.
    latest: Vec<Option<Event>>,
    /// For two timelines, an event of the first and one of the second that happens before it.
    known: HashMap<(Timeline, Timeline), (Event, Event)>,
    /// For each timeline, the event that the current search is looking for.
    wanted: Vec<Option<Event>>,
    /// For each event, the last search that reached it.
    reached: Vec<usize>,
    work: usize,
}

impl Order {
    pub(super) fn new_timeline(&mut self) -> Timeline {
        self.latest.push(None);
        self.wanted.push(None);
        Timeline(self.latest.len() as u32 - 1)
    }

    pub(super) fn latest(&self, timeline: Timeline) -> Option<Event> {
        self.latest[timeline.0 as usize]
    }

    /// Adds an event to `timeline`, that also happens after `causes`.
    pub(super) fn push(
        &mut self,
        timeline: Timeline,
        causes: impl IntoIterator<Item = Event>,
    ) -> Event {
        let event = self.events.len() as Event;
        self.causes.extend(causes);
        self.causes.extend(self.latest[timeline.0 as usize].replace(event));
        self.events.push((timeline, self.causes.len()));
        self.reached.push(0);
        event
    }

    /// Counts work towards the limit.
    pub(super) fn spend(&mut self, work: usize) -> Result<()> {
        self.work = within("ordering links to follow", self.work + work, MAX_ORDER_SEARCH)?;
        Ok(())
    }

    pub(super) fn happens_before(&mut self, earlier: Event, later: Event) -> Result<bool> {
        Ok(self.find_unordered(&[earlier], later)?.is_none())
    }

    /// One of `earlier` that is not `later` and does not happen before it.
    pub(super) fn find_unordered(
        &mut self,
        earlier: &[Event],
        later: Event,
    ) -> Result<Option<Event>> {
        let (mut missing, mut oldest) = (0, later);
        for &event in earlier {
            if !self.is_known(event, later) {
                let timeline = self.timeline(event);
                let wanted = &mut self.wanted[timeline.0 as usize];
                missing += usize::from(wanted.is_none());
                *wanted = (*wanted).max(Some(event));
                oldest = oldest.min(event);
            }
        }
        if missing == 0 || self.search(later, oldest, missing)? {
            return Ok(None);
        }
        let still_wanted =
            |&event: &Event| self.wanted[self.events[event as usize].0.0 as usize].take();
        Ok(earlier.iter().filter_map(still_wanted).min())
    }

    fn timeline(&self, event: Event) -> Timeline {
        self.events[event as usize].0
    }

    fn is_known(&self, earlier: Event, later: Event) -> bool {
        let timelines = (self.timeline(later), self.timeline(earlier));
        if timelines.0 == timelines.1 {
            return earlier <= later;
        }
        self.known
            .get(&timelines)
            .is_some_and(|&(effect, cause)| earlier <= cause && effect <= later)
    }

    /// Walks back from `later` as far as `oldest`. Returns whether it met all `missing` events.
    fn search(&mut self, later: Event, oldest: Event, mut missing: usize) -> Result<bool> {
        self.spend(1)?;
        let this_search = self.work;
        let mut frontier = VecDeque::from([later]);
        while let Some(event) = frontier.pop_front() {
            let start = event.checked_sub(1).map_or(0, |before| self.events[before as usize].1);
            let causes = start..self.events[event as usize].1;
            self.spend(causes.len())?;
            for index in causes {
                let cause = self.causes[index];
                if cause < oldest || self.reached[cause as usize] == this_search {
                    continue;
                }
                self.reached[cause as usize] = this_search;
                frontier.push_back(cause);
                let timeline = self.timeline(cause);
                if self.wanted[timeline.0 as usize].take_if(|wanted| *wanted <= cause).is_some() {
                    self.known.insert((self.timeline(later), timeline), (later, cause));
                    missing -= 1;
                }
            }
            if missing == 0 {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
