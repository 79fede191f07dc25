//! ruccl's error type.

use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;

use crate::backend::catch_panic;

/// The result of anything in ruccl that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error, with its [kind](Self::kind), the [ranks](Self::ranks) at fault, and a report.
///
/// `Display` and `Debug` both print the report, so `unwrap` and `?` in a test show it legibly. A
/// report lists at most 16 different calls, and at most 16 ranges in a list of ranks. It counts the
/// rest, and [`ranks`](Self::ranks) has them all.
///
/// Every rank of a failed call gets the same error, so the type is one word wide and cheap to
/// clone.
///
/// ```
/// use ruccl_core::{Error, ErrorKind};
///
/// let error = Error::new(ErrorKind::Mismatch, "rank 2 differs").with_ranks([2]);
/// assert!(matches!((error.kind(), error.ranks()), (ErrorKind::Mismatch, [2])));
/// ```
#[derive(Clone)]
pub struct Error(Arc<Facts>);

#[derive(Clone)]
struct Facts {
    kind: ErrorKind,
    ranks: Arc<[usize]>,
    message: String,
    /// Lines that follow the message. They may depend on timing, so equality ignores them.
    notes: String,
    source: Option<Arc<Source>>,
}

/// A user's or a device's own error. The last rank that holds it drops it, perhaps in the middle of
/// a call, so a panic in its destructor must not unwind.
struct Source(Option<Box<dyn StdError + Send + Sync>>);

impl Drop for Source {
    fn drop(&mut self) {
        let _ = catch_panic(|| drop(self.0.take()));
    }
}

