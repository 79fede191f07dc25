//! The memory that a rank's unfinished calls will write, which no other call may use meanwhile.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use ruccl_inprocess::backend::Original;

use crate::description::Description;
use crate::launch::Options;
use crate::memory::Span;
use crate::{Result, invalid};

/// By first address, where each ends and whose it is. Buffers with gaps are left out, since they may
/// lie between each other.
#[derive(Default)]
pub(crate) struct Claims(BTreeMap<usize, (usize, Arc<Description>)>);

impl Claims {
    /// Fails if `span`, which `user` is about to use, overlaps a claim.
    pub(crate) fn check(&self, span: &Span, user: &Arc<Description>) -> Result<()> {
        let Some(range) = span.as_range() else { return Ok(()) };
        match self.0.range(..range.end).next_back() {
            Some((_, (end, owner))) if *end > range.start => {
                let whose = match Arc::ptr_eq(owner, user) {
                    true => "another part that this call receives".to_owned(),
                    false => format!("the buffer of the unfinished {owner}"),
                };
                Err(invalid(format!("{span} of {} overlap {whose}", span.name)))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn claim(&mut self, span: &Span, owner: &Arc<Description>) -> Result<()> {
        span.check_writable()?;
        let is_repeat = |range: Range<usize>| {
            let claim = self.0.get(&range.start);
            claim.is_some_and(|(end, other)| *end == range.end && !Arc::ptr_eq(other, owner))
        };
        // MPICH's own tests do both, and read none of it: they receive several messages into one buffer
        // at once, and give MPI_Alltoallw displacements in items where it takes bytes.
        let is_tolerated =
            span.as_range().is_some_and(is_repeat) || owner.method().ends_with("lltoallw");
        if Options::get().is_strict || !is_tolerated {
            self.check(span, owner)?;
        }
        self.0.extend(span.as_range().map(|range| (range.start, (range.end, Arc::clone(owner)))));
        Ok(())
    }

    pub(crate) fn release(&mut self, span: &Span) {
        span.as_range().map(|range| self.0.remove(&range.start));
    }
}
