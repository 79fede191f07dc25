//! The lengths of the shares and lanes of one call.

use std::ops::Range;

use crate::Area;

/// The lengths of a call's shares, in elements. A share that is missing from a list has length 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Lengths<'a> {
    /// Every share has this length.
    Even(usize),
    /// In a gather, a scatter, an all-gather or a reduce-scatter, the length of each rank's share.
    Counts(&'a [usize]),
    /// In an all-to-all, the length that each rank sends to each rank.
    Pairwise(&'a [Vec<usize>]),
}

impl Lengths<'_> {
    /// The length of one share of a buffer that has a share for each rank.
    #[inline]
    pub(super) fn share(self, rank: usize, area: Area, share: usize) -> usize {
        let (from, to) = if area == Area::Input { (rank, share) } else { (share, rank) };
        match self {
            Self::Even(len) => Some(len),
            Self::Counts(counts) => counts.get(share).copied(),
            Self::Pairwise(sent) => sent.get(from).and_then(|row| row.get(to)).copied(),
        }
        .unwrap_or(0)
    }

    /// Where that share starts.
    #[inline]
    pub(super) fn start(self, rank: usize, area: Area, share: usize) -> usize {
        match self {
            Self::Even(len) => len.saturating_mul(share),
            _ => (0..share).map(|it| self.share(rank, area, it)).fold(0, usize::saturating_add),
        }
    }

    /// Where each of the first `shares` starts.
    pub(super) fn starts(self, rank: usize, area: Area, shares: usize) -> Vec<usize> {
        let next = |end: &mut usize, share| {
            Some(std::mem::replace(end, end.saturating_add(self.share(rank, area, share))))
        };
        (0..shares).scan(0, next).collect()
    }
}

/// The lengths of lanes, by the numbers that lowering gives them.
#[derive(Clone, Copy)]
pub(super) struct Lanes<'a> {
    pub(super) lengths: Lengths<'a>,
    pub(super) ranks: usize,
    pub(super) chunks_per_share: usize,
}

impl Lanes<'_> {
    /// The elements of its share that `lane` carries.
    pub(super) fn range(self, lane: usize) -> Range<usize> {
        let (group, chunk) = (lane / self.chunks_per_share, lane % self.chunks_per_share);
        let len = match self.lengths {
            Lengths::Pairwise(_) => {
                self.lengths.share(group % self.ranks, Area::Input, group / self.ranks)
            }
            _ => self.lengths.share(0, Area::Input, group),
        };
        self.chunk_start(len, chunk)..self.chunk_start(len, chunk + 1)
    }

    #[inline]
    fn chunk_start(self, share_len: usize, chunk: usize) -> usize {
        chunk * (share_len / self.chunks_per_share) + chunk.min(share_len % self.chunks_per_share)
    }

    /// The elements that `lanes` carry between them.
    #[inline]
    pub(super) fn total(self, lanes: &Range<u32>) -> usize {
        let Range { start, end } = lanes.start as usize..lanes.end as usize;
        let Lengths::Even(len) = self.lengths else {
            return (start..end).map(|lane| self.range(lane).len()).fold(0, usize::saturating_add);
        };
        let before = |lane: usize| {
            let shares = len.saturating_mul(lane / self.chunks_per_share);
            shares.saturating_add(self.chunk_start(len, lane % self.chunks_per_share))
        };
        before(end) - before(start)
    }
}
