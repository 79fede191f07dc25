//! Timing contenders against each other, in turns.

use std::time::Duration;

use crate::Result;

/// Makes the given number of calls, after [some](warm_up_calls) to warm up, and returns their time.
pub(crate) type Contender<'a> = Box<dyn FnMut(usize) -> Result<Duration> + 'a>;

/// How long one batch of calls should take.
const BATCH: Duration = Duration::from_millis(6);

/// A contender gets no more turns once its best is this many times the median of a rival.
const HOPELESS: f64 = 1.25;

struct Entrant<'a> {
    contender: Contender<'a>,
    calls: usize,
    /// The seconds for a call in each of its turns, in rising order.
    times: Vec<f64>,
}

/// Gives the contenders `rounds` turns, and returns each one's median seconds for a call. Those in one
/// list are rivals, of which only the fastest matters.
pub(crate) fn time_interleaved<const N: usize>(
    lists: [Vec<Contender<'_>>; N],
    rounds: usize,
) -> Result<[Vec<f64>; N]> {
    let enter = |rivals: Vec<_>| rivals.into_iter().map(Entrant::new).collect::<Result<Vec<_>>>();
    let mut lists = lists.into_iter().map(enter).collect::<Result<Vec<_>>>()?;
    for round in 0..rounds {
        for rivals in &mut lists {
            // One turn may be unlucky.
            let medians = rivals.iter().filter(|_| round >= 2).map(Entrant::median);
            let bar = HOPELESS * medians.fold(f64::INFINITY, f64::min);
            let is_due = |it: &&mut Entrant<'_>| {
                it.times.len() <= round && it.times.first().is_none_or(|&best| best <= bar)
            };
            rivals.iter_mut().filter(is_due).try_for_each(Entrant::take_turn)?;
        }
    }
    Ok(std::array::from_fn(|list| lists[list].iter().map(Entrant::median).collect()))
}

impl<'a> Entrant<'a> {
    /// Finds out how many calls make a batch. If one call is enough, that was its first turn.
    fn new(mut contender: Contender<'a>) -> Result<Self> {
        let mut calls = 1;
        // The first call may allocate.
        contender(calls)?;
        let mut time = contender(calls)?;
        if time >= BATCH {
            return Ok(Self { contender, calls, times: vec![time.as_secs_f64()] });
        }
        while time < BATCH / 8 {
            calls *= 8;
            time = contender(calls)?;
        }
        let calls = (BATCH.div_duration_f64(time) * calls as f64).ceil() as usize;
        Ok(Self { contender, calls, times: Vec::new() })
    }

    fn take_turn(&mut self) -> Result<()> {
        let time = (self.contender)(self.calls)?;
        self.times.push(time.as_secs_f64() / self.calls as f64);
        self.times.sort_by(f64::total_cmp);
        // A stall while the batch was being sized may have left it far too short.
        if time < BATCH / 4 {
            self.calls *= 4;
        }
        Ok(())
    }

    fn median(&self) -> f64 {
        self.times[self.times.len() / 2]
    }
}

/// A call that fills a batch alone finds nothing in the caches anyway.
pub(crate) fn warm_up_calls(calls: usize) -> usize {
    if calls == 1 { 0 } else { calls / 4 + 1 }
}
