//! Calls of another interface, such as MPI's, that a layer above ruccl translates into its own.
//!
//! A translated call may carry only untyped bytes. So ranks compare the original call, and reports
//! print it.

use std::any::Any;
use std::fmt::{Debug, Display};
use std::panic::RefUnwindSafe;

use crate::Result;

/// A call of another interface, as the program made it. It prints with its arguments and its line.
#[doc(hidden)]
pub trait Original: Any + Debug + Display + Send + Sync + RefUnwindSafe {
    /// The name of the function.
    fn method(&self) -> &'static str;

    /// A number that identifies the call's place in the program.
    fn place(&self) -> usize;

    /// The call's file and line, followed by those of its callers in the program. Finding them may
    /// be slow.
    fn lines(&self) -> &[(String, u32)];

    /// Whether the rank has a special role, as a root does, and so may call from any line.
    fn is_root(&self) -> bool;

    /// The named values that must be equal on all ranks. Calls of one method list them in one order.
    fn terms(&self) -> &[(&'static str, String)];

    /// Checks that this call can receive the data that `sender` sends it. Called when the two meet.
    fn meet(&self, sender: &dyn Original) -> Result<(), Conflict>;

    /// Returns advice for `mistake`, in this interface's terms.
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

/// A difference between the data that one call sends and the data that another expects.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Conflict {
    /// The property that differs, such as "length".
    pub aspect: &'static str,
    pub given: String,
    pub expected: String,
}
