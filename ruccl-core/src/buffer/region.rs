//! Lent memory, with its type and lifetime erased.

use std::any::Any;
use std::ops::Range;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::ptr::NonNull;

use crate::ElementType;

/// The address and length of a lent buffer. A region has no lifetime: the code that made it decides
/// how long it is valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    pub(crate) address: *mut u8,
    pub(crate) len: usize,
    /// The handle of device memory. The region's loan keeps it alive.
    pub(crate) handle: Option<NonNull<Handle>>,
}

/// An engine's identifier for an allocation, or `None` if the engine uses addresses.
pub(crate) type Handle = Option<Box<dyn Any + Send + Sync>>;

// SAFETY: a region gives no access by itself, and elements may be used from any thread.
unsafe impl Send for Region {}
// SAFETY: a shared region gives only its address and length, and a handle, which is `Sync`.
unsafe impl Sync for Region {}
// Safe code cannot follow either pointer.
impl UnwindSafe for Region {}
impl RefUnwindSafe for Region {}

impl Region {
    /// The region with no elements.
    pub const EMPTY: Self = Self {
        // Aligned for every element type, so that it can be made into an empty slice.
        address: std::ptr::dangling_mut::<u64>().cast(),
        len: 0,
        handle: None,
    };

    /// Returns a region of `len` elements in host memory, such as a back end's own copy of a
    /// buffer.
    #[inline]
    pub fn host(address: *mut u8, len: usize) -> Self {
        Self { address, len, handle: None }
    }

    /// The address of the first element, on the host or on the device. For memory that has a
    /// [`handle`](Self::handle), this is only the offset.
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

    /// Whether the region is device memory, which only the device's engine can access.
    #[inline]
    pub fn on_device(self) -> bool {
        self.handle.is_some()
    }

    /// Returns the allocation's handle and the byte offset of the first element, if the memory was
    /// lent [with a handle](crate::engine::Resident::with_handle) of type `H`.
    ///
    /// # Safety
    ///
    /// The region stays lent for `'a`, as a job's do while it is being launched.
    pub unsafe fn handle<'a, H: Any>(self) -> Option<(&'a H, usize)> {
        // SAFETY: the loan keeps the handle, and nothing writes to it.
        let handle = unsafe { self.handle?.as_ref() }.as_ref()?;
        Some((handle.downcast_ref()?, self.address.addr()))
    }

    /// Returns the same memory with its length in bytes, given that it holds `element`s.
    #[inline]
    #[must_use]
    pub fn as_bytes(self, element: ElementType) -> Self {
        self.cast(element, ElementType::U8)
    }

    /// Returns the same memory with its length in elements of `to`. The size of `from`, the current
    /// type, must be a multiple of the size of `to`.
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
