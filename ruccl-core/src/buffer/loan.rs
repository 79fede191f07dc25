//! Loans: a buffer's address, and whatever must live as long as a call uses it.

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Region;
use super::region::Handle;
use crate::engine::Engine;
use crate::{Element, Error, ErrorKind, Result};

/// A value that lives as long as a loan, and is told when the call has succeeded.
pub(super) trait Keeper: Send {
    fn settle(self: Box<Self>) -> Result<()>;
}

/// Held only for its destructor.
struct Guard<G>(G);

impl<G: Send> Keeper for Guard<G> {
    fn settle(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

/// A host copy that stands in for a buffer. Moving a `Vec` leaves pointers into it valid.
struct Staging<T, F>(Vec<T>, F);

impl<T: Element, F: FnOnce(&[T]) -> Result<()> + Send> Keeper for Staging<T, F> {
    fn settle(self: Box<Self>) -> Result<()> {
        let Self(values, write_back) = *self;
        write_back(&values)
    }
}

/// Device memory that is lent to the [`Engine`] that can access it.
pub struct Resident<'a> {
    address: *mut u8,
    handle: NonNull<Handle>,
    bytes: usize,
    writable: bool,
    engine: EngineId,
    keeper: Box<dyn Keeper + 'a>,
}

pub(super) type EngineId = Option<std::num::NonZeroUsize>;

pub(super) fn engine_id(engine: Option<&Arc<dyn Engine>>) -> EngineId {
    engine.map(|engine| NonNull::from(&**engine).addr())
}

impl<'a> Resident<'a> {
    /// Lends `bytes` bytes at `address`. `guard` is dropped once the call has exited.
    ///
    /// # Safety
    ///
    /// For `'a`, `engine` may read that memory, and write it if `writable`, and nothing else uses
    /// it in a way that conflicts. It is aligned for the elements that it will be lent as.
    pub unsafe fn new(
        engine: &'a Arc<dyn Engine>,
        address: usize,
        bytes: usize,
        writable: bool,
        guard: impl Send + 'a,
    ) -> Self {
        static BY_ADDRESS: Handle = None;
        Self {
            address: std::ptr::without_provenance_mut(address),
            handle: NonNull::from(&BY_ADDRESS),
            bytes,
            writable,
            engine: engine_id(Some(engine)),
            keeper: Box::new(Guard(guard)),
        }
    }

    /// Lends an allocation of `bytes` bytes that has no address, such as an OpenCL or wgpu buffer.
    ///
    /// The engine gets `handle` back, with an offset, from [`Region::handle`]. `handle` is dropped
    /// once the call has exited.
    ///
    /// # Safety
    ///
    /// For `'a`, `engine` may read that memory, and write it if `writable`, and nothing else uses
    /// it in a way that conflicts.
    pub unsafe fn with_handle(
        engine: &'a Arc<dyn Engine>,
        handle: impl Any + Send + Sync,
        bytes: usize,
        writable: bool,
    ) -> Self {
        // Unlike a `Box`, an `Arc` may be moved while there are pointers into it.
        let kept: Arc<Handle> = Arc::new(Some(Box::new(handle)));
        let handle = NonNull::from(&*kept);
        // SAFETY: the caller vouches for the memory, and an offset of 0 is aligned for anything.
        Self { handle, ..unsafe { Self::new(engine, 0, bytes, writable, kept) } }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Returns the same memory without the guard. The caller must keep `self` while the alias is
    /// used.
    pub(super) fn alias<'b>(&self) -> Resident<'b> {
        let &Self { address, handle, bytes, writable, engine, .. } = self;
        Resident { address, handle, bytes, writable, engine, keeper: Box::new(Guard(())) }
    }

    /// Narrows the memory to these `bytes`, or returns `None` if they are out of range.
    pub(super) fn slice(self, bytes: Range<usize>) -> Option<Self> {
        let address = self.address.wrapping_add(bytes.start);
        (bytes.end <= self.bytes).then(|| Self { address, bytes: bytes.len(), ..self })
    }
}

impl fmt::Debug for Resident<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Resident({} bytes at {:p})", self.bytes, self.address)
    }
}

/// The rarely used parts of a loan, kept apart so that lending a slice is cheap.
#[derive(Default)]
pub(super) struct Terms<'a> {
    pub(super) engine: EngineId,
    pub(super) keeper: Option<Box<dyn Keeper + 'a>>,
}

