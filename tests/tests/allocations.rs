//! A repeated call allocates nothing, apart from the handle of one that does not block, and a call
//! that finds no memory fails.
//!
//! The allocator counts for the whole process, so that rayon's threads count too. That is why this
//! binary has one test.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::hint::black_box;
use std::sync::atomic::{AtomicUsize, Ordering};

use ruccl_inprocess::{
    Collective, CollectiveStats, Comm, Communicator, ErrorKind, InProcessCollective,
    PointToPointTransfer, ReduceOp, Result, RootedBuffer, Strategy, World,
};
use ruccl_plan::algorithms;
use ruccl_tests::{Trial, cpu_group};

const RANKS: usize = 4;

struct Counting(AtomicUsize);

thread_local! {
    /// The most bytes that this thread gets at once.
    static LIMIT: Cell<usize> = const { Cell::new(usize::MAX) };
}

// SAFETY: every call fails, or is passed on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(1, Ordering::Relaxed);
        if layout.size() > LIMIT.get() {
            return std::ptr::null_mut();
        }
        // SAFETY: `GlobalAlloc` asks the same of `layout` for both allocators.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the system's allocator made this block, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting(AtomicUsize::new(0));

/// The allocations in a repetition of `call`. It takes the least of a few, since the test harness
/// and rayon's idle threads allocate now and then.
fn allocations(call: &mut dyn FnMut() -> Result<CollectiveStats>) -> usize {
    let once = |_| {
        let before = ALLOCATOR.0.load(Ordering::Relaxed);
        call().unwrap();
        ALLOCATOR.0.load(Ordering::Relaxed) - before
    };
    (0..4).map(once).min().unwrap()
}

fn check_even_forms(group: &InProcessCollective, len: usize) {
    for &collective in Collective::ALL {
        for mut trial in Trial::forms(collective, RANKS, len) {
            assert_eq!(allocations(&mut || trial.call(group)), 0, "{collective}, {len}, {group:?}");
        }
    }
}

fn check_uneven_forms_and_ranges(group: &InProcessCollective, len: usize) {
    let (counts, sum) = ([len, 0, 2 * len, 1], ReduceOp::Sum);
    let mut shares = counts.map(|count| vec![1.0f64; count]);
    let mut wholes = [(); RANKS].map(|()| vec![1.0f64; 3 * len + 1]);
    let mut columns = counts.map(|count| vec![1.0f64; RANKS * count]);
    let mut root = RootedBuffer::new(wholes[0].clone(), 1);
    let [across, within] = [2, 0].map(|to| PointToPointTransfer::new(0, 0..len, to, 1));
    let found = [
        allocations(&mut || group.gather_v_into(&shares, &mut root, &counts)),
        allocations(&mut || group.scatter_v_into(&root, &mut shares, &counts)),
        allocations(&mut || group.all_gather_v_into(&shares, &mut wholes, &counts)),
        allocations(&mut || group.reduce_scatter_v_into(&wholes, &mut shares, &counts, sum)),
        allocations(&mut || group.all_to_all_v_into(&wholes, &mut columns, &[counts; RANKS])),
        allocations(&mut || group.send_recv(&shares, &mut wholes, &across)),
        allocations(&mut || group.send_recv(&shares, &mut wholes, &within)),
        allocations(&mut || group.send_recv_within(&mut wholes, &across)),
    ];
    assert_eq!(found, [0; 8], "{len}, {group:?}");
}

/// The allocations of one rank in a repetition of `call` on `ranks`, which some make late enough for
/// the others to fall asleep.
fn on_threads(
    ranks: usize,
    len: usize,
    call: fn(&Comm, &mut [u32], &mut [u32]) -> Result<()>,
) -> usize {
    const REPEATS: usize = 40;
    let counts = World::cpu(ranks).run(|comm| {
        let (mut input, mut output) = (vec![1; len], vec![0; len]);
        let mut once = |_| {
            comm.barrier()?;
            let before = ALLOCATOR.0.load(Ordering::Relaxed);
            comm.barrier()?;
            std::thread::sleep(std::time::Duration::from_millis(u64::from(comm.rank() == 0)));
            call(&comm, &mut input, &mut output)?;
            comm.barrier().map(|_| ALLOCATOR.0.load(Ordering::Relaxed) - before)
        };
        // The count is the whole world's. Its median leaves out the first calls, which fill the pools.
        let mut counts = (0..REPEATS).map(&mut once).collect::<Result<Vec<_>>>()?;
        counts.sort_unstable();
        Ok(counts[REPEATS / 2])
    });
    counts.unwrap()[0].div_ceil(ranks)
}

fn check_world(ranks: usize, len: usize) {
    let found = [
        on_threads(ranks, len, |comm, input, _| comm.all_reduce(input, ReduceOp::Max).map(drop)),
        on_threads(ranks, len, |comm, input, output| {
            let peer = comm.rank() ^ 1;
            if comm.rank() < peer { comm.send(input, peer, 0) } else { comm.recv(output, peer, 0) }
                .map(drop)
        }),
        on_threads(ranks, len, |comm, input, output| {
            comm.send_recv(input, output, comm.rank() ^ 1, comm.rank() ^ 1, 0).map(drop)
        }),
        on_threads(ranks, len, |comm, _, _| {
            comm.nonblocking().all_reduce([1u32; 2], ReduceOp::Max).finish().map(drop)
        }),
        on_threads(ranks, len, |comm, _, _| match comm.rank() {
            1 => comm.nonblocking().barrier().finish(),
            _ => comm.barrier().map(drop),
        }),
        on_threads(ranks, len, |comm, _, _| {
            let (calls, peer) = (comm.nonblocking(), comm.rank() ^ 1);
            let (send, recv) = (calls.send([1u32], peer, 0), calls.recv([0u32], peer, 0));
            send.finish().and(recv.finish()).map(drop)
        }),
    ];
    assert_eq!(found, [0, 0, 0, 1, 1, 2], "{ranks} ranks, {len}");
}

fn check_that_one_rank_without_memory_fails_a_gather_on_all() {
    let world = World::cpu(RANKS).run(|comm| {
        let input = vec![1u8; 1 << 20];
        LIMIT.set(if comm.rank() == 1 { 2 << 20 } else { usize::MAX });
        let error = comm.all_gather_vec(&input).unwrap_err();
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::OutOfMemory, &[1][..]));
        comm.barrier()
    });
    world.unwrap();
}

#[test]
fn a_repeated_call_allocates_nothing() {
    let allocating = allocations(&mut || Ok(*black_box(Box::default())));
    assert_eq!(allocating, 1, "the allocator counts");

    [(2, 2), (2, 100_000), (18, 2)].into_iter().for_each(|(ranks, len)| check_world(ranks, len));

    let tree = algorithms::binomial_tree(Collective::AllReduce, RANKS).unwrap();
    let mut groups: Vec<_> =
        Strategy::ALL.iter().map(|&it| cpu_group(RANKS).with_strategy(it)).collect();
    groups.push(cpu_group(RANKS).with_plan(tree.clone()));
    groups.push(cpu_group(RANKS).with_registry([tree].into_iter().collect()));
    for group in groups {
        let group = group.with_ranks_per_node(2);
        // The last is long enough to be shared among threads.
        for len in [3, 2_000, 70_000] {
            check_even_forms(&group, len);
            check_uneven_forms_and_ranges(&group, len);
        }
    }
    check_that_one_rank_without_memory_fails_a_gather_on_all();
}
