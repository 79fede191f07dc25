//! What a library on top of ruccl says about a call that it makes on flat buffers.

use std::fmt::Debug;
use std::sync::Arc;

use super::Claim;

/// Words that go with a send, and that its receiver can read before it has a buffer.
pub type Header = Arc<Vec<u64>>;

/// The arguments of a library's call, such as a tensor's shape; see [`Comm::with_description`](crate::Comm::with_description).
///
/// Ranks compare its terms as part of the call's [key](super::Key), with no further exchange.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Description {
    pub(super) text: String,
    pub(super) terms: Vec<(&'static str, String)>,
    pub(super) header: Option<Header>,
    pub(crate) claim: Option<Claim>,
}

impl Description {
    /// Reports show `text` in place of the call's buffer, operator and root.
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    /// Adds a value that all ranks of the call must give alike. Reports call it `name`.
    #[must_use]
    pub fn with(mut self, name: &'static str, value: impl Debug) -> Self {
        self.terms.push((name, format!("{value:?}")));
        self
    }

    /// Gives a send a header, which its receiver reads with [`Comm::claim`](crate::Comm::claim). Give a
    /// non-blocking receive the header that it expects, in case its future is dropped and puts the message back.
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
