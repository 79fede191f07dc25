//! The reductions that run on the caller's own thread.

use ruccl_core::backend::{Call, Form, Loans, Operator, Participant, PhasedReduction};
use ruccl_core::{
    Buffer, BufferMut, Collective, CollectiveStats, InProcessDevice, ReduceOp, Result,
};

use super::dispatch::{lend_each, lend_in_place, lend_towards_root};
use super::{InProcessCollective, RootedBuffer};

impl<D: InProcessDevice> InProcessCollective<D> {
    /// Replaces buffer `r` with the reduction of the buffers below `r`, and buffer 0 with the
    /// operator's identity.
    #[track_caller]
    pub fn exclusive_scan(
        &self,
        buffers: &mut [impl BufferMut<D>],
        op: ReduceOp,
    ) -> Result<CollectiveStats> {
        let form = Form::new("exclusive_scan", Collective::Scan).op(op);
        self.fold_in_place(form, buffers, Operator::exclusive())
    }

    /// Like [`all_reduce`](Self::all_reduce), with a closure as the operator. The calling thread
    /// applies it in rank order.
    ///
    /// ```
    /// let mut digits = [1, 2, 3];
    /// ruccl_inprocess::InProcessCollective::cpu(3)?.all_reduce_with(&mut digits, |a, b| 10 * a + b)?;
    /// assert_eq!(digits, [123; 3]);
    /// # Ok::<(), ruccl_inprocess::Error>(())
    /// ```
    #[track_caller]
    pub fn all_reduce_with<B: BufferMut<D>>(
        &self,
        buffers: &mut [B],
        op: impl FnMut(B::Element, B::Element) -> B::Element,
    ) -> Result<CollectiveStats> {
        let form = Form::new("all_reduce_with", Collective::AllReduce);
        Operator::with(op, None, |op| self.fold_in_place(form, buffers, op))
    }

    /// Like [`reduce_into`](Self::reduce_into), with a closure as the operator.
    #[track_caller]
    pub fn reduce_with<I: Buffer<D>>(
        &self,
        inputs: &[I],
        output: &mut RootedBuffer<impl BufferMut<D, Element = I::Element>>,
        op: impl FnMut(I::Element, I::Element) -> I::Element,
    ) -> Result<CollectiveStats> {
        self.check_count("inputs", inputs.len())?;
        let form = Form::new("reduce_with", Collective::Reduce { root: output.root });
        Operator::with(op, None, |op| self.fold(form, op, lend_towards_root(inputs, output)))
    }

    /// Like [`reduce_scatter_into`](Self::reduce_scatter_into), with a closure as the operator.
    #[track_caller]
    pub fn reduce_scatter_with<I: Buffer<D>>(
        &self,
        inputs: &[I],
        outputs: &mut [impl BufferMut<D, Element = I::Element>],
        op: impl FnMut(I::Element, I::Element) -> I::Element,
    ) -> Result<CollectiveStats> {
        self.check_count("inputs", inputs.len())?;
        self.check_count("outputs", outputs.len())?;
        let form = Form::new("reduce_scatter_with", Collective::ReduceScatter);
        Operator::with(op, None, |op| self.fold(form, op, lend_each(inputs, outputs)))
    }

    /// Like [`scan`](Self::scan), with a closure as the operator.
    #[track_caller]
    pub fn scan_with<B: BufferMut<D>>(
        &self,
        buffers: &mut [B],
        op: impl FnMut(B::Element, B::Element) -> B::Element,
    ) -> Result<CollectiveStats> {
        let form = Form::new("scan_with", Collective::Scan);
        Operator::with(op, None, |op| self.fold_in_place(form, buffers, op))
    }

    /// Like [`exclusive_scan`](Self::exclusive_scan), with a closure as the operator. Buffer 0 gets
    /// `identity`, which is never passed to `op`.
    #[track_caller]
    pub fn exclusive_scan_with<B: BufferMut<D>>(
        &self,
        buffers: &mut [B],
        identity: B::Element,
        op: impl FnMut(B::Element, B::Element) -> B::Element,
    ) -> Result<CollectiveStats> {
        let form = Form::new("exclusive_scan_with", Collective::Scan);
        Operator::with(op, Some(identity), |op| self.fold_in_place(form, buffers, op))
    }

    fn fold_in_place(
        &self,
        form: Form<'static>,
        buffers: &mut [impl BufferMut<D>],
        operator: Operator<'_>,
    ) -> Result<CollectiveStats> {
        self.check_count("buffers", buffers.len())?;
        self.fold(form, operator, lend_in_place(buffers))
    }

    /// Runs the reduction `form`. `lend` fills in each rank's call, using the loans that it is
    /// given.
    pub(crate) fn fold<'a>(
        &'a self,
        form: Form<'static>,
        operator: Operator<'_>,
        mut lend: impl FnMut(&mut Loans<'a>, &mut Call<'_>, Participant<'a, D>),
    ) -> Result<CollectiveStats> {
        let (mut loans, ranks) = (Loans::default(), self.world_size());
        let reductions = Vec::from_iter((0..ranks).map(|rank| {
            let mut call = Call::new(form.clone());
            lend(&mut loans, &mut call, self.participant(rank));
            PhasedReduction::new(call, &operator, rank, ranks)
        }));
        // SAFETY: there is one for each rank, and `loans`, which made them, is settled below.
        let stats = unsafe { self.runner.fold(reductions, operator) }?;
        loans.settle().map(|()| stats)
    }
}
