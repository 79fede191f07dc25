//! Size limits for plans and plan files. ruccl checks them before it allocates memory.
//!
//! Two more limits apply to files:
//!
//! - A plan written as XML or MSCCL++ JSON may have 2,684,354 messages.
//! - An MSCCL JSON file with an incorrect header may have 2²⁰ input chunks over all ranks.

pub use ruccl_core::MAX_RANKS;

use crate::PlanError;

/// The most chunks in the input, output and scratch of all ranks together.
pub const MAX_CHUNKS: usize = 1 << 24;

/// The most reads and writes of single chunks in a whole plan.
pub const MAX_ACCESSES: usize = 1 << 24;

/// The limit on chunks, and on chunk reads and writes, for operations that track each chunk
/// separately.
///
/// It applies to drawing a plan and converting it to MSCCL JSON. The `ruccl` program also applies
/// it when running or generating a plan.
pub const MAX_EXPANDED: usize = 6_000_000;

/// The most steps in a plan.
pub const MAX_STEPS: usize = 1 << 20;

/// The most bytes in a plan file, before or after it is decompressed.
pub const MAX_FILE_BYTES: usize = 1 << 28;

/// The highest compression ratio of a gzipped file that expands beyond [`MAX_SMALL_GZIP_BYTES`].
pub const MAX_GZIP_RATIO: usize = 100;

/// The size that a gzipped file may expand to, whatever its compression ratio.
pub const MAX_SMALL_GZIP_BYTES: usize = 1 << 26;

/// The most elements, objects and arrays in a plan file.
pub const MAX_ELEMENTS: usize = 1 << 23;

/// The most numbers, strings and other values in a JSON file.
///
/// It also limits the total length of the switches' rank lists in a topology read from a file.
pub const MAX_VALUES: usize = 1 << 25;

/// The most switches in a topology file.
pub const MAX_SWITCHES: usize = 1 << 18;

/// The deepest nesting of elements, objects or arrays in a plan file.
pub const MAX_NESTING: usize = 64;

/// The most synchronisation edges that the race checker follows in one file.
pub const MAX_ORDER_SEARCH: usize = 1 << 29;

/// Returns `found`, or an error if it exceeds `limit`.
pub(crate) fn within(what: &'static str, found: usize, limit: usize) -> Result<usize, PlanError> {
    if found > limit {
        return Err(PlanError::TooLarge { what, found, limit });
    }
    Ok(found)
}
