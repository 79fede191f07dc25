//! Subdividing chunks so that every group slice and pipeline window is a whole number of cells.

use std::ops::Range;

use super::model::{File, Group, Iteration};
use crate::formats::Result;
use crate::limits::{MAX_CHUNKS, within};

/// The passes that the slowest pipeline makes over a chunk: a first, a middle and a last.
const PASSES: usize = 3;

#[derive(Clone, Copy)]
pub(super) struct Subdivision {
    /// The cells in a chunk.
    pub(super) cuts: usize,
    /// So many bytes of a pipeline's unit are so many cells. Without it, one pass covers everything.
    scale: Option<(usize, usize)>,
}

pub(super) fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// It saturates, and passes over zeros, which are reported where they are used.
fn lcm(numbers: impl Iterator<Item = usize>) -> usize {
    numbers.filter(|&it| it > 0).fold(1, |all, it| all.saturating_mul(it / gcd(all, it)))
}

fn checked_cuts(cuts: usize) -> Result<usize> {
    Ok(within("slices and windows to a chunk", cuts, MAX_CHUNKS)?)
}

impl Subdivision {
    /// For a message so small that every pipeline makes one pass.
    pub(super) fn one_pass(file: &File) -> Result<Self> {
        let sizes = file.operations().filter_map(|op| Some(op.tbg_info?.tbg_size));
        Ok(Self { cuts: checked_cuts(lcm(sizes))?, scale: None })
    }

    /// For a large message, if the plan has pipelines and takes such messages.
    pub(super) fn several_passes(file: &File) -> Result<Option<Self>> {
        let units = || file.operations().filter_map(|op| Some(op.iter_context?.unit_size));
        let largest_message = file.max_message_size.unwrap_or(u64::MAX);
        if units().all(|unit| unit == 0 || unit as u64 >= largest_message) {
            return Ok(None);
        }
        let (bytes, cells) = (units().fold(0, gcd), Self::one_pass(file)?.cuts);
        let cuts =
            lcm(units().map(|unit| unit / bytes)).saturating_mul(cells).saturating_mul(PASSES);
        Ok(Some(Self { cuts: checked_cuts(cuts)?, scale: Some((bytes, cells)) }))
    }

    /// The cells of an operand that each pass of a pipeline works on.
    pub(super) fn windows(
        self,
        pipeline: Iteration,
    ) -> impl ExactSizeIterator<Item = Range<usize>> {
        let (passes, len) = match self.scale {
            None => (pipeline.num_chunks.min(1), usize::MAX),
            Some((bytes, cells)) => {
                let len = pipeline.unit_size / bytes * cells;
                (pipeline.num_chunks.saturating_mul(self.cuts / len), len)
            }
        };
        (0..passes).map(move |pass| pass * len..(pass + 1) * len)
    }

    /// The cells, from its start, of an operand of `size` chunks that one block works on in one pass.
    pub(super) fn part(
        self,
        size: usize,
        group: Option<Group>,
        window: &Range<usize>,
    ) -> Range<usize> {
        let Group { tb_id, tbg_size } = group.unwrap_or(Group { tb_id: 0, tbg_size: 1 });
        let len = size * self.cuts / tbg_size;
        tb_id * len + window.start.min(len)..tb_id * len + window.end.min(len)
    }
}
