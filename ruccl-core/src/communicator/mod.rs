//! A rank's view of its group.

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
/// Every rank of the group makes the same collective calls, in the same order. Buffers are
/// borrowed; inputs come before outputs, and the root last. A *share* is one of as many equal,
/// consecutive parts of a buffer as there are ranks. The `_v` forms take the length of each share
/// instead, and every rank gives the same `counts`. Unless another strategy was chosen, reductions
/// fold in rank order, and give the same bits on every device and back end.
///
/// # Errors
///
/// A call that is refused for its arguments, or that differs from its peers' calls, fails on all
/// of them and changes no buffer, and the next call works. After an error whose kind
/// [is fatal](ErrorKind::is_fatal), outputs hold valid but unspecified values, and only
/// [`shrink`](Self::shrink) is allowed.
pub trait Communicator: Clone + Send + Sync + 'static {
    /// Where this rank's resident buffers live. Host memory is accepted as well.
    type Device: InProcessDevice;

    /// The handle that the other methods use. A type that wraps a [`Comm`] returns that.
    fn as_comm(&self) -> &Comm<Self::Device>;

    /// A communicator like this one, around a handle that was derived from its own.
    #[must_use]
    fn with_comm(&self, comm: Comm<Self::Device>) -> Self;

    /// This rank's device.
    fn device(&self) -> &Self::Device {
        &self.as_comm().device
    }

    /// The type-erased calls that the other methods are made of.
    fn backend(&self) -> &Arc<dyn Backend> {
        &self.as_comm().backend
    }

    /// A communicator on this one's device and another `backend`. It has no label and no name.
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

    /// For each rank of the group, its rank in the world that the group descends from.
    fn members(&self) -> &[usize] {
        self.backend().members()
    }

    /// The same rank and group as the one concrete type.
    fn to_comm(&self) -> Comm<Self::Device> {
        self.as_comm().clone()
    }

    /// A handle whose calls and messages say what they are for. Ranks whose labels differ, or of which
    /// only some gave one, get a [`Mismatch`](ErrorKind::Mismatch). Groups made from it have no label.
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

    /// A handle on this group that reports call `name`. Ranks that give one group different names
    /// get a [`Mismatch`](ErrorKind::Mismatch), and a rank that gives none matches any.
    #[must_use]
    fn with_name(&self, name: impl Display) -> Self {
        with_context(self, self.as_comm().context.with_name(&name))
    }

    /// Its [label](Self::with_label), and the [name](Self::with_name) of its group.
    fn names(&self) -> &Names {
        &self.as_comm().context.names
    }

    /// A handle for one use of a library's `method`, which the program called at `site`. Its collectives
    /// match only those of the same method, and reports show them as one call from that line.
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

    /// Waits until every rank has called it.
    #[track_caller]
    fn barrier(&self) -> Result<CollectiveStats> {
        link(self).meet(Form::new("barrier", Operation::Barrier))
    }

    /// Copies the root's `buffer` to every rank's.
    #[track_caller]
    fn broadcast<B>(&self, buffer: &mut B, root: usize) -> Result<CollectiveStats>
    where
        B: BufferMut<Self::Device> + ?Sized,
    {
        link(self).in_place(Form::new("broadcast", Collective::Broadcast { root }), buffer)
    }

    /// Replaces the root's `buffer` with the reduction of all. The others' are unchanged.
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

    /// Replaces every rank's `buffer` with the reduction of all.
    #[track_caller]
    fn all_reduce<B>(&self, buffer: &mut B, op: ReduceOp) -> Result<CollectiveStats>
    where
        B: BufferMut<Self::Device> + ?Sized,
    {
        link(self).in_place(Form::new("all_reduce", Collective::AllReduce).op(op), buffer)
    }

    /// Replaces the `buffer` of rank `r` with the reduction of those of ranks 0 to `r`.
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

    /// Writes the reduction of all inputs to the root's `output`. The others' are ignored.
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

    /// Replaces the `buffer` of rank `r` with the reduction of those of the ranks below `r`. Rank 0
    /// gets the operator's identity, such as 0 for a sum. A mean has none, and is refused.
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

    /// [`all_reduce`](Self::all_reduce) with an operator of your own, which every rank gives.
    ///
    /// Each result is `op(op(x0, x1), x2)` and so on, in rank order, so `op` need not commute or
    /// associate. Each rank folds a slice of the elements on its own thread, in host memory of about
    /// the buffer's size. A panic in `op` is like any other of that rank. Ranks cannot compare their
    /// operators; a [label](Self::with_label) tells them apart.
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

    /// [`reduce`](Self::reduce) with an operator like that of [`all_reduce_with`](Self::all_reduce_with).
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

    /// [`reduce_scatter`](Self::reduce_scatter) with an operator like that of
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

    /// [`scan`](Self::scan) with an operator like that of [`all_reduce_with`](Self::all_reduce_with).
    #[track_caller]
    fn scan_with<B: BufferMut<Self::Device> + ?Sized>(
        &self,
        buffer: &mut B,
        op: impl FnMut(B::Element, B::Element) -> B::Element,
    ) -> Result<CollectiveStats> {
        let form = Form::new("scan_with", Collective::Scan);
        Operator::with(op, None, |op| link(self).fold_in_place(form, buffer, op))
    }

    /// [`exclusive_scan`](Self::exclusive_scan) with an operator like that of
    /// [`all_reduce_with`](Self::all_reduce_with). Rank 0 gets `identity`, which every rank gives, and
    /// which `op` never sees.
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

    /// Writes all inputs, in rank order, to the root's `output`. The others' are ignored.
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

    /// Writes share `r` of the root's `input` to the `output` of rank `r`. The others' inputs are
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

    /// [`gather`](Self::gather) where rank `r` has `counts[r]` elements.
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

    /// [`scatter`](Self::scatter) where rank `r` gets `counts[r]` elements.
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

    /// [`all_gather`](Self::all_gather) where rank `r` has `counts[r]` elements.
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

    /// [`reduce_scatter`](Self::reduce_scatter) where rank `r` gets `counts[r]` elements.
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

    /// [`all_to_all`](Self::all_to_all) where this rank sends `send_counts[r]` elements to rank
    /// `r`, and receives `recv_counts[r]` from it.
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

    /// Runs the plan called `plan`, which the back end was given, such as one for a custom
    /// collective. `op` matters only if the plan reduces.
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

    /// Returns the root's `input`, whatever its length. The others' inputs are ignored.
    #[track_caller]
    fn broadcast_vec<T: Element>(&self, input: &[T], root: usize) -> Result<Vec<T>> {
        Phases::new(self.as_comm(), "broadcast_vec", &T::TYPE).broadcast_vec(input, root)
    }

    /// Returns every rank's `input`, whatever their lengths.
    #[track_caller]
    fn all_gather_vec<T: Element>(&self, input: &[T]) -> Result<Vec<Vec<T>>> {
        Phases::new(self.as_comm(), "all_gather_vec", &T::TYPE).all_gather_vec(input)
    }

    /// Turns the `send_counts` of an [`all_to_all_v`](Self::all_to_all_v) into its `recv_counts`.
    #[track_caller]
    fn exchange_counts(&self, send_counts: &[usize]) -> Result<Vec<usize>> {
        Phases::new(self.as_comm(), "exchange_counts", None).exchange_counts(send_counts)
    }

    /// Returns every rank's `input` on the root, whatever their lengths, and `None` on the others.
    #[track_caller]
    fn gather_vec<T: Element>(&self, input: &[T], root: usize) -> Result<Option<Vec<Vec<T>>>> {
        Phases::new(self.as_comm(), "gather_vec", &T::TYPE).gather_vec(input, root)
    }

    /// Returns `parts[r]` of the root on rank `r`, whatever its length. The root gives one part for each
    /// rank. The others' are ignored.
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

    /// Checks that `buffer` holds the same bits on every rank, so that a NaN equals itself and the two
    /// zeros differ. Each rank needs host memory for one more buffer.
    ///
    /// Otherwise every rank gets a [`Mismatch`](ErrorKind::Mismatch) that names the ranks outside the
    /// largest agreeing set, and the first element that differs, with its values.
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

    /// Notes `buffer` as this rank's part of the value `name`, for a comparison with one rank, such as
    /// `ruccl_inprocess::testing::same_as_one_rank`. Every member of the group observes it.
    ///
    /// It sends nothing and waits for nobody. Outside a comparison it returns at once and reads no buffer, so
    /// it can stay in production code.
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

    /// [Observes](Self::observe) values of one kind, such as a model's gradients. The norm of each counts as at
    /// least a hundredth of their joint norm. So a value that is only rounding raises no alarm.
    #[track_caller]
    fn observe_together<'a, B: Buffer<Self::Device> + ?Sized + 'a>(
        &self,
        values: impl IntoIterator<Item = (impl Display, &'a B, Placement)>,
    ) -> Result<()> {
        observe(self, Origin::Program, values, |buffer| Snapshot::of_buffer(self.device(), buffer))
    }

    /// Returns the root's `value`, which may be anything that serde can write and read. The others'
    /// are ignored.
    ///
    /// ```
    /// # use ruccl_core::{Communicator, Result};
    /// # fn start(comm: &impl Communicator) -> Result<()> {
    /// let paths = (comm.rank() == 0).then(|| vec![String::from("train.bin")]);
    /// let paths = comm.broadcast_value(paths.as_ref(), 0)?;
    /// # Ok(()) }
    /// ```
    ///
    /// Ranks whose types differ in [name](std::any::type_name) get a [`Mismatch`](ErrorKind::Mismatch),
    /// and a value that cannot be written or read back fails the call on all. So does one that would
    /// arrive changed, such as `Some(None)` or `Some(())`, since values travel as CBOR, which has one
    /// null. They may be 256 levels deep.
    ///
    /// A value is what its `Serialize` writes. A field that it skips arrives as its default, and
    /// untagged variants that it writes alike arrive as the first.
    #[cfg(feature = "serde")]
    #[track_caller]
    fn broadcast_value<T>(&self, value: Option<&T>, root: usize) -> Result<T>
    where
        T: Serialize + DeserializeOwned,
    {
        values::broadcast(Phases::new(self.as_comm(), "broadcast_value", None), value, root)
    }

    /// Returns every rank's `value` on the root, and `None` on the others. See
    /// [`broadcast_value`](Self::broadcast_value) for what a value may be.
    #[cfg(feature = "serde")]
    #[track_caller]
    fn gather_value<T>(&self, value: &T, root: usize) -> Result<Option<Vec<T>>>
    where
        T: Serialize + DeserializeOwned,
    {
        values::gather(Phases::new(self.as_comm(), "gather_value", None), value, root)
    }

    /// Returns every rank's `value`. See [`broadcast_value`](Self::broadcast_value) for what it may be.
    #[cfg(feature = "serde")]
    #[track_caller]
    fn all_gather_value<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        values::all_gather(Phases::new(self.as_comm(), "all_gather_value", None), value)
    }

    /// [`send`](Self::send) for a [value](Self::broadcast_value). Its type is added to the label, so it
    /// matches only a [`recv_value`](Self::recv_value) of that type.
    #[cfg(feature = "serde")]
    #[track_caller]
    fn send_value<T>(&self, value: &T, peer: usize, tag: u32) -> Result<()>
    where
        T: Serialize + DeserializeOwned,
    {
        values::send(self.as_comm(), value, peer, tag)
    }

    /// Returns what `peer` gave to [`send_value`](Self::send_value). If that cannot be read back, only
    /// this rank fails, since the message has been delivered.
    #[cfg(feature = "serde")]
    #[track_caller]
    fn recv_value<T: Serialize + DeserializeOwned>(&self, peer: usize, tag: u32) -> Result<T> {
        values::recv(self.as_comm(), peer, tag)
    }

    /// [`all_gather`](Self::all_gather) for arrays of one shape, which are joined along `axis`.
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

    /// [`gather`](Self::gather) for arrays of one shape, which are joined along `axis`.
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

    /// [`scatter`](Self::scatter) for an array, which is cut along `axis` into parts of one shape.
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

    /// Fills `output` with the next message from `peer` with this tag, which must be as long.
    #[track_caller]
    fn recv<O>(&self, output: &mut O, peer: usize, tag: u32) -> Result<CollectiveStats>
    where
        O: BufferMut<Self::Device> + ?Sized,
    {
        let link = link(self);
        Ok(link.exchange([link.recv(output, Some(peer), tag)])?.stats)
    }

    /// Like [`recv`](Self::recv), from whichever rank sends. It returns that rank.
    #[track_caller]
    fn recv_any<O>(&self, output: &mut O, tag: u32) -> Result<(usize, CollectiveStats)>
    where
        O: BufferMut<Self::Device> + ?Sized,
    {
        let link = link(self);
        let outcome = link.exchange([link.recv(output, None, tag)])?;
        Ok((outcome.sender, outcome.stats))
    }

    /// Returns the next message from `peer` with this tag, whatever its length. Unlike a
    /// [`probe`](Self::probe) and a receive, it cannot lose the message to another thread or to `cancel`.
    #[track_caller]
    fn recv_vec<T: Element>(&self, peer: usize, tag: u32) -> Result<Vec<T>> {
        Ok(unsized_forms::recv(link(self), None, Some(peer), tag)?.1)
    }

    /// Returns the sender and the contents of the next message with this tag from any rank.
    #[track_caller]
    fn recv_any_vec<T: Element>(&self, tag: u32) -> Result<(usize, Vec<T>)> {
        unsized_forms::recv(link(self), None, None, tag)
    }

    /// Fills the start of `output` with the next message from `peer` with this tag, where `None` is
    /// any. The message may be shorter than `output`. One sender's messages never overtake each other.
    #[track_caller]
    fn recv_up_to<O>(&self, output: &mut O, peer: Option<usize>, tag: Option<u32>) -> Result<Status>
    where
        O: BufferMut<Self::Device> + ?Sized,
    {
        let link = link(self);
        link.check_wildcards()?;
        Ok(Status::new(&link.exchange([link.recv(output, peer, 0).map(|it| it.up_to(tag))])?, tag))
    }

    /// Waits for a message from `peer` with this tag, where `None` is any, and describes it. A receive
    /// with that sender and tag then takes it.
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

    /// Like [`probe`](Self::probe), but returns `None` instead of waiting. As in MPI, a message that
    /// has been sent is sure to be found only by a later try.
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

    /// Sends `input` to rank `to` while receiving `output` from rank `from`, so that ranks in a
    /// cycle do not wait for each other.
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

    /// Begins a list of sends and receives that complete whatever order they are listed in.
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

    /// The non-blocking forms of the calls, for buffers that they take and give back.
    fn nonblocking(&self) -> Nonblocking<'static, Self::Device> {
        Nonblocking::unscoped(self.to_comm())
    }

    /// Runs `body` with non-blocking calls that may borrow, and then waits for all of them.
    /// It fails if `body` does, or if a call does that `body` has not waited for.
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

    /// Joins the ranks that give the same `color` in a new group, ordered by `key` and then by
    /// rank. Every rank calls this or [`skip_split`](Self::skip_split). Ranks keep their nodes.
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

    /// Joins `ranks` of this group in a new one, in that order. Only they call this, all with the same
    /// list, and they keep their nodes.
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

    /// Runs `body` on a new thread of this rank, which ruccl can see: joining it is a wait like any
    /// other, its panic is a lost rank, and a seed schedules it. In a `World`, a rank that returns
    /// waits for its threads, and an error of one that was not joined fails the run.
    ///
    /// Two threads must not call collectives on one group in no fixed order, so give each its own.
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

    /// A handle for a second thread of this rank, for one that [`spawn`](Self::spawn) cannot start.
    ///
    /// A rank and its clones are one thread, which is what makes a deadlock certain. A
    /// fork is another: until it is dropped, the rank counts as running whenever the fork is
    /// not itself waiting. Two threads must still not call collectives on one group at once.
    #[must_use]
    fn fork(&self) -> Self {
        reconnect(self, self.backend().fork())
    }

    /// A handle whose calls fail, naming the absent ranks, once they have waited for `limit` while no rank
    /// of the world has ended a call. Only waits that ruccl cannot see, such as for a mutex, need one. Its
    /// subgroups inherit it.
    #[must_use]
    fn with_time_limit(&self, limit: Duration) -> Self {
        reconnect(self, self.backend().with_time_limit(limit))
    }

    /// Ends every wait in the world, in all groups, with an error that gives `reason`. The run then fails,
    /// unless a [`shrink`](Self::shrink) follows.
    #[track_caller]
    fn abort(&self, reason: &str) {
        self.backend().abort(reason, Location::caller());
    }

    /// Ends this group, and joins the members that are left in a working one.
    ///
    /// It waits until each member has called it or is gone. The survivors keep their order, and
    /// [`members`](Self::members) of the result says who they are. It can be called again, on this
    /// handle or on the result, and then ends the latest group of survivors too.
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

/// `comm` with another `context`.
fn with_context<C: Communicator>(comm: &C, context: Context) -> C {
    comm.with_comm(comm.as_comm().sibling(Arc::clone(comm.backend()), context))
}

/// `comm` on another connection to the same group.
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
