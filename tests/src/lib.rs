//! What the tests that span ruccl's crates share. The tests are in `tests/`.

#[cfg(doctest)]
mod compile_fail;
mod docs;
mod trial;

pub use trial::{Trial, cpu_group, sources};
