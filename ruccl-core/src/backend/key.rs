//! All that ranks must agree on.

use super::Operation;
use crate::{ElementType, ReduceOp};

/// What the calls of one collective, or the two halves of one message, have in common.
///
/// Calls with equal keys and no refusal agree, apart from the counts of an uneven all-to-all. Calls
/// whose keys differ may still agree, as when only one has a shape. [`judge`](super::judge) decides
/// that, and says how they differ.
///
/// Its hash is the same in every process of one program. Code that reads a key takes it apart without
/// `..`, so that a new field cannot be forgotten.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key<'a> {
    /// The name of the group. A call without one matches any.
    pub group_name: Option<&'a str>,
    /// The label.
    pub label: Option<&'a str>,
    /// What a collective does, with its root. None for a message.
    pub operation: Option<&'a Operation<'a>>,
    /// If the call is one of several that a method is made of, that method and the call's number.
    pub phase: Option<(&'static str, u16)>,
    /// The named terms of the call's [`Description`](super::Description).
    pub terms: &'a [(&'static str, String)],
    /// Whether the call translates one of another interface, which must be compared too.
    pub is_translation: bool,
    /// The type of the elements.
    pub element: ElementType,
    /// The operator that the program gave.
    pub op: Option<ReduceOp>,
    /// The length of a share or a message. None for a receive that takes a shorter one.
    pub len: Option<usize>,
    /// How the buffers are divided.
    pub counts: Counts<'a>,
    /// The dimensions of the buffer. A call without any matches all shapes.
    pub shape: &'a [usize],
}

/// The part of [`Shares`](super::Shares) that is the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Counts<'a> {
    /// Every share has one length.
    Even,
    /// The length of each rank's share.
    Listed(&'a [usize]),
    /// Each rank has counts of its own, which are compared pair by pair.
    Pairwise,
}

impl Key<'_> {
    /// The [code](ElementType::code) of the element type and the length, if that is all there is to the
    /// key of a message.
    #[inline]
    pub fn as_simple_message(&self) -> Option<(u8, usize)> {
        match *self {
            Self {
                group_name: None,
                label: None,
                operation: None,
                phase: None,
                terms: [],
                is_translation: false,
                element,
                op: None,
                len: Some(len),
                counts: Counts::Even,
                shape: [],
            } => Some((element.code()?, len)),
            _ => None,
        }
    }
}
