//! The portable kernel and this processor's, on arbitrary bits.

use half::{bf16, f16};

use super::{Kernel, Operands};
use crate::{ElementType, ReduceOp};

/// Bytes that cover NaNs, infinities and subnormals of every type.
fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let mut next = move || {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        [0, 0xff, 0x7f, 0x80].get(state as usize % 12).copied().unwrap_or((state >> 32) as u8)
    };
    (0..len).map(|_| next()).collect()
}

fn fold(kernel: Kernel, inputs: &[&[u8]]) -> Vec<u8> {
    let sources: Vec<_> = inputs.iter().map(|input| input.as_ptr()).collect();
    let (bytes, divisor) = (inputs[0].len(), inputs.len());
    let mut output = vec![0; bytes];
    let destinations = &[output.as_mut_ptr()];
    // SAFETY: the tests give inputs of one length, a whole number of elements.
    unsafe { kernel.run(&Operands { sources: &sources, destinations, bytes, divisor }) };
    output
}

#[test]
fn every_kernel_and_block_size_gives_the_same_bits() {
    use ElementType::{Complex32, Complex64, F8E4M3, F8E5M2, Isize};
    for &element in ElementType::ALL.iter().chain(&[Isize, Complex32, Complex64, F8E4M3, F8E5M2]) {
        for &op in ReduceOp::ALL.iter().filter(|op| op.check(element).is_ok()) {
            let size = element.size();
            let inputs = [1, 2, 3].map(|seed| noise(seed, 1000 * size + 1));
            // One byte in, so that nothing is aligned.
            let inputs = inputs.each_ref().map(|input| &input[1..]);
            let portable = Kernel::portable(element, op);
            let singly: Vec<u8> = (0..1000)
                .flat_map(|i| fold(portable, &inputs.map(|input| &input[i * size..][..size])))
                .collect();
            assert_eq!(fold(portable, &inputs), singly, "portable {element} {op}");
            for native in [Kernel::new(element, op), Kernel::new(element, op).streaming()] {
                assert_eq!(fold(native, &inputs), singly, "native {element} {op}");
            }
        }
    }
}

#[test]
fn a_weight_of_two_counts_a_source_twice_in_a_mean() {
    use ElementType::{Bf16, F8E4M3, F8E5M2, F16, F32, F64};
    for element in [F32, F64, F16, Bf16, F8E4M3, F8E5M2] {
        let bytes = 1001 * element.size();
        let [first, second] = [1, 2].map(|seed| noise(seed, bytes));
        let portable = Kernel::portable(element, ReduceOp::Mean);
        let expected = fold(portable, &[&first, &first, &second]);
        for kernel in [portable, Kernel::new(element, ReduceOp::Mean)] {
            let mut found = vec![0; bytes];
            let (sources, destinations) =
                (&[second.as_ptr(), first.as_ptr()], &[found.as_mut_ptr()]);
            let operands = Operands { sources, destinations, bytes, divisor: 3 };
            // SAFETY: the three buffers have one length, and are apart.
            unsafe { kernel.run_weighted(&operands, &[1, 2]) };
            assert!(found == expected, "{element}");
        }
    }
}

#[test]
fn half_types_round_once_like_the_half_crate() {
    type Conversions = (ElementType, fn(u16) -> f32, fn(f32) -> u16);
    let types: [Conversions; 2] = [
        (ElementType::F16, |bits| f16::from_bits(bits).into(), |sum| f16::from_f32(sum).to_bits()),
        (
            ElementType::Bf16,
            |bits| bf16::from_bits(bits).into(),
            |sum| bf16::from_f32(sum).to_bits(),
        ),
    ];
    for (element, widen, narrow) in types {
        let inputs = [1, 40_503, 259].map(|stride: u16| {
            (0..=u16::MAX).map(|bits| bits.wrapping_mul(stride)).collect::<Vec<_>>()
        });
        let expected = (0..inputs[0].len()).flat_map(|i| {
            let sum = widen(inputs[0][i]) + widen(inputs[1][i]) + widen(inputs[2][i]);
            narrow(if sum.is_nan() { f32::NAN } else { sum }).to_ne_bytes()
        });
        let bytes = inputs.each_ref().map(|input| bytemuck::cast_slice(input));
        assert!(fold(Kernel::portable(element, ReduceOp::Sum), &bytes).into_iter().eq(expected));
    }
}

