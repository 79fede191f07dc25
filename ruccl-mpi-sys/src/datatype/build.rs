//! Making a datatype from others. Every constructor of the standard is a list of pieces.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::{Datatype, Run};
use crate::{Result, mistake};

/// The most pieces, separate blocks or changes of basic type that a datatype may have.
const MOST_PARTS: usize = 1 << 24;

/// `count` items of `datatype`, one extent apart, from `offset` bytes.
pub(crate) struct Piece {
    pub(crate) offset: i128,
    pub(crate) count: usize,
    pub(crate) datatype: Arc<Datatype>,
}

impl Datatype {
    /// The datatype of these `len` pieces.
    pub(crate) fn build(len: usize, pieces: impl Iterator<Item = Result<Piece>>) -> Result<Self> {
        check_parts(len)?;
        let (mut blocks, mut runs) = (Vec::new(), Vec::new());
        let (mut size, mut alignment) = (0, 1);
        let (mut natural, mut resized, mut true_bounds) = (None, None, None);
        for piece in pieces {
            let Piece { offset, count, datatype: old } = piece?;
            if count == 0 || old.size == 0 && !old.is_resized {
                continue;
            }
            let lower = old.lower_bound as i128;
            let bounds = old.reach(offset, count, lower..lower + old.extent as i128)?;
            widen(if old.is_resized { &mut resized } else { &mut natural }, bounds);
            if old.size == 0 {
                continue;
            }
            widen(&mut true_bounds, old.true_reach(offset, count)?);
            size = narrow(size as i128 + old.size as i128 * count as i128)? as usize;
            alignment = alignment.max(old.alignment);
            old.append_blocks(&mut blocks, narrow(offset)?, count)?;
            old.append_runs(&mut runs, count)?;
        }
        let is_resized = resized.is_some();
        let bounds = resized.or(natural).unwrap_or(0..0);
        let extent = bounds.end as i128 - bounds.start as i128;
        // As a compiler pads a struct.
        let padding = if is_resized { 0 } else { (-extent).rem_euclid(alignment as i128) };
        Ok(Self {
            name: None,
            overlaps: overlap(blocks.iter().cloned()),
            blocks,
            runs,
            size,
            lower_bound: bounds.start,
            extent: narrow(extent + padding)?,
            true_bounds: true_bounds.unwrap_or(0..0),
            alignment,
            is_resized,
            signature_number: OnceLock::new(),
        })
    }

    pub(crate) fn resized(&self, lower_bound: isize, extent: isize) -> Self {
        let signature_number = OnceLock::new();
        Self { name: None, lower_bound, extent, is_resized: true, signature_number, ..self.clone() }
    }

    /// A block of an array of this type. Each dimension, from the innermost, has its size, the block's
    /// size and the block's start.
    pub(crate) fn subarray(self: Arc<Self>, dimensions: &[[usize; 3]]) -> Result<Self> {
        let (mut block, mut stride, mut offset) = (self.clone(), self.extent as i128, 0);
        for &[size, count, start] in dimensions {
            let datatype = Arc::new(block.resized(0, narrow(stride)?));
            block =
                Arc::new(Self::build(1, [Ok(Piece { offset: 0, count, datatype })].into_iter())?);
            offset += start as i128 * stride;
            stride *= size as i128;
        }
        let placed = Self::build(1, [Ok(Piece { offset, count: 1, datatype: block })].into_iter())?;
        Ok(placed.resized(0, narrow(stride)?))
    }

    /// From the lowest byte to the highest of `count` items at `offset`. There is at least one.
    pub(crate) fn true_reach(&self, offset: i128, count: usize) -> Result<Range<isize>> {
        self.reach(offset, count, self.true_bounds.start as i128..self.true_bounds.end as i128)
    }

    fn reach(&self, offset: i128, count: usize, of_one: Range<i128>) -> Result<Range<isize>> {
        let last = narrow((count as i128 - 1) * self.extent as i128)? as i128;
        Ok(narrow(offset + of_one.start + last.min(0))?..narrow(offset + of_one.end + last.max(0))?)
    }

    fn append_blocks(
        &self,
        blocks: &mut Vec<Range<isize>>,
        offset: isize,
        count: usize,
    ) -> Result<()> {
        self.true_reach(0, count)?;
        if !self.is_dense() {
            check_parts(blocks.len().saturating_add(self.blocks.len().saturating_mul(count)))?;
        }
        for block in self.blocks(count).map(|block| block.start + offset..block.end + offset) {
            match blocks.last_mut() {
                Some(last) if last.end == block.start => last.end = block.end,
                _ => blocks.push(block),
            }
        }
        Ok(())
    }

    fn append_runs(&self, runs: &mut Vec<Run>, count: usize) -> Result<()> {
        let (repeats, scale) = if self.runs.len() == 1 { (1, count) } else { (count, 1) };
        check_parts(runs.len().saturating_add(self.runs.len().saturating_mul(repeats)))?;
        for &Run { basic, len } in std::iter::repeat_n(&self.runs, repeats).flatten() {
            match runs.last_mut() {
                Some(last) if last.basic == basic => last.len += len * scale,
                _ => runs.push(Run { basic, len: len * scale }),
            }
        }
        Ok(())
    }
}

fn widen(bounds: &mut Option<Range<isize>>, more: Range<isize>) {
    let old = bounds.get_or_insert(more.clone());
    *old = old.start.min(more.start)..old.end.max(more.end);
}

pub(super) fn overlap(blocks: impl Iterator<Item = Range<isize>>) -> bool {
    let mut blocks = Vec::from_iter(blocks);
    blocks.sort_unstable_by_key(|block| block.start);
    blocks.windows(2).any(|pair| pair[0].end > pair[1].start)
}

pub(super) fn narrow(bytes: i128) -> Result<isize> {
    let problem = |_| mistake(format!("{bytes} bytes are beyond any address"));
    bytes.try_into().map_err(problem)
}

fn check_parts(parts: usize) -> Result<()> {
    let problem =
        || format!("the datatype has {parts} parts or more, and the limit is {MOST_PARTS}");
    if parts > MOST_PARTS { Err(mistake(problem())) } else { Ok(()) }
}