macro_rules! kinds {
    ($($(#[$doc:meta])* $kind:ident,)*) => {
        /// The kinds of [`Error`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ErrorKind {
            $($(#[$doc])* $kind,)*
        }

        impl ErrorKind {
            /// Every kind, in the order of their discriminants.
            pub(crate) const ALL: &[Self] = &[$(Self::$kind),*];
        }
    };
}

kinds! {
    /// A setting or name is invalid, such as no ranks, or a node size that does not divide the
    /// world.
    InvalidArgument,
    /// A rank, root or range lies outside the group or buffer.
    OutOfBounds,
    /// A buffer's length does not fit the operation, or does not divide among the ranks.
    InvalidLength,
    /// A size overflows, or exceeds a documented limit.
    TooLarge,
    /// Memory could not be allocated.
    OutOfMemory,
    /// A buffer lives on a device other than its rank's.
    WrongDevice,
    /// The element type lacks the operator.
    UnsupportedOperator,
    /// The requested plan is invalid, missing, or unable to serve the call.
    Plan,
    /// The back end or device does not support the operation.
    Unsupported,
    /// Two threads of a rank used one handle without a fork, or one group or request, at the same
    /// time.
    ConcurrentUse,
    /// Ranks made different calls. [`Error::ranks`] are those outside the largest agreeing set.
    Mismatch,
    /// Ranks wait for each other, and none can continue. [`Error::ranks`] lists them, but not the
    /// ranks that merely wait for them.
    Deadlock,
    /// A rank that others wait for has panicked, failed, returned or dropped its handle.
    /// [`Error::ranks`] are the lost ranks.
    RankLost,
    /// A wait exceeded its time limit. [`Error::ranks`] are the ranks that held it up.
    TimedOut,
    /// A rank called `abort`. [`Error::ranks`] is that rank.
    Aborted,
    /// A device or transport failed.
    Device,
    /// The program's own error, from [`Error::other`].
    Other,
    /// The message was withdrawn by [`Request::cancel`](crate::Request::cancel).
    Cancelled,
}

impl ErrorKind {
    /// Whether an error of this kind makes the communicator unusable, except for `shrink`.
    ///
    /// The fatal kinds are `Deadlock`, `RankLost`, `TimedOut`, `Aborted` and `Device`.
    ///
    /// After any other kind, no buffer has changed and the next call works.
    pub fn is_fatal(self) -> bool {
        matches!(
            self,
            Self::Deadlock | Self::RankLost | Self::TimedOut | Self::Aborted | Self::Device
        )
    }
}

impl Error {
    /// Creates an error. The message should give the offending values.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let (message, notes) = (message.into(), String::new());
        Self(Arc::new(Facts { kind, ranks: Arc::default(), message, notes, source: None }))
    }

    /// Wraps a device's own error, or a string.
    pub fn device(source: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        Self::wrap(ErrorKind::Device, source.into()).context("the device failed")
    }

    /// Wraps the program's own error, or a string.
    pub fn other(source: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        Self::wrap(ErrorKind::Other, source.into())
    }

    fn wrap(kind: ErrorKind, source: Box<dyn StdError + Send + Sync>) -> Self {
        let error = Self::new(kind, source.to_string());
        error.edit(|facts| facts.source = Some(Arc::new(Source(Some(source)))))
    }

    pub(crate) fn out_of_memory(bytes: usize) -> Self {
        Self::new(ErrorKind::OutOfMemory, format!("cannot allocate {bytes} bytes of host memory"))
    }

    /// Sets the ranks at fault.
    #[must_use]
    pub fn with_ranks(self, ranks: impl IntoIterator<Item = usize>) -> Self {
        let mut ranks = Vec::from_iter(ranks);
        ranks.sort_unstable();
        ranks.dedup();
        self.edit(|facts| facts.ranks = ranks.into())
    }

    /// Puts `context` and a colon in front of the message.
    #[must_use]
    pub fn context(self, context: impl fmt::Display) -> Self {
        self.edit(|facts| facts.message = format!("{context}: {}", facts.message))
    }

    /// Appends `notes`, such as each rank's last calls, to the lines that follow the message.
    #[doc(hidden)]
    #[must_use]
    pub fn with_notes(self, notes: &str) -> Self {
        self.edit(|facts| facts.notes.push_str(notes))
    }

    /// Returns a copy without the notes and the source. Dropping a source would run a user's code.
    #[doc(hidden)]
    #[must_use]
    pub fn bare(&self) -> Self {
        Self::new(self.kind(), &*self.0.message)
            .edit(|facts| facts.ranks = Arc::clone(&self.0.ranks))
    }

    /// Returns a copy without the source.
    #[doc(hidden)]
    #[must_use]
    pub fn without_source(&self) -> Self {
        self.bare().with_notes(&self.0.notes)
    }

    fn edit(mut self, change: impl FnOnce(&mut Facts)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }

    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The ranks at fault, in ascending order. They are ranks of the world, even for a call on a
    /// subgroup.
    pub fn ranks(&self) -> &[usize] {
        &self.0.ranks
    }
}

impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        (self.kind(), &self.0.message) == (other.kind(), &other.0.message)
            && (Arc::ptr_eq(&self.0.ranks, &other.0.ranks) || self.ranks() == other.ranks())
    }
}

impl Eq for Error {}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.0.message, self.0.notes)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{:?}] {self}", self.kind())
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.0.source.as_ref()?.0.as_deref().map(|source| source as _)
    }
}

/// An error together with the buffers that the failed call had taken, as from a non-blocking call.
/// `?` converts it to an [`Error`].
#[non_exhaustive]
pub struct Failed<B> {
    /// Why the call failed.
    pub error: Error,
    /// The buffers that the call was given.
    pub buffers: B,
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<B> std::error::Error for Failed<B> {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn is_one_word_wide() {
        assert_eq!(size_of::<Result<()>>(), size_of::<usize>());
    }

    #[test]
    fn keeps_a_device_error_as_its_source() {
        let error = Error::device(std::io::Error::other("cable cut")).context("rank 1");
        assert_eq!(error.to_string(), "rank 1: the device failed: cable cut");
        assert!(error.source().unwrap().is::<std::io::Error>());
    }
}
