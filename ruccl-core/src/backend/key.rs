//! The values that ranks must agree on.

use super::Operation;
use crate::{ElementType, ReduceOp};

/// The values that must agree among the calls of one collective, or between a send and its receive.
///
/// Calls with equal keys and no refusal agree, except that the counts of an uneven all-to-all need
/// a separate check. Calls with different keys may still agree, for example if only one has a
/// shape. [`judge`](super::judge) decides that, and reports the difference.
///
/// A key's hash is the same in every process of one program. Destructure a key without `..`, so
/// that a new field cannot be forgotten.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key<'a> {
    /// The name of the group. A call without one matches any.
    pub group_name: Option<&'a str>,
    /// The label.
    pub label: Option<&'a str>,
    /// The operation of a collective, with its root. `None` for a message.
    pub operation: Option<&'a Operation<'a>>,
    /// The method's name and this call's index in it, if the method makes several calls.
    pub phase: Option<(&'static str, u16)>,
    /// The named terms of the call's [`Description`](super::Description).
    pub terms: &'a [(&'static str, String)],
    /// Whether the call was translated from another interface, such as MPI's. The original calls
    /// must then be compared too.
    pub is_translation: bool,
    /// The type of the elements.
    pub element: ElementType,
    /// The operator that the program gave.
    pub op: Option<ReduceOp>,
    /// The length of a share or a message. `None` for a receive that accepts a shorter message.
    pub len: Option<usize>,
    /// How the buffers are divided.
    pub counts: Counts<'a>,
    /// The dimensions of the buffer. A call without any matches all shapes.
    pub shape: &'a [usize],
}

/// The part of [`Shares`](super::Shares) that is the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Counts<'a> {
    /// All shares have the same length.
    Even,
    /// The length of each rank's share.
    Listed(&'a [usize]),
    /// Each rank has counts of its own, which are compared pair by pair.
    Pairwise,
}

impl Key<'_> {
    /// Returns the element type's [code](ElementType::code) and the length, if this message key
    /// holds nothing else.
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
