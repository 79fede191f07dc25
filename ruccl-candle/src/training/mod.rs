//! Training on a grid, with candle-nn's modules and optimisers.

mod checkpoint;
mod layer;
mod optimizer;
mod parameters;
mod random;
mod step;
mod tensor_parallel;

pub use layer::Layer;
pub use optimizer::{AdamW, OptimizerState};
pub use parameters::Parameters;
pub use step::global_norm;
pub use tensor_parallel::{
    ColumnParallelLinear, ParallelEmbedding, RowParallelLinear, TensorParallel,
};
