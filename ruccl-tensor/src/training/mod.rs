//! Training in any layout: data parallel, fully sharded, tensor parallel and pipelined, on one grid.
//!
//! A [`Model`] knows which [`Piece`] of each parameter a rank holds. The adapter builds the framework's graph
//! and tells the model of each gradient. The model gathers weights, reduces gradients, and gives their norm.
//! [`run_pipeline`] orders a stage's passes, and [`checkpoint`] stores any pieces in one file.

pub mod checkpoint;
mod groups;
mod model;
mod norm;
mod piece;
mod pipeline;
mod reduction;

use ruccl_core::Result;

pub use groups::Groups;
pub use model::{Declaration, Entry, Model};
pub use norm::global_norm;
pub use piece::{Piece, share};
pub use pipeline::run_pipeline;
pub use reduction::{Pass, Reduced, Reduction};

use crate::{Framework, TensorType};

/// What training needs of a framework, beyond communication. No result is part of a graph.
pub trait Arithmetic: Framework {
    /// The sum of two tensors of one type and shape.
    fn add(a: &Self::Tensor, b: &Self::Tensor) -> Result<Self::Tensor>;

    /// The sum of the squares of the elements.
    fn sum_of_squares(tensor: &Self::Tensor) -> Result<f64>;

    /// The reverse of [`Framework::to_bytes`].
    fn from_bytes(device: &Self::Device, tensor: &TensorType, bytes: &[u8])
    -> Result<Self::Tensor>;
}
