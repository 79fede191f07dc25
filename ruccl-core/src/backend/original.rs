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

    /// Its file and line, and then those of its callers in the program. Finding them may be slow.
    fn lines(&self) -> &[(String, u32)];

    /// Whether the rank has a role of its own, as a root does, and so may call from any line.
    fn is_root(&self) -> bool;

    /// The named values that must be equal on all ranks. Calls of one method list them in one order.
    fn terms(&self) -> &[(&'static str, String)];

    /// Called when this call meets `sender`. Checks that it can receive the data that `sender` sends it.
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
