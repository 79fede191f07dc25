//! The loans that one call holds.

use std::fmt;
use std::sync::Arc;

use super::loan::{Keeper, Terms, engine_id, wrong_device};
use super::{Buffer, BufferMut, Loan, Region, Shape};
use crate::engine::Engine;
use crate::{InProcessDevice, Result};

/// A rank's device and its engine. The engine is asked for once in a call, because a device may
/// answer differently each time, and a region must reach only the engine that it was lent for.
pub(crate) struct Lender<'a, D> {
    device: &'a D,
    pub(crate) engine: Option<&'a Arc<dyn Engine>>,
}

impl<'a, D: InProcessDevice> Lender<'a, D> {
    #[inline(always)]
    pub(crate) fn of(device: &'a D) -> Self {
        Self { device, engine: device.access().engine() }
    }
}

impl<D> Clone for Lender<'_, D> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<D> Copy for Lender<'_, D> {}

/// The loans of one call. The regions that it hands out are valid until it is dropped or settled.
#[derive(Default)]
pub struct Loans<'a> {
    keepers: Vec<Box<dyn Keeper + 'a>>,
}

impl<'a> Loans<'a> {
    /// Borrows `buffer` for reading.
    #[inline(always)]
    pub(crate) fn read<D: InProcessDevice, B: Buffer<D> + ?Sized>(
        &mut self,
        buffer: &'a B,
        lender: Lender<'a, D>,
    ) -> Result<(Region, Shape)> {
        self.hold(buffer.lend(lender.device)?, lender.engine)
    }

    /// Borrows `buffer` for reading and writing.
    #[inline(always)]
    pub(crate) fn write<D: InProcessDevice, B: BufferMut<D> + ?Sized>(
        &mut self,
        buffer: &'a mut B,
        lender: Lender<'a, D>,
    ) -> Result<(Region, Shape)> {
        self.hold(buffer.lend_mut(lender.device)?.0, lender.engine)
    }

    #[inline(always)]
    fn hold<T>(
        &mut self,
        loan: Loan<'a, T>,
        own_engine: Option<&Arc<dyn Engine>>,
    ) -> Result<(Region, Shape)> {
        let Terms { engine, keeper } = loan.terms;
        if engine.is_some() && engine != engine_id(own_engine) {
            return Err(wrong_device());
        }
        if let Some(keeper) = keeper {
            self.keepers.push(keeper);
        }
        Ok((loan.region, loan.shape))
    }

    /// Whether there is nothing to [`settle`](Self::settle).
    #[inline]
    pub(crate) fn is_settled(&self) -> bool {
        self.keepers.is_empty()
    }

    /// Ends the loans of a call that succeeded, writing staged copies back to their buffers.
    #[inline(always)]
    pub fn settle(self) -> Result<()> {
        if self.is_settled() {
            // It has never allocated, and dropping it would be a call.
            std::mem::forget(self);
            return Ok(());
        }
        self.keepers.into_iter().try_for_each(Keeper::settle)
    }
}

impl fmt::Debug for Loans<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loans").finish_non_exhaustive()
    }
}
