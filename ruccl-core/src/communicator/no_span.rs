//! The replacement for `span.rs` without the `tracing` feature. It compiles to nothing.

use crate::Result;
use crate::backend::{Backend, Call, Message};

#[derive(Default)]
pub(super) struct Span {}

impl Span {
    #[inline(always)]
    pub(super) fn is_wanted() -> bool {
        false
    }

    #[inline(always)]
    pub(super) fn of_call(_: &dyn Backend, _: &Call<'_>) -> Self {
        Self {}
    }

    #[inline(always)]
    pub(super) fn of_message(_: &dyn Backend, _: &Message) -> Self {
        Self {}
    }

    #[inline(always)]
    pub(super) fn around<T>(self, wait: impl FnOnce() -> Result<T>) -> Result<T> {
        wait()
    }
}
