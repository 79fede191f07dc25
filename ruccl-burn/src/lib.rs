//! Collectives on burn's tensors and modules, with gradients, over any ruccl [`Communicator`].
//!
//! ```
//! # use burn_core as burn;
//! use burn::tensor::{Device, Tensor};
//! use ruccl_burn::{Loss, all_gather, backward};
//! use ruccl_inprocess::{Communicator, World};
//!
//! let gradients = World::cpu(3).run(|comm| {
//!     let device = Device::flex().autodiff();
//!     let mine = Tensor::<1>::from_floats([comm.rank() as f32], &device).require_grad();
//!     let all = all_gather(&comm, &mine, 0, Loss::Replicated)?;
//!     let gradients = backward(&all.square().sum())?;
//!     Ok(mine.grad(&gradients).expect("it is part of the loss").into_scalar::<f32>())
//! })?;
//! assert_eq!(gradients, [0.0, 2.0, 4.0]);
//! # Ok::<(), ruccl_inprocess::Error>(())
//! ```
//!
//! Every call returns a new, contiguous tensor and leaves its input alone. Shapes and dimensions are
//! part of the call, so one that is refused or differs fails on all ranks.
//! Tensors of Flex, burn's CPU back end, are lent where they lie. Others go through the host.
//!
//! The gradient of a collective is itself a collective, which [`backward`] runs. So every rank must
//! call it, on graphs that hold the same collectives in the same order. Each is tied to its forward
//! call, so ranks that differ get an error that names those calls' lines.
//!
//! **Ranks must not share a tracked tensor.** burn joins their graphs, and locks the joint graph during a
//! backward pass. A collective in that pass fails once the process has been idle for 60 seconds, or at the time
//! limit. On coroutines the run hangs, and the cause is printed. burn can also deadlock such ranks by itself,
//! outside any call. Give each rank its own leaves, with [`broadcast_module`] or `detach().require_grad()`.
//!
//! With the feature `train`, `DataParallel` is a strategy for burn's own `Learner`.
//!
//! [`Communicator`]: ruccl_core::Communicator

#![forbid(unsafe_code)]

mod backward;
mod collectives;
mod framework;
mod gradients;
mod graph;
mod host;
mod identity;
#[cfg(feature = "train")]
mod learner;
mod messages;
pub mod nonblocking;
mod observation;
pub mod together;
mod weights;

pub use backward::backward;
pub use collectives::{
    all_gather, all_gather_v, all_reduce, all_to_all, all_to_all_v, broadcast, check_replicated,
    fan_out, reduce_scatter, reduce_scatter_v, shard,
};
pub use gradients::average_gradients;
#[cfg(feature = "train")]
pub use learner::DataParallel;
pub use messages::{Batch, batch, recv, send, send_recv};
pub use observation::{observe, observe_together};
#[doc(inline)]
pub use ruccl_tensor::{Averaging, Loss};
pub use weights::broadcast_module;
