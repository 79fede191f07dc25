//! A count and a datatype, and the sequence of basic types by which the checker matches them.

use std::ffi::c_int;
use std::fmt;
use std::sync::Arc;

use super::build::narrow;
use super::{Basic, Class, Datatype, basic};
use crate::Result;
use crate::argument::Arg;
use crate::link::Definitions;
use crate::sys::MPI_Datatype;
use crate::wire::{self, Frame, Signature};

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

    pub(crate) fn for_checker(&self) -> wire::Items {
        static KNOWN: Definitions<Signature> = Definitions::new();
        let define =
            || KNOWN.number(self.datatype.signature(), |signature| Frame::Signature { signature });
        wire::Items {
            count: self.count,
            signature: *self.datatype.signature_number.get_or_init(define),
        }
    }
}

impl Datatype {
    pub(super) fn signature(&self) -> Signature {
        Signature {
            text: self.to_string(),
            runs: self
                .runs
                .iter()
                .map(|run| (run.basic.number, run.len * run.basic.size))
                .collect(),
            is_packed: matches!(self.runs[..], [run] if run.basic.class == Class::Packed),
        }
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
