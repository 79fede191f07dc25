//! A call allocates its output, and little else.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use candle_core::{DType, Device, Result, Tensor};
use ruccl_candle::*;
use ruccl_inprocess::{Comm, ReduceOp, World};

thread_local! {
    /// The bytes that this thread holds, and the most that it has.
    static HELD: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

fn count(bytes: isize) {
    let (held, most) = HELD.get();
    HELD.set((held + bytes, most.max(held + bytes)));
}

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: `GlobalAlloc` asks the same of `layout` for both allocators.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the system's allocator made this block, with this layout.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The most KiB that `call` holds beyond its output, for a contiguous view into a larger tensor.
fn overhead(
    (rows, columns): (usize, usize),
    call: impl Fn(&Comm, &Tensor) -> Result<Tensor> + Sync,
) -> isize {
    let measure = |comm: &Comm| {
        let input =
            Tensor::zeros((rows + 1, columns), DType::F32, &Device::Cpu)?.narrow(0, 1, rows)?;
        HELD.set((0, 0));
        let output = call(comm, &input)?;
        Ok((HELD.get().1 - 4 * output.elem_count() as isize) / 1024)
    };
    // Strict checks would verify replicas, in a copy.
    let overheads = World::cpu(2).run(|comm| measure(&comm).map_err(ruccl_candle::to_ruccl_error));
    overheads.unwrap().into_iter().max().unwrap()
}

#[test]
fn the_first_dimension_and_long_rows_need_no_copy() {
    let (shape, small) = ((4, 1 << 18), 0..128);
    assert!(small.contains(&overhead(shape, |comm, x| all_reduce(
        comm,
        x,
        ReduceOp::Sum,
        Loss::PerRank
    ))));
    assert!(small.contains(&overhead(shape, |comm, x| broadcast(comm, x, 0))));
    for dim in 0..2 {
        assert!(small.contains(&overhead(shape, |comm, x| all_gather(
            comm,
            x,
            dim,
            Loss::PerRank
        ))));
        assert!(small.contains(&overhead(shape, |comm, x| reduce_scatter(
            comm,
            x,
            dim,
            ReduceOp::Sum
        ))));
        assert!(small.contains(&overhead(shape, |comm, x| all_to_all(comm, x, dim, dim))));
        assert!(small.contains(&overhead(shape, |comm, x| shard(comm, x, dim))));
    }
}

#[test]
fn short_rows_are_regrouped_a_mebibyte_at_a_time() {
    let (shape, one_block) = ((4096, 256), 1024..1024 + 128);
    assert!(one_block.contains(&overhead(shape, |comm, x| all_gather(comm, x, 1, Loss::PerRank))));
    assert!(one_block.contains(&overhead(shape, |comm, x| reduce_scatter(
        comm,
        x,
        1,
        ReduceOp::Sum
    ))));
}
