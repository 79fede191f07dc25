//! Watching, in real time, for ranks that are stuck outside ruccl in a world with a time limit.

use std::io::Write;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use ruccl_core::{Error, ErrorKind};

use super::matching::Shared;

/// However short the limit, a thread may take this long to be scheduled by the system.
const SHORTEST_WATCH: Duration = Duration::from_secs(1);

/// Returns when every sender of `running`, one for each of `ranks`, has been dropped.
pub(super) fn watch(shared: &Shared, ranks: usize, limit: Duration, running: &Receiver<()>) {
    let (period, mut last_turn, mut last_time_out) = (limit.max(SHORTEST_WATCH), None, None);
    while running.recv_timeout(period) == Err(RecvTimeoutError::Timeout) {
        // A scheduled thread that blocks keeps its turn, and with it stops the simulated clock.
        let turn = shared.waiting.scheduler.as_ref().and_then(|it| Some((it, it.turn()?)));
        if let Some((scheduler, (_, rank))) = turn.filter(|(_, turn)| Some(*turn) == last_turn) {
            let problem = format!(
                "gave up on rank {rank} after {period:?} outside ruccl; in a seeded world, ranks must wait for each other only in ruccl's calls"
            );
            scheduler.give_up();
            shared.abort(&Error::new(ErrorKind::TimedOut, problem).with_ranks([rank]));
        }
        last_turn = turn.map(|(_, turn)| turn);

        // A thread that borrows from the caller cannot be left behind, so the run cannot return.
        let told = (0..ranks)
            .filter(|&it| shared.monitor.is_gone(it))
            .filter_map(|it| shared.monitor.told(it));
        let time_out =
            told.map(|(error, _)| error).find(|error| error.kind() == ErrorKind::TimedOut);
        if let Some(error) = time_out.as_ref().filter(|_| time_out == last_time_out) {
            // Not `eprintln!`, whose output a test harness holds back until the test ends.
            let _ = writeln!(
                std::io::stderr(),
                "ruccl: a run has failed, and is waiting for a rank to return: {error}"
            );
            return;
        }
        last_time_out = time_out;
    }
}
