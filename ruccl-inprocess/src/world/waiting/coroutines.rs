//! Running the threads of a world as coroutines of one system thread, the *host*.
//!
//! The host resumes whichever coroutine has the turn, and that switches back when its turn ends. A
//! coroutine never moves to another system thread, and always runs to its end.

use std::cell::{Cell, RefCell};
use std::{io, ptr, thread};

use corosensei::stack::DefaultStack;
use corosensei::{CoroutineResult, Yielder};
use ruccl_core::backend::{ThreadBody, abort_on_unwind};

use super::ThreadId;
use super::per_thread::PerThread;

/// The size of a stack, unless `RUST_MIN_STACK` gives another. A thread gets the same.
const STACK_BYTES: usize = 2 << 20;

/// No system can map a larger stack, and rounding its size up could overflow.
const LARGEST_STACK: usize = usize::MAX / 2;

/// How many stacks are kept for later runs. Each holds on to the pages that it has touched.
const STACKS_KEPT: usize = 256;

/// It yields the thread that has the turn next, if that is known.
type Coroutine = corosensei::Coroutine<(), Option<ThreadId>, ()>;

/// Stacks that are not in use. Each has a guard page below it.
pub(crate) struct Stacks {
    bytes: usize,
    spare: Vec<DefaultStack>,
}

struct Host<'a> {
    /// Tells this world from one that runs inside it.
    world: usize,
    stacks: RefCell<&'a mut Stacks>,
    /// The coroutines that have been spawned since the host last looked.
    spawned: RefCell<Vec<(ThreadId, Coroutine)>>,
}

/// What a coroutine knows of itself. It lies at the bottom of its stack.
struct Frame<'a> {
    id: ThreadId,
    host: &'a Host<'a>,
    yielder: &'a Yielder<(), Option<ThreadId>>,
    /// Whether a panic that the host reports is this coroutine's own.
    owns_panic: Cell<bool>,
}

thread_local! {
    /// The frame of the coroutine that is running, or null.
    static CURRENT: Cell<*const ()> = const { Cell::new(ptr::null()) };
}

impl Stacks {
    pub(crate) fn new() -> Self {
        let asked = std::env::var("RUST_MIN_STACK").ok().and_then(|it| it.parse::<usize>().ok());
        let bytes = asked.unwrap_or(STACK_BYTES).min(LARGEST_STACK).next_multiple_of(1 << 16);
        Self { bytes, spare: Vec::new() }
    }

    fn take(&mut self) -> io::Result<DefaultStack> {
        self.spare.pop().map_or_else(|| DefaultStack::new(self.bytes), Ok)
    }

    fn put(&mut self, stack: DefaultStack) {
        if self.spare.len() < STACKS_KEPT {
            self.spare.push(stack);
        }
    }
}

/// Runs `body` for each of `ranks`, and the threads that those spawn, until all have ended. `await_turn`
/// returns the thread that has the turn. If there are not enough stacks, nothing runs.
pub(super) fn run(
    world: usize,
    stacks: &mut Stacks,
    (ranks, body): (usize, &dyn Fn(usize)),
    await_turn: impl Fn() -> ThreadId,
) -> io::Result<()> {
    let first: Vec<_> = (0..ranks).map(|_| stacks.take()).collect::<io::Result<_>>()?;
    let host = Host { world, stacks: RefCell::new(stacks), spawned: RefCell::default() };
    let start = |(rank, stack)| {
        // SAFETY: the loop below runs every coroutine to its end, while `host` and `body` live.
        unsafe { host.start(ThreadId(rank), stack, move || body(rank)) }
    };
    let mut coroutines = PerThread::new(first.into_iter().enumerate().map(start));
    let (outer, mut next) = (CURRENT.get(), None);
    // Bodies catch the user's panics. Any other would strand ranks that have lent their buffers.
    abort_on_unwind(true, || {
        while coroutines.len() > 0 {
            let id = next.take().unwrap_or_else(&await_turn);
            let result = coroutines.get_mut(id).expect("a turn goes to a live thread").resume(());
            CURRENT.set(outer);
            while let Some((id, coroutine)) = host.spawned.borrow_mut().pop() {
                coroutines.insert(id, coroutine);
            }
            match result {
                CoroutineResult::Yield(thread) => next = thread,
                CoroutineResult::Return(()) => {
                    let ended = coroutines.remove(id).expect("it has just run");
                    host.stacks.borrow_mut().put(ended.into_stack());
                }
            }
        }
    });
    Ok(())
}

