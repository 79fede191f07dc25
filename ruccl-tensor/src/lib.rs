#![doc = include_str!("lib.md")]
#![forbid(unsafe_code)]

mod averaging;
mod call;
mod cut;
mod exchange;
mod framework;
mod gradient;
mod messages;
mod observation;
mod operation;
mod parameters;
mod step;
mod tensor_type;
#[cfg(feature = "training")]
pub mod training;

pub use averaging::Averaging;
pub use call::{Operand, TensorCall};
pub use framework::{Backward, Framework, Runs};
pub use messages::Batch;
pub use observation::observe;
pub use operation::{Loss, Operation};
pub use parameters::{Parameter, identify};
pub use step::Step;
pub use tensor_type::TensorType;
