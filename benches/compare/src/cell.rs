//! One cell of the grid: what is done, on how many ranks, and with how much.

use std::fmt;
use std::str::FromStr;

use ruccl_inprocess::Collective::{self, AllGather, AllReduce, AllToAll, Broadcast, ReduceScatter};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Work {
    Blocking(Collective),
    /// An all-reduce whose inputs are written before every call, within the time.
    Rewritten,
    /// An all-reduce that is started, and at once waited for.
    Nonblocking,
    /// An all-reduce in each half of the world.
    Subgroups,
    AllToAllV,
    /// A round trip in each pair of ranks.
    PingPong,
    /// A send to and a receive from both neighbours in a ring.
    Halo,
}

impl Work {
    /// What `peer.c` can do, in its order.
    pub(crate) const WITH_PEERS: [Self; 11] = [
        Self::Blocking(AllReduce),
        Self::Blocking(ReduceScatter),
        Self::Blocking(AllGather),
        Self::Blocking(Broadcast { root: 0 }),
        Self::Blocking(AllToAll),
        Self::Rewritten,
        Self::Nonblocking,
        Self::Subgroups,
        Self::AllToAllV,
        Self::PingPong,
        Self::Halo,
    ];

    pub(crate) fn all() -> Vec<Self> {
        let blocking = Collective::ALL.iter().map(|&collective| Self::Blocking(collective));
        let others = blocking.filter(|work| !Self::WITH_PEERS.contains(work));
        Self::WITH_PEERS.into_iter().chain(others).collect()
    }
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Blocking(collective) => return collective.fmt(f),
            Self::Rewritten => "rewritten-all-reduce",
            Self::Nonblocking => "non-blocking-all-reduce",
            Self::Subgroups => "subgroup-all-reduce",
            Self::AllToAllV => "all-to-all-v",
            Self::PingPong => "ping-pong",
            Self::Halo => "halo",
        })
    }
}

impl FromStr for Work {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::all().into_iter().find(|work| work.to_string() == text).ok_or_else(|| {
            let names = Vec::from_iter(Self::all().iter().map(Self::to_string));
            format!("unknown work {text:?}; choose from {}", names.join(", "))
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Cell {
    pub(crate) work: Work,
    pub(crate) ranks: usize,
    /// The size of a rank's largest buffer.
    pub(crate) bytes: usize,
}

impl Cell {
    pub(crate) fn all_reduce(ranks: usize, bytes: usize) -> Self {
        Self { work: Work::Blocking(AllReduce), ranks, bytes }
    }

    /// Whether the work can be done on this many ranks.
    pub(crate) fn is_possible(self) -> bool {
        match self.work {
            Work::Subgroups => self.ranks >= 4,
            Work::PingPong | Work::AllToAllV => self.ranks.is_multiple_of(2),
            _ => true,
        }
    }

    /// The elements of type `T` in a share: at least one, so the smallest buffers may be larger
    /// than `bytes`.
    pub(crate) fn share<T>(self) -> usize {
        let [inputs, outputs] = self.shares(0);
        (self.bytes / size_of::<T>() / inputs.max(outputs)).max(1)
    }

    /// The shares in the input and the output of `rank`. The root is rank 0, and work that is done in
    /// place has only an output.
    pub(crate) fn shares(self, rank: usize) -> [usize; 2] {
        match self.work {
            Work::Blocking(AllReduce | Broadcast { .. }) => [0, 1],
            Work::Rewritten | Work::Nonblocking | Work::Subgroups | Work::PingPong => [0, 1],
            Work::Blocking(it) => {
                [it.input_shares(rank, self.ranks), it.output_shares(rank, self.ranks)]
            }
            Work::AllToAllV => [self.ranks; 2],
            Work::Halo => [2; 2],
        }
    }

    /// What `rank` sends to and gets from each: half a share and one and a half, in turn.
    pub(crate) fn uneven_counts<T>(self, rank: usize) -> Vec<usize> {
        let share = self.share::<T>();
        let counts = [share - share / 2, share + share / 2];
        (0..self.ranks).map(|peer| counts[(rank + peer) % 2]).collect()
    }
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {} ranks, {}", self.work, self.ranks, size_name(self.bytes))
    }
}

/// Writes a size as `8 B`, `64 KiB` or `16 MiB`.
pub(crate) fn size_name(bytes: usize) -> String {
    match bytes {
        ..1024 => format!("{bytes} B"),
        1024..1048576 => format!("{} KiB", bytes >> 10),
        _ => format!("{} MiB", bytes >> 20),
    }
}
