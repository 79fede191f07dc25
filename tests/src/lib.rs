//! What the tests that span ruccl's crates share. The tests are in `tests/`.

mod docs;
