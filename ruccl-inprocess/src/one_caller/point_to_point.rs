//! Copying a range from one rank to another.

use std::ops::Range;

use ruccl_core::backend::{Loans, Message};
use ruccl_core::{Buffer, BufferMut, CollectiveStats, DeviceBuffer, InProcessDevice, Result};

use super::InProcessCollective;

/// The source and destination of a copy by [`InProcessCollective::send_recv`].
///
/// ```
/// use ruccl_inprocess::{CpuDevice, InProcessCollective, PointToPointTransfer};
///
/// let group = InProcessCollective::new(vec![CpuDevice::default(); 2])?;
/// let mut buffers = [[1u8, 2, 3], [0, 0, 0]];
/// group.send_recv_within(&mut buffers, &PointToPointTransfer::new(0, 0..2, 1, 1))?;
/// assert_eq!(buffers[1], [0, 1, 2]);
/// # Ok::<(), ruccl_inprocess::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PointToPointTransfer {
    /// The rank that sends.
    pub source_rank: usize,
    /// The range of the source rank's buffer to send.
    pub source_range: Range<usize>,
    /// The rank that receives.
    pub destination_rank: usize,
    /// The index in the destination rank's buffer at which the first element is written.
    pub destination_offset: usize,
    /// A tag to show in errors. It plays no part in matching, since one caller both sends and
    /// receives.
    pub tag: u32,
}

impl PointToPointTransfer {
    /// Creates a transfer with tag 0.
    pub fn new(
        source_rank: usize,
        source_range: Range<usize>,
        destination_rank: usize,
        destination_offset: usize,
    ) -> Self {
        Self { source_rank, source_range, destination_rank, destination_offset, tag: 0 }
    }

    /// Sets the tag.
    #[must_use]
    pub fn with_tag(self, tag: u32) -> Self {
        Self { tag, ..self }
    }

    fn destination_range(&self) -> Range<usize> {
        self.destination_offset..self.destination_offset.saturating_add(self.source_range.len())
    }
}

impl<D: InProcessDevice> InProcessCollective<D> {
    /// Copies a range of one rank's input into another rank's output. The rest of the output is
    /// unchanged.
    #[track_caller]
    pub fn send_recv<I: Buffer<D>>(
        &self,
        inputs: &[I],
        outputs: &mut [impl BufferMut<D, Element = I::Element>],
        transfer: &PointToPointTransfer,
    ) -> Result<CollectiveStats> {
        self.check_count("inputs", inputs.len())?;
        let [from, to] = self.ends(transfer, outputs.len())?;
        self.copy(&inputs[from], &mut outputs[to], transfer)
    }

    /// Like [`send_recv`](Self::send_recv), but each rank has one buffer that is both input and
    /// output. A rank may send to itself, and the two ranges may then overlap.
    #[track_caller]
    pub fn send_recv_within<B: BufferMut<D>>(
        &self,
        buffers: &mut [B],
        transfer: &PointToPointTransfer,
    ) -> Result<CollectiveStats> {
        let [from, to] = self.ends(transfer, buffers.len())?;
        if let Ok([input, output]) = buffers.get_disjoint_mut([from, to]) {
            return self.copy(input, output, transfer);
        }
        // One buffer cannot be lent twice, so the elements go out to a spare one and come back.
        let len = transfer.source_range.len().min(buffers[from].lend(&self.devices[from])?.len());
        let mut spare = DeviceBuffer::<B::Element, D>::allocate(&self.devices[from], len)?;
        self.copy(
            &buffers[from],
            &mut spare,
            &PointToPointTransfer { destination_offset: 0, ..transfer.clone() },
        )?;
        self.copy(
            &spare,
            &mut buffers[to],
            &PointToPointTransfer { source_range: 0..len, ..transfer.clone() },
        )
    }

    fn ends(&self, transfer: &PointToPointTransfer, outputs: usize) -> Result<[usize; 2]> {
        self.check_count("buffers", outputs)?;
        self.device("source rank", transfer.source_rank)?;
        self.device("destination rank", transfer.destination_rank)?;
        Ok([transfer.source_rank, transfer.destination_rank])
    }

    #[track_caller]
    fn copy<I: Buffer<D>>(
        &self,
        input: &I,
        output: &mut impl BufferMut<D, Element = I::Element>,
        transfer: &PointToPointTransfer,
    ) -> Result<CollectiveStats> {
        let &PointToPointTransfer { source_rank: from, destination_rank: to, tag, .. } = transfer;
        let mut loans = Loans::default();
        let send: Message =
            loans.send(self.participant(from), input, to, tag).slice(transfer.source_range.clone());
        let recv = loans
            .recv(self.participant(to), output, Some(from), tag)
            .slice(transfer.destination_range());
        // SAFETY: `loans` made both and is settled below. The output is borrowed exclusively.
        let stats = unsafe { self.runner.run_message(&send, &recv, [from, to]) }?;
        loans.settle().map(|()| stats)
    }
}