/// Elements that are lent to a call for reading, by [`Buffer::lend`](super::Buffer::lend).
pub struct Loan<'a, T> {
    pub(super) region: Region,
    pub(super) shape: Shape,
    pub(super) terms: Terms<'a>,
    elements: PhantomData<&'a [T]>,
}

/// Elements that are lent to a call for reading and writing, by
/// [`BufferMut::lend_mut`](super::BufferMut::lend_mut).
#[derive(Debug)]
pub struct LoanMut<'a, T>(pub(super) Loan<'a, T>, PhantomData<&'a mut [T]>);

/// The dimensions of a buffer that has more than one; otherwise empty.
pub(crate) type Shape = SmallVec<[usize; 4]>;

impl<'a, T: Element> Loan<'a, T> {
    #[inline]
    fn new(address: *mut T, len: usize, terms: Terms<'a>) -> Self {
        Self {
            region: Region { address: address.cast(), len, handle: None },
            shape: Shape::new(),
            terms,
            elements: PhantomData,
        }
    }

    /// Lends host memory without copying it.
    #[inline]
    pub fn host(values: &'a [T]) -> Self {
        Self::new(values.as_ptr().cast_mut(), values.len(), Terms::default())
    }

    /// Lends a copy, for a buffer whose elements are not one slice of host memory.
    pub fn staged(values: Vec<T>) -> Self {
        LoanMut::staged(values, |_| Ok(())).0
    }

    /// Lends device memory without copying it.
    pub fn resident(memory: Resident<'a>) -> Self {
        let terms = Terms { engine: memory.engine, keeper: Some(memory.keeper) };
        let mut loan = Self::new(memory.address.cast(), memory.bytes / size_of::<T>(), terms);
        loan.region.handle = Some(memory.handle);
        loan
    }

    /// States the buffer's dimensions, so that ranks whose shapes differ get a mismatch. A buffer
    /// with fewer than two dimensions matches any shape of its length.
    #[must_use]
    pub fn with_shape(mut self, shape: &[usize]) -> Self {
        self.shape = Shape::from_slice(if shape.len() > 1 { shape } else { &[] });
        self
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.region.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.region.is_empty()
    }

    pub(crate) fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Makes the loan hold `guard`, in place of what it held before.
    pub(super) fn guarded_by(mut self, guard: impl Send + 'a) -> Self {
        self.terms.keeper = Some(Box::new(Guard(guard)));
        self
    }
}

impl<'a, T: Element> LoanMut<'a, T> {
    /// Lends host memory without copying it.
    #[inline]
    pub fn host(values: &'a mut [T]) -> Self {
        let loan = Loan::new(values.as_mut_ptr(), values.len(), Terms::default());
        Self(loan, PhantomData)
    }

    /// Lends a copy, and hands it to `write_back` if the call succeeds.
    pub fn staged(
        mut values: Vec<T>,
        write_back: impl FnOnce(&[T]) -> Result<()> + Send + 'a,
    ) -> Self {
        let (address, len) = (values.as_mut_ptr(), values.len());
        let terms = Terms { engine: None, keeper: Some(Box::new(Staging(values, write_back))) };
        Self(Loan::new(address, len, terms), PhantomData)
    }

    /// Lends device memory without copying it. Fails if `memory` is not writable.
    pub fn resident(memory: Resident<'a>) -> Result<Self> {
        if !memory.writable {
            return Err(Error::device("read-only memory was lent for writing"));
        }
        Ok(Self(Loan::resident(memory), PhantomData))
    }

    /// States the buffer's dimensions; see [`Loan::with_shape`].
    #[must_use]
    pub fn with_shape(self, shape: &[usize]) -> Self {
        Self(self.0.with_shape(shape), PhantomData)
    }

    pub(super) fn guarded_by(self, guard: impl Send + 'a) -> Self {
        Self(self.0.guarded_by(guard), PhantomData)
    }
}

impl<T> fmt::Debug for Loan<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Loan").field(&self.region).finish()
    }
}

pub(super) fn wrong_device() -> Error {
    Error::new(
        ErrorKind::WrongDevice,
        "the buffer lives on another device; download it, and upload it to this rank's device",
    )
}
