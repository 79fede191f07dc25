//! Lent memory, with its type and lifetime erased.

use std::any::Any;
use std::ops::Range;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::ptr::NonNull;

use crate::ElementType;

/// Where a lent buffer lies. It is only an address: whoever made it says how long it is valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    pub(crate) address: *mut u8,
    pub(crate) len: usize,
    /// Present for device memory. Its loan keeps what it points to.
    pub(crate) handle: Option<NonNull<Handle>>,
}

/// What an engine calls an allocation, unless it goes by address.
pub(crate) type Handle = Option<Box<dyn Any + Send + Sync>>;

// SAFETY: a region gives no access by itself, and elements may be used from any thread.
unsafe impl Send for Region {}
// SAFETY: a shared region gives only its address and length, and a handle, which is `Sync`.
unsafe impl Sync for Region {}
// Safe code cannot follow either pointer.
impl UnwindSafe for Region {}
impl RefUnwindSafe for Region {}

impl Region {
    /// No elements.
    pub const EMPTY: Self = Self {
        // Aligned for every element type, so that it can be made into an empty slice.
        address: std::ptr::dangling_mut::<u64>().cast(),
        len: 0,
        handle: None,
    };

    /// `len` elements of host memory, such as a back end's own copy of a buffer.
    #[inline]
    pub fn host(address: *mut u8, len: usize) -> Self {
        Self { address, len, handle: None }
    }

    /// The first element, in the address space of the host or of the device. For memory that has a
    /// [`handle`](Self::handle), it is only the offset.
    #[inline]
    pub fn address(self) -> *mut u8 {
        self.address
    }

    /// The number of elements.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Whether only the device's engine can reach it.
    #[inline]
    pub fn on_device(self) -> bool {
        self.handle.is_some()
    }

    /// For device memory that was lent [with a handle](crate::engine::Resident::with_handle) of type
    /// `H`, that handle, and the offset of the first element within its allocation, in bytes.
    ///
    /// # Safety
    ///
    /// The region stays lent for `'a`, as a job's do while it is being launched.
    pub unsafe fn handle<'a, H: Any>(self) -> Option<(&'a H, usize)> {
        // SAFETY: the loan keeps the handle, and nothing writes to it.
        let handle = unsafe { self.handle?.as_ref() }.as_ref()?;
        Some((handle.downcast_ref()?, self.address.addr()))
    }

    /// The same memory, counted in bytes and not in `element`s.
    #[inline]
    #[must_use]
    pub fn as_bytes(self, element: ElementType) -> Self {
        self.cast(element, ElementType::U8)
    }

    /// The same memory, counted in the type `to` and not in `from`, whose size is a multiple of it.
    #[inline]
    #[must_use]
    pub fn cast(self, from: ElementType, to: ElementType) -> Self {
        Self { len: self.len.saturating_mul(from.size() / to.size()), ..self }
    }

    /// The elements in `range`, if they are all within the region.
    #[inline]
    pub fn slice(self, range: Range<usize>, element: ElementType) -> Option<Self> {
        (range.start <= range.end && range.end <= self.len).then(|| Self {
            address: self.address.wrapping_add(range.start * element.size()),
            len: range.len(),
            ..self
        })
    }
}
