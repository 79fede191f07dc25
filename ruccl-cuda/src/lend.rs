//! Lending cudarc's slices and views to a call.
//!
//! A slice belongs to a stream, which need not be the device's. A loan orders the device's stream
//! after the slice's stream. When the call ends, it orders the slice's stream after the device's.
//! So the loan is safe whether or not cudarc's event tracking is on.

use std::sync::Arc;

use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, SyncOnDrop,
};
use ruccl_core::engine::{Engine, EngineMemory, Resident};
use ruccl_core::{Buffer, BufferMut, Element, Error, ErrorKind, Loan, LoanMut, Result};

use crate::driver::{ContextGuard, StreamExt, in_context};
use crate::engine::CudaEngine;
use crate::{CudaDevice, CudaMemory};

/// Hands a slice back to its own stream when dropped.
struct SliceGuard<'a> {
    engine: &'a CudaEngine,
    /// Never a per-thread stream, since the guard may be dropped on another thread.
    owner: Arc<CudaStream>,
    /// Tells cudarc's tracking about the use, when dropped.
    tracking: Option<SyncOnDrop<'a>>,
}

impl Drop for SliceGuard<'_> {
    fn drop(&mut self) {
        let _restore_context = ContextGuard::new();
        if self.engine.gpu.order(&self.engine.stream, &self.owner).is_err() {
            // Waiting here gives the same order. If that fails too, the GPU runs nothing more.
            let _ = self.engine.stream.wait_until_idle();
        }
        self.tracking = None;
    }
}

impl CudaDevice {
    fn borrow<'a, T>(&'a self, buffer: &'a impl DevicePtr<T>) -> Result<Resident<'a>> {
        let owner = buffer.stream();
        self.lend_slice(owner, buffer.num_bytes(), false, || buffer.device_ptr(owner))
    }

    fn borrow_mut<'a, T>(&'a self, buffer: &'a mut impl DevicePtrMut<T>) -> Result<Resident<'a>> {
        // SAFETY: `buffer` is one of cudarc's own slices or views. It holds the stream in an `Arc`
        // that it never replaces, and is borrowed for `'a`.
        let stream: &'a CudaStream = unsafe { &*Arc::as_ptr(buffer.stream()) };
        let owner = buffer.stream().clone();
        self.lend_slice(&owner, buffer.num_bytes(), true, || buffer.device_ptr_mut(stream))
    }

    fn lend_slice<'a>(
        &'a self,
        owner: &Arc<CudaStream>,
        bytes: usize,
        writable: bool,
        take_pointer: impl FnOnce() -> (u64, SyncOnDrop<'a>),
    ) -> Result<Resident<'a>> {
        let (engine, context) = (&*self.engine, owner.context());
        if *context != engine.gpu.context {
            return Err(wrong_context(context.ordinal(), self.ordinal()));
        }
        let owner = engine.gpu.on_any_thread(owner);
        owner.check_not_capturing()?;
        engine.stream.check_not_capturing()?;
        let (address, tracking) = in_context(context, "use a slice", || {
            let pointer = take_pointer();
            context.check_err().map(|()| pointer)
        })?;
        let guard = SliceGuard { engine, owner, tracking: Some(tracking) };
        engine.gpu.order(&guard.owner, &engine.stream)?;
        // SAFETY: the slice is borrowed for `'a`, in this context. Its earlier uses are now ordered
        // before the device's stream, and the guard orders its later ones after it.
        Ok(unsafe { Resident::new(&self.erased, address as usize, bytes, writable, guard) })
    }
}

fn wrong_context(buffer: usize, rank: usize) -> Error {
    let place = if buffer == rank { "in another context of" } else { "on" };
    Error::new(
        ErrorKind::WrongDevice,
        format!(
            "the slice is {place} GPU {buffer}, and this rank is on GPU {rank}; \
             allocate it on the rank's `device.stream()`"
        ),
    )
}

impl EngineMemory<CudaMemory> for CudaDevice {
    fn engine(&self) -> &Arc<dyn Engine> {
        &self.erased
    }

    fn lend<'a>(&'a self, memory: &'a CudaMemory) -> Result<Resident<'a>> {
        self.borrow(&*memory.slice)
    }

    fn lend_mut<'a>(&'a self, memory: &'a mut CudaMemory) -> Result<Resident<'a>> {
        self.borrow_mut(&mut *memory.slice)
    }
}

macro_rules! readable {
    ($($buffer:ty),*) => {$(
        impl<T: Element> Buffer<CudaDevice> for $buffer {
            type Element = T;

            fn lend<'a>(&'a self, device: &'a CudaDevice) -> Result<Loan<'a, T>> {
                device.borrow(self).map(Loan::resident)
            }
        }
    )*};
}

macro_rules! writable {
    ($($buffer:ty),*) => {$(
        impl<T: Element> BufferMut<CudaDevice> for $buffer {
            fn lend_mut<'a>(&'a mut self, device: &'a CudaDevice) -> Result<LoanMut<'a, T>> {
                LoanMut::resident(device.borrow_mut(self)?)
            }
        }
    )*};
}

readable!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);
writable!(CudaSlice<T>, CudaViewMut<'_, T>);
