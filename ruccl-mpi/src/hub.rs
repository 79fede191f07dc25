//! Advancing a process's calls.
//!
//! Each call is a future, and nothing wakes it: a *pass* fetches the mail and then polls every
//! call, oldest first, which is also what matches receives in the order that they were posted.
//! Whoever waits makes passes. A background thread makes them when nobody does, so that
//! non-blocking calls advance, and a peer's failure is heard, while the rank computes.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, RwLock};
use std::task::{Context, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::post::Post;

/// A waiter keeps its core until nothing has happened for this long.
const EAGERNESS: Duration = Duration::from_micros(10);
/// A waiter polls without sleeping until nothing has happened for this long.
const PATIENCE: Duration = Duration::from_millis(1);
/// The sleep between passes while a call waits for a late peer.
const NAP: Duration = Duration::from_micros(50);
/// The background thread's sleep while it has no call to advance.
const SLUMBER: Duration = Duration::from_millis(5);

type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

pub(crate) struct Hub {
    /// Locked before `post`, never after it.
    tasks: Mutex<Vec<Task>>,
    post: Mutex<Post>,
    /// Whether MPI may still be called. Held for reading by calls that bypass the post.
    open: RwLock<bool>,
    waiters: AtomicUsize,
    helper: OnceLock<Thread>,
    dismissed: AtomicBool,
}

/// Where a call leaves its result.
pub(crate) struct Slot<T>(Arc<Mutex<Option<T>>>);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<T> Slot<T> {
    pub(crate) fn is_filled(&self) -> bool {
        lock(&self.0).is_some()
    }
}

/// A call that unwound would free memory that MPI is still using.
struct AbortOnUnwind;

impl Drop for AbortOnUnwind {
    fn drop(&mut self) {
        std::process::abort();
    }
}

impl Hub {
    pub(crate) fn new(post: Post) -> Self {
        Self {
            tasks: Mutex::default(),
            post: Mutex::new(post),
            open: RwLock::new(true),
            waiters: AtomicUsize::new(0),
            helper: OnceLock::new(),
            dismissed: AtomicBool::new(false),
        }
    }

    pub(crate) fn post(&self) -> MutexGuard<'_, Post> {
        lock(&self.post)
    }

    /// Runs `call`, unless this process has stopped using MPI.
    pub(crate) fn while_open<R>(&self, call: impl FnOnce() -> R) -> Option<R> {
        let open = self.open.read().unwrap_or_else(PoisonError::into_inner);
        open.then(call)
    }

    /// Adds a call, which will be polled until it is complete whatever becomes of the slot.
    pub(crate) fn spawn<T: Send + 'static>(
        &self,
        call: impl Future<Output = T> + Send + 'static,
    ) -> Slot<T> {
        let slot = Arc::new(Mutex::new(None));
        let filled = Arc::clone(&slot);
        lock(&self.tasks).push(Box::pin(async move {
            let result = call.await;
            *lock(&filled) = Some(result);
        }));
        Slot(slot)
    }

    /// Makes one pass, and says whether data is on the move.
    pub(crate) fn pass(&self) -> bool {
        let mut tasks = lock(&self.tasks);
        let guard = AbortOnUnwind;
        self.post().fetch();
        let mut context = Context::from_waker(Waker::noop());
        tasks.retain_mut(|task| task.as_mut().poll(&mut context).is_pending());
        let mut post = self.post();
        post.tidy();
        std::mem::forget(guard);
        post.lively
    }

    pub(crate) fn wait<T>(&self, slot: &Slot<T>) -> T {
        self.drive(|| slot.is_filled());
        lock(&slot.0).take().expect("it has just been seen filled")
    }

    /// Makes passes until `done`.
    fn drive(&self, done: impl Fn() -> bool) {
        self.waiters.fetch_add(1, Ordering::Relaxed);
        let mut quiet_since = None;
        while !done() {
            if self.pass() {
                quiet_since = None;
                continue;
            }
            match quiet_since.get_or_insert_with(Instant::now).elapsed() {
                quiet if quiet < EAGERNESS => {}
                quiet if quiet < PATIENCE => thread::yield_now(),
                _ => thread::sleep(NAP),
            }
        }
        self.waiters.fetch_sub(1, Ordering::Relaxed);
    }

    /// The background thread's work, until [`close`](Self::close).
    pub(crate) fn help(&self) {
        self.helper.get_or_init(thread::current);
        while !self.dismissed.load(Ordering::Acquire) {
            if self.waiters.load(Ordering::Relaxed) > 0 {
                thread::park_timeout(SLUMBER);
            } else if self.pass() {
                thread::yield_now();
            } else {
                let idle = self.is_idle() && !self.post().has_errands();
                thread::park_timeout(if idle { SLUMBER } else { NAP });
            }
        }
    }

    /// Tells the background thread that there is work that nobody waits for.
    pub(crate) fn rouse(&self) {
        self.helper.get().map(Thread::unpark);
    }

    fn is_idle(&self) -> bool {
        lock(&self.tasks).is_empty()
    }

    /// Tells the other processes `how` this one left, waits for them to leave too, and stops using
    /// MPI. It returns whether they all left within `limit`.
    pub(crate) fn close(&self, how: &str, limit: Option<Duration>) -> bool {
        self.post().leave(how);
        self.drive(|| self.is_idle());
        self.post().send_farewell(how);
        let since = Instant::now();
        self.drive(|| self.post().is_over() || limit.is_some_and(|limit| since.elapsed() > limit));

        self.dismissed.store(true, Ordering::Release);
        self.rouse();
        *self.open.write().unwrap_or_else(PoisonError::into_inner) = false;
        let mut post = self.post();
        let over = post.is_over();
        post.close();
        over
    }
}
