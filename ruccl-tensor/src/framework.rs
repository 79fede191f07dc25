//! What a framework provides.

use std::ops::Range;

use ruccl_core::{Comm, ElementType, InProcessDevice, Request, Result};

use crate::{Step, TensorType};

/// Turns the gradient of a call's output into that of its input. It may be a collective.
pub type Backward<T> = Box<dyn Fn(&T) -> Result<T> + Send + Sync>;

/// A tensor library, as an adapter presents it. Implement it on a type of the adapter's own.
///
/// The [crate's page](crate) has a whole example.
pub trait Framework: Sized + 'static {
    /// A tensor. Cloning one should not copy its elements.
    type Tensor: Clone + Send + Sync + 'static;
    /// Where a tensor lives.
    type Device: Clone + Send + Sync + 'static;
    /// Flat elements of one type.
    type Storage: Send + 'static;

    /// A lock that the framework holds during a backward pass, if that can block another rank.
    ///
    /// Reports show this text after "rank 0 holds". See [`note_lock`](ruccl_core::backend::Backend::note_lock).
    const BACKWARD_LOCK: Option<&'static str> = None;

    /// The type and shape of `tensor`.
    fn tensor_type(tensor: &Self::Tensor) -> TensorType;

    /// The device of `tensor`.
    fn device(tensor: &Self::Tensor) -> Self::Device;

    /// Whether `tensor` is part of a graph that will have a backward pass. By default none is.
    fn is_tracked(tensor: &Self::Tensor) -> bool {
        let _ = tensor;
        false
    }

    /// `len` zeros that `comm` can reach, for a tensor on `device`.
    fn zeros(
        comm: &Comm<impl InProcessDevice>,
        device: &Self::Device,
        element: ElementType,
        len: usize,
    ) -> Result<Self::Storage>;

    /// Calls `read` with a storage that holds `tensor` in row-major order, and the index at which it starts.
    /// The storage lies where [`zeros`](Self::zeros) would for `device`.
    fn read<R>(
        comm: &Comm<impl InProcessDevice>,
        device: &Self::Device,
        tensor: &Self::Tensor,
        read: impl FnOnce(&Self::Storage, usize) -> R,
    ) -> Result<R>;

    /// Copies `runs` between two storages of one type.
    fn copy(from: &Self::Storage, to: &mut Self::Storage, runs: Runs) -> Result<()>;

    /// Calls [`Step::run`] on these ranges of two storages of one type.
    fn run(
        comm: &Comm<impl InProcessDevice>,
        step: Step<'_>,
        input: (&Self::Storage, Range<usize>),
        output: (&mut Self::Storage, Range<usize>),
    ) -> Result<()>;

    /// Calls [`Step::start`] on two storages of one type, each with the length that `zeros` was given.
    fn start(
        comm: &Comm<impl InProcessDevice>,
        step: Step<'_>,
        input: (Self::Storage, usize),
        output: (Self::Storage, usize),
    ) -> Request<'static, Self::Storage>;

    /// Makes a tensor on `device` of a storage from [`zeros`](Self::zeros). If the call's input is
    /// tracked, `parent` is that input and the way to its gradient.
    fn tensor(
        comm: &Comm<impl InProcessDevice>,
        device: &Self::Device,
        storage: Self::Storage,
        dims: &[usize],
        parent: Option<(Self::Tensor, Backward<Self::Tensor>)>,
    ) -> Result<Self::Tensor>;

    /// `tensor` times `factor`. Only gradients are scaled.
    fn scale(tensor: &Self::Tensor, factor: f64) -> Result<Self::Tensor>;

    /// The elements of `tensor` on the host, in row-major order.
    fn to_bytes(tensor: &Self::Tensor) -> Result<Vec<u8>>;
}

/// Evenly spaced runs of elements to copy. Each pair is for the source and the destination.
#[derive(Clone, Copy, Debug)]
pub struct Runs {
    /// How many there are.
    pub count: usize,
    /// The length of each.
    pub len: usize,
    /// Where the first starts.
    pub starts: [usize; 2],
    /// The distance from the start of one to that of the next.
    pub strides: [usize; 2],
}

impl Runs {
    /// The range of each run in the source, and its range in the destination.
    pub fn ranges(self) -> impl Iterator<Item = [Range<usize>; 2]> {
        (0..self.count).map(move |run| {
            let starts = [0, 1].map(|end| self.starts[end] + run * self.strides[end]);
            starts.map(|start| start..start + self.len)
        })
    }
}
