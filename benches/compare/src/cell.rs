//! One cell of the grid, and how its contenders are timed against each other.

use std::time::Duration;

use ruccl_inprocess::Collective;

use crate::Result;

/// What is measured.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Cell {
    pub(crate) collective: Collective,
    pub(crate) ranks: usize,
    /// The size of a rank's largest buffer.
    pub(crate) bytes: usize,
    /// Whether each rank writes its input before every call, within the time.
    pub(crate) rewrite: bool,
}

impl Cell {
    pub(crate) fn new(collective: Collective, ranks: usize, bytes: usize) -> Self {
        Self { collective, ranks, bytes, rewrite: false }
    }

    /// The elements of type `T` in a share: at least one, so the smallest buffers may be larger
    /// than `bytes`.
    pub(crate) fn share<T>(self) -> usize {
        let [inputs, outputs] = self.shares(0);
        (self.bytes / size_of::<T>() / inputs.max(outputs)).max(1)
    }

    /// The shares in the input and the output of `rank`. The root is rank 0.
    pub(crate) fn shares(self, rank: usize) -> [usize; 2] {
        let collective = self.collective;
        [collective.input_shares(rank, self.ranks), collective.output_shares(rank, self.ranks)]
    }

    /// Whether the call has one buffer, as its usual form does.
    pub(crate) fn is_in_place(self) -> bool {
        matches!(self.collective, Collective::AllReduce | Collective::Broadcast { .. })
    }

    pub(crate) fn name(self) -> String {
        format!("{}{}", self.collective, if self.rewrite { ", rewritten" } else { "" })
    }
}

/// Makes the given number of calls, after a quarter as many to warm up, and returns their time.
pub(crate) type Contender<'a> = Box<dyn FnMut(usize) -> Result<Duration> + 'a>;

/// How long one batch of calls should take.
const BATCH: Duration = Duration::from_millis(8);

/// Gives the contenders turns, and returns each one's median seconds for a call.
pub(crate) fn time_interleaved(
    contenders: &mut [Contender<'_>],
    rounds: usize,
) -> Result<Vec<f64>> {
    let calls = contenders.iter_mut().map(calls_in_a_batch).collect::<Result<Vec<_>>>()?;
    let mut times = vec![Vec::new(); contenders.len()];
    for _ in 0..rounds {
        for ((contender, &calls), times) in contenders.iter_mut().zip(&calls).zip(&mut times) {
            times.push(contender(calls)?.as_secs_f64() / calls as f64);
        }
    }
    Ok(times.into_iter().map(median).collect())
}

fn calls_in_a_batch(contender: &mut Contender<'_>) -> Result<usize> {
    let mut calls = 1;
    loop {
        let time = contender(calls)?;
        if time >= BATCH / 8 {
            return Ok((BATCH.div_duration_f64(time) * calls as f64).ceil() as usize);
        }
        calls *= 8;
    }
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

pub(crate) fn warm_up_calls(calls: usize) -> usize {
    calls / 4 + 1
}

/// Writes a size as `8 B`, `64 KiB` or `16 MiB`.
pub(crate) fn size_name(bytes: usize) -> String {
    match bytes {
        ..1024 => format!("{bytes} B"),
        1024..1048576 => format!("{} KiB", bytes >> 10),
        _ => format!("{} MiB", bytes >> 20),
    }
}
