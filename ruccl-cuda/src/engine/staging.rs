//! GPU copies of buffers that are in host memory.
//!
//! Only what transfers read is uploaded, and only what they write is downloaded, so the rest of an
//! output keeps its values.

use std::ops::Range;

use cudarc::driver::CudaStream;
use ruccl_core::{ElementType, Result};

use crate::driver::StreamExt;

/// The host memory of one part's ranks, by host address.
pub(super) struct Staging(Vec<Span>);

/// Host buffers that overlap, as in an in-place call, and so share one GPU copy.
struct Span {
    host: Range<usize>,
    /// Where the GPU copy starts in the part's memory.
    offset: u64,
    read: Vec<Range<usize>>,
    written: Vec<Range<usize>>,
}

impl Staging {
    /// Gives `buffers` their GPU copies, at the offsets that `reserve` chooses.
    pub(super) fn new(
        buffers: Vec<Range<usize>>,
        mut reserve: impl FnMut(&Range<usize>) -> u64,
    ) -> Self {
        // Buffers that merely touch may be different allocations, which no one copy may cover.
        let spans = merged(buffers, |end, start| start < end).into_iter();
        let span = |host| Span { offset: reserve(&host), host, read: vec![], written: vec![] };
        Self(spans.map(span).collect())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The offset of the GPU copy of `host`, an address within one of the buffers.
    pub(super) fn offset_of(&self, host: usize) -> u64 {
        self.0[self.span_of(host)].offset_of(host)
    }

    /// Records that a transfer reads or writes `range`, which is within one of the buffers.
    pub(super) fn record_access(&mut self, range: Range<usize>, is_written: bool) {
        let index = self.span_of(range.start);
        let span = &mut self.0[index];
        if is_written { &mut span.written } else { &mut span.read }.push(range);
    }

    fn span_of(&self, host: usize) -> usize {
        self.0.partition_point(|span| span.host.end <= host)
    }

    /// The ranges that are read, or those that are written, each with the offset of its GPU copy.
    fn accessed(
        &self,
        kind: fn(&Span) -> &Vec<Range<usize>>,
    ) -> impl Iterator<Item = (Range<usize>, u64)> {
        self.0.iter().flat_map(move |span| {
            let ranges = merged(kind(span).clone(), |end, start| start <= end).into_iter();
            ranges.map(|range| (range.clone(), span.offset_of(range.start)))
        })
    }

    /// # Safety
    ///
    /// The buffers stay lent, and the part's memory at `base` valid, until `stream` is idle.
    pub(super) unsafe fn upload(&self, stream: &CudaStream, base: u64) -> Result<()> {
        self.accessed(|span| &span.read).try_for_each(|(host, offset)| {
            let from = std::ptr::with_exposed_provenance(host.start);
            // SAFETY: the range is within a lent buffer, and its copy within the part's memory.
            // The caller keeps both until the stream is idle.
            unsafe { stream.upload(base + offset, from, host.len()) }
        })
    }

    /// # Safety
    ///
    /// The buffers are lent, the part's memory at `base` is valid, and `stream` is ordered after
    /// every transfer.
    pub(super) unsafe fn download(
        &self,
        stream: &CudaStream,
        base: u64,
        element: ElementType,
    ) -> Result<()> {
        self.accessed(|span| &span.written).try_for_each(|(host, offset)| {
            let to = std::ptr::with_exposed_provenance_mut::<u8>(host.start);
            // SAFETY: the range is within an output, which is lent for writing.
            let outcome = unsafe { stream.download(to, base + offset, host.len()) };
            if element == ElementType::Bool {
                // A kernel of the caller's may have left any byte in a peer's buffer.
                // SAFETY: the range is lent for writing, and `download` has waited for the copy.
                let bytes = unsafe { std::slice::from_raw_parts_mut(to, host.len()) };
                bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
            }
            outcome
        })
    }
}

impl Span {
    fn offset_of(&self, host: usize) -> u64 {
        self.offset + (host - self.host.start) as u64
    }
}

/// Sorts `ranges`, and joins each to the one before where `joins(its end, this start)`.
fn merged(mut ranges: Vec<Range<usize>>, joins: fn(usize, usize) -> bool) -> Vec<Range<usize>> {
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let joined = joins(kept.end, next.start);
        if joined {
            kept.end = kept.end.max(next.end);
        }
        joined
    });
    ranges
}
