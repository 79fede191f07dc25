//! A call allocates its output, and little else. Sharding saves what it should.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::Optimizer;
use ruccl_candle::*;
use ruccl_inprocess::{Comm, Grid, ReduceOp, World};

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
fn the_first_dimension_needs_no_copy() {
    let (shape, small) = ((4, 1 << 18), 0..128);
    assert!(small.contains(&overhead(shape, |comm, x| all_reduce(
        comm,
        x,
        ReduceOp::Sum,
        Loss::PerRank
    ))));
    assert!(small.contains(&overhead(shape, |comm, x| broadcast(comm, x, 0))));
    assert!(small.contains(&overhead(shape, |comm, x| all_gather(comm, x, 0, Loss::PerRank))));
    assert!(small.contains(&overhead(shape, |comm, x| reduce_scatter(comm, x, 0, ReduceOp::Sum))));
    assert!(small.contains(&overhead(shape, |comm, x| all_to_all(comm, x, 0, 0))));
    assert!(small.contains(&overhead(shape, |comm, x| shard(comm, x, 1))));
}

#[test]
fn a_later_dimension_needs_one_copy_of_the_larger_side() {
    let shape = (1024, 256);
    assert!((2048..2176).contains(&overhead(shape, |comm, x| all_gather(
        comm,
        x,
        1,
        Loss::PerRank
    ))));
    assert!((1024..1152).contains(&overhead(shape, |comm, x| reduce_scatter(
        comm,
        x,
        1,
        ReduceOp::Sum
    ))));
}

/// The most that any of four ranks on `axis` holds while it trains, as a multiple of the model's weights.
fn peak_heap(axis: &str) -> f64 {
    const WIDTH: usize = 256;
    const LAYERS: usize = 16;
    let train = |comm: &Comm| {
        let grid = Grid::new(comm, &[(axis, 4)]).map_err(to_candle_error)?;
        let parameters =
            Parameters::new(&grid, DType::F32, &Device::Cpu)?.with_bucket_bytes(1 << 19);
        HELD.set((0, 0));
        let layer = |index: usize| {
            parameters.layer(index.to_string(), |vb| candle_nn::linear(WIDTH, WIDTH, vb))
        };
        let layers = (0..LAYERS).map(layer).collect::<Result<Vec<_>>>()?;
        let mut optimizer = AdamW::new(parameters.all_vars()?, Default::default())?;
        for _ in 0..2 {
            let input = Tensor::ones((2, WIDTH), DType::F32, &Device::Cpu)?;
            let output = layers.iter().try_fold(input, |x, layer| x.apply(layer)?.tanh())?;
            optimizer.step(&parameters.backward(&output.mean_all()?, 2)?)?;
        }
        Ok(HELD.get().1)
    };
    let peaks = World::cpu(4).run(|comm| train(&comm).map_err(to_ruccl_error)).unwrap();
    peaks.into_iter().max().unwrap() as f64 / (4 * LAYERS * WIDTH * (WIDTH + 1)) as f64
}

#[test]
fn four_sharded_ranks_need_at_most_a_third_of_the_heap_of_data_parallel_ones() {
    let [replicated, sharded] = ["data", "shard"].map(peak_heap);
    println!("peak heap over the weights: {replicated:.2} data parallel, {sharded:.2} sharded");
    assert!(3.0 * sharded <= replicated, "{sharded} against {replicated}");
}
