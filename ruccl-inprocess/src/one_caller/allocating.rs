//! The operations that allocate their outputs.

use ruccl_core::{
    Buffer, CollectiveStats, DeviceBuffer, Element, InProcessDevice, ReduceOp, Result,
};

use super::{DistributedBuffer, InProcessCollective, RootedBuffer};

type OnAll<T, D> = (DistributedBuffer<T, D>, CollectiveStats);
type OnRoot<T, D> = (RootedBuffer<DeviceBuffer<T, D>>, CollectiveStats);

impl<D: InProcessDevice> InProcessCollective<D> {
    /// Like [`reduce_into`](Self::reduce_into), but returns a new buffer on the root.
    #[track_caller]
    pub fn reduce<I: Buffer<D>>(
        &self,
        inputs: &[I],
        op: ReduceOp,
        root: usize,
    ) -> Result<OnRoot<I::Element, D>> {
        let mut output = self.allocate_rooted(self.input_len(inputs)?, root)?;
        self.reduce_into(inputs, &mut output, op).map(|stats| (output, stats))
    }

    /// Like [`gather_into`](Self::gather_into), but returns a new buffer on the root.
    #[track_caller]
    pub fn gather<I: Buffer<D>>(&self, inputs: &[I], root: usize) -> Result<OnRoot<I::Element, D>> {
        let mut output = self.allocate_rooted(self.gathered_len(inputs)?, root)?;
        self.gather_into(inputs, &mut output).map(|stats| (output, stats))
    }

    /// Like [`scatter_into`](Self::scatter_into), but returns new buffers.
    #[track_caller]
    pub fn scatter<I: Buffer<D>>(&self, input: &RootedBuffer<I>) -> Result<OnAll<I::Element, D>> {
        let mut outputs =
            self.allocate(input.lend(self.device("root", input.root)?)?.len() / self.world_size())?;
        self.scatter_into(input, &mut outputs).map(|stats| (outputs, stats))
    }

    /// Like [`all_gather_into`](Self::all_gather_into), but returns new buffers.
    #[track_caller]
    pub fn all_gather<I: Buffer<D>>(&self, inputs: &[I]) -> Result<OnAll<I::Element, D>> {
        let mut outputs = self.allocate(self.gathered_len(inputs)?)?;
        self.all_gather_into(inputs, &mut outputs).map(|stats| (outputs, stats))
    }

    /// Like [`reduce_scatter_into`](Self::reduce_scatter_into), but returns new buffers.
    #[track_caller]
    pub fn reduce_scatter<I: Buffer<D>>(
        &self,
        inputs: &[I],
        op: ReduceOp,
    ) -> Result<OnAll<I::Element, D>> {
        let mut outputs = self.allocate(self.input_len(inputs)? / self.world_size())?;
        self.reduce_scatter_into(inputs, &mut outputs, op).map(|stats| (outputs, stats))
    }

    /// Like [`all_to_all_into`](Self::all_to_all_into), but returns new buffers.
    #[track_caller]
    pub fn all_to_all<I: Buffer<D>>(&self, inputs: &[I]) -> Result<OnAll<I::Element, D>> {
        let mut outputs = self.allocate(self.input_len(inputs)?)?;
        self.all_to_all_into(inputs, &mut outputs).map(|stats| (outputs, stats))
    }

    /// Like [`gather_v_into`](Self::gather_v_into), but returns a new buffer on the root.
    #[track_caller]
    pub fn gather_v<I: Buffer<D>>(
        &self,
        inputs: &[I],
        counts: &[usize],
        root: usize,
    ) -> Result<OnRoot<I::Element, D>> {
        let mut output = self.allocate_rooted(total(counts.iter().copied()), root)?;
        self.gather_v_into(inputs, &mut output, counts).map(|stats| (output, stats))
    }

    /// Like [`scatter_v_into`](Self::scatter_v_into), but returns new buffers.
    #[track_caller]
    pub fn scatter_v<I: Buffer<D>>(
        &self,
        input: &RootedBuffer<I>,
        counts: &[usize],
    ) -> Result<OnAll<I::Element, D>> {
        let mut outputs = self.allocate_shares(counts)?;
        self.scatter_v_into(input, &mut outputs, counts).map(|stats| (outputs, stats))
    }

    /// Like [`all_gather_v_into`](Self::all_gather_v_into), but returns new buffers.
    #[track_caller]
    pub fn all_gather_v<I: Buffer<D>>(
        &self,
        inputs: &[I],
        counts: &[usize],
    ) -> Result<OnAll<I::Element, D>> {
        let mut outputs = self.allocate(total(counts.iter().copied()))?;
        self.all_gather_v_into(inputs, &mut outputs, counts).map(|stats| (outputs, stats))
    }

    /// Like [`reduce_scatter_v_into`](Self::reduce_scatter_v_into), but returns new buffers.
    #[track_caller]
    pub fn reduce_scatter_v<I: Buffer<D>>(
        &self,
        inputs: &[I],
        counts: &[usize],
        op: ReduceOp,
    ) -> Result<OnAll<I::Element, D>> {
        let mut outputs = self.allocate_shares(counts)?;
        self.reduce_scatter_v_into(inputs, &mut outputs, counts, op).map(|stats| (outputs, stats))
    }

    /// Like [`all_to_all_v_into`](Self::all_to_all_v_into), but returns new buffers.
    #[track_caller]
    pub fn all_to_all_v<I: Buffer<D>>(
        &self,
        inputs: &[I],
        counts: &[impl AsRef<[usize]>],
    ) -> Result<OnAll<I::Element, D>> {
        self.check_matrix(counts)?;
        let mut outputs =
            self.allocate_each(|to| total(counts.iter().map(|row| row.as_ref()[to])))?;
        self.all_to_all_v_into(inputs, &mut outputs, counts).map(|stats| (outputs, stats))
    }

    /// The length of the first input. The call itself checks the others against it.
    fn input_len(&self, inputs: &[impl Buffer<D>]) -> Result<usize> {
        self.check_count("inputs", inputs.len())?;
        let loan = inputs[0].lend(&self.devices[0]);
        Ok(loan.map_err(|error| self.blame(0, error))?.len())
    }

    fn gathered_len(&self, inputs: &[impl Buffer<D>]) -> Result<usize> {
        Ok(self.input_len(inputs)?.saturating_mul(self.world_size()))
    }

    fn allocate_shares<T: Element>(&self, counts: &[usize]) -> Result<DistributedBuffer<T, D>> {
        self.check_count("counts", counts.len())?;
        self.allocate_each(|rank| counts[rank])
    }
}

/// Adds up `counts`. An overflow saturates, which gives a length that cannot be allocated.
fn total(counts: impl Iterator<Item = usize>) -> usize {
    counts.fold(0, usize::saturating_add)
}
