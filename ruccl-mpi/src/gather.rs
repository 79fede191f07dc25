//! Giving every rank a few bytes from every other, in ⌈log₂ N⌉ messages each.
//!
//! This is Bruck's algorithm. A rank holds the blocks of itself and of the ranks after it. In each
//! round it sends them to the rank that is as far before it, and so doubles what it holds. The
//! messages depend on nothing but the group, so ranks whose calls differ still meet.

use ruccl_core::backend::Encode;
use ruccl_core::{Error, Result};
use smallvec::SmallVec;

use crate::context::{Context, Waiting};
use crate::endpoint::Endpoint;
use crate::packet::Signature;

/// Each block starts with its length.
const WORD: usize = size_of::<u64>();

/// A block from each rank.
pub(crate) struct Gathered {
    rank: usize,
    /// This rank's block, and then the next rank's, and so on around.
    bytes: Vec<u8>,
    /// Where each starts, and where the last ends.
    bounds: SmallVec<[usize; 9]>,
}

impl Gathered {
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
            let len = usize::decode(&mut bytes)?;
            bytes = bytes.get(len..).ok_or_else(|| Error::device("a peer sent a cut block"))?;
            self.bounds.push(self.bytes.len() - bytes.len());
        }
        Ok(())
    }
}

impl Context<'_> {
    /// Gives every rank what `write` appends.
    #[inline]
    pub(crate) async fn gather(&self, write: impl FnOnce(&mut Vec<u8>)) -> Result<Gathered> {
        let (rank, members) = (self.group.rank, &*self.group.members);
        let mut bytes = Vec::with_capacity(256);
        bytes.extend([0; WORD]);
        write(&mut bytes);
        let len = (bytes.len() - WORD) as u64;
        bytes[..WORD].copy_from_slice(&len.to_le_bytes());
        let bounds = SmallVec::from_slice(&[0, bytes.len()]);
        let (mut blocks, mut rounds_sent) = (Gathered { rank, bytes, bounds }, 0);

        let ranks = members.len();
        let member = |offset| members[if offset < ranks { offset } else { offset - ranks }];
        let attempt = |endpoint: &mut Endpoint| {
            // No rank can have finished without this one, so any that has left never will.
            if rounds_sent == 0
                && let Err(error) = self.check(endpoint).and(self.check_present(endpoint, members))
            {
                return Ok(Err(error));
            }
            while blocks.ranks() < ranks {
                let held = blocks.ranks();
                let (count, from) = (held.min(ranks - held), member(rank + held));
                if rounds_sent == held.ilog2() {
                    let due = &blocks.bytes[..blocks.bounds[count]];
                    endpoint.write_with(member(rank + ranks - held), self.envelope, |it| {
                        it.extend(due)
                    });
                    rounds_sent += 1;
                }
                let packet =
                    endpoint.inbox.take(self.envelope, from).ok_or(Waiting::ForGroup(from))?;
                if packet.header.signature != Signature::NONE {
                    endpoint.discard(*packet);
                    return Ok(Err(self.wrong_signature(from)));
                } else if let Err(error) = blocks.extend(packet.payload(), count) {
                    return Ok(Err(error));
                }
            }
            Ok(Ok(()))
        };
        self.until(attempt).await??;
        Ok(blocks)
    }

    /// Gives `value` to every rank, and returns every rank's, in rank order.
    pub(crate) async fn gather_values<T: Encode>(&self, value: T) -> Result<Vec<T>> {
        let blocks = self.gather(move |bytes| value.encode(bytes)).await?;
        (0..blocks.ranks()).map(|rank| T::decode(&mut blocks.of(rank))).collect()
    }
}
