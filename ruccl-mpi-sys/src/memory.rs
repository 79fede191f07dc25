//! The program's buffers, and the packed copies that travel in their place.
//!
//! A buffer is packed when its call starts, and unpacked when the call is completed.

use std::ffi::{c_int, c_void};
use std::fmt;
use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;

use crate::argument::Arg;
use crate::datatype::Items;
use crate::sys::{MPI_Datatype, MPI_ERR_BUFFER};
use crate::wire::Bytes;
use crate::{Error, Result, mistake};

/// No system maps memory below this address.
const FIRST_PAGE: isize = 4096;

/// The address that a call was given for a buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Buffer {
    address: usize,
    name: &'static str,
}

impl From<Arg<*const c_void>> for Buffer {
    fn from(buffer: Arg<*const c_void>) -> Self {
        Self { address: buffer.value().expose_provenance(), name: buffer.name() }
    }
}

impl From<Arg<*mut c_void>> for Buffer {
    fn from(buffer: Arg<*mut c_void>) -> Self {
        buffer.as_const().into()
    }
}

impl Buffer {
    /// The `items` that begin `offset` bytes in, which the call's arguments must say are there.
    pub(crate) fn span(self, offset: i128, items: Items) -> Result<Span> {
        let Self { address, name } = self;
        if items.bytes() == 0 {
            return Ok(Span::nowhere(items));
        }
        let (datatype, start) = (items.datatype(), address as i128 + offset);
        datatype.true_reach(0, items.count())?;
        // A null buffer is `MPI_BOTTOM` to a datatype that holds whole addresses.
        if datatype.true_reach(start, items.count())?.start < FIRST_PAGE {
            let problem = if address == 0 { "is null" } else { "leads to no valid address" };
            let problem = format!("{name} {problem}, and should hold {items}");
            return Err(Error::of_class(MPI_ERR_BUFFER, problem));
        }
        Ok(Span { address: Some(start as isize), name, items })
    }
}

/// Items in the program's memory, which stay valid until their call is complete.
#[derive(Clone, Debug)]
pub(crate) struct Span {
    /// None if there are no bytes, or if they are to be thrown away.
    address: Option<isize>,
    pub(crate) name: &'static str,
    items: Items,
}

impl Span {
    pub(crate) fn of(
        buffer: impl Into<Buffer>,
        count: Arg<c_int>,
        datatype: Arg<MPI_Datatype>,
    ) -> Result<Self> {
        buffer.into().span(0, Items::of(count, datatype)?)
    }

    /// Items that a call receives and does not store.
    pub(crate) fn nowhere(items: Items) -> Self {
        Self { address: None, name: "", items }
    }

    /// Runs `call`, which must complete whatever it starts, on `ints`.
    pub(crate) fn lend<T>(ints: &mut [c_int], call: impl FnOnce(Self) -> Result<T>) -> Result<T> {
        let buffer =
            Buffer { address: ints.as_mut_ptr().expose_provenance(), name: "a list of ranks" };
        call(buffer.span(0, Items::predefined(ints.len(), "MPI_INT"))?)
    }

    pub(crate) fn items(&self) -> &Items {
        &self.items
    }

    pub(crate) fn bytes(&self) -> usize {
        self.items.bytes()
    }

    /// Its addresses, if it has no gaps.
    pub(crate) fn as_range(&self) -> Option<Range<usize>> {
        self.blocks().next().filter(|block| block.len() == self.bytes())
    }

    fn blocks(&self) -> impl Iterator<Item = Range<usize>> {
        self.address.into_iter().flat_map(|address| {
            let blocks = self.items.datatype().blocks(self.items.count());
            blocks
                .map(move |block| (address + block.start) as usize..(address + block.end) as usize)
        })
    }

    /// Gives `visit` the bytes of each block.
    fn read(&self, mut visit: impl FnMut(&[u8])) {
        for block in self.blocks() {
            let start = std::hint::black_box(with_exposed_provenance_mut(block.start));
            // SAFETY: the program lent these bytes to a call that is not complete. It may not have
            // initialized them. They are only copied and compared, and the compiler cannot see their past.
            visit(unsafe { std::slice::from_raw_parts(start, block.len()) });
        }
    }

    /// Fails if two of its elements share a byte, which the standard allows only in a send.
    pub(crate) fn check_writable(&self) -> Result<()> {
        let problem = || mistake(format!("elements of the datatype of {} overlap", self.name));
        if self.address.is_some() && self.items.datatype().overlaps(self.items.count()) {
            Err(problem())
        } else {
            Ok(())
        }
    }

    /// Stores `packed`, or as much as fits, and returns the rest. It must be a call's output.
    pub(crate) fn unpack<'a>(&self, packed: &'a [u8]) -> &'a [u8] {
        let (mut own, rest) = packed.split_at(packed.len().min(self.bytes()));
        for block in self.blocks() {
            let Some(bytes) =
                own.split_off(..block.len().min(own.len())).filter(|it| !it.is_empty())
            else {
                break;
            };
            let destination = with_exposed_provenance_mut::<u8>(block.start);
            // SAFETY: the program lent these bytes for a call to write, and `packed` is a copy.
            unsafe { destination.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        }
        rest
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.items.fmt(f)
    }
}

/// The bytes of `spans`, end to end.
pub(crate) fn pack(spans: &[Span]) -> Bytes {
    let mut packed = Bytes::zeroed(spans.iter().map(Span::bytes).fold(0, usize::saturating_add));
    let mut next = 0;
    for span in spans {
        span.read(|block| {
            packed[next..][..block.len()].copy_from_slice(block);
            next += block.len();
        });
    }
    packed
}

/// Whether `spans` still hold what was `packed` from them.
pub(crate) fn still_holds(spans: &[Span], packed: &[u8]) -> bool {
    let mut rest = Some(packed);
    for span in spans {
        span.read(|block| rest = rest.and_then(|rest| rest.strip_prefix(block)));
    }
    rest.is_some()
}
