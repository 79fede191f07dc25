//! A call as plain values.

use std::fmt::Debug;

use super::{Call, Counts, Key, Message, Operation, Shares};
use crate::Error;

/// A call or message as plain values, which can be [encoded](super::Encode), sent to another process and
/// [judged](super::judge) there.
///
/// A layer above ruccl can compare its own calls in the same way:
///
/// ```
/// use ruccl_core::backend::{Summary, judge};
///
/// let summaries = [[2, 3], [3, 2]].map(|shape| {
///     let mut summary = Summary::default().with("shape", shape);
///     summary.text = format!("transpose({shape:?})");
///     summary
/// });
/// let error = judge(&summaries, &[0, 1], &"step 7").unwrap_err();
/// assert!(error.to_string().starts_with("ranks disagree on the shape in step 7"));
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// The call as reports print it.
    pub text: String,
    /// What must be equal on all ranks, by name, in the order in which a report looks for a difference. A
    /// value that is absent is equal to any.
    pub(super) terms: Vec<(String, Option<String>)>,
    /// The length of a share or a message, or the greatest length that a receive accepts.
    pub len: usize,
    /// In an uneven all-to-all, the number of elements that the rank sends to each rank.
    pub send: Vec<usize>,
    /// In an uneven all-to-all, the number of elements that the rank expects from each rank.
    pub recv: Vec<usize>,
    /// The error, if the rank's own arguments are invalid.
    pub refusal: Option<Error>,
}

impl Summary {
    /// Adds a `value` that must be equal on all ranks. Reports call it `name`.
    #[must_use]
    pub fn with(self, name: &str, value: impl Debug) -> Self {
        self.with_any(name, Some(value))
    }

    /// Like [`with`](Self::with), where `None` agrees with any value.
    #[must_use]
    pub fn with_any(mut self, name: &str, value: Option<impl Debug>) -> Self {
        self.terms.push((name.to_owned(), value.map(|value| format!("{value:?}"))));
        self
    }

    /// Summarises a key. The label and group name go first, since calls that were not meant to
    /// match may differ in everything else.
    fn of_key(key: Key<'_>) -> Self {
        #[rustfmt::skip]
        let Key {
            group_name, label, operation, phase, terms, is_translation, element, op, len, counts, shape,
        } = key;
        let (without_root, root) = match operation {
            Some(&Operation::Standard(it)) => (Some(it.with_root(0).into()), it.root()),
            other => (other.cloned(), None),
        };
        let summary = Self::default()
            .with_any("name of the group", group_name)
            .with("label", label)
            .with("operation", (phase, Vec::from_iter(terms.iter().map(|term| term.0))));
        // The program chose the described terms, and the flat call only follows from them.
        terms
            .iter()
            .fold(summary, |summary, (name, value)| summary.with(name, value))
            .with("operation", (without_root, counts == Counts::Even, is_translation))
            .with("element type", element)
            .with("operator", op)
            .with("root", root)
            .with_any("length", len)
            .with("counts", counts)
            .with_any("shape", Some(shape).filter(|shape| !shape.is_empty()))
    }
}

impl From<&Call<'_>> for Summary {
    fn from(call: &Call<'_>) -> Self {
        let (send, recv) = match &call.form.shares {
            Shares::Pairwise { send, recv } => (send.to_vec(), recv.to_vec()),
            _ => (Vec::new(), Vec::new()),
        };
        let (text, refusal) = (call.to_string(), call.refusal.clone());
        Self { text, len: call.len, send, recv, refusal, ..Self::of_key(call.key()) }
    }
}

impl Message {
    /// Returns the message as plain values, which can be sent to another process and judged there.
    pub fn summary(&self) -> Summary {
        let (text, refusal, len) = (self.to_string(), self.refusal.clone(), self.region.len());
        Summary { text, len, refusal, ..Summary::of_key(self.key()) }
    }
}
