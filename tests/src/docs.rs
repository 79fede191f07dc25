//! Compiles and runs the examples in the README and under `docs/`. Those that need candle, MPI or CUDA run with those crates' tests.

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../../docs/world.md")]
struct World;

#[cfg(doctest)]
#[doc = include_str!("../../docs/synthesis.md")]
struct Synthesis;

#[cfg(doctest)]
#[doc = include_str!("../../docs/collectives.md")]
struct Collectives;

#[cfg(doctest)]
#[doc = include_str!("../../docs/devices.md")]
struct Devices;

#[cfg(doctest)]
#[doc = include_str!("../../docs/backends.md")]
struct Backends;

#[cfg(doctest)]
#[doc = include_str!("../../docs/plans.md")]
struct Plans;

#[cfg(doctest)]
#[doc = include_str!("../../docs/formats.md")]
struct Formats;

#[cfg(doctest)]
#[doc = include_str!("../../docs/testing.md")]
struct Testing;
