//! Host memory that a call may use until it ends.

use std::ops::Range;

use ruccl_core::kernel::{Kernel, Operands};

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
        self.copy_from(unsafe { Self::new(bytes.as_ptr().cast_mut(), bytes.len()) });
    }

    pub(crate) fn copy_from(self, source: Self) {
        assert_eq!(self.len, source.len);
        if self.address != source.address {
            // SAFETY: both spans are valid for this length, and `copy_from` allows them to overlap.
            unsafe { self.address.copy_from(source.address, self.len) };
        }
    }

    /// Folds `sources` into the span, which is either exactly one of them or overlaps none.
    pub(crate) fn fold(self, kernel: Kernel, sources: &[Self]) {
        assert!(!sources.is_empty() && sources.iter().all(|source| source.len == self.len));
        let sources: Vec<_> = sources.iter().map(|source| source.address.cast_const()).collect();
        let (destinations, divisor) = (&[self.address], sources.len());
        // SAFETY: the operands are valid and equally long, and overlap only as the kernel allows.
        unsafe {
            kernel.run(&Operands { sources: &sources, destinations, bytes: self.len, divisor })
        }
    }
}

/// Working space, aligned for every element type.
pub(crate) struct Scratch {
    words: Vec<u64>,
    len: usize,
}

impl Scratch {
    /// For sizes that a window bounds.
    pub(crate) fn new(len: usize) -> Self {
        Self { words: vec![0; len.div_ceil(size_of::<u64>())], len }
    }

    /// For sizes that the user chose.
    pub(crate) fn try_new(len: usize) -> Option<Self> {
        let (mut words, count) = (Vec::new(), len.div_ceil(size_of::<u64>()));
        words.try_reserve_exact(count).ok()?;
        words.resize(count, 0);
        Some(Self { words, len })
    }

    /// # Safety
    ///
    /// The scratch, which may move, outlives every use of the span.
    pub(crate) unsafe fn span(&mut self) -> Span {
        // SAFETY: the words are initialised, cover the length, and outlive every use of the span.
        unsafe { Span::new(self.words.as_mut_ptr().cast(), self.len) }
    }
}
