//! The kernels give the CPU's bits, NaNs included.

use ruccl_cuda::CudaDevice;
use ruccl_inprocess::{
    CpuDevice, Element, ElementType, InProcessCollective, InProcessDevice, ReduceOp, Result,
    Strategy, bf16, f16,
};

use super::{TestResult, group};

/// Seeded elements: ordinary ones, any bits at all, and each type's extremes.
fn awkward<T: Element>(rank: usize, len: usize) -> Vec<T> {
    let bits = 8 * size_of::<T>();
    let infinity: u64 = match T::TYPE {
        ElementType::F16 => 0x7c00 << 48,
        ElementType::F64 => 0x7ff << 52,
        _ => 0x7f8 << 52,
    };
    let mut state = 0x9e37_79b9_7f4a_7c15_u64.wrapping_mul(rank as u64 + 1);
    let mut random = move || {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        state
    };
    // Each is made in the top of a word. Ranks agree on the family, so that like meets like.
    let element = |index| {
        let (noise, sign, least) = (random() >> 1, random() << 63, 1 << (64 - bits));
        let extremes = [0, least, u64::MAX >> 1, infinity, infinity - least, infinity + least];
        let word = sign
            | match index % 6 {
                0 => 0,
                1 => noise >> 11,
                2 => noise,
                3 => extremes[noise as usize % extremes.len()],
                _ => 0x3f << 56 | noise >> 7,
            };
        let value = if T::TYPE == ElementType::Bool { word >> 63 } else { word >> (64 - bits) };
        bytemuck::checked::pod_read_unaligned(&value.to_le_bytes()[..size_of::<T>()])
    };
    (0..len).map(element).collect()
}

fn all_reduce<T: Element, D: InProcessDevice>(
    group: &InProcessCollective<D>,
    inputs: &[Vec<T>],
    op: ReduceOp,
) -> Result<Vec<Vec<T>>> {
    let mut buffers = group.upload(inputs)?;
    group.all_reduce(&mut buffers, op)?;
    group.download(&buffers)
}

fn compare_type<T: Element>(devices: &[CudaDevice], strategy: Strategy, len: usize) -> Result<()> {
    let ranks = devices.len();
    let cuda = InProcessCollective::new(devices.to_vec())?.with_strategy(strategy);
    let cpu = InProcessCollective::new(vec![CpuDevice::default(); ranks])?.with_strategy(strategy);
    let inputs: Vec<Vec<T>> = (0..ranks).map(|rank| awkward(rank, len)).collect();
    for &op in ReduceOp::ALL.iter().filter(|op| op.check(T::TYPE).is_ok()) {
        let expected = all_reduce(&cpu, &inputs, op)?.concat();
        let found = all_reduce(&cuda, &inputs, op)?.concat();
        assert_eq!(found.len(), expected.len());
        for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
            assert!(
                bytemuck::bytes_of(found) == bytemuck::bytes_of(expected),
                "{op} of {} {:?} is {found:?}, not {expected:?}",
                T::TYPE,
                inputs.iter().map(|input| input[index % len]).collect::<Vec<_>>(),
            );
        }
    }
    Ok(())
}

fn compare(devices: &[CudaDevice], strategy: Strategy, len: usize) -> Result<()> {
    macro_rules! each {
        ($($element:ty),*) => { $(compare_type::<$element>(devices, strategy, len)?;)* };
    }
    each!(f32, f64, f16, bf16, i8, i16, i32, i64, u8, u16, u32, u64, bool);
    Ok(())
}

pub(crate) fn every_type_and_operator_has_the_cpus_bits() -> TestResult {
    for ranks in [1, 2, 3, 6] {
        compare(&CudaDevice::for_ranks(ranks)?, Strategy::Direct, 607)?;
    }
    Ok(())
}

pub(crate) fn eight_ranks_on_one_gpu_have_the_cpus_bits() -> TestResult {
    let devices = (0..8).map(|_| CudaDevice::new(0)).collect::<Result<Vec<_>>>()?;
    for strategy in [Strategy::Auto, Strategy::Ring] {
        compare(&devices, strategy, 307)?;
    }
    Ok(())
}

pub(crate) fn the_partial_sums_of_a_mean_stay_finite() -> TestResult {
    for strategy in [Strategy::Ring, Strategy::Hierarchical] {
        let group = group(6)?.with_ranks_per_node(3).with_strategy(strategy);
        let halves = vec![vec![f16::from_f32(49_152.0); 131]; 6];
        assert_eq!(all_reduce(&group, &halves, ReduceOp::Mean)?, halves);
        let singles = vec![vec![2f32.powi(127); 131]; 6];
        assert_eq!(all_reduce(&group, &singles, ReduceOp::Mean)?, singles);
    }
    Ok(())
}

/// Reduces one value from each rank, at a length that takes both wide and single accesses.
#[track_caller]
fn assert_reduces<T: Element>(values: &[T], op: ReduceOp, expected: T) {
    let inputs: Vec<Vec<T>> = values.iter().map(|&value| vec![value; 131]).collect();
    for found in all_reduce(&group(values.len()).unwrap(), &inputs, op).unwrap().concat() {
        let same = bytemuck::bytes_of(&found) == bytemuck::bytes_of(&expected);
        assert!(same, "{op} of {values:?} is {found:?}, not {expected:?}");
    }
}

pub(crate) fn results_that_other_libraries_get_wrong_are_right() -> TestResult {
    use ReduceOp::{BitAnd, BitOr, Max, Mean, Min, Sum};
    for place in 0..5 {
        let mut values = [bf16::ONE; 5];
        values[place] = bf16::from_f32(256.0);
        assert_reduces(&values, Sum, bf16::from_f32(260.0));
    }
    assert_reduces(&[1e8f32, 1.0, -1e8, 1.0], Sum, 1.0);
    assert_reduces(&[1, 2, 4], Mean, 2);
    assert_reduces(&[-1i64, -2, -4], Mean, -2);
    assert_reduces(&[i32::MAX; 2], Mean, i32::MAX);
    assert_reduces(&[i64::MIN; 3], Mean, i64::MIN);
    assert_reduces(&[u64::MAX; 3], Mean, u64::MAX);
    assert_reduces(&[f16::from_f32(40000.0); 2], Mean, f16::from_f32(40000.0));
    assert_reduces(&[2e38f32; 2], Mean, 2e38);
    assert_reduces(&[f64::MIN; 4], Mean, f64::MIN);
    assert_reduces(&[bf16::MAX; 3], Mean, bf16::MAX);
    for op in [Min, Max] {
        assert_reduces(&[1.0, -f32::NAN, 3.0, 4.0], op, f32::from_bits(0x7fc0_0000));
    }
    for zeros in [[0.0f64, -0.0], [-0.0, 0.0]] {
        assert_reduces(&zeros, Min, -0.0);
        assert_reduces(&zeros, Max, 0.0);
    }
    assert_reduces(&[true; 256], BitOr, true);
    assert_reduces(&[true, false, true], BitAnd, false);
    assert_reduces(&[120i8, 100], Sum, -36);
    Ok(())
}
