//! The part of a tensor that one rank holds.

use std::ops::Range;

/// The indices that `rank` of `ranks` gets when `len` are divided as evenly as they can be. Low ranks get the
/// larger shares.
pub fn share(len: usize, rank: usize, ranks: usize) -> Range<usize> {
    let start = |rank: usize| rank * (len / ranks) + rank.min(len % ranks);
    start(rank)..start(rank + 1)
}

/// A range of indices along each dimension of a tensor. A scalar counts as a tensor of shape `[1]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    whole: Vec<usize>,
    ranges: Vec<Range<usize>>,
}

impl Piece {
    /// All of a tensor with these dimensions.
    pub fn whole(dims: &[usize]) -> Self {
        let whole = if dims.is_empty() { vec![1] } else { dims.to_vec() };
        Self { ranges: whole.iter().map(|&len| 0..len).collect(), whole }
    }

    /// The [`share`] of this piece along `dim` that `rank` of `ranks` gets.
    #[must_use]
    pub fn cut(mut self, dim: usize, rank: usize, ranks: usize) -> Self {
        let Range { start, end } = self.ranges[dim];
        let own = share(end - start, rank, ranks);
        self.ranges[dim] = start + own.start..start + own.end;
        self
    }

    /// Its own dimensions.
    pub fn dims(&self) -> Vec<usize> {
        self.ranges.iter().map(Range::len).collect()
    }

    pub(super) fn len(&self) -> usize {
        self.ranges.iter().map(Range::len).product()
    }

    /// Where its elements lie in the whole tensor, as runs of row-major indices, in its own order.
    pub fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        // A run spans every dimension from the last one that is cut.
        let is_cut = |dim: &usize| self.ranges[*dim].len() < self.whole[*dim];
        let last_cut = (0..self.whole.len()).rfind(is_cut).unwrap_or(0);
        let inner: usize = self.whole[last_cut + 1..].iter().product();
        let len = self.ranges[last_cut].len() * inner;
        (0..self.len().checked_div(len).unwrap_or(0)).map(move |mut run| {
            let (mut start, mut stride) = (self.ranges[last_cut].start * inner, inner);
            for dim in (0..last_cut).rev() {
                stride *= self.whole[dim + 1];
                start += (self.ranges[dim].start + run % self.ranges[dim].len()) * stride;
                run /= self.ranges[dim].len();
            }
            start..start + len
        })
    }

    /// The start and the end of each range.
    pub(super) fn bounds(&self) -> Vec<(usize, usize)> {
        self.ranges.iter().map(|range| (range.start, range.end)).collect()
    }

    /// The reverse of [`bounds`](Self::bounds), for a tensor with these dimensions.
    pub(super) fn from_bounds(dims: &[usize], bounds: &[(usize, usize)]) -> Self {
        Self {
            ranges: bounds.iter().map(|&(start, end)| start..end).collect(),
            ..Self::whole(dims)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pieces_of_any_two_cuts_hold_each_element_once_and_in_order() {
        let dims = [3, 4, 5];
        for (first, second) in (0..3).flat_map(|first| (0..3).map(move |second| (first, second))) {
            let mut all = Vec::new();
            for rank in 0..8 {
                let piece = Piece::whole(&dims).cut(first, rank / 4, 2).cut(second, rank % 4, 4);
                let is_inside = |&index: &usize| {
                    let at = [index / 20, index / 5 % 4, index % 5];
                    piece.ranges.iter().zip(at).all(|(range, at)| range.contains(&at))
                };
                assert!(piece.runs().flatten().eq((0..60).filter(is_inside)), "{piece:?}");
                all.extend(piece.runs().flatten());
            }
            all.sort_unstable();
            assert!(all.into_iter().eq(0..60));
        }
    }
}
