//! Vector clocks.

/// One operation: the number of its stream, and its place there.
#[derive(Clone, Copy)]
pub(crate) struct Timestamp {
    stream: usize,
    tick: u64,
}

/// For each stream, how many of its operations are known to be complete.
#[derive(Clone, Default)]
pub(crate) struct Clock(Vec<u64>);

impl Clock {
    /// Adds an operation to `stream`.
    pub(crate) fn tick(&mut self, stream: usize) -> Timestamp {
        self.0.resize(self.0.len().max(stream + 1), 0);
        self.0[stream] += 1;
        Timestamp { stream, tick: self.0[stream] }
    }

    pub(crate) fn follow(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(mine, theirs)| *mine = *theirs.max(mine));
    }

    pub(crate) fn follows(&self, timestamp: Timestamp) -> bool {
        self.0.get(timestamp.stream).is_some_and(|&tick| tick >= timestamp.tick)
    }

    /// A stand-in for the time: the number of operations so far.
    pub(crate) fn operations(&self) -> u64 {
        self.0.iter().sum()
    }
}
