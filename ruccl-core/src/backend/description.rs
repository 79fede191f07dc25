//! Descriptions, which a library on top of ruccl attaches to its calls on flat buffers.

use std::fmt::Debug;
use std::sync::Arc;

use super::Claim;

/// Metadata that travels with a send. The receiver can read it before allocating a buffer.
pub type Header = Arc<Vec<u64>>;

/// The arguments of a library's call, such as a tensor's shape, for ranks to compare and reports to
/// show.
///
/// Attach one with [`Comm::with_description`](crate::Comm::with_description). Its *terms*, which
/// are named values, become part of the call's [key](super::Key). So comparing them takes no extra
/// exchange.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Description {
    pub(super) text: String,
    pub(super) terms: Vec<(&'static str, String)>,
    pub(super) header: Option<Header>,
    pub(crate) claim: Option<Claim>,
}

impl Description {
    /// Creates a description. Reports show `text` in place of the call's buffer, operator and root.
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    /// Adds a term: a `value` that must be equal on all ranks of the call. Reports call it `name`.
    #[must_use]
    pub fn with(mut self, name: &'static str, value: impl Debug) -> Self {
        self.terms.push((name, format!("{value:?}")));
        self
    }

    /// Gives a send a header, which its receiver reads with [`Comm::claim`](crate::Comm::claim).
    ///
    /// Also give a non-blocking receive the header that it expects. If its future is dropped, the
    /// message is put back with that header.
    #[must_use]
    pub fn with_header(self, words: Vec<u64>) -> Self {
        Self { header: Some(Arc::new(words)), ..self }
    }

    /// Makes a receive take the send that has this `claim`.
    #[must_use]
    pub fn with_claim(self, claim: Option<Claim>) -> Self {
        Self { claim, ..self }
    }
}