impl Host<'_> {
    /// # Safety
    ///
    /// The coroutine ends before this host does, and before anything that `body` borrows.
    unsafe fn start(&self, id: ThreadId, stack: DefaultStack, body: impl FnOnce()) -> Coroutine {
        let host = ptr::from_ref(self).cast::<()>();
        let run = move |yielder: &Yielder<_, _>, ()| {
            // SAFETY: the host outlives the coroutine, and nothing shorter-lived is stored in it.
            let host = unsafe { &*host.cast::<Host<'_>>() };
            let frame = Frame { id, host, yielder, owns_panic: Cell::new(!thread::panicking()) };
            CURRENT.set(ptr::from_ref(&frame).cast());
            body();
        };
        // SAFETY: the caller keeps what the closure borrows alive until it has ended.
        unsafe { Coroutine::with_stack_unchecked(stack, run) }
    }
}

#[inline]
fn with_frame<R>(work: impl FnOnce(&Frame<'_>) -> R) -> Option<R> {
    // SAFETY: a coroutine sets the pointer when it starts or resumes, and its host resets that as soon as
    // it yields or ends. So the frame belongs to a coroutine that is running, and outlives `work`.
    unsafe { CURRENT.get().cast::<Frame<'_>>().as_ref() }.map(work)
}

/// The thread of `world` that is calling, if the caller is one of its coroutines.
#[inline]
pub(super) fn current(world: usize) -> Option<ThreadId> {
    with_frame(|frame| (frame.host.world == world).then_some(frame.id)).flatten()
}

/// Suspends the calling coroutine until it has the turn again. `next` has that now.
#[inline]
pub(super) fn switch(next: Option<ThreadId>) {
    with_frame(|frame| {
        let was_unwinding = frame.owns_panic.get() && thread::panicking();
        frame.yielder.suspend(next);
        CURRENT.set(ptr::from_ref(frame).cast());
        frame.owns_panic.set(was_unwinding || !thread::panicking());
    });
}

/// Makes `body` the thread `id` of `world`. The caller must be one of that world's coroutines.
pub(super) fn spawn(world: usize, id: ThreadId, body: ThreadBody) -> io::Result<()> {
    let spawn = |Frame { host, .. }: &Frame<'_>| {
        let stack = host.stacks.borrow_mut().take()?;
        // SAFETY: the body borrows nothing, and the host runs whatever is on its list to the end.
        let coroutine = unsafe { host.start(id, stack, body) };
        host.spawned.borrow_mut().push((id, coroutine));
        Ok(())
    };
    let foreign = || io::Error::new(io::ErrorKind::Unsupported, "the caller is not its coroutine");
    current(world).and_then(|_| with_frame(spawn)).unwrap_or_else(|| Err(foreign()))
}

/// A number that no other live thread or coroutine has.
#[inline]
pub(crate) fn identity() -> usize {
    CURRENT.with(|it| if it.get().is_null() { ptr::from_ref(it).addr() } else { it.get().addr() })
}

/// Whether the calling thread or coroutine is unwinding from a panic of its own.
///
/// The system counts panics for the host as a whole. So a panic that starts while another coroutine is
/// suspended in a destructor goes unnoticed. Its requests then count as dropped in the usual way.
#[inline]
pub(crate) fn is_unwinding() -> bool {
    thread::panicking() && with_frame(|frame| frame.owns_panic.get()).unwrap_or(true)
}
