//! The fold kernel on data in the first cache, as this processor runs it and portably.

use std::hint::black_box;

use criterion::{Criterion, Throughput};
use ruccl_core::kernel::{Kernel, Operands};
use ruccl_inprocess::ElementType::{Bf16, F16, F32, F64, I8, I32};
use ruccl_inprocess::ReduceOp::{BitXor, Max, Mean, Sum};

const BYTES: usize = 4096;
const SOURCES: usize = 4;

pub(crate) fn fold(criterion: &mut Criterion) {
    // This byte, repeated, is a normal number in every type.
    let inputs = vec![vec![u64::from_ne_bytes([0x3c; 8]); BYTES / 8]; SOURCES];
    let mut output = vec![0u64; BYTES / 8];
    let sources: Vec<*const u8> = inputs.iter().map(|input| input.as_ptr().cast()).collect();
    let destinations = [output.as_mut_ptr().cast()];

    let mut group = criterion.benchmark_group("kernel");
    group.throughput(Throughput::Bytes(((SOURCES + 1) * BYTES) as u64));
    let sums = [F32, F64, F16, Bf16, I8, I32].map(|element| (element, Sum));
    for (element, op) in
        sums.into_iter().chain([(F32, Max), (F32, Mean), (I32, Mean), (I32, BitXor)])
    {
        let divisor = if op == Mean { SOURCES } else { 1 };
        let operands =
            Operands { sources: &sources, destinations: &destinations, bytes: BYTES, divisor };
        let kernels =
            [("native", Kernel::new(element, op)), ("portable", Kernel::portable(element, op))];
        for (name, kernel) in kernels {
            group.bench_function(format!("{element}/{op}/{name}"), |bencher| {
                // SAFETY: each operand is a separate, initialised allocation of `BYTES` bytes.
                bencher.iter(|| unsafe { kernel.run(black_box(&operands)) });
            });
        }
    }
}
