//! Collectives on candle's tensors, with gradients, over any ruccl [`Communicator`].
//!
//! ```
//! use candle_core::{Device, Tensor, Var};
//! use ruccl_candle::{Loss, all_gather, to_ruccl_error};
//! use ruccl_inprocess::{Communicator, World};
//!
//! fn gradient(comm: &impl Communicator) -> candle_core::Result<Vec<f32>> {
//!     let mine = Var::new(&[comm.rank() as f32], &Device::Cpu)?;
//!     let all: Tensor = all_gather(comm, &mine, 0, Loss::Replicated)?;
//!     let gradients = all.sqr()?.sum_all()?.backward()?;
//!     gradients.get(&mine).expect("it is part of the loss").to_vec1()
//! }
//!
//! let gradients = World::cpu(3).run(|comm| gradient(&comm).map_err(to_ruccl_error))?;
//! assert_eq!(gradients, [[0.0], [2.0], [4.0]]);
//! # Ok::<(), ruccl_inprocess::Error>(())
//! ```
//!
//! Every call returns a new, contiguous tensor and leaves its input alone. Shapes and dimensions are
//! part of the call, so one that is refused or differs fails on all ranks.
//!
//! The gradient of a collective is itself a collective, which `backward` runs. So every rank must
//! call `backward`, on graphs that hold the same collectives in the same order. Each is tied to its
//! forward call, so ranks that differ get an error that names those calls' lines.
//!
//! [`observe()`] notes a tensor for a comparison with one rank. [`Parameters`] trains a model with data,
//! sharded, tensor and pipeline parallelism.
//!
//! With the `cuda` feature, CUDA tensors stay on their GPUs when the communicator's device is
//! `ruccl-cuda`'s `CudaDevice`. Any other tensor that is not on the CPU goes through the host.
//!
//! [`Communicator`]: ruccl_core::Communicator

#![forbid(unsafe_code)]

mod collectives;
mod error;
mod framework;
mod gradients;
mod graph;
mod messages;
pub mod nonblocking;
mod observation;
pub mod together;
mod training;
mod variables;

pub use collectives::{
    all_gather, all_gather_v, all_reduce, all_to_all, all_to_all_v, broadcast, check_replicated,
    fan_out, reduce_scatter, reduce_scatter_v, shard,
};
pub use error::{to_candle_error, to_ruccl_error};
pub use gradients::average_gradients;
pub use messages::{Batch, batch, recv, send, send_recv};
pub use observation::{observe, observe_together};
#[doc(inline)]
pub use ruccl_tensor::{Averaging, Loss, training::share};
pub use training::{
    AdamW, ColumnParallelLinear, Layer, OptimizerState, ParallelEmbedding, Parameters,
    RowParallelLinear, TensorParallel, global_norm,
};
pub use variables::{broadcast_variables, variables};

#[cfg(doctest)]
#[doc = include_str!("../../docs/frameworks.md")]
struct Frameworks;

#[cfg(doctest)]
#[doc = include_str!("../../docs/training.md")]
struct Training;
