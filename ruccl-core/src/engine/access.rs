//! How ruccl reaches the memory of a device.

use std::fmt;
use std::sync::Arc;

use super::{Engine, Resident};
use crate::Result;

/// How ruccl reaches a device's memory of type `M`.
pub struct Access<'a, M>(pub(crate) Route<'a, M>);

pub(crate) enum Route<'a, M> {
    Staged,
    Host(fn(&M) -> &[u8], fn(&mut M) -> &mut [u8]),
    Engine(&'a dyn EngineMemory<M>),
}

impl<'a, M> Access<'a, M> {
    /// Buffers are copied to the host before a call, and back after it.
    pub fn staged() -> Self {
        Self(Route::Staged)
    }

    /// The host can read and write the memory, so calls run on the CPU without copying it.
    ///
    /// Each function returns a whole allocation, after waiting for the device's own work on it. A
    /// buffer that is misaligned for its element type is staged instead.
    pub fn host(bytes: fn(&M) -> &[u8], bytes_mut: fn(&mut M) -> &mut [u8]) -> Self {
        Self(Route::Host(bytes, bytes_mut))
    }

    /// Buffers stay where they are, and `engine` runs the transfers.
    pub fn through(engine: &'a dyn EngineMemory<M>) -> Self {
        Self(Route::Engine(engine))
    }

    /// The engine, if there is one.
    #[inline]
    pub fn engine(&self) -> Option<&'a Arc<dyn Engine>> {
        match self.0 {
            Route::Engine(memory) => Some(memory.engine()),
            _ => None,
        }
    }
}

impl<M> fmt::Debug for Access<'_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            Route::Staged => "Access::Staged",
            Route::Host(..) => "Access::Host",
            Route::Engine(_) => "Access::Engine",
        })
    }
}

/// Lends a device's allocations to its [`Engine`] for the duration of a call.
pub trait EngineMemory<M> {
    /// The engine. Clones of one device return the same one.
    fn engine(&self) -> &Arc<dyn Engine>;

    /// Lends all of `memory` for reading.
    fn lend<'a>(&'a self, memory: &'a M) -> Result<Resident<'a>>;

    /// Lends all of `memory` for reading and writing.
    fn lend_mut<'a>(&'a self, memory: &'a mut M) -> Result<Resident<'a>>;
}
