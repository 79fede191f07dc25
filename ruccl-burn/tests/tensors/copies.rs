//! A call on a contiguous tensor of Flex's allocates its output, and little else.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use burn_core::tensor::{Device, Tensor};
use ruccl_burn::*;
use ruccl_inprocess::{Comm, ReduceOp, Result, World};

thread_local! {
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size());
        // SAFETY: `GlobalAlloc` asks the same of `layout` for both allocators.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the system's allocator made this block, with this layout.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_tracked_view_of_a_larger_tensor_is_lent_where_it_lies() {
    let calls: [fn(&Comm, &Tensor<2>) -> Result<Tensor<2>>; 3] = [
        |comm, x| all_reduce(comm, x, ReduceOp::Sum, Loss::PerRank),
        |comm, x| all_gather(comm, x, 0, Loss::PerRank),
        |comm, x| reduce_scatter(comm, x, 0, ReduceOp::Sum),
    ];
    let measure = |comm: &Comm| {
        let whole = Tensor::<2>::zeros([5, 1 << 16], &Device::flex().autodiff()).require_grad();
        let mebibyte = whole.narrow(0, 1, 4);
        for call in calls {
            ALLOCATED.set(0);
            let output = call(comm, &mebibyte)?;
            let beyond_output = ALLOCATED.get() - 4 * output.shape().num_elements();
            assert!(beyond_output < 128 << 10, "{beyond_output} bytes");
        }
        Ok(())
    };
    // Strict checks would verify replicas, in a copy.
    World::cpu(2).run(|comm| measure(&comm)).unwrap();
}
