//! Host memory that a call may use until it ends.

use std::ops::Range;

use ruccl_core::backend::Region;
use ruccl_core::kernel::{Kernel, Operands};
use ruccl_core::{ElementType, Error, Result};
use smallvec::SmallVec;

/// Bytes that one call has to itself.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    address: *mut u8,
    len: usize,
}

// SAFETY: only the call that it was made for uses it, and one thread at a time polls that call.
unsafe impl Send for Span {}
// SAFETY: a shared span is only ever copied, and by the thread that polls its call.
unsafe impl Sync for Span {}

impl Span {
    /// No bytes, at an address that is aligned for every element type.
    pub(crate) const EMPTY: Self = Self { address: std::ptr::dangling_mut::<u64>().cast(), len: 0 };

    /// # Safety
    ///
    /// The bytes are initialised, and stay valid for as long as the span, its parts, and the MPI
    /// requests made on them are in use. Nothing else writes them meanwhile. They are written
    /// through the span only if they are writable, and only with valid elements.
    pub(crate) unsafe fn new(address: *mut u8, len: usize) -> Self {
        Self { address, len }
    }

    /// # Safety
    ///
    /// As for [`new`](Self::new). The region is on the host, unless it is empty.
    #[inline]
    pub(crate) unsafe fn of(region: Region, element: ElementType) -> Self {
        Self { address: region.address(), len: region.len() * element.size() }
    }

    /// # Safety
    ///
    /// The span is only read, and only while `bytes` is borrowed.
    #[inline]
    pub(crate) unsafe fn reading(bytes: &[u8]) -> Self {
        Self { address: bytes.as_ptr().cast_mut(), len: bytes.len() }
    }

    pub(crate) fn address(self) -> *mut u8 {
        self.address
    }

    pub(crate) fn len(self) -> usize {
        self.len
    }

    /// As much of `range` as lies within the span.
    pub(crate) fn part(self, range: Range<usize>) -> Self {
        let end = range.end.min(self.len);
        let start = range.start.min(end);
        Self { address: self.address.wrapping_add(start), len: end - start }
    }

    /// The `index`th of the parts of `size` bytes. The last is short, and any later is empty.
    pub(crate) fn window(self, index: usize, size: usize) -> Self {
        self.part(index * size..(index + 1) * size)
    }

    /// Consecutive parts of these lengths.
    pub(crate) fn split(self, lens: &[usize]) -> Vec<Self> {
        let next = |start: &mut usize, len: &usize| {
            *start += len;
            Some(self.part(*start - len..*start))
        };
        lens.iter().scan(0, next).collect()
    }

    pub(crate) fn append_to(self, bytes: &mut Vec<u8>) {
        // SAFETY: the span is initialised, and nothing writes it during the copy.
        bytes.extend_from_slice(unsafe { std::slice::from_raw_parts(self.address, self.len) });
    }

    pub(crate) fn fill(self, bytes: &[u8]) {
        // SAFETY: the source is only read, and outlives the copy.
        self.copy_from(unsafe { Self::reading(bytes) });
    }

    pub(crate) fn copy_from(self, source: Self) {
        assert_eq!(self.len, source.len);
        if self.address != source.address {
            // SAFETY: both spans are valid for this length, and `copy_from` allows them to overlap.
            unsafe { self.address.copy_from(source.address, self.len) };
        }
    }

    /// Folds `sources` into `destinations`, each of which is exactly one of them or overlaps none.
    #[inline]
    pub(crate) fn fold(
        kernel: Kernel,
        sources: impl IntoIterator<Item = Self>,
        destinations: impl IntoIterator<Item = Self>,
        (weights, divisor): (&[usize], usize),
    ) -> Result<()> {
        let (mut shortest, mut bytes) = (usize::MAX, 0);
        let mut address = |span: Self| {
            (shortest, bytes) = (shortest.min(span.len), bytes.max(span.len));
            span.address
        };
        let (mut from, mut to) = (SmallVec::<[_; 8]>::new(), SmallVec::<[_; 2]>::new());
        sources.into_iter().for_each(|source| from.push(address(source).cast_const()));
        destinations.into_iter().for_each(|destination| to.push(address(destination)));
        if shortest != bytes || from.is_empty() {
            return Err(Error::device("the ranks sent data of different lengths to one fold"));
        }
        let operands = Operands { sources: &from, destinations: &to, bytes, divisor };
        // SAFETY: the operands are valid and equally long, and overlap only as the kernel allows.
        unsafe { kernel.run_weighted(&operands, weights) };
        Ok(())
    }
}

/// Working space, aligned for every element type.
#[derive(Default)]
pub(crate) struct Scratch(Vec<u64>);

impl Scratch {
    /// Its first `len` bytes, or none if it cannot grow to that.
    ///
    /// # Safety
    ///
    /// The scratch, which may move, outlives every use of the span, and gives no other meanwhile.
    pub(crate) unsafe fn span(&mut self, len: usize) -> Option<Span> {
        let words = len.div_ceil(size_of::<u64>());
        if words > self.0.len() {
            self.0 = Vec::new();
            self.0.try_reserve_exact(words).ok()?;
            self.0.resize(words, 0);
        }
        // SAFETY: the words are initialised, cover the length, and outlive every use of the span.
        Some(unsafe { Span::new(self.0.as_mut_ptr().cast(), len) })
    }
}
