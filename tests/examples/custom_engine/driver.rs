//! Stands for a vendor's driver: allocations that have no address, and queues that run in order.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

/// A handle on an allocation, which lasts until no command holds one.
#[derive(Clone, Debug)]
pub(crate) struct Block(Arc<Mutex<Vec<u8>>>);

impl Block {
    pub(crate) fn zeroed(bytes: usize) -> Self {
        Self(Arc::new(Mutex::new(vec![0; bytes])))
    }

    pub(crate) fn len(&self) -> usize {
        self.bytes().len()
    }

    pub(crate) fn read(&self, offset: usize, bytes: usize) -> Vec<u8> {
        self.bytes()[offset..][..bytes].to_vec()
    }

    pub(crate) fn write(&self, offset: usize, from: &[u8]) {
        self.bytes()[offset..][..from.len()].copy_from_slice(from);
    }

    fn bytes(&self) -> MutexGuard<'_, Vec<u8>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A point in a queue.
#[derive(Clone, Default)]
pub(crate) struct Event(Arc<OnceLock<()>>);

impl Event {
    /// Blocks until the queue has passed it.
    pub(crate) fn wait(&self) {
        self.0.wait();
    }
}

/// Commands that run in order, on a thread of their own.
#[derive(Clone)]
pub(crate) struct Queue(Sender<Box<dyn FnOnce() + Send>>);

impl Queue {
    pub(crate) fn new() -> Self {
        let (sender, commands) = channel::<Box<dyn FnOnce() + Send>>();
        std::thread::spawn(|| commands.into_iter().for_each(|command| command()));
        Self(sender)
    }

    pub(crate) fn push(&self, command: impl FnOnce() + Send + 'static) {
        // The thread lives as long as any sender, and no command panics.
        let _ = self.0.send(Box::new(command));
    }

    /// The point after the commands so far.
    pub(crate) fn record(&self) -> Event {
        let event = Event::default();
        let reached = event.clone();
        self.push(move || reached.0.set(()).unwrap_or_default());
        event
    }

    /// Holds later commands until `event`, which may be another queue's.
    pub(crate) fn wait_for(&self, event: &Event) {
        let event = event.clone();
        self.push(move || event.wait());
    }
}
