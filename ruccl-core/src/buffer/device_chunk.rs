//! Chunks of one [`DeviceBuffer`](super::DeviceBuffer) that are in several calls at once.
//!
//! A device lends only whole allocations, and one that is lent for writing cannot be lent again. So
//! the first chunk to enter a call borrows the whole allocation. Other chunks share that loan, and
//! the last to finish ends it.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytemuck::checked;

use super::device_view::{invalid_elements, too_short};
use super::loan::wrong_device;
use super::{Buffer, BufferMut, DeviceView, DeviceViewMut, Loan, LoanMut, Resident};
use crate::engine::Route;
use crate::{CpuDevice, Element, Error, InProcessDevice, Result};

/// A chunk of a buffer, from [`DeviceBuffer::chunks_mut`](crate::DeviceBuffer::chunks_mut).
/// Different chunks can be in different calls at once.
pub struct DeviceChunk<'a, T, D: InProcessDevice = CpuDevice> {
    device: &'a D,
    allocation: Arc<Mutex<Allocation<'a, D::Memory>>>,
    /// The chunk's elements, which overlap no other chunk's.
    range: Range<usize>,
    element: PhantomData<T>,
}

struct Allocation<'a, M> {
    /// Borrowed mutably for `'a`, and used only while it is not `lent`.
    memory: NonNull<M>,
    lent: Option<Whole<'a>>,
    /// How many [`Claim`]s there are on what is lent.
    claims: usize,
}

// SAFETY: it stands for a `&mut M`, and for a `Resident`, whose guard and handle are `Send`.
unsafe impl<M: Send> Send for Allocation<'_, M> {}

enum Whole<'a> {
    Host(NonNull<[u8]>),
    Device(Resident<'a>),
}

/// Keeps the whole allocation lent.
struct Claim<'l, 'a, M>(&'l Mutex<Allocation<'a, M>>);

impl<M> Drop for Claim<'_, '_, M> {
    fn drop(&mut self) {
        let mut allocation = lock(self.0);
        allocation.claims -= 1;
        if allocation.claims == 0 {
            drop(allocation.lent.take());
        }
    }
}

/// Locks, ignoring poison: a device's panic leaves the allocation as it was, lent or not.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One chunk's elements, for one loan.
enum Elements<'l, 'a, T, M> {
    Staged(Vec<T>),
    Host(NonNull<[u8]>, Claim<'l, 'a, M>),
    Device(Resident<'l>, Claim<'l, 'a, M>),
}

impl<'a, T: Element, D: InProcessDevice> DeviceChunk<'a, T, D> {
    /// Cuts the first `len` elements of `memory` into chunks of `chunk_len`, which is not zero.
    pub(super) fn cut(
        (device, memory): (&'a D, &'a mut D::Memory),
        len: usize,
        chunk_len: usize,
    ) -> impl ExactSizeIterator<Item = Self> + DoubleEndedIterator {
        let allocation = Allocation { memory: NonNull::from(memory), lent: None, claims: 0 };
        let allocation = Arc::new(Mutex::new(allocation));
        (0..len).step_by(chunk_len).map(move |start| Self {
            device,
            allocation: Arc::clone(&allocation),
            range: start..len.min(start.saturating_add(chunk_len)),
            element: PhantomData,
        })
    }

    /// The range of the buffer's elements that this chunk covers.
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    fn part(&self, caller: &D) -> Result<Elements<'_, 'a, T, D::Memory>> {
        let bytes = self.range.start * size_of::<T>()..self.range.end * size_of::<T>();
        let mut allocation = lock(&self.allocation);
        let whole = match allocation.lent.take() {
            Some(whole) => whole,
            None => {
                // SAFETY: it is not lent, and the lock keeps the other chunks out. What is made of this
                // borrow is dropped before the next.
                let memory: &'a mut D::Memory = unsafe { allocation.memory.as_mut() };
                caller.owns(memory).then_some(()).ok_or_else(wrong_device)?;
                let view = DeviceView::<T, D>::new(self.device, memory, self.range());
                // The whole may outlive this call, so the buffer's own device lends it.
                match view.route(self.device)? {
                    Route::Staged => return Ok(Elements::Staged(view.download()?)),
                    Route::Host(_, all) => Whole::Host(NonNull::from(all(memory))),
                    Route::Engine(engine) => Whole::Device(engine.lend_mut(memory)?),
                }
            }
        };
        let claim = || Claim(&*self.allocation);
        let part = match allocation.lent.insert(whole) {
            Whole::Host(all) => (bytes.end <= all.len()).then(|| {
                // SAFETY: the range lies within the slice.
                let start = unsafe { all.cast::<u8>().add(bytes.start) };
                Elements::Host(NonNull::slice_from_raw_parts(start, bytes.len()), claim())
            }),
            Whole::Device(all) => all.alias().slice(bytes).map(|it| Elements::Device(it, claim())),
        };
        allocation.claims += usize::from(part.is_some());
        part.ok_or_else(too_short)
    }

    fn write_back(&self, values: &[T]) -> Result<()> {
        let mut allocation = lock(&self.allocation);
        if allocation.lent.is_some() {
            return Err(Error::device("it lent one chunk of a buffer, and staged another"));
        }
        // SAFETY: it is not lent, and the lock keeps the other chunks out.
        let memory = unsafe { allocation.memory.as_mut() };
        DeviceViewMut::new(self.device, memory, self.range()).overwrite(values)
    }
}

impl<T: Element, D: InProcessDevice> Buffer<D> for DeviceChunk<'_, T, D> {
    type Element = T;

    fn lend<'l>(&'l self, device: &'l D) -> Result<Loan<'l, T>> {
        Ok(match self.part(device)? {
            Elements::Staged(values) => Loan::staged(values),
            Elements::Host(bytes, claim) => {
                // SAFETY: the claim keeps them lent, and only this chunk, which is borrowed, has them.
                let values = checked::try_cast_slice(unsafe { bytes.as_ref() });
                Loan::host(values.map_err(invalid_elements)?).guarded_by(claim)
            }
            Elements::Device(memory, claim) => Loan::resident(memory).guarded_by(claim),
        })
    }
}

impl<T: Element, D: InProcessDevice> BufferMut<D> for DeviceChunk<'_, T, D> {
    fn lend_mut<'l>(&'l mut self, device: &'l D) -> Result<LoanMut<'l, T>> {
        let this = &*self;
        Ok(match this.part(device)? {
            Elements::Staged(values) => LoanMut::staged(values, |values| this.write_back(values)),
            Elements::Host(mut bytes, claim) => {
                // SAFETY: the claim keeps them lent, and only this chunk, which is borrowed mutably,
                // has them.
                let values = checked::try_cast_slice_mut(unsafe { bytes.as_mut() });
                LoanMut::host(values.map_err(invalid_elements)?).guarded_by(claim)
            }
            Elements::Device(memory, claim) => LoanMut::resident(memory)?.guarded_by(claim),
        })
    }
}

impl<T: Element, D: InProcessDevice> fmt::Debug for DeviceChunk<'_, T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceChunk({:?} x {})", self.range, T::TYPE)
    }
}
