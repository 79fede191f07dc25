//! What the runs of a world on coroutines reuse, because it takes longer to make than a short run does.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};

use ruccl_core::{Error, ErrorKind, Result};

use super::matching::Shared;
use super::waiting::Stacks;
use super::watchdog::{PERIOD, Watchdog, start_thread};
use crate::sync::plain::Mutex;

/// The clones of a world share it. Each run takes a set of stacks and a watcher for itself.
#[derive(Default)]
pub(super) struct Pool(Mutex<Vec<(Stacks, Watcher)>>);

impl Pool {
    /// Runs `body` for each of `ranks` on this thread, while another is the `watchdog`.
    pub(super) fn run(
        &self,
        shared: &Arc<Shared>,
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

type Watched = Option<(Watchdog, Arc<Shared>)>;

/// A thread that is the watchdog of one run after another. It ends when this is dropped.
struct Watcher {
    run: Arc<Mutex<Watched>>,
    _running: Sender<()>,
}

impl Watcher {
    fn new() -> Result<Self> {
        let (running, watched) = mpsc::channel();
        let watcher = Self { run: Arc::default(), _running: running };
        let run = Arc::clone(&watcher.run);
        start_thread(move || {
            while watched.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
                run.lock().iter_mut().for_each(|(watchdog, shared)| watchdog.look(shared));
            }
        })?;
        Ok(watcher)
    }

    /// Has `watchdog` watch `shared` during `run`. That wakes no thread.
    fn watch<R>(&self, watchdog: Watchdog, shared: &Arc<Shared>, run: impl FnOnce() -> R) -> R {
        *self.run.lock() = Some((watchdog, Arc::clone(shared)));
        let result = run();
        *self.run.lock() = None;
        result
    }
}
