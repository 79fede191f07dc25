//! The machine's limit: bare loops that read each input and write each output once, and compute
//! nothing useful. Which loop is fastest depends on the cell, so all of them compete.

use std::hint::black_box;
use std::sync::Barrier;
use std::time::Instant;

use ruccl_core::kernel::{Kernel, Operands};
use ruccl_inprocess::{Collective, ElementType, ReduceOp};

use crate::cell::Work;
use crate::interfaces::Buffers;
use crate::timing::{Contender, warm_up_calls};

/// One thread's slices, one for each share of each buffer.
#[derive(Default)]
struct Slices<'a> {
    reads: Vec<&'a [f32]>,
    writes: Vec<&'a mut [f32]>,
}

#[derive(Clone, Copy)]
enum Loop {
    /// Takes this many elements from each slice in turn, in plain Rust.
    Blocks(usize),
    /// The vector loop that ruccl itself ends in, over whole slices.
    Fused { streams: bool },
}

const LOOPS: [Loop; 4] = [
    Loop::Blocks(256),
    Loop::Blocks(4096),
    Loop::Fused { streams: false },
    Loop::Fused { streams: true },
];

pub(crate) fn contenders(buffers: &Buffers<f32>) -> impl Iterator<Item = Contender<'_>> {
    LOOPS.into_iter().map(move |style| -> Contender<'_> {
        Box::new(move |calls| {
            let cell = buffers.cell;
            let threads = cell.ranks.min(crate::cores());
            let share = cell.share::<f32>();
            let mut ranks: Vec<_> = (0..cell.ranks).map(|rank| buffers.lock(rank)).collect();
            let mut slices: Vec<Slices<'_>> = (0..threads).map(|_| Slices::default()).collect();
            for (rank, buffers) in ranks.iter_mut().enumerate() {
                let [input, output] = &mut **buffers;
                let is_source = cell.work == Work::Blocking(Collective::Broadcast { root: rank });
                let (input, output) = if is_source { (output, input) } else { (input, output) };
                for share in input.chunks(share) {
                    let parts = share.chunks(share.len().div_ceil(threads));
                    slices.iter_mut().zip(parts).for_each(|(own, part)| own.reads.push(part));
                }
                for share in output.chunks_mut(share) {
                    let parts = share.chunks_mut(share.len().div_ceil(threads));
                    slices.iter_mut().zip(parts).for_each(|(own, part)| own.writes.push(part));
                }
            }

            let barrier = Barrier::new(threads);
            let time = |mut own: Slices<'_>| {
                (0..warm_up_calls(calls)).for_each(|_| own.pass(style));
                barrier.wait();
                let start = Instant::now();
                (0..calls).for_each(|_| own.pass(style));
                start.elapsed()
            };
            std::thread::scope(|scope| {
                let threads: Vec<_> =
                    slices.into_iter().map(|own| scope.spawn(|| time(own))).collect();
                let times =
                    threads.into_iter().map(|thread| thread.join().expect("the loop cannot panic"));
                Ok(times.max().unwrap_or_default())
            })
        })
    })
}

impl Slices<'_> {
    fn pass(&mut self, style: Loop) {
        match style {
            Loop::Blocks(block) => self.in_blocks(block),
            Loop::Fused { streams } => self.fused(streams),
        }
    }

    /// Divides the slices into as many like groups as there can be, and folds each in one loop.
    fn fused(&mut self, streams: bool) {
        let bytes = self.writes.first().map_or(0, |write| size_of_val(*write));
        let writes: Vec<*mut u8> =
            self.writes.iter_mut().map(|write| write.as_mut_ptr().cast()).collect();
        let mut reads: Vec<*const u8> =
            self.reads.iter().map(|read| read.as_ptr().cast()).collect();
        if reads.is_empty() {
            reads.extend(writes.iter().map(|write| write.cast_const()));
        }
        let groups = if self.reads.is_empty() { 1 } else { reads.len().min(writes.len()) };
        let kernel = Kernel::new(ElementType::F32, ReduceOp::Sum);
        let kernel = if streams { kernel.streaming() } else { kernel };
        for (sources, destinations) in
            reads.chunks(reads.len() / groups).zip(writes.chunks(writes.len() / groups))
        {
            // SAFETY: every slice has `bytes` bytes and is borrowed by this thread alone, and a
            // destination either is a source or overlaps none.
            unsafe { kernel.run(&Operands { sources, destinations, bytes, divisor: 1 }) };
        }
    }

    fn in_blocks(&mut self, block: usize) {
        let len = self.writes.first().map_or(0, |write| write.len());
        let (reads, writes) = (self.reads.len(), self.writes.len());
        for start in (0..len).step_by(block) {
            let range = start..len.min(start + block);
            for (index, write) in self.writes.iter_mut().enumerate() {
                let to = &mut write[range.clone()];
                match self.reads.get(index * reads.min(writes) / writes) {
                    Some(from) => to.copy_from_slice(&from[range.clone()]),
                    // In place, each output is also an input.
                    None => to.iter_mut().for_each(|value| *value += 1.0),
                }
                black_box(to);
            }
            for read in self.reads.iter().skip(writes) {
                black_box(read[range.clone()].iter().fold(0, |bits, value| bits | value.to_bits()));
            }
        }
    }
}
