//! The operations on buffers that the caller provides.

use ruccl_core::backend::{Form, Operation};
use ruccl_core::{
    Buffer, BufferMut, Collective, CollectiveStats, InProcessDevice, ReduceOp, Result,
};

use super::{InProcessCollective, RootedBuffer};

impl<D: InProcessDevice> InProcessCollective<D> {
    /// Copies the root's buffer to every other rank's buffer.
    #[track_caller]
    pub fn broadcast(
        &self,
        buffers: &mut [impl BufferMut<D>],
        root: usize,
    ) -> Result<CollectiveStats> {
        self.in_place(Form::new("broadcast", Collective::Broadcast { root }), buffers)
    }

    /// Replaces the root's buffer with the reduction of all buffers. The others are unchanged.
    #[track_caller]
    pub fn reduce_in_place(
        &self,
        buffers: &mut [impl BufferMut<D>],
        op: ReduceOp,
        root: usize,
    ) -> Result<CollectiveStats> {
        self.in_place(Form::new("reduce_in_place", Collective::Reduce { root }).op(op), buffers)
    }

    /// Replaces every buffer with the reduction of all buffers.
    #[track_caller]
    pub fn all_reduce(
        &self,
        buffers: &mut [impl BufferMut<D>],
        op: ReduceOp,
    ) -> Result<CollectiveStats> {
        self.in_place(Form::new("all_reduce", Collective::AllReduce).op(op), buffers)
    }

    /// Replaces buffer `r` with the reduction of buffers 0 to `r`, inclusive.
    #[track_caller]
    pub fn scan(&self, buffers: &mut [impl BufferMut<D>], op: ReduceOp) -> Result<CollectiveStats> {
        self.in_place(Form::new("scan", Collective::Scan).op(op), buffers)
    }

    /// Copies share `r` of buffer `r` to the same place in every buffer.
    #[track_caller]
    pub fn all_gather_in_place(
        &self,
        buffers: &mut [impl BufferMut<D>],
    ) -> Result<CollectiveStats> {
        self.in_place(Form::new("all_gather_in_place", Collective::AllGather), buffers)
    }

    /// Replaces share `r` of buffer `r` with the reduction of that share of all buffers. The rest
    /// is unchanged.
    #[track_caller]
    pub fn reduce_scatter_in_place(
        &self,
        buffers: &mut [impl BufferMut<D>],
        op: ReduceOp,
    ) -> Result<CollectiveStats> {
        self.in_place(
            Form::new("reduce_scatter_in_place", Collective::ReduceScatter).op(op),
            buffers,
        )
    }

    /// Writes the reduction of all inputs to the root's output.
    #[track_caller]
    pub fn reduce_into<I: Buffer<D>>(
        &self,
        inputs: &[I],
        output: &mut RootedBuffer<impl BufferMut<D, Element = I::Element>>,
        op: ReduceOp,
    ) -> Result<CollectiveStats> {
        let form = Form::new("reduce", Collective::Reduce { root: output.root }).op(op);
        self.towards_root(form, inputs, output)
    }

    /// Writes the reduction of all inputs to every output.
    #[track_caller]
    pub fn all_reduce_into<I: Buffer<D>>(
        &self,
        inputs: &[I],
        outputs: &mut [impl BufferMut<D, Element = I::Element>],
        op: ReduceOp,
    ) -> Result<CollectiveStats> {
        let form = Form::new("all_reduce_into", Collective::AllReduce).op(op);
        self.out_of_place(form, inputs, outputs)
    }

    /// Writes the reduction of inputs 0 to `r` to output `r`.
    #[track_caller]
    pub fn scan_into<I: Buffer<D>>(
        &self,
        inputs: &[I],
        outputs: &mut [impl BufferMut<D, Element = I::Element>],
        op: ReduceOp,
    ) -> Result<CollectiveStats> {
        let form = Form::new("scan_into", Collective::Scan).op(op);
        self.out_of_place(form, inputs, outputs)
    }

    /// Writes all inputs, in rank order, to the root's output.
    #[track_caller]
    pub fn gather_into<I: Buffer<D>>(
        &self,
        inputs: &[I],
        output: &mut RootedBuffer<impl BufferMut<D, Element = I::Element>>,
    ) -> Result<CollectiveStats> {
        let form = Form::new("gather", Collective::Gather { root: output.root });
        self.towards_root(form, inputs, output)
    }

    /// Writes share `r` of the root's input to output `r`.
    #[track_caller]
    pub fn scatter_into<I: Buffer<D>>(
        &self,
        input: &RootedBuffer<I>,
        outputs: &mut [impl BufferMut<D, Element = I::Element>],
    ) -> Result<CollectiveStats> {
        let form = Form::new("scatter", Collective::Scatter { root: input.root });
        self.away_from_root(form, input, outputs)
    }

