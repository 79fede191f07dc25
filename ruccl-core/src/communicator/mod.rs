//! The [`Communicator`] trait, through which a rank makes its calls.

#[cfg(feature = "ndarray")]
mod along_axis;
mod arguments;
mod batch;
mod comm;
mod context;
mod described;
mod dispatch;
mod fresh;
mod future;
mod grid;
mod mesh;
mod nonblocking;
mod phases;
mod replicated;
mod request;
#[cfg_attr(not(feature = "tracing"), path = "no_span.rs")]
mod span;
mod status;
mod thread;
mod unsized_forms;
#[cfg(feature = "serde")]
mod values;

use std::fmt::Display;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

pub use batch::Batch;
pub use comm::Comm;
use context::Context;
use dispatch::Link;
pub use future::RequestFuture;
pub use grid::Grid;
pub use mesh::Mesh;
#[cfg(feature = "ndarray")]
use ndarray::{ArrayRef, Axis, Dimension};
pub use nonblocking::Nonblocking;
use phases::Phases;
pub use request::Request;
#[cfg(feature = "serde")]
use serde::{Serialize, de::DeserializeOwned};
pub use status::Status;
pub use thread::JoinHandle;

use crate::backend::{Backend, Form, Message, Names, Operation, Operator, Site, outside_group};
use crate::observation::{Layout, Origin, Snapshot, observe};
use crate::{
    Buffer, BufferMut, Collective, CollectiveStats, DeviceBuffer, Element, Error, ErrorKind,
    InProcessDevice, Placement, ReduceOp, Result,
};