#[test]
fn a_lone_nan_anywhere_in_a_block_of_bf16_becomes_the_canonical_one() {
    // Its payload and sign differ from the canonical NaN's.
    const NAN: u16 = 0xffff;
    const LEN: usize = 64 + 8 + 1;
    let ones = [bf16::ONE.to_bits(); LEN];
    for op in [ReduceOp::Sum, ReduceOp::Product, ReduceOp::Min, ReduceOp::Max, ReduceOp::Mean] {
        for kernel in [Kernel::portable, Kernel::new].map(|it| it(ElementType::Bf16, op)) {
            let plain = fold(kernel, &[bytemuck::cast_slice(&ones); 2]);
            for index in 0..LEN {
                let (mut input, mut expected) = (ones, plain.clone());
                input[index] = NAN;
                expected[2 * index..][..2].copy_from_slice(&0x7fc0u16.to_ne_bytes());
                let inputs = [&ones, &input].map(|it| bytemuck::cast_slice(it));
                assert_eq!(fold(kernel, &inputs), expected, "{op} at {index}");
            }
        }
    }
}

#[cfg(feature = "float8")]
#[test]
fn eight_bit_floats_round_once_like_the_float8_crate() {
    use float8::{F8E4M3, F8E5M2};

    type Conversions = (ElementType, fn(u8) -> f32, fn(f32) -> u8);
    let types: [Conversions; 2] = [
        (
            ElementType::F8E4M3,
            |it| F8E4M3::from_bits(it).to_f32(),
            |it| F8E4M3::from_f32(it).to_bits(),
        ),
        (
            ElementType::F8E5M2,
            |it| F8E5M2::from_bits(it).to_f32(),
            |it| F8E5M2::from_f32(it).to_bits(),
        ),
    ];
    let pairs = || (0..=u16::MAX).map(u16::to_le_bytes);
    let [left, right] = [0, 1].map(|side| pairs().map(|pair| pair[side]).collect::<Vec<_>>());
    for (element, widen, narrow) in types {
        for op in [ReduceOp::Mean, ReduceOp::Product] {
            let found = fold(Kernel::new(element, op), &[&left, &right]);
            for (pair, found) in pairs().zip(found) {
                let [a, b] = pair.map(widen);
                match if op == ReduceOp::Mean { (a + b) / 2.0 } else { a * b } {
                    exact if exact.is_nan() => assert_eq!(found, narrow(f32::NAN)),
                    // The crate would make this finite, which would hide an overflow.
                    exact if exact.is_infinite() => assert_eq!(widen(found), exact),
                    exact => assert_eq!(found, narrow(exact), "{element} {op} of {a} and {b}"),
                }
            }
        }
    }
}

#[test]
fn long_copies_write_exactly_their_ranges_at_every_alignment() {
    const LEN: usize = 40_000;
    let source = noise(7, LEN);
    let native = Kernel::new(ElementType::U8, ReduceOp::Sum);
    let kernels = [native, native.streaming(), Kernel::portable(ElementType::U8, ReduceOp::Sum)];
    for (start, kernel) in (0..64).flat_map(|start| kernels.map(|kernel| (start, kernel))) {
        let [mut found, mut expected] = [(); 2].map(|()| vec![9; 2 * LEN + 200]);
        let starts = [start, LEN + 100];
        starts.iter().for_each(|&start| expected[start..][..LEN].copy_from_slice(&source));
        let base = found.as_mut_ptr();
        let (sources, destinations) = (&[source.as_ptr()], &starts.map(|it| base.wrapping_add(it)));
        // SAFETY: the three ranges are in bounds, and apart.
        unsafe { kernel.run(&Operands { sources, destinations, bytes: LEN, divisor: 1 }) };
        assert!(found == expected, "{kernel:?} at {start}");
    }
}

#[test]
fn a_scan_gives_each_destination_the_bits_of_its_own_fold() {
    use ElementType::{Complex32, F8E4M3};
    for &element in ElementType::ALL.iter().chain(&[Complex32, F8E4M3]) {
        for &op in ReduceOp::ALL.iter().filter(|op| op.check(element).is_ok()) {
            let (native, bytes) = (Kernel::new(element, op), 2100 / 8 * 8);
            let inputs = [1, 2, 3, 4].map(|seed| noise(seed, bytes));
            let inputs = inputs.each_ref().map(Vec::as_slice);
            let expected = [1, 2, 3, 4].map(|count| fold(native, &inputs[..count]));
            for kernel in [Kernel::portable(element, op), native, native.streaming()] {
                let mut found = inputs.map(<[u8]>::to_vec);
                let destinations = &found.each_mut().map(|it| it.as_mut_ptr());
                let sources = &destinations.map(<*mut u8>::cast_const);
                // SAFETY: the buffers have one length, and each is its own source and destination.
                unsafe { kernel.scan(&Operands { sources, destinations, bytes, divisor: 1 }) };
                assert_eq!(found, expected, "{element} {op}");
            }
        }
    }
}
