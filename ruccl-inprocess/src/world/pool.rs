//! What the runs of a world on coroutines reuse, because it takes longer to make than a short run does.

use ruccl_core::{Error, ErrorKind, Result};

use super::matching::Shared;
use super::waiting::Stacks;
use super::watchdog::{Watchdog, Watcher};
use crate::sync::plain::Mutex;

/// The clones of a world share it. Each run takes a set of stacks and a watcher for itself.
#[derive(Default)]
pub(super) struct Pool(Mutex<Vec<(Stacks, Watcher)>>);

impl Pool {
    /// Runs `body` for each of `ranks` on this thread, while another is the `watchdog`.
    pub(super) fn run(
        &self,
        shared: &std::sync::Arc<Shared>,
        watchdog: Watchdog,
        (ranks, body): (usize, &dyn Fn(usize)),
    ) -> Result<()> {
        let spare = self.0.lock().pop();
        let (mut stacks, watcher) =
            spare.map_or_else(|| Watcher::new().map(|it| (Stacks::new(), it)), Ok)?;
        let scheduler = shared.waiting.scheduler.as_ref().expect("coroutines have a scheduler");
        let ran = watcher.watch(watchdog, shared, || scheduler.host(&mut stacks, (ranks, body)));
        self.0.lock().push((stacks, watcher));
        ran.map_err(|cause| {
            let problem = format!("cannot allocate the stacks of {ranks} ranks: {cause}");
            Error::new(ErrorKind::OutOfMemory, problem)
        })
    }
}
