//! Collectives on the tensors of any framework: agreement, cutting along a dimension, gradients and
//! buckets. `ruccl-candle` and `ruccl-burn` are adapters on this crate.
//!
//! An adapter describes its tensor as a [`TensorType`] and its call as an [`Operation`], and lends
//! its elements as [`Storage`]. A [`TensorCall`] checks the call against the other ranks', runs it,
//! and says what its [`Gradient`] is.

mod agreement;
mod call;
mod caller;
mod cut;
mod exchange;
mod header;
mod operation;
mod parameters;
mod storage;
mod tensor_type;

pub use agreement::agree_on_root;
pub use call::{Gradient, GradientSource, TensorCall, verifies_replicas};
pub use caller::Caller;
pub use header::{recv_header, send_header};
pub use operation::{Loss, Operation};
pub use parameters::{Averaging, Buckets, Parameter, agree_on_parameters, gradient_buckets};
pub use storage::{Runs, Step, Storage};
pub use tensor_type::TensorType;
