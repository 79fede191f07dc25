//! What each member brings to a step, and what a serial program says that it must take away.

use ruccl_inprocess::Collective;

/// The data of one step, in a group of `size`.
#[derive(Clone, Copy)]
pub(super) struct Data {
    pub(super) step: usize,
    pub(super) size: usize,
    pub(super) len: usize,
}

impl Data {
    /// Different for every step, member, share and element.
    pub(super) fn share(self, member: usize, share: usize) -> Vec<u32> {
        let key = (self.step * 32 + member) * 32 + share;
        (0..self.len)
            .map(|i| ((key << 16) + i + 1) as u32)
            .map(|n| n.wrapping_mul(0x9e37_79b9))
            .collect()
    }

    pub(super) fn input(self, collective: Collective, member: usize) -> Vec<u32> {
        let shares = collective.input_shares(collective.root().unwrap_or(member), self.size);
        (0..shares).flat_map(|share| self.share(member, share)).collect()
    }

    pub(super) fn output(self, collective: Collective, member: usize) -> Vec<u32> {
        let joined = |share| (0..self.size).flat_map(|from| self.share(from, share)).collect();
        match collective {
            _ if collective.output_shares(member, self.size) == 0 => Vec::new(),
            Collective::Broadcast { root } => self.share(root, 0),
            Collective::Scatter { root } => self.share(root, member),
            Collective::Gather { .. } | Collective::AllGather => joined(0),
            Collective::AllToAll => joined(member),
            Collective::ReduceScatter => self.sum(self.size, member),
            Collective::Scan => self.sum(member + 1, 0),
            _ => self.sum(self.size, 0),
        }
    }

    fn sum(self, members: usize, share: usize) -> Vec<u32> {
        (0..members).fold(vec![0; self.len], |sums, member| {
            let terms = sums.into_iter().zip(self.share(member, share));
            terms.map(|(sum, term): (u32, u32)| sum.wrapping_add(term)).collect()
        })
    }

    /// What one member sends another in an uneven all-to-all.
    pub(super) fn parcel(self, from: usize, to: usize) -> Vec<u32> {
        Self { len: self.len * ((self.step + from + 2 * to) % 3), ..self }.share(from, to)
    }
}
