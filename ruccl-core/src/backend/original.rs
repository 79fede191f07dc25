//! Calls of another interface, such as MPI's, that a layer above ruccl translates into its own.
//!
//! The translation may be only bytes. Ranks then compare the original, and reports print it.

use std::any::Any;
use std::fmt::{Debug, Display};
use std::panic::RefUnwindSafe;

use crate::Result;

/// A call as the program made it. It prints with its arguments and its line.
#[doc(hidden)]
pub trait Original: Any + Debug + Display + Send + Sync + RefUnwindSafe {
    /// The name of the function.
    fn method(&self) -> &'static str;

    /// A number that only calls from one place in the program share.
    fn place(&self) -> usize;

    /// Its file and line, if they can be found, which may be slow.
    fn line(&self) -> Option<(&str, u32)>;

    /// Whether it has a part of its own to play, as a root has, and so may come from any line.
    fn is_root(&self) -> bool;

    /// Whether it is a later call of one that has been translated into several.
    fn is_continuation(&self) -> bool;

    /// What every rank must give alike, by name. Calls of one method have the same names, as far as they go.
    fn terms(&self) -> &[(&'static str, String)];

    /// Learns that it has met `sender`, and checks that it can take what that sends it.
    fn meet(&self, sender: &dyn Original) -> Result<(), Conflict>;

    /// What to do about `mistake`, in this interface's words.
    fn advice(&self, mistake: Mistake) -> Option<&'static str>;
}

/// A mistake whose remedy depends on the interface.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mistake {
    /// Every rank of a deadlock is sending.
    AllSend,
    /// Every rank of a deadlock is receiving.
    AllReceive,
    /// Calls from different lines met.
    DifferentLines,
}

/// How the data that one call gives differs from what another takes.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Conflict {
    /// Such as "length".
    pub aspect: &'static str,
    pub given: String,
    pub expected: String,
}
