//! The link between a probe and the receive that follows it.

use std::num::NonZeroU64;

/// A back end's identifier for a send that a probe has [claimed](super::Message::claims).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Claim(pub NonZeroU64);
