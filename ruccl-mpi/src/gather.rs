//! Giving every rank a few bytes from every other, in ⌈log₂ N⌉ messages each.
//!
//! This is Bruck's algorithm. A rank holds its own block and those of the ranks after it. In each
//! round, a rank that holds k blocks sends them to the rank k places before it, so each rank
//! doubles what it holds. The pattern of messages depends only on the group, so it completes even
//! if the ranks' calls differ.

use ruccl_core::backend::Encode;
use ruccl_core::{Error, Result};
use smallvec::SmallVec;

use crate::context::{Context, Waiting};
use crate::packet::Signature;

/// Each block starts with its length.
const WORD: usize = size_of::<u64>();

/// A block from each rank.
pub(crate) struct Gathered {
    rank: usize,
    /// This rank's block, and then the next rank's, and so on around.
    bytes: Vec<u8>,
    /// Where each starts, and where the last ends.
    bounds: SmallVec<[usize; 5]>,
}

impl Gathered {
    /// Holds only the block of `rank`, which is what `write` appends.
    #[inline]
    pub(crate) fn new(rank: usize, write: impl FnOnce(&mut Vec<u8>)) -> Self {
        let mut bytes = Vec::with_capacity(256);
        bytes.extend_from_slice(&[0; WORD]);
        write(&mut bytes);
        let len = (bytes.len() - WORD) as u64;
        bytes[..WORD].copy_from_slice(&len.to_le_bytes());
        Self { rank, bounds: SmallVec::from_buf_and_len([0, bytes.len(), 0, 0, 0], 2), bytes }
    }

    #[inline]
    pub(crate) fn ranks(&self) -> usize {
        self.bounds.len() - 1
    }

    #[inline]
    pub(crate) fn of(&self, rank: usize) -> &[u8] {
        let index = if rank < self.rank { rank + self.ranks() } else { rank } - self.rank;
        &self.bytes[self.bounds[index] + WORD..self.bounds[index + 1]]
    }

    /// Adds the `count` blocks that `bytes` holds.
    #[inline]
    fn extend(&mut self, mut bytes: &[u8], count: usize) -> Result<()> {
        self.bytes.extend_from_slice(bytes);
        for _ in 0..count {
            let rest = bytes.split_first_chunk();
            let rest = rest.and_then(|(len, rest)| rest.get(u64::from_le_bytes(*len) as usize..));
            bytes = rest.ok_or_else(|| Error::device("a peer sent a cut block"))?;
            self.bounds.push(self.bytes.len() - bytes.len());
        }
        Ok(())
    }
}

impl Context<'_> {
    /// Adds the other ranks' blocks to this one's.
    #[inline]
    pub(crate) fn gather(&self, blocks: &mut Gathered) -> impl Future<Output = Result<()>> {
        let (rank, members, mut rounds_sent) = (self.group.rank, &*self.group.members, 0);
        let ranks = members.len();
        let member = move |offset| members[if offset < ranks { offset } else { offset - ranks }];
        self.until(move |endpoint| {
            // No rank can have finished without this one, so any that has left never will.
            if rounds_sent == 0 {
                self.check(endpoint).and_then(|()| self.check_present(endpoint, members))?;
            }
            while blocks.ranks() < ranks {
                let held = blocks.ranks();
                let (count, from) = (held.min(ranks - held), member(rank + held));
                if rounds_sent == held.ilog2() {
                    let due = &blocks.bytes[..blocks.bounds[count]];
                    endpoint.write_with(member(rank + ranks - held), self.envelope, |it| {
                        it.extend_from_slice(due)
                    });
                    rounds_sent += 1;
                }
                let packet =
                    endpoint.inbox.take(self.envelope, from).ok_or(Waiting::ForGroup(from))?;
                if packet.header.signature != Signature::NONE {
                    endpoint.discard(*packet);
                    return Err(self.wrong_signature(from).into());
                }
                blocks.extend(packet.payload(), count)?;
            }
            Ok(())
        })
    }

    /// Gives `value` to every rank, and returns every rank's, in rank order.
    pub(crate) async fn gather_values<T: Encode>(&self, value: T) -> Result<Vec<T>> {
        let mut blocks = Gathered::new(self.group.rank, move |bytes| value.encode(bytes));
        self.gather(&mut blocks).await?;
        (0..blocks.ranks()).map(|rank| T::decode(&mut blocks.of(rank))).collect()
    }
}
