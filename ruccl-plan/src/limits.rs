//! The largest plans that ruccl accepts. Anything larger is refused before it is allocated.

pub use ruccl_core::MAX_RANKS;

use crate::PlanError;

/// The most chunks in the input, output and scratch of all ranks together.
pub const MAX_CHUNKS: usize = 1 << 24;

/// The most reads and writes of single chunks in a whole plan.
pub const MAX_ACCESSES: usize = 1 << 24;

/// The most chunks, and the most reads and writes of single chunks, in a plan that is taken apart
/// chunk by chunk: to draw it or restate it as sends, or by the `ruccl` program to run or generate it.
pub const MAX_EXPANDED: usize = 6_000_000;

/// The most steps in a plan.
pub const MAX_STEPS: usize = 1 << 20;

/// The most bytes in a plan file, before or after it is decompressed.
pub const MAX_FILE_BYTES: usize = 1 << 28;

/// The most times that a gzipped file may grow, once it has passed [`MAX_SMALL_GZIP_BYTES`].
pub const MAX_GZIP_RATIO: usize = 100;

/// The bytes that any gzipped file may grow to, however small it is.
pub const MAX_SMALL_GZIP_BYTES: usize = 1 << 26;

/// The most elements, objects and arrays in a plan file.
pub const MAX_ELEMENTS: usize = 1 << 23;

/// The most numbers, strings and other values in a JSON file, and the most ranks that the switches
/// of a topology made from a file list in all.
pub const MAX_VALUES: usize = 1 << 25;

/// The most switches in a topology file.
pub const MAX_SWITCHES: usize = 1 << 18;

/// The deepest nesting of elements, objects or arrays in a plan file.
pub const MAX_NESTING: usize = 64;

/// The most links of synchronisation that are followed to prove a file free of races.
pub const MAX_ORDER_SEARCH: usize = 1 << 29;

/// Passes `found` through unless it is above `limit`.
pub(crate) fn within(what: &'static str, found: usize, limit: usize) -> Result<usize, PlanError> {
    if found > limit {
        return Err(PlanError::TooLarge { what, found, limit });
    }
    Ok(found)
}