/// One rank's handle on a group of ranks that call collectives together.
///
/// ```
/// use ruccl_core::{Communicator, ReduceOp, Result};
///
/// fn average(comm: &impl Communicator, gradient: &mut [f32]) -> Result<()> {
///     comm.all_reduce(gradient, ReduceOp::Mean)?;
///     Ok(())
/// }
/// ```
///
/// Every rank of the group must make the same collective calls, in the same order. Calls borrow
/// their buffers. Inputs come before outputs, and the root comes last.
///
/// Some collectives divide a buffer into *shares*: equal, consecutive parts, one per rank. Their
/// `_v` forms take the length of each share in `counts`, which must be the same on every rank.
///
/// By default, reductions combine elements in rank order, and give the same bits on every device
/// and back end. See [`ReduceOp`] for other algorithms.
///
/// A custom [`Backend`] may leave out groups, non-blocking collectives and wildcards. The methods
/// that need them then fail with [`Unsupported`](ErrorKind::Unsupported).
///
/// # Errors
///
/// If one rank's arguments are invalid, or the ranks' calls differ, the call fails on all ranks. No
/// buffer changes, and the next call works. After an error whose kind
/// [is fatal](ErrorKind::is_fatal), outputs hold valid but unspecified values, and only
/// [`shrink`](Self::shrink) works.
///
/// # Tracing
///
/// With the feature `tracing`, each call opens a debug span named `call`, with the target `ruccl`.
/// Its fields are `rank`, `method`, `group`, `label`, `bytes`, `peer`, `tag`, `phase`, `site` and
/// `error`.
pub trait Communicator: Clone + Send + Sync + 'static {
    /// The type of this rank's device. Calls accept buffers on that device, and host memory.
    type Device: InProcessDevice;

    /// Returns the [`Comm`] that the other methods use. A wrapper type returns the one that it
    /// wraps.
    fn as_comm(&self) -> &Comm<Self::Device>;

    /// Wraps `comm`, which was derived from this communicator's own [`Comm`], in the same type.
    #[must_use]
    fn with_comm(&self, comm: Comm<Self::Device>) -> Self;

    /// This rank's device.
    fn device(&self) -> &Self::Device {
        &self.as_comm().device
    }

    /// The back end that carries this communicator's calls.
    fn backend(&self) -> &Arc<dyn Backend> {
        &self.as_comm().backend
    }

    /// Returns a communicator with the same device and another `backend`, and no label or name.
    #[must_use]
    fn with_backend(&self, backend: Arc<dyn Backend>) -> Self {
        self.with_comm(self.as_comm().sibling(backend, Context::default()))
    }

    /// This rank's number in the group, from 0.
    fn rank(&self) -> usize {
        self.backend().rank()
    }

    /// The number of ranks in the group.
    fn world_size(&self) -> usize {
        self.members().len()
    }

    /// Maps each rank of this group to its rank in the world.
    fn members(&self) -> &[usize] {
        self.backend().members()
    }

    /// Returns a clone of the underlying [`Comm`], for code that stores a concrete type.
    fn to_comm(&self) -> Comm<Self::Device> {
        self.as_comm().clone()
    }

    /// Returns a handle that attaches `label` to its calls and messages, to say what they are for.
    ///
    /// Ranks get a [`Mismatch`](ErrorKind::Mismatch) if their labels differ, or if only some gave
    /// one. Collectives with equal labels may come from different lines of the program. Labels
    /// appear in reports, records and traces. Groups made from the handle do not inherit its label.
    ///
    /// ```
    /// # use ruccl_core::{Communicator, ReduceOp, Result};
    /// # fn step(comm: &impl Communicator, layer: usize, gradient: &mut [f32]) -> Result<()> {
    /// comm.with_label(format_args!("layer{layer}.weight")).all_reduce(gradient, ReduceOp::Mean)?;
    /// # Ok(()) }
    /// ```
    #[must_use]
    fn with_label(&self, label: impl Display) -> Self {
        with_context(self, self.as_comm().context.with_label(&label))
    }

    /// Returns a handle that calls this group `name` in reports, records and traces.
    ///
    /// Ranks that give one group different names get a [`Mismatch`](ErrorKind::Mismatch). A rank
    /// that gives no name matches any.
    #[must_use]
    fn with_name(&self, name: impl Display) -> Self {
        with_context(self, self.as_comm().context.with_name(&name))
    }

    /// This handle's [label](Self::with_label) and [group name](Self::with_name).
    fn names(&self) -> &Names {
        &self.as_comm().context.names
    }

    /// Returns a handle for a library function that makes several collective calls.
    ///
    /// `method` is the function's name, and `site` is where the program called it. The handle's
    /// collectives match only those of the same method, and reports show them as one call from that
    /// line. Make a new handle each time the function is called.
    ///
    /// ```
    /// # use std::panic::Location;
    /// # use ruccl_core::{Communicator, ReduceOp, Result};
    /// #[track_caller]
    /// fn range(comm: &impl Communicator, own: f32) -> Result<[f32; 2]> {
    ///     let comm = comm.in_method("range", Location::caller());
    ///     let (mut least, mut greatest) = (own, own);
    ///     comm.all_reduce(&mut least, ReduceOp::Min)?;
    ///     comm.all_reduce(&mut greatest, ReduceOp::Max)?;
    ///     Ok([least, greatest])
    /// }
    /// ```
    #[must_use]
    fn in_method(&self, method: &'static str, site: Site) -> Self {
        with_context(self, self.as_comm().context.in_method(method, site, None))
    }

    /// Copies `values` to this rank's device. [`DeviceBuffer::download`] brings them back.
    fn upload<T: Element>(&self, values: &[T]) -> Result<DeviceBuffer<T, Self::Device>> {
        DeviceBuffer::upload(self.device(), values)
    }

    /// Allocates `len` elements on this rank's device.
    fn allocate<T: Element>(&self, len: usize) -> Result<DeviceBuffer<T, Self::Device>> {
        DeviceBuffer::allocate(self.device(), len)
    }

    /// Waits until every rank has called `barrier`.
    #[track_caller]
    fn barrier(&self) -> Result<CollectiveStats> {
        link(self).meet(Form::new("barrier", Operation::Barrier))
    }

    /// Copies the root's `buffer` to the `buffer` of every other rank.
    #[track_caller]
    fn broadcast<B>(&self, buffer: &mut B, root: usize) -> Result<CollectiveStats>
    where
        B: BufferMut<Self::Device> + ?Sized,
    {
        link(self).in_place(Form::new("broadcast", Collective::Broadcast { root }), buffer)
    }

    /// Replaces the root's `buffer` with the reduction of all ranks' buffers. The other ranks'
    /// buffers are unchanged.
    #[track_caller]
    fn reduce_in_place<B>(
        &self,
        buffer: &mut B,
        op: ReduceOp,
        root: usize,
    ) -> Result<CollectiveStats>
    where
        B: BufferMut<Self::Device> + ?Sized,
    {
        link(self)
            .in_place(Form::new("reduce_in_place", Collective::Reduce { root }).op(op), buffer)
    }

    /// Replaces every rank's `buffer` with the reduction of all ranks' buffers.
    #[track_caller]
    fn all_reduce<B>(&self, buffer: &mut B, op: ReduceOp) -> Result<CollectiveStats>
    where
        B: BufferMut<Self::Device> + ?Sized,
    {
        link(self).in_place(Form::new("all_reduce", Collective::AllReduce).op(op), buffer)
    }

    /// Replaces the `buffer` of rank `r` with the reduction of the buffers of ranks 0 to `r`,
    /// inclusive.
    #[track_caller]
    fn scan<B>(&self, buffer: &mut B, op: ReduceOp) -> Result<CollectiveStats>
    where
        B: BufferMut<Self::Device> + ?Sized,
    {
        link(self).in_place(Form::new("scan", Collective::Scan).op(op), buffer)
    }

    /// Copies share `r` of the `buffer` of rank `r` to the same place on every rank.
    #[track_caller]
    fn all_gather_in_place<B>(&self, buffer: &mut B) -> Result<CollectiveStats>
    where
        B: BufferMut<Self::Device> + ?Sized,
    {
        link(self).in_place(Form::new("all_gather_in_place", Collective::AllGather), buffer)
    }

    /// Replaces share `r` of the `buffer` of rank `r` with the reduction of that share over all
    /// ranks. The rest of the buffer is unchanged.
    #[track_caller]
    fn reduce_scatter_in_place<B>(&self, buffer: &mut B, op: ReduceOp) -> Result<CollectiveStats>
    where
        B: BufferMut<Self::Device> + ?Sized,
    {
        link(self).in_place(
            Form::new("reduce_scatter_in_place", Collective::ReduceScatter).op(op),
            buffer,
        )
    }

    /// Writes the reduction of all inputs to the root's `output`. Other ranks' outputs are ignored.
    #[track_caller]
    fn reduce<I: Buffer<Self::Device> + ?Sized>(
        &self,
        input: &I,
        output: &mut (impl BufferMut<Self::Device, Element = I::Element> + ?Sized),
        op: ReduceOp,
        root: usize,
    ) -> Result<CollectiveStats> {
        let form = Form::new("reduce", Collective::Reduce { root }).op(op);
        link(self).out_of_place(form, input, output)
    }

    /// Writes the reduction of all inputs to every `output`.
    #[track_caller]
    fn all_reduce_into<I: Buffer<Self::Device> + ?Sized>(
        &self,
        input: &I,
        output: &mut (impl BufferMut<Self::Device, Element = I::Element> + ?Sized),
        op: ReduceOp,
    ) -> Result<CollectiveStats> {
        let form = Form::new("all_reduce_into", Collective::AllReduce).op(op);
        link(self).out_of_place(form, input, output)
    }

    /// Writes the reduction of the inputs of ranks 0 to `r` to the `output` of rank `r`.
    #[track_caller]
    fn scan_into<I: Buffer<Self::Device> + ?Sized>(
        &self,
        input: &I,
        output: &mut (impl BufferMut<Self::Device, Element = I::Element> + ?Sized),
        op: ReduceOp,
    ) -> Result<CollectiveStats> {
        let form = Form::new("scan_into", Collective::Scan).op(op);
        link(self).out_of_place(form, input, output)
    }

    /// Replaces the `buffer` of rank `r` with the reduction of the buffers of the ranks below `r`.
    ///
    /// Rank 0 gets the operator's identity: 0 for `Sum`, `BitOr` and `BitXor`, 1 for `Product`, all
    /// ones for `BitAnd`, and the type's greatest or least value for `Min` or `Max`. `Mean` has no
    /// identity, and is an error. The cost is that of [`all_reduce_with`](Self::all_reduce_with).
    ///
    /// ```
    /// # use ruccl_core::{Communicator, ReduceOp, Result};
    /// # fn write(comm: &impl Communicator, rows: &[f32]) -> Result<()> {
    /// let mut offset = rows.len();
    /// comm.exclusive_scan(&mut offset, ReduceOp::Sum)?; // where this rank's rows start
    /// # Ok(()) }
    /// ```
    #[track_caller]
    fn exclusive_scan<B>(&self, buffer: &mut B, op: ReduceOp) -> Result<CollectiveStats>
    where
        B: BufferMut<Self::Device> + ?Sized,
    {
        let form = Form::new("exclusive_scan", Collective::Scan).op(op);
        link(self).fold_in_place(form, buffer, Operator::exclusive())
    }

    /// Like [`all_reduce`](Self::all_reduce), with a closure as the operator.
    ///
    /// Each result is `op(op(x0, x1), x2)` and so on, in rank order under every strategy, so `op`
    /// need not be commutative or associative. Every rank must give the same operator. ruccl cannot
    /// compare closures, so use a [label](Self::with_label) to tell different ones apart. A panic
    /// in `op` is an ordinary panic of that rank.
    ///
    /// Each rank receives one slice of every input, reduces it on its own thread, and sends out the
    /// results. That takes host memory of about the buffer's size, and counts as two calls in
    /// records and injected faults. There is no non-blocking form.
    ///
    /// ```
    /// # use ruccl_core::{Communicator, Plain, Result};
    /// #[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
    /// #[repr(C)]
    /// struct Best {
    ///     score: f32,
    ///     index: u32,
    /// }
    /// impl Plain for Best {}
    ///
    /// fn argmax(comm: &impl Communicator, own: Best) -> Result<Best> {
    ///     let mut best = [own];
    ///     comm.all_reduce_with(&mut best, |a, b| if b.score > a.score { b } else { a })?;
    ///     Ok(best[0])
    /// }
    /// ```
    #[track_caller]
    fn all_reduce_with<B: BufferMut<Self::Device> + ?Sized>(
        &self,
        buffer: &mut B,
        op: impl FnMut(B::Element, B::Element) -> B::Element,
    ) -> Result<CollectiveStats> {
        let form = Form::new("all_reduce_with", Collective::AllReduce);
        Operator::with(op, None, |op| link(self).fold_in_place(form, buffer, op))
    }

    /// Like [`reduce`](Self::reduce), with a closure as in
    /// [`all_reduce_with`](Self::all_reduce_with).
    #[track_caller]
    fn reduce_with<I: Buffer<Self::Device> + ?Sized>(
        &self,
        input: &I,
        output: &mut (impl BufferMut<Self::Device, Element = I::Element> + ?Sized),
        op: impl FnMut(I::Element, I::Element) -> I::Element,
        root: usize,
    ) -> Result<CollectiveStats> {
        let form = Form::new("reduce_with", Collective::Reduce { root });
        Operator::with(op, None, |op| link(self).fold_out_of_place(form, input, output, op))
    }

    /// Like [`reduce_scatter`](Self::reduce_scatter), with a closure as in
    /// [`all_reduce_with`](Self::all_reduce_with).
    #[track_caller]
    fn reduce_scatter_with<I: Buffer<Self::Device> + ?Sized>(
        &self,
        input: &I,
        output: &mut (impl BufferMut<Self::Device, Element = I::Element> + ?Sized),
        op: impl FnMut(I::Element, I::Element) -> I::Element,
    ) -> Result<CollectiveStats> {
        let form = Form::new("reduce_scatter_with", Collective::ReduceScatter);
        Operator::with(op, None, |op| link(self).fold_out_of_place(form, input, output, op))
    }

    /// Like [`scan`](Self::scan), with a closure as in [`all_reduce_with`](Self::all_reduce_with).
    #[track_caller]
    fn scan_with<B: BufferMut<Self::Device> + ?Sized>(
        &self,
        buffer: &mut B,
        op: impl FnMut(B::Element, B::Element) -> B::Element,
    ) -> Result<CollectiveStats> {
        let form = Form::new("scan_with", Collective::Scan);
        Operator::with(op, None, |op| link(self).fold_in_place(form, buffer, op))
    }

    /// Like [`exclusive_scan`](Self::exclusive_scan), with a closure as in
    /// [`all_reduce_with`](Self::all_reduce_with).
    ///
    /// Rank 0 gets `identity`, which is never passed to `op`. Every rank must give the same
    /// `identity`.
    #[track_caller]
    fn exclusive_scan_with<B: BufferMut<Self::Device> + ?Sized>(
        &self,
        buffer: &mut B,
        identity: B::Element,
        op: impl FnMut(B::Element, B::Element) -> B::Element,
    ) -> Result<CollectiveStats> {
        let form = Form::new("exclusive_scan_with", Collective::Scan);
        Operator::with(op, Some(identity), |op| link(self).fold_in_place(form, buffer, op))
    }

    /// Writes all inputs, in rank order, to the root's `output`. Other ranks' outputs are ignored.
    #[track_caller]
    fn gather<I: Buffer<Self::Device> + ?Sized>(
        &self,
        input: &I,
        output: &mut (impl BufferMut<Self::Device, Element = I::Element> + ?Sized),
        root: usize,
    ) -> Result<CollectiveStats> {
        let form = Form::new("gather", Collective::Gather { root });
        link(self).out_of_place(form, input, output)
    }

    /// Writes share `r` of the root's `input` to the `output` of rank `r`. Other ranks' inputs are
    /// ignored.
    #[track_caller]
    fn scatter<I: Buffer<Self::Device> + ?Sized>(
        &self,
        input: &I,
        output: &mut (impl BufferMut<Self::Device, Element = I::Element> + ?Sized),
        root: usize,
    ) -> Result<CollectiveStats> {
        let form = Form::new("scatter", Collective::Scatter { root });
        link(self).out_of_place(form, input, output)
    }

    /// Writes all inputs, in rank order, to every `output`.
    #[track_caller]
    fn all_gather<I: Buffer<Self::Device> + ?Sized>(
        &self,
        input: &I,
        output: &mut (impl BufferMut<Self::Device, Element = I::Element> + ?Sized),
    ) -> Result<CollectiveStats> {
        let form = Form::new("all_gather", Collective::AllGather);
        link(self).out_of_place(form, input, output)
    }

    /// Writes the reduction of share `r` of all inputs to the `output` of rank `r`.
    #[track_caller]
    fn reduce_scatter<I: Buffer<Self::Device> + ?Sized>(
        &self,
        input: &I,
        output: &mut (impl BufferMut<Self::Device, Element = I::Element> + ?Sized),
        op: ReduceOp,
    ) -> Result<CollectiveStats> {
        let form = Form::new("reduce_scatter", Collective::ReduceScatter).op(op);
        link(self).out_of_place(form, input, output)
    }

    /// Writes share `r` of every input, in rank order, to the `output` of rank `r`.
    #[track_caller]
    fn all_to_all<I: Buffer<Self::Device> + ?Sized>(
        &self,
        input: &I,
        output: &mut (impl BufferMut<Self::Device, Element = I::Element> + ?Sized),
    ) -> Result<CollectiveStats> {
        let form = Form::new("all_to_all", Collective::AllToAll);
        link(self).out_of_place(form, input, output)
    }

    /// Like [`gather`](Self::gather), where rank `r` sends `counts[r]` elements.
    #[track_caller]
    fn gather_v<I: Buffer<Self::Device> + ?Sized>(
        &self,
        input: &I,
        output: &mut (impl BufferMut<Self::Device, Element = I::Element> + ?Sized),
        counts: &[usize],
        root: usize,
    ) -> Result<CollectiveStats> {
        let form = Form::new("gather_v", Collective::Gather { root }).counts(counts);
        link(self).out_of_place(form, input, output)
    }

    /// Like [`scatter`](Self::scatter), where rank `r` receives `counts[r]` elements.
    #[track_caller]
    fn scatter_v<I: Buffer<Self::Device> + ?Sized>(
        &self,
        input: &I,
        output: &mut (impl BufferMut<Self::Device, Element = I::Element> + ?Sized),
        counts: &[usize],
        root: usize,
    ) -> Result<CollectiveStats> {
        let form = Form::new("scatter_v", Collective::Scatter { root }).counts(counts);
        link(self).out_of_place(form, input, output)
    }

    /// Like [`all_gather`](Self::all_gather), where rank `r` sends `counts[r]` elements.
    #[track_caller]
    fn all_gather_v<I: Buffer<Self::Device> + ?Sized>(
        &self,
        input: &I,
        output: &mut (impl BufferMut<Self::Device, Element = I::Element> + ?Sized),
        counts: &[usize],
    ) -> Result<CollectiveStats> {
        let form = Form::new("all_gather_v", Collective::AllGather).counts(counts);
        link(self).out_of_place(form, input, output)
    }

    /// Like [`reduce_scatter`](Self::reduce_scatter), where rank `r` receives `counts[r]` elements.
    #[track_caller]
    fn reduce_scatter_v<I: Buffer<Self::Device> + ?Sized>(
        &self,
        input: &I,
        output: &mut (impl BufferMut<Self::Device, Element = I::Element> + ?Sized),
        counts: &[usize],
        op: ReduceOp,
    ) -> Result<CollectiveStats> {
        let form = Form::new("reduce_scatter_v", Collective::ReduceScatter).counts(counts).op(op);
        link(self).out_of_place(form, input, output)
    }

    /// Like [`all_to_all`](Self::all_to_all), where this rank sends `send_counts[r]` elements to
    /// rank `r`, and receives `recv_counts[r]` from it.
    #[track_caller]
    fn all_to_all_v<I: Buffer<Self::Device> + ?Sized>(
        &self,
        input: &I,
        output: &mut (impl BufferMut<Self::Device, Element = I::Element> + ?Sized),
        send_counts: &[usize],
        recv_counts: &[usize],
    ) -> Result<CollectiveStats> {
        let form =
            Form::new("all_to_all_v", Collective::AllToAll).pairwise(send_counts, recv_counts);
        link(self).out_of_place(form, input, output)
    }

    /// Runs the plan named `plan`, such as one for a custom collective.
    ///
    /// The world must have been given that plan, with `with_plan` or in its registry. `op` matters
    /// only if the plan reduces, but the element type must support it. So [`Plain`](crate::Plain)
    /// types are not accepted.
    #[track_caller]
    fn custom<I: Buffer<Self::Device> + ?Sized>(
        &self,
        input: &I,
        output: &mut (impl BufferMut<Self::Device, Element = I::Element> + ?Sized),
        plan: &str,
        op: ReduceOp,
    ) -> Result<CollectiveStats> {
        let form = Form::new("custom", Operation::Custom(plan.into())).op(op);
        link(self).out_of_place(form, input, output)
    }

    /// Returns the root's `input` on every rank, whatever its length. Other ranks' inputs are
    /// ignored.
    ///
    /// Like the other `_vec` collectives, this makes several calls: the lengths go first, and then
    /// the data. It matches only a `broadcast_vec` on the other ranks, and appears as one call in
    /// reports.
    #[track_caller]
    fn broadcast_vec<T: Element>(&self, input: &[T], root: usize) -> Result<Vec<T>> {
        Phases::new(self.as_comm(), "broadcast_vec", &T::TYPE).broadcast_vec(input, root)
    }

    /// Returns all ranks' inputs in rank order. Their lengths may differ.
    #[track_caller]
    fn all_gather_vec<T: Element>(&self, input: &[T]) -> Result<Vec<Vec<T>>> {
        Phases::new(self.as_comm(), "all_gather_vec", &T::TYPE).all_gather_vec(input)
    }

    /// Exchanges the `send_counts` of an [`all_to_all_v`](Self::all_to_all_v) with the other ranks,
    /// and returns this rank's `recv_counts`.
    #[track_caller]
    fn exchange_counts(&self, send_counts: &[usize]) -> Result<Vec<usize>> {
        Phases::new(self.as_comm(), "exchange_counts", None).exchange_counts(send_counts)
    }

    /// Returns all ranks' inputs on the root, and `None` on other ranks. The lengths may differ.
    #[track_caller]
    fn gather_vec<T: Element>(&self, input: &[T], root: usize) -> Result<Option<Vec<Vec<T>>>> {
        Phases::new(self.as_comm(), "gather_vec", &T::TYPE).gather_vec(input, root)
    }

    /// Returns the root's `parts[r]` on rank `r`, whatever its length. The root gives one part per
    /// rank. Other ranks' `parts` are ignored.
    ///
    /// ```
    /// # use ruccl_core::{Communicator, Result};
    /// # fn deal(comm: &impl Communicator, read_shards: fn() -> Vec<Vec<u32>>) -> Result<()> {
    /// let shards = if comm.rank() == 0 { read_shards() } else { Vec::new() };
    /// let own = comm.scatter_vec(&shards, 0)?;
    /// # Ok(()) }
    /// ```
    #[track_caller]
    fn scatter_vec<T: Element>(&self, parts: &[Vec<T>], root: usize) -> Result<Vec<T>> {
        Phases::new(self.as_comm(), "scatter_vec", &T::TYPE).scatter_vec(parts, root)
    }

    /// Checks that `buffer` holds the same bits on every rank.
    ///
    /// A NaN therefore equals itself, and -0 differs from +0. Each rank needs host memory of the
    /// buffer's size.
    ///
    /// If the buffers differ, every rank gets a [`Mismatch`](ErrorKind::Mismatch). It names the
    /// ranks outside the largest set that agrees, and shows the first element that differs.
    ///
    /// ```
    /// # use ruccl_core::{Communicator, Result};
    /// # fn after_step(replicas: &impl Communicator, weights: &[f32]) -> Result<()> {
    /// replicas.with_label("layer3.weight").check_replicated(weights)?;
    /// # Ok(()) }
    /// ```
    #[track_caller]
    fn check_replicated<B: Buffer<Self::Device> + ?Sized>(&self, buffer: &B) -> Result<()> {
        let phases = Phases::new(self.as_comm(), "check_replicated", &B::Element::TYPE);
        replicated::check(phases, self.device(), buffer.lend(self.device()))
    }

    /// Records `buffer` as this rank's part of the value `name`, to be compared with a run on one
    /// rank.
    ///
    /// `ruccl_inprocess::testing::same_as_one_rank` makes that comparison. Every member of the
    /// group must observe the value, and `placement` says how it is divided among them.
    ///
    /// The call sends nothing and never waits. Outside a comparison it does not even read the
    /// buffer, so it can stay in production code.
    ///
    /// ```
    /// # use ruccl_core::{Communicator, Placement, Result};
    /// # fn step(comm: &impl Communicator, loss: f32, rows: &[f32], tokens: u64) -> Result<()> {
    /// comm.observe("loss", &loss, Placement::Replicated)?;
    /// comm.observe("up.gradient", rows, Placement::Shard(0))?;
    /// comm.observe("tokens", &tokens, Placement::Partial)?;
    /// # Ok(()) }
    /// ```
    #[track_caller]
    fn observe<B: Buffer<Self::Device> + ?Sized>(
        &self,
        name: impl Display,
        buffer: &B,
        placement: Placement,
    ) -> Result<()> {
        self.observe_together([(name, buffer, placement)])
    }

    /// [Observes](Self::observe) several values of one kind, such as a model's gradients.
    ///
    /// Each value's error is measured against its own norm, or a hundredth of the values' joint
    /// norm if that is larger. So a value that is zero apart from rounding does not fail the
    /// comparison.
    #[track_caller]
    fn observe_together<'a, B: Buffer<Self::Device> + ?Sized + 'a>(
        &self,
        values: impl IntoIterator<Item = (impl Display, &'a B, Placement)>,
    ) -> Result<()> {
        observe(self, Origin::Program, values, |buffer| Snapshot::of_buffer(self.device(), buffer))
    }

    /// Returns the root's `value` on every rank, for any type that serde can serialize and
    /// deserialize. Other ranks' values are ignored.
    ///
    /// ```
    /// # use ruccl_core::{Communicator, Result};
    /// # fn start(comm: &impl Communicator) -> Result<()> {
    /// let paths = (comm.rank() == 0).then(|| vec![String::from("train.bin")]);
    /// let paths = comm.broadcast_value(paths.as_ref(), 0)?;
    /// # Ok(()) }
    /// ```
    ///
    /// Values travel as CBOR, and may be nested 256 levels deep. Only what `Serialize` writes is
    /// sent. So a skipped field arrives as its default, and untagged variants that serialize alike
    /// arrive as the first of them.
    ///
    /// # Errors
    ///
    /// The call fails on every rank if:
    ///
    /// - the ranks' types differ in [name](std::any::type_name), which is a
    ///   [`Mismatch`](ErrorKind::Mismatch);
    /// - the value cannot be serialized, or deserialized again;
    /// - the value would arrive changed, as `Some(None)` and `Some(())` would, since CBOR has only
    ///   one null.
    #[cfg(feature = "serde")]
    #[track_caller]
    fn broadcast_value<T>(&self, value: Option<&T>, root: usize) -> Result<T>
    where
        T: Serialize + DeserializeOwned,
    {
        values::broadcast(Phases::new(self.as_comm(), "broadcast_value", None), value, root)
    }

    /// Returns all ranks' values on the root, and `None` on other ranks. See
    /// [`broadcast_value`](Self::broadcast_value) for the values that can be sent.
    #[cfg(feature = "serde")]
    #[track_caller]
    fn gather_value<T>(&self, value: &T, root: usize) -> Result<Option<Vec<T>>>
    where
        T: Serialize + DeserializeOwned,
    {
        values::gather(Phases::new(self.as_comm(), "gather_value", None), value, root)
    }

    /// Returns all ranks' values in rank order. See [`broadcast_value`](Self::broadcast_value) for
    /// the values that can be sent.
    #[cfg(feature = "serde")]
    #[track_caller]
    fn all_gather_value<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        values::all_gather(Phases::new(self.as_comm(), "all_gather_value", None), value)
    }

    /// Like [`send`](Self::send), for a [serializable value](Self::broadcast_value).
    ///
    /// The type's name is added to the label, so the message matches only a
    /// [`recv_value`](Self::recv_value) of that type.
    #[cfg(feature = "serde")]
    #[track_caller]
    fn send_value<T>(&self, value: &T, peer: usize, tag: u32) -> Result<()>
    where
        T: Serialize + DeserializeOwned,
    {
        values::send(self.as_comm(), value, peer, tag)
    }

    /// Receives the value that `peer` gave to [`send_value`](Self::send_value).
    ///
    /// If the value cannot be deserialized, only this rank fails, since the message has been
    /// delivered.
    #[cfg(feature = "serde")]
    #[track_caller]
    fn recv_value<T: Serialize + DeserializeOwned>(&self, peer: usize, tag: u32) -> Result<T> {
        values::recv(self.as_comm(), peer, tag)
    }

    /// Like [`all_gather`](Self::all_gather), but concatenates arrays of equal shape along `axis`.
    ///
    /// ```
    /// # use ndarray::{Array2, Axis};
    /// # use ruccl_core::{Communicator, Result};
    /// # fn join_columns(comm: &impl Communicator, own: &Array2<f32>) -> Result<()> {
    /// let mut all = Array2::zeros((own.nrows(), own.ncols() * comm.world_size()));
    /// comm.all_gather_along(own, &mut all, Axis(1))?;
    /// # Ok(()) }
    /// ```
    #[cfg(feature = "ndarray")]
    #[track_caller]
    fn all_gather_along<T: Element, I: Dimension>(
        &self,
        input: &ArrayRef<T, I>,
        output: &mut ArrayRef<T, I>,
        axis: Axis,
    ) -> Result<CollectiveStats> {
        let phases = Phases::new(self.as_comm(), "all_gather_along", &T::TYPE);
        along_axis::run(phases, Collective::AllGather, input, output, axis)
    }

    /// Like [`gather`](Self::gather), but concatenates arrays of equal shape along `axis`.
    #[cfg(feature = "ndarray")]
    #[track_caller]
    fn gather_along<T: Element, I: Dimension>(
        &self,
        input: &ArrayRef<T, I>,
        output: &mut ArrayRef<T, I>,
        axis: Axis,
        root: usize,
    ) -> Result<CollectiveStats> {
        let phases = Phases::new(self.as_comm(), "gather_along", &T::TYPE);
        along_axis::run(phases, Collective::Gather { root }, input, output, axis)
    }

    /// Like [`scatter`](Self::scatter), but splits an array along `axis` into parts of equal shape.
    #[cfg(feature = "ndarray")]
    #[track_caller]
    fn scatter_along<T: Element, I: Dimension>(
        &self,
        input: &ArrayRef<T, I>,
        output: &mut ArrayRef<T, I>,
        axis: Axis,
        root: usize,
    ) -> Result<CollectiveStats> {
        let phases = Phases::new(self.as_comm(), "scatter_along", &T::TYPE);
        along_axis::run(phases, Collective::Scatter { root }, input, output, axis)
    }

    /// Sends `input` to `peer`, and waits until it has been received, however small it is.
    /// Messages with the same peer and tag arrive in order.
    #[track_caller]
    fn send<I>(&self, input: &I, peer: usize, tag: u32) -> Result<CollectiveStats>
    where
        I: Buffer<Self::Device> + ?Sized,
    {
        let link = link(self);
        Ok(link.exchange([link.send(input, peer, tag)])?.stats)
    }

    /// Receives the next message from `peer` with this tag into `output`. The message must have the
    /// same element type and length as `output`.
    #[track_caller]
    fn recv<O>(&self, output: &mut O, peer: usize, tag: u32) -> Result<CollectiveStats>
    where
        O: BufferMut<Self::Device> + ?Sized,
    {
        let link = link(self);
        Ok(link.exchange([link.recv(output, Some(peer), tag)])?.stats)
    }

    /// Like [`recv`](Self::recv), but accepts any sender, and returns the sender's rank.
    ///
    /// If some possible senders have returned and the rest are waiting for this rank, a `World`
    /// reports a [`Deadlock`](ErrorKind::Deadlock), not a [`RankLost`](ErrorKind::RankLost). The
    /// report lists both sets of ranks.
    #[track_caller]
    fn recv_any<O>(&self, output: &mut O, tag: u32) -> Result<(usize, CollectiveStats)>
    where
        O: BufferMut<Self::Device> + ?Sized,
    {
        let link = link(self);
        let outcome = link.exchange([link.recv(output, None, tag)])?;
        Ok((outcome.sender, outcome.stats))
    }

    /// Receives the next message from `peer` with this tag, whatever its length.
    ///
    /// Unlike a [`probe`](Self::probe) followed by a receive, this cannot lose the message to
    /// another thread or to `cancel`.
    #[track_caller]
    fn recv_vec<T: Element>(&self, peer: usize, tag: u32) -> Result<Vec<T>> {
        Ok(unsized_forms::recv(link(self), None, Some(peer), tag)?.1)
    }

    /// Like [`recv_vec`](Self::recv_vec), but accepts any sender, and also returns the sender's
    /// rank.
    #[track_caller]
    fn recv_any_vec<T: Element>(&self, tag: u32) -> Result<(usize, Vec<T>)> {
        unsized_forms::recv(link(self), None, None, tag)
    }

    /// Receives a message that may be shorter than `output`, into the start of `output`.
    ///
    /// A `peer` or `tag` of `None` matches any. The [`Status`] gives the actual sender, tag and
    /// length. One sender's messages never overtake each other.
    #[track_caller]
    fn recv_up_to<O>(&self, output: &mut O, peer: Option<usize>, tag: Option<u32>) -> Result<Status>
    where
        O: BufferMut<Self::Device> + ?Sized,
    {
        let link = link(self);
        link.check_wildcards()?;
        Ok(Status::new(&link.exchange([link.recv(output, peer, 0).map(|it| it.up_to(tag))])?, tag))
    }

    /// Waits for a message, and returns its sender, tag and length without receiving it.
    ///
    /// A `peer` or `tag` of `None` matches any. A receive with the returned sender and tag then
    /// gets the message, unless another thread receives it first or the sender cancels it.
    /// [`recv_vec`](Self::recv_vec) has no such race.
    ///
    /// ```
    /// # use ruccl_core::{Communicator, Result};
    /// # fn serve(comm: &impl Communicator) -> Result<()> {
    /// let status = comm.probe(None, None)?;
    /// let mut values = vec![0f32; status.len];
    /// comm.recv(&mut values, status.sender, status.tag)?;
    /// # Ok(()) }
    /// ```
    #[track_caller]
    fn probe(&self, peer: Option<usize>, tag: Option<u32>) -> Result<Status> {
        let link = link(self);
        tag.map_or_else(|| link.check_wildcards(), |_| Ok(()))?;
        let probe = link.probe::<u8>(peer, 0).map(|it| it.with_tag(tag).of_method("probe"));
        Ok(Status::new(&link.exchange([probe])?, tag))
    }

    /// Like [`probe`](Self::probe), but returns `None` instead of waiting. As in MPI, it may take
    /// several tries to find a message that has already been sent.
    #[track_caller]
    fn try_probe(&self, peer: Option<usize>, tag: Option<u32>) -> Result<Option<Status>> {
        let link = link(self);
        tag.map_or_else(|| link.check_wildcards(), |_| Ok(()))?;
        let mut probe = Message::probe::<u8>(peer, 0, link.participant().ranks)
            .with_tag(tag)
            .of_method("try_probe");
        link.context.stamp_message(&mut probe);
        probe.explain_peer(self.members());
        Ok(link.backend.try_probe(probe)?.map(|outcome| Status::new(&outcome, tag)))
    }

    /// Sends `input` to rank `to` while receiving `output` from rank `from`. Ranks in a cycle can
    /// call this without a deadlock.
    #[track_caller]
    fn send_recv(
        &self,
        input: &(impl Buffer<Self::Device> + ?Sized),
        output: &mut (impl BufferMut<Self::Device> + ?Sized),
        to: usize,
        from: usize,
        tag: u32,
    ) -> Result<CollectiveStats> {
        let link = link(self);
        Ok(link.exchange([link.send(input, to, tag), link.recv(output, Some(from), tag)])?.stats)
    }

    /// Starts an empty [`Batch`]: a list of sends and receives that run together, so that their
    /// order cannot cause a deadlock.
    ///
    /// ```
    /// # use ruccl_core::{Communicator, Result};
    /// # fn halo(comm: &impl Communicator, left: usize, right: usize) -> Result<()> {
    /// let (edge, mut from_left, mut from_right) = ([1.0f32], [0.0f32], [0.0f32]);
    /// comm.batch()
    ///     .recv(&mut from_left, left, 0)
    ///     .recv(&mut from_right, right, 1)
    ///     .send(&edge, right, 0)
    ///     .send(&edge, left, 1)
    ///     .run()?;
    /// # Ok(()) }
    /// ```
    fn batch(&self) -> Batch<'_, Self::Device> {
        Batch::new(link(self))
    }

    /// Returns the non-blocking interface, whose calls take ownership of their buffers. To lend
    /// borrowed buffers, use [`scope`](Self::scope).
    fn nonblocking(&self) -> Nonblocking<'static, Self::Device> {
        Nonblocking::unscoped(self.to_comm())
    }

    /// Runs `body`, in which non-blocking calls may borrow their buffers, and then waits for all of
    /// those calls.
    ///
    /// The scope fails if `body` fails, or if a call that `body` did not wait for fails.
    ///
    /// ```
    /// # use ruccl_core::{Communicator, ReduceOp, Result};
    /// # fn backward(_: &mut [f32]) {}
    /// # fn step(comm: &impl Communicator, gradient: &mut [f32]) -> Result<()> {
    /// comm.scope(|scope| {
    ///     for bucket in gradient.chunks_mut(1 << 16) {
    ///         backward(bucket); // overlaps the all-reduce of the bucket before
    ///         scope.all_reduce(bucket, ReduceOp::Mean);
    ///     }
    ///     Ok(())
    /// })
    /// # }
    /// ```
    fn scope<'a, R>(
        &self,
        body: impl FnOnce(&Nonblocking<'a, Self::Device>) -> Result<R>,
    ) -> Result<R> {
        self.scope_with(body)
    }

    /// Like [`scope`](Self::scope), with the caller's own error type.
    fn scope_with<'a, R, E: From<Error>>(
        &self,
        body: impl FnOnce(&Nonblocking<'a, Self::Device>) -> Result<R, E>,
    ) -> Result<R, E> {
        Nonblocking::scoped(self.to_comm(), body)
    }

    /// Returns a new group of the ranks that give the same `color`, ordered by `key` and then by
    /// rank.
    ///
    /// Every rank of this group must call `split` or [`skip_split`](Self::skip_split). Ranks stay
    /// on their nodes.
    #[track_caller]
    fn split(&self, color: usize, key: usize) -> Result<Self> {
        Ok(self.with_backend(link(self).split(color, key)?))
    }

    /// Takes part in the other ranks' [`split`](Self::split) without joining a group.
    #[track_caller]
    fn skip_split(&self) -> Result<()> {
        let link = link(self);
        link.regroup("skip_split", |form| link.backend.split(form, None, 0)).map(drop)
    }

    /// Returns a new group of the listed `ranks` of this group, in that order.
    ///
    /// Only the listed ranks call this, and all must give the same list. Ranks stay on their nodes.
    #[track_caller]
    fn group(&self, ranks: &[usize]) -> Result<Self> {
        let backend = self.backend();
        let (own, size) = (backend.rank(), backend.members().len());
        let mut is_listed = vec![false; size];
        let invalid = |problem| Err(Error::new(ErrorKind::InvalidArgument, problem));
        for &rank in ranks {
            let listed = is_listed
                .get_mut(rank)
                .ok_or_else(|| outside_group("rank", rank, backend.members()))?;
            if std::mem::replace(listed, true) {
                return invalid(format!("rank {rank} is listed twice for one group"));
            }
        }
        if !is_listed[own] {
            return invalid(format!(
                "rank {own} is not in {ranks:?}, and only its members make a group"
            ));
        }
        Ok(self.with_backend(link(self).regroup("group", |form| backend.group(form, ranks))?))
    }

    /// Runs `body` on a new thread, which ruccl tracks as part of this rank.
    ///
    /// In a `World`:
    ///
    /// - Deadlock detection covers the thread, and any wait to join it. The rank counts as blocked
    ///   only when all of its threads are.
    /// - If the thread panics, the rank is lost.
    /// - A seeded world schedules the thread along with the ranks.
    /// - A rank that returns waits for its threads. An error from a thread that was never joined
    ///   fails the run.
    ///
    /// Threads that call collectives concurrently each need their own group, which `split(0, 0)`
    /// makes.
    ///
    /// ```
    /// # use ruccl_core::{Communicator, Result};
    /// # fn save(_: &impl Communicator) -> Result<()> { Ok(()) }
    /// # fn train(comm: &impl Communicator) -> Result<()> {
    /// let saver = comm.split(0, 0)?.spawn(move |comm| save(&comm));
    /// comm.barrier()?;
    /// saver.join()
    /// # }
    /// ```
    #[track_caller]
    fn spawn<T: Send + 'static>(
        &self,
        body: impl FnOnce(Self) -> Result<T> + Send + 'static,
    ) -> JoinHandle<T> {
        let parent = self.clone();
        let engine = self.device().access().engine().cloned();
        let order_threads = move || engine.as_ref().map_or(Ok(()), |it| it.order_threads());
        let ordered = order_threads();
        thread::spawn(&**self.backend(), move |backend| {
            let own = reconnect(&parent, backend);
            // Its handle would keep the spawning thread counted as running.
            drop(parent);
            ordered?;
            body(own).and_then(|value| order_threads().map(|()| value))
        })
    }

    /// Returns a handle for another thread of this rank, when [`spawn`](Self::spawn) cannot start
    /// that thread.
    ///
    /// Deadlock detection counts a handle, its clones and its subgroups as one thread, and a fork
    /// as another. While a fork exists and is not waiting in a call, its rank counts as running. So
    /// drop the fork when its thread is done.
    ///
    /// Two threads must not call collectives on one group concurrently, even with a fork.
    #[must_use]
    fn fork(&self) -> Self {
        reconnect(self, self.backend().fork())
    }

    /// Returns a handle whose calls fail with [`TimedOut`](ErrorKind::TimedOut) after waiting for
    /// `limit`.
    ///
    /// The limit restarts whenever any rank of the world completes a call, so a rank may wait for
    /// as long as others communicate. It also applies to tests and probes, and the handle's
    /// subgroups and threads inherit it. In a `World`, it may expire up to an eighth late.
    ///
    /// The error says who waits for whom, and names the ranks at the end of that chain. They may
    /// only be slow.
    ///
    /// A `World` finds deadlocks without a limit, unless a rank waits outside ruccl, such as for a
    /// mutex. On MPI, a deadlock fails only at a limit.
    #[must_use]
    fn with_time_limit(&self, limit: Duration) -> Self {
        reconnect(self, self.backend().with_time_limit(limit))
    }

    /// Ends every wait in every group of the world, with an [`Aborted`](ErrorKind::Aborted) error
    /// that gives `reason`. The run then fails, unless a [`shrink`](Self::shrink) follows.
    #[track_caller]
    fn abort(&self, reason: &str) {
        self.backend().abort(reason, Location::caller());
    }

    /// Recovers from a fatal error: closes this group, and returns a working group of the
    /// survivors.
    ///
    /// The call waits until each member has called `shrink` or is gone. The survivors keep their
    /// order, and the new group's [`members`](Self::members) lists them.
    ///
    /// After a further failure, call `shrink` again, on this handle or on the new one. Either way,
    /// that also closes the latest group of survivors.
    #[track_caller]
    fn shrink(&self) -> Result<Self> {
        let comm = self.as_comm();
        let survivors = comm.link().regroup("shrink", |form| comm.backend.shrink(form.site))?;
        Ok(self.with_comm(comm.sibling(survivors, comm.context.only_name())))
    }
}

impl<D: InProcessDevice> Communicator for Comm<D> {
    type Device = D;

    #[inline(always)]
    fn as_comm(&self) -> &Self {
        self
    }

    fn with_comm(&self, comm: Self) -> Self {
        comm
    }
}

#[inline(always)]
fn link<C: Communicator>(comm: &C) -> Link<'_, C::Device> {
    comm.as_comm().link()
}

/// Returns a copy of `comm` with another `context`.
fn with_context<C: Communicator>(comm: &C, context: Context) -> C {
    comm.with_comm(comm.as_comm().sibling(Arc::clone(comm.backend()), context))
}

/// Returns a copy of `comm` that uses another connection to the same group.
fn reconnect<C: Communicator>(comm: &C, backend: Arc<dyn Backend>) -> C {
    comm.with_comm(comm.as_comm().sibling(backend, comm.as_comm().context.clone()))
}

impl<C: Communicator> Layout<C> for Placement {
    fn backend(comm: &C) -> &dyn Backend {
        &**comm.backend()
    }

    fn axes(&self, comm: &C) -> Result<Vec<(Placement, usize)>> {
        Ok(vec![(*self, comm.world_size())])
    }
}
