//! Training on a grid, with candle-nn's modules and optimisers.
//!
//! candle has no hooks in its backward pass, and its modules hold their weights. So a `Layer` builds its module anew for each use, from
//! copies of the current weights. Each copy is a node of the graph, whose backward step hands its gradient to the `Parameters`. That is
//! what lets a bucket leave during the pass, and lets a sharded weight exist only while its layer runs.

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
