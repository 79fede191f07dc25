//! Type matching. Data matches if its sequence of basic types does, however that lies in memory.

use std::ffi::c_int;
use std::fmt;
use std::sync::Arc;

use ruccl_core::backend::Conflict;

use super::build::narrow;
use super::{Basic, Class, Datatype, basic};
use crate::Result;
use crate::argument::Arg;
use crate::sys::MPI_Datatype;

/// Neighbouring elements of one basic type.
#[derive(Clone, Copy, Debug)]
pub(super) struct Run {
    pub(super) basic: &'static Basic,
    pub(super) len: usize,
}

/// A count and a datatype, whose size in bytes is known not to overflow.
#[derive(Clone, Debug)]
pub(crate) struct Items {
    count: usize,
    datatype: Arc<Datatype>,
}

impl Items {
    pub(crate) fn new(count: usize, datatype: Arc<Datatype>) -> Result<Self> {
        narrow(count as i128 * datatype.size as i128)?;
        Ok(Self { count, datatype })
    }

    pub(crate) fn of(count: Arg<c_int>, datatype: Arg<MPI_Datatype>) -> Result<Self> {
        Self::new(count.count()?, datatype.committed()?)
    }

    /// Like [`of`](Self::of), where the datatype may be null if there are no items.
    pub(crate) fn unless_empty(count: Arg<c_int>, datatype: Arg<MPI_Datatype>) -> Result<Self> {
        if count.value() == 0 { Ok(Self::none()) } else { Self::of(count, datatype) }
    }

    pub(crate) fn none() -> Self {
        Self::predefined(0, "MPI_BYTE")
    }

    /// `count` items of the basic type `name`.
    pub(crate) fn predefined(count: usize, name: &str) -> Self {
        Self { count, datatype: Arc::new(Datatype::of(basic::named(name))) }
    }

    pub(crate) fn count(&self) -> usize {
        self.count
    }

    pub(crate) fn datatype(&self) -> &Arc<Datatype> {
        &self.datatype
    }

    pub(crate) fn bytes(&self) -> usize {
        self.count * self.datatype.size
    }

    /// Checks that `sent` is these items or, if it `may_be_shorter`, their beginning.
    pub(crate) fn accept(&self, sent: &Self, may_be_shorter: bool) -> Result<(), Conflict> {
        let aspect = if !self.begins_like(sent) {
            "datatype"
        } else if sent.bytes() > self.bytes() || sent.bytes() < self.bytes() && !may_be_shorter {
            "count"
        } else {
            return Ok(());
        };
        Err(Conflict { aspect, given: sent.to_string(), expected: self.to_string() })
    }

    /// Whether the two have the same basic types, as far as the shorter goes.
    fn begins_like(&self, other: &Self) -> bool {
        let is_packed =
            |it: &Self| matches!(it.datatype.runs[..], [run] if run.basic.class == Class::Packed);
        if Arc::ptr_eq(&self.datatype, &other.datatype) || is_packed(self) || is_packed(other) {
            return true;
        }
        // Two periodic sequences that agree for the sum of their periods agree for ever.
        let periods = self.datatype.size.saturating_add(other.datatype.size);
        let mut bytes = self.bytes().min(other.bytes()).min(periods);
        let mut sequences = [self, other].map(Self::endless_runs);
        let mut runs = [None, None];
        while bytes > 0 {
            let [ours, theirs] = [0, 1].map(|side| runs[side].or_else(|| sequences[side].next()));
            let Some((ours, theirs)) = ours.zip(theirs).filter(|(a, b)| a.0 == b.0) else {
                return false;
            };
            let step = ours.1.min(theirs.1).min(bytes);
            runs =
                [ours, theirs].map(|(basic, left)| (left > step).then_some((basic, left - step)));
            bytes -= step;
        }
        true
    }

    /// Each run's basic type and size in bytes.
    fn endless_runs(&self) -> impl Iterator<Item = (&'static Basic, usize)> {
        let runs = &self.datatype.runs;
        let bytes = |run: &Run| if runs.len() == 1 { usize::MAX } else { run.len * run.basic.size };
        runs.iter().cycle().map(move |run| (run.basic, bytes(run)))
    }
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.len {
            1 => f.write_str(self.basic.name),
            len => write!(f, "{len} x {}", self.basic.name),
        }
    }
}

impl fmt::Display for Items {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} x {}", self.count, self.datatype)
    }
}
