//! Checkpoints: one safetensors file of whole tensors, written from any layout and read into any other.
//!
//! Version 1 of the format is a plain safetensors file whose metadata has `"ruccl.checkpoint": "1"`.

mod header;
mod load;
mod save;

pub use load::{Contents, load};
pub use save::save;

use super::Piece;
use crate::TensorType;

/// A rank's piece of one tensor of a checkpoint. `T` is the framework's tensor.
#[derive(Debug)]
pub struct Stored<T> {
    /// Its name in the file.
    pub name: String,
    /// The whole tensor.
    pub tensor: TensorType,
    /// What this rank holds of it.
    pub piece: Piece,
    /// The values of that piece.
    pub values: T,
    /// Whether this rank is the one that saves the piece. Just one of its holders does.
    pub is_saved: bool,
}
