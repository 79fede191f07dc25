//! The memory that a rank's unfinished calls use. While one call writes a range, no other may use
//! it.
//!
//! Buffers with gaps are not checked, because they may legally interleave.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use crate::heading::Heading;
use crate::memory::Span;
use crate::{Result, link, mistake};

pub(crate) static CLAIMS: Mutex<Claims> =
    Mutex::new(Claims { reads: Ranges::EMPTY, writes: Ranges::EMPTY });

pub(crate) struct Claims {
    pub(crate) reads: Ranges,
    pub(crate) writes: Ranges,
}

/// Ranges of addresses, each with the call that uses it.
pub(crate) struct Ranges {
    /// By their starts, their ends and the addresses of their calls.
    all: BTreeMap<[usize; 3], Arc<Heading>>,
    /// None is longer, which bounds a search.
    longest: usize,
}

impl Claims {
    /// Fails if `user` is about to read what another call, or itself, will write.
    pub(crate) fn check_read(&self, span: &Span, user: &Arc<Heading>) -> Result<()> {
        refuse(span, user, self.writes.overlapping(span).next())
    }

    pub(crate) fn claim_write(&mut self, span: &Span, user: &Arc<Heading>) -> Result<()> {
        span.check_writable()?;
        // MPICH's own tests do both, and read none of it: they have several messages in one buffer at
        // once, and give MPI_Alltoallw displacements in items where it takes bytes.
        let is_tolerated =
            |(range, owner): &(Range<usize>, &Arc<Heading>)| match Arc::ptr_eq(owner, user) {
                true => user.entry.name.ends_with("lltoallw"),
                false => span.as_range().as_ref() == Some(range),
            };
        let is_refused = |claim: &_| link::welcome().is_strict || !is_tolerated(claim);
        for ranges in [&self.writes, &self.reads] {
            refuse(span, user, ranges.overlapping(span).next().filter(is_refused))?;
            for (_, owner) in ranges.overlapping(span) {
                user.shares_buffer.store(true, Ordering::Relaxed);
                // Whoever marked that one marked the other receives too.
                if owner.shares_buffer.swap(true, Ordering::Relaxed)
                    && std::ptr::eq(ranges, &self.writes)
                {
                    break;
                }
            }
        }
        self.writes.add(span, user);
        Ok(())
    }
}

impl Ranges {
    const EMPTY: Self = Self { all: BTreeMap::new(), longest: 0 };

    pub(crate) fn add(&mut self, span: &Span, owner: &Arc<Heading>) {
        if let Some(key) = key(span, owner) {
            self.longest = self.longest.max(span.bytes());
            self.all.insert(key, Arc::clone(owner));
        }
    }

    pub(crate) fn remove(&mut self, spans: &[Span], owner: &Arc<Heading>) {
        spans
            .iter()
            .filter_map(|span| key(span, owner))
            .for_each(|key| drop(self.all.remove(&key)));
        if self.all.is_empty() {
            self.longest = 0;
        }
    }

    fn overlapping(&self, span: &Span) -> impl Iterator<Item = (Range<usize>, &Arc<Heading>)> {
        let Range { start, end } = span.as_range().unwrap_or(0..0);
        let near = self.all.range([start.saturating_sub(self.longest), 0, 0]..[end, 0, 0]);
        near.map(|(key, owner)| (key[0]..key[1], owner)).filter(move |(range, _)| range.end > start)
    }
}

fn key(span: &Span, owner: &Arc<Heading>) -> Option<[usize; 3]> {
    span.as_range().map(|range| [range.start, range.end, Arc::as_ptr(owner).addr()])
}

fn refuse(
    span: &Span,
    user: &Arc<Heading>,
    claim: Option<(Range<usize>, &Arc<Heading>)>,
) -> Result<()> {
    let Some((_, owner)) = claim else { return Ok(()) };
    let other = match Arc::ptr_eq(owner, user) {
        true => "memory that this call also receives into".to_owned(),
        false => format!("the buffer of the unfinished {owner}"),
    };
    Err(mistake(format!("{} ({span}) overlaps {other}", span.name)))
}
