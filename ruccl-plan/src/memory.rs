//! Allocation that can fail.
//!
//! Whatever grows with a plan is allocated here while the plan is built, verified or lowered, so
//! that a lack of memory is an error and does not abort the process.

use std::collections::TryReserveError;

use crate::PlanError;

/// The error for a `try_reserve` that failed.
pub(crate) fn exhausted(_: TryReserveError) -> PlanError {
    PlanError::OutOfMemory
}

/// An empty vector with room for exactly `capacity` items.
pub(crate) fn with_capacity<T>(capacity: usize) -> Result<Vec<T>, PlanError> {
    let mut items = Vec::new();
    items.try_reserve_exact(capacity).map_err(exhausted)?;
    Ok(items)
}

/// `len` copies of `value`.
pub(crate) fn filled<T: Clone>(len: usize, value: T) -> Result<Vec<T>, PlanError> {
    collect(std::iter::repeat_n(value, len))
}

/// The items, in a vector with no spare capacity.
pub(crate) fn collect<T>(items: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>, PlanError> {
    let mut all = with_capacity(items.len())?;
    all.extend(items);
    Ok(all)
}

/// The ways to grow a vector.
pub(crate) trait TryGrow<T> {
    fn try_push(&mut self, item: T) -> Result<(), PlanError>;

    /// Appends default items until there are at least `len`.
    fn try_grow_to(&mut self, len: usize) -> Result<(), PlanError>
    where
        T: Default;
}

impl<T> TryGrow<T> for Vec<T> {
    #[inline]
    fn try_push(&mut self, item: T) -> Result<(), PlanError> {
        self.try_reserve(1).map_err(exhausted)?;
        self.push(item);
        Ok(())
    }

    #[inline]
    fn try_grow_to(&mut self, len: usize) -> Result<(), PlanError>
    where
        T: Default,
    {
        if len > self.len() {
            self.try_reserve(len - self.len()).map_err(exhausted)?;
            self.resize_with(len, T::default);
        }
        Ok(())
    }
}