    /// Writes all inputs, in rank order, to every output.
    #[track_caller]
    pub fn all_gather_into<I: Buffer<D>>(
        &self,
        inputs: &[I],
        outputs: &mut [impl BufferMut<D, Element = I::Element>],
    ) -> Result<CollectiveStats> {
        let form = Form::new("all_gather", Collective::AllGather);
        self.out_of_place(form, inputs, outputs)
    }

    /// Writes the reduction of share `r` of all inputs to output `r`.
    #[track_caller]
    pub fn reduce_scatter_into<I: Buffer<D>>(
        &self,
        inputs: &[I],
        outputs: &mut [impl BufferMut<D, Element = I::Element>],
        op: ReduceOp,
    ) -> Result<CollectiveStats> {
        let form = Form::new("reduce_scatter", Collective::ReduceScatter).op(op);
        self.out_of_place(form, inputs, outputs)
    }

    /// Writes share `r` of every input, in rank order, to output `r`.
    #[track_caller]
    pub fn all_to_all_into<I: Buffer<D>>(
        &self,
        inputs: &[I],
        outputs: &mut [impl BufferMut<D, Element = I::Element>],
    ) -> Result<CollectiveStats> {
        let form = Form::new("all_to_all", Collective::AllToAll);
        self.out_of_place(form, inputs, outputs)
    }

    /// Like [`gather_into`](Self::gather_into), where input `r` has `counts[r]` elements.
    #[track_caller]
    pub fn gather_v_into<I: Buffer<D>>(
        &self,
        inputs: &[I],
        output: &mut RootedBuffer<impl BufferMut<D, Element = I::Element>>,
        counts: &[usize],
    ) -> Result<CollectiveStats> {
        let form = Form::new("gather_v", Collective::Gather { root: output.root }).counts(counts);
        self.towards_root(form, inputs, output)
    }

    /// Like [`scatter_into`](Self::scatter_into), where output `r` has `counts[r]` elements.
    #[track_caller]
    pub fn scatter_v_into<I: Buffer<D>>(
        &self,
        input: &RootedBuffer<I>,
        outputs: &mut [impl BufferMut<D, Element = I::Element>],
        counts: &[usize],
    ) -> Result<CollectiveStats> {
        let form = Form::new("scatter_v", Collective::Scatter { root: input.root }).counts(counts);
        self.away_from_root(form, input, outputs)
    }

    /// Like [`all_gather_into`](Self::all_gather_into), where input `r` has `counts[r]` elements.
    #[track_caller]
    pub fn all_gather_v_into<I: Buffer<D>>(
        &self,
        inputs: &[I],
        outputs: &mut [impl BufferMut<D, Element = I::Element>],
        counts: &[usize],
    ) -> Result<CollectiveStats> {
        let form = Form::new("all_gather_v", Collective::AllGather).counts(counts);
        self.out_of_place(form, inputs, outputs)
    }

    /// Like [`reduce_scatter_into`](Self::reduce_scatter_into), where output `r` has `counts[r]`
    /// elements.
    #[track_caller]
    pub fn reduce_scatter_v_into<I: Buffer<D>>(
        &self,
        inputs: &[I],
        outputs: &mut [impl BufferMut<D, Element = I::Element>],
        counts: &[usize],
        op: ReduceOp,
    ) -> Result<CollectiveStats> {
        let form = Form::new("reduce_scatter_v", Collective::ReduceScatter).counts(counts).op(op);
        self.out_of_place(form, inputs, outputs)
    }

    /// Like [`all_to_all_into`](Self::all_to_all_into), where rank `q` sends `counts[q][r]`
    /// elements to rank `r`.
    #[track_caller]
    pub fn all_to_all_v_into<I: Buffer<D>>(
        &self,
        inputs: &[I],
        outputs: &mut [impl BufferMut<D, Element = I::Element>],
        counts: &[impl AsRef<[usize]>],
    ) -> Result<CollectiveStats> {
        let form = Form::new("all_to_all_v", Collective::AllToAll);
        self.pairwise(form, inputs, outputs, counts)
    }

    /// Runs the plan named `plan`, such as one for a custom collective. The plan comes from
    /// [`with_plan`](Self::with_plan) or the registry. `op` matters only if the plan reduces.
    #[track_caller]
    pub fn custom<I: Buffer<D>>(
        &self,
        inputs: &[I],
        outputs: &mut [impl BufferMut<D, Element = I::Element>],
        plan: &str,
        op: ReduceOp,
    ) -> Result<CollectiveStats> {
        let form = Form::new("custom", Operation::Custom(plan.into())).op(op);
        self.out_of_place(form, inputs, outputs)
    }
}
