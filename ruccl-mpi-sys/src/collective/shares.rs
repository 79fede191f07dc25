//! The ways in which a collective's arguments divide a buffer.

use std::ffi::c_int;
use std::sync::Arc;

use crate::Result;
use crate::argument::Arg;
use crate::datatype::Items;
use crate::memory::{Buffer, Span};
use crate::sys::MPI_Datatype;

/// How a call divides a buffer among its peers. It is read only on ranks where it is significant.
#[derive(Clone, Copy)]
pub(crate) enum Shares {
    /// The same items for every peer.
    Same(Buffer, Arg<c_int>, Arg<MPI_Datatype>),
    /// This many for each, end to end.
    Even(Buffer, Arg<c_int>, Arg<MPI_Datatype>),
    /// Counts, and displacements in items.
    Uneven(Buffer, Arg<*const c_int>, Arg<*const c_int>, Arg<MPI_Datatype>),
    /// Counts, displacements in bytes, and datatypes.
    Typed(Buffer, Arg<*const c_int>, Offsets, Arg<*const MPI_Datatype>),
}

#[derive(Clone, Copy)]
pub(crate) enum Offsets {
    Narrow(Arg<*const c_int>),
    Wide(Arg<*const isize>),
}

impl Offsets {
    pub(crate) fn list(self, len: usize) -> Result<Vec<i128>> {
        Ok(match self {
            Self::Narrow(list) => list.list(len)?.iter().map(|it| it.value().into()).collect(),
            Self::Wide(list) => list.list(len)?.iter().map(|it| it.value() as i128).collect(),
        })
    }
}

impl Shares {
    pub(super) fn is_even(self) -> bool {
        matches!(self, Self::Same(..) | Self::Even(..))
    }

    pub(super) fn spans(self, peers: usize) -> Result<Vec<Span>> {
        match self {
            Self::Same(buffer, count, datatype) => {
                Ok(vec![Span::of(buffer, count, datatype)?; peers])
            }
            Self::Even(buffer, count, datatype) => {
                let items = Items::of(count, datatype)?;
                let stride = items.count() as i128 * items.datatype().extent as i128;
                (0..peers).map(|peer| buffer.span(peer as i128 * stride, items.clone())).collect()
            }
            Self::Uneven(buffer, counts, offsets, datatype) => {
                let datatype = datatype.committed()?;
                let shares =
                    counts.list(peers)?.into_iter().zip(Offsets::Narrow(offsets).list(peers)?);
                let span = |(count, offset): (Arg<c_int>, i128)| {
                    let items = Items::new(count.count()?, Arc::clone(&datatype))?;
                    buffer.span(offset * datatype.extent as i128, items)
                };
                shares.map(span).collect()
            }
            Self::Typed(buffer, counts, offsets, datatypes) => {
                let items = counts.list(peers)?.into_iter().zip(datatypes.list(peers)?);
                let items = items.map(|(count, datatype)| Items::unless_empty(count, datatype));
                items
                    .zip(offsets.list(peers)?)
                    .map(|(items, offset)| buffer.span(offset, items?))
                    .collect()
            }
        }
    }
}
