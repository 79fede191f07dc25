//! One binary for the tests that need no process of their own, since linking is slow.

mod arrays;
mod conformance;
mod front_doors;
mod synthesis;
mod world;
