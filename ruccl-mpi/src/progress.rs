//! Advancing a process's calls.
//!
//! Each call is a future, and a non-blocking call is a *task*. A *pass* takes in new packets, and
//! then polls the tasks that the [schedule](crate::schedule) says are due. Tasks get their first
//! poll in the order in which they started, so receives match in the order in which they were
//! posted.
//!
//! Every waiting thread makes passes. A blocking collective is polled only by its own thread. When
//! no thread waits, a background thread makes the passes. So non-blocking calls advance, and a
//! peer's failure is noticed, while the rank computes.
//!
//! A pass runs no user code. The background thread calls the program's wakers, and holds no lock or
//! loan while it does.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, RwLock};
use std::task::{Context, Poll, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use ruccl_core::backend::catch_panic;

use crate::endpoint::Endpoint;
use crate::packet::Departure;
use crate::schedule::TaskId;
use crate::unseen::print_error;

/// This many passes of a waiter come without a pause, and each takes in only one message.
const FIRST_PASSES: u64 = 4;
/// How often each of them looks for that message.
const ATTEMPTS: usize = 16;
/// A waiter keeps its core until nothing has happened for this long.
const SPIN_TIME: Duration = Duration::from_micros(10);
/// A waiter polls without sleeping until nothing has happened for this long.
const YIELD_TIME: Duration = Duration::from_millis(1);
/// The sleep between passes while a call waits for a late peer.
const SHORT_SLEEP: Duration = Duration::from_micros(50);
/// The background thread's sleep while it has no call to advance.
const IDLE_SLEEP: Duration = Duration::from_millis(5);

#[derive(Default)]
struct Tasks {
    all: BTreeMap<TaskId, Pin<Box<dyn Future<Output = ()> + Send>>>,
    /// Those that a pass is polling. It is kept for its memory.
    due: Vec<TaskId>,
}

pub(crate) struct Progress {
    /// Locked before `endpoint`, never after it.
    tasks: Mutex<Tasks>,
    tasks_started: AtomicU64,
    endpoint: Mutex<Endpoint>,
    /// Whether MPI may still be called. Held for reading by calls that bypass the endpoint.
    open: RwLock<bool>,
    /// Those of calls that have become ready.
    wakers: Mutex<Vec<Waker>>,
    waiters: AtomicUsize,
    /// How many of those wait in `block_on`.
    blocking_calls: AtomicUsize,
    background: OnceLock<Thread>,
    is_closing: AtomicBool,
}

/// Where a call leaves its result.
pub(crate) struct Completion<T>(Mutex<Option<T>>);

impl<T> Completion<T> {
    pub(crate) fn fill(&self, result: T) {
        *lock(&self.0) = Some(result);
    }

    pub(crate) fn holds(&self, is_it: impl FnOnce(&T) -> bool) -> bool {
        lock(&self.0).as_ref().is_some_and(is_it)
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Polls two calls, in this order, until both have ended.
#[inline]
pub(crate) fn both<F: Future>(mut calls: [Pin<&mut F>; 2]) -> impl Future<Output = [F::Output; 2]> {
    let mut results = [None, None];
    poll_fn(move |context| {
        for (call, result) in calls.iter_mut().zip(&mut results).filter(|it| it.1.is_none()) {
            if let Poll::Ready(value) = call.as_mut().poll(context) {
                *result = Some(value);
            }
        }
        let [first, last] = &mut results;
        let ended = first.take_if(|_| last.is_some()).and_then(|it| Some([it, last.take()?]));
        ended.map_or(Poll::Pending, Poll::Ready)
    })
}

/// A call that unwound would free memory that MPI is still using.
struct AbortOnUnwind;

impl Drop for AbortOnUnwind {
    fn drop(&mut self) {
        std::process::abort();
    }
}

impl Progress {
    pub(crate) fn new(endpoint: Endpoint) -> Self {
        Self {
            tasks: Mutex::default(),
            tasks_started: AtomicU64::new(0),
            endpoint: Mutex::new(endpoint),
            open: RwLock::new(true),
            wakers: Mutex::default(),
            waiters: AtomicUsize::new(0),
            blocking_calls: AtomicUsize::new(0),
            background: OnceLock::new(),
            is_closing: AtomicBool::new(false),
        }
    }

    pub(crate) fn endpoint(&self) -> MutexGuard<'_, Endpoint> {
        lock(&self.endpoint)
    }

    /// Runs `call`, unless this process has stopped using MPI.
    pub(crate) fn while_open<R>(&self, call: impl FnOnce() -> R) -> Option<R> {
        let open = self.open.read().unwrap_or_else(PoisonError::into_inner);
        open.then(call)
    }

    pub(crate) fn next_task(&self) -> TaskId {
        TaskId(self.tasks_started.fetch_add(1, Ordering::Relaxed))
    }

    /// Adds a call, which will be polled until it is complete whatever becomes of its completion.
    ///
    /// The future is made in its final place, since a future that holds another holds it twice.
    pub(crate) fn spawn<T: Send + 'static, F: Future<Output = T> + Send>(
        &self,
        id: TaskId,
        call: impl FnOnce() -> F + Send + 'static,
    ) -> Arc<Completion<T>> {
        let completion = Arc::new(Completion(Mutex::new(None)));
        let filled = Arc::clone(&completion);
        let task = Box::write(Box::new_uninit(), async move { filled.fill(call().await) });
        let mut tasks = lock(&self.tasks);
        tasks.all.insert(id, Box::into_pin(task));
        self.endpoint().schedule.wake(id);
        completion
    }

    /// Makes one pass, and says whether data is on the move.
    pub(crate) fn pass(&self) -> bool {
        let mut tasks = lock(&self.tasks);
        self.endpoint().receive_all();
        self.poll(&mut tasks, || {}).is_busy
    }

    /// The second half of a pass. `own` comes after the tasks, which are all older.
    #[inline]
    fn poll(&self, tasks: &mut Tasks, own: impl FnOnce()) -> MutexGuard<'_, Endpoint> {
        let guard = AbortOnUnwind;
        if !tasks.all.is_empty() {
            self.poll_due(tasks);
        }
        own();
        let mut endpoint = self.endpoint();
        endpoint.clean_up(self.waiters.load(Ordering::Relaxed));
        endpoint.is_busy |= !tasks.all.is_empty() && endpoint.schedule.has_woken_any();
        std::mem::forget(guard);
        endpoint
    }

    fn poll_due(&self, Tasks { all, due }: &mut Tasks) {
        self.endpoint().schedule.take_due(all.keys().copied(), due);
        let mut context = Context::from_waker(Waker::noop());
        for id in due.drain(..) {
            if all.get_mut(&id).is_some_and(|task| task.as_mut().poll(&mut context).is_ready()) {
                all.remove(&id);
            }
        }
    }

    pub(crate) fn wait<T>(&self, completion: &Completion<T>) -> T {
        let take = || lock(&completion.0).take();
        take().unwrap_or_else(|| self.drive(take))
    }

    /// Runs a call on this thread alone, which lets it borrow and spares it any allocation.
    #[inline]
    pub(crate) fn block_on<T>(&self, mut call: Pin<&mut impl Future<Output = T>>) -> T {
        self.blocking_calls.fetch_add(1, Ordering::Relaxed);
        let result =
            self.drive(|| match call.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(result) => Some(result),
                Poll::Pending => None,
            });
        self.blocking_calls.fetch_sub(1, Ordering::Release);
        result
    }

    /// Makes passes until `result`, which is called within each, gives one.
    #[inline]
    pub(crate) fn drive<T>(&self, mut result: impl FnMut() -> Option<T>) -> T {
        self.waiters.fetch_add(1, Ordering::Relaxed);
        let (mut tasks, mut quiet_since, mut passes) = (lock(&self.tasks), None, 0);
        loop {
            let mut found = None;
            let mut endpoint = self.poll(&mut tasks, || found = result());
            if let Some(found) = found {
                self.waiters.fetch_sub(1, Ordering::Relaxed);
                // A peer may need this process's help to fetch a long packet.
                if endpoint.has_detached_requests() {
                    self.unpark_background();
                }
                return found;
            }
            let was_busy = endpoint.is_busy;
            passes += 1;
            // Other threads get their turn, except in the first moments, when an answer is likely.
            if passes > FIRST_PASSES {
                drop((endpoint, tasks));
                let now = Instant::now();
                quiet_since = quiet_since.filter(|_| !was_busy);
                match now - *quiet_since.get_or_insert(now) {
                    quiet if quiet < SPIN_TIME => {}
                    quiet if quiet < YIELD_TIME => thread::yield_now(),
                    _ => thread::sleep(SHORT_SLEEP),
                }
                tasks = lock(&self.tasks);
                self.endpoint().receive_all();
            } else {
                endpoint.receive_first(ATTEMPTS);
            }
        }
    }

    /// The background thread's work, until [`close`](Self::close).
    pub(crate) fn run_background(&self) {
        self.background.get_or_init(thread::current);
        let mut last_look = Instant::now();
        while !self.is_closing.load(Ordering::Acquire) {
            self.wake_tasks();
            if last_look.elapsed() >= IDLE_SLEEP {
                last_look = Instant::now();
                let is_blocked = self.waiters.load(Ordering::Relaxed) > 0;
                let notice = self.endpoint().look_for_stall(is_blocked);
                notice.inspect(|notice| print_error(notice));
            }
            if self.waiters.load(Ordering::Relaxed) > 0 {
                thread::park_timeout(IDLE_SLEEP);
            } else if self.pass() {
                thread::yield_now();
            } else {
                let idle = self.is_idle() && !self.endpoint().has_detached_requests();
                thread::park_timeout(if idle { IDLE_SLEEP } else { SHORT_SLEEP });
            }
        }
        self.wake_tasks();
    }

    /// Has the background thread call `waker`.
    pub(crate) fn wake_later(&self, waker: Option<Waker>) {
        if let Some(waker) = waker {
            lock(&self.wakers).push(waker);
            self.unpark_background();
        }
    }

    fn wake_tasks(&self) {
        let wakers = std::mem::take(&mut *lock(&self.wakers));
        // The panic hook has shown any panic, and the other tasks must still be woken.
        wakers.into_iter().for_each(|waker| drop(catch_panic(|| waker.wake())));
    }

    /// Tells the background thread that there is work that nobody waits for.
    pub(crate) fn unpark_background(&self) {
        self.background.get().map(Thread::unpark);
    }

    fn is_idle(&self) -> bool {
        lock(&self.tasks).all.is_empty()
    }

    /// Fails this process's calls, now and later, and tells the others `how` it left.
    pub(crate) fn depart(&self, how: Departure) {
        self.endpoint().leave(how);
        // Blocking calls on other threads may hold requests too.
        while !self.is_idle() || self.blocking_calls.load(Ordering::Acquire) > 0 {
            self.pass();
            thread::yield_now();
        }
        self.endpoint().announce_departure();
    }

    /// Departs, waits for the other processes to do so too, and stops using MPI. It returns whether
    /// they all did within `limit`.
    pub(crate) fn close(&self, how: Departure, limit: Option<Duration>) -> bool {
        self.depart(how);
        let since = Instant::now();
        self.drive(|| {
            let is_late = limit.is_some_and(|limit| since.elapsed() > limit);
            (self.endpoint().is_over() || is_late).then_some(())
        });

        self.is_closing.store(true, Ordering::Release);
        self.unpark_background();
        *self.open.write().unwrap_or_else(PoisonError::into_inner) = false;
        let mut endpoint = self.endpoint();
        let over = endpoint.is_over();
        endpoint.close();
        over
    }
}
