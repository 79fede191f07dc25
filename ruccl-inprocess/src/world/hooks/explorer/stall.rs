//! A stretch of a run in which nothing happens but polls that cannot succeed.
//!
//! The program may yet give up on them, after some count or some time, and nothing tells the explorer
//! whether it will. So a stall is given both many polls and some real time. Every time limit then passes,
//! and after that the polls are taken to be endless.

use std::time::{Duration, Instant};

const FEWEST_POLLS: usize = 10_000;
const SHORTEST_TIME: Duration = Duration::from_secs(3);

/// How far each poll moves the simulated clock at first.
const TICK: Duration = Duration::from_millis(1);
/// A time limit that is longer than this counts as none.
const LONGEST_TICK: Duration = Duration::from_secs(1 << 32);

pub(super) struct Stall {
    /// How many calls had been posted when it began.
    pub(super) posted: usize,
    began: Instant,
    polls: usize,
    tick: Duration,
}

impl Stall {
    pub(super) fn new(posted: usize) -> Self {
        Self { posted, began: Instant::now(), polls: 0, tick: TICK }
    }

    /// Counts a poll, and returns the simulated time that it takes, or none if the polls are endless.
    pub(super) fn tick(&mut self) -> Option<Duration> {
        self.polls += 1;
        if self.tick <= LONGEST_TICK
            && self.polls > FEWEST_POLLS
            && self.began.elapsed() > SHORTEST_TIME
        {
            self.tick *= 2;
            if self.tick > LONGEST_TICK {
                eprintln!(
                    "ruccl: only polls have failed for {SHORTEST_TIME:?}, so the search takes them to be endless; \
                     test a program that gives up later with `explore`"
                );
            }
        }
        Some(self.tick).filter(|&tick| tick <= LONGEST_TICK)
    }
}
