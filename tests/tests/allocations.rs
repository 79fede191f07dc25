//! A repeated call by one caller on its own buffers allocates nothing.
//!
//! The allocator counts for the whole process, so that rayon's threads count too. That is why this
//! binary has one test.

use std::alloc::{GlobalAlloc, Layout, System};
use std::hint::black_box;
use std::sync::atomic::{AtomicUsize, Ordering};

use ruccl_inprocess::{
    Collective, CollectiveStats, InProcessCollective, PointToPointTransfer, ReduceOp, Result,
    RootedBuffer, Strategy,
};
use ruccl_plan::algorithms;
use ruccl_tests::{Trial, cpu_group};

const RANKS: usize = 4;

struct Counting(AtomicUsize);

// SAFETY: every call is passed on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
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

#[test]
fn a_repeated_call_allocates_nothing() {
    let allocating = allocations(&mut || Ok(*black_box(Box::default())));
    assert_eq!(allocating, 1, "the allocator counts");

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
}
