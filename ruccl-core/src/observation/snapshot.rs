//! Copying a rank's elements for a comparison.

use crate::backend::download;
use crate::kernel::Fp8;
use crate::{Buffer, Element, ElementType, Error, ErrorKind, InProcessDevice, Result, bf16, f16};

/// A copy of a rank's elements, with each number widened to 64 bits.
#[derive(Clone, Debug, PartialEq)]
pub struct Snapshot {
    /// The type of the original elements.
    pub element: ElementType,
    /// The dimensions. Complex numbers and structs add a last dimension, for their two parts or
    /// their bytes.
    pub shape: Vec<usize>,
    /// The numbers in row-major order: the bits of an `f64` for each float, and of an `i64` or a
    /// `u64` for each integer.
    pub words: Vec<u64>,
}

impl Snapshot {
    /// Copies `buffer`, which may be resident on `device`.
    pub fn of_buffer<D: InProcessDevice, B: Buffer<D> + ?Sized>(
        device: &D,
        buffer: &B,
    ) -> Result<Self> {
        download(device, buffer, |shape, bytes| Self::of_bytes(B::Element::TYPE, shape, bytes))?
    }

    /// Copies elements that are in row-major order. If `shape` is empty, they form one dimension.
    pub fn of_bytes(element: ElementType, shape: &[usize], bytes: &[u8]) -> Result<Self> {
        use ElementType::*;
        fn each<T: bytemuck::Pod>(bytes: &[u8], widen: impl Fn(T) -> u64) -> Vec<u64> {
            bytes
                .chunks_exact(size_of::<T>())
                .map(bytemuck::pod_read_unaligned)
                .map(widen)
                .collect()
        }
        let len = bytes.len() / element.size();
        let mut shape = if shape.is_empty() { vec![len] } else { shape.to_vec() };
        if shape.iter().try_fold(element.size(), |size, &it| size.checked_mul(it))
            != Some(bytes.len())
        {
            let problem = format!("{} bytes are not {shape:?} x {element}", bytes.len());
            return Err(Error::new(ErrorKind::InvalidLength, problem));
        }
        let float = |value: f32| f64::from(value).to_bits();
        let words = match element {
            F32 | Complex32 => each(bytes, float),
            F64 | Complex64 | I64 | U64 => each(bytes, |bits: u64| bits),
            F16 => each(bytes, |bits| float(f16::from_bits(bits).to_f32())),
            Bf16 => each(bytes, |bits| float(bf16::from_bits(bits).to_f32())),
            F8E4M3 => each(bytes, |bits| float(Fp8::<3>::to_f32(bits))),
            F8E5M2 => each(bytes, |bits| float(Fp8::<2>::to_f32(bits))),
            I8 => each(bytes, |it: i8| it as u64),
            I16 => each(bytes, |it: i16| it as u64),
            I32 => each(bytes, |it: i32| it as u64),
            Isize => each(bytes, |it: isize| it as u64),
            U16 => each::<u16>(bytes, u64::from),
            U32 => each::<u32>(bytes, u64::from),
            Usize => each(bytes, |it: usize| it as u64),
            U8 | Bool | Plain(_) => each::<u8>(bytes, u64::from),
        };
        match element {
            Complex32 | Complex64 => shape.push(2),
            Plain(_) => shape.push(element.size()),
            _ => {}
        }
        Ok(Self { element, shape, words })
    }
}
