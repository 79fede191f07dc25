//! One type of buffer for host and resident memory, so that each call is compiled once.

use ruccl_core::{
    Buffer, BufferMut, DeviceBuffer, Element, ElementType, InProcessDevice, Loan, LoanMut, Plain,
    Result, bf16, f16,
};

/// The suite's own [`Plain`] type, for [`Suite::with_elements`](super::Suite::with_elements).
pub const STRUCT: ElementType = Struct::TYPE;

/// Stands for a program's own struct. Its size is not a power of two.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(transparent)]
pub(super) struct Struct([u8; 6]);

// SAFETY: it is an array of bytes, which has no padding and no invalid value. Deriving this would
// bring in a procedural macro.
unsafe impl bytemuck::Pod for Struct {}
// SAFETY: zeros are a valid array of bytes.
unsafe impl bytemuck::Zeroable for Struct {}
impl Plain for Struct {}

/// An element as the low bits of a `u64`.
pub(super) trait Bits: Element {
    fn decode(bits: u64) -> Self;
    fn encode(self) -> u64;
}

macro_rules! bits {
    ($($type:ty: $word:ty, $decode:expr, $encode:expr;)*) => {$(
        impl Bits for $type {
            fn decode(bits: u64) -> Self {
                let decode: fn($word) -> Self = $decode;
                decode(bits as $word)
            }

            fn encode(self) -> u64 {
                let encode: fn(Self) -> $word = $encode;
                encode(self) as u64
            }
        }
    )*};
}

bits! {
    f32: u32, f32::from_bits, f32::to_bits;
    f64: u64, f64::from_bits, f64::to_bits;
    f16: u16, f16::from_bits, f16::to_bits;
    bf16: u16, bf16::from_bits, bf16::to_bits;
    i8: u8, u8::cast_signed, i8::cast_unsigned;
    i16: u16, u16::cast_signed, i16::cast_unsigned;
    i32: u32, u32::cast_signed, i32::cast_unsigned;
    i64: u64, u64::cast_signed, i64::cast_unsigned;
    u8: u8, u8::from, u8::from;
    u16: u16, u16::from, u16::from;
    u32: u32, u32::from, u32::from;
    u64: u64, u64::from, u64::from;
    bool: u8, |byte| byte != 0, u8::from;
    isize: usize, usize::cast_signed, isize::cast_unsigned;
    usize: usize, usize::from, usize::from;
    Struct: u64, |bits: u64| Struct(std::array::from_fn(|i| bits.to_le_bytes()[i])),
        |it: Struct| it.0.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
}

#[cfg(feature = "float8")]
bits! {
    float8::F8E4M3: u8, Self::from_bits, |it| it.to_bits();
    float8::F8E5M2: u8, Self::from_bits, |it| it.to_bits();
}

#[cfg(feature = "num-complex")]
bits! {
    num_complex::Complex32: u64,
        |bits| Self::new(f32::from_bits(bits as u32), f32::from_bits((bits >> 32) as u32)),
        |it| u64::from(it.re.to_bits()) | u64::from(it.im.to_bits()) << 32;
    num_complex::Complex64: u64,
        |bits| Self::new(f64::from_bits(bits << 32), f64::from_bits(bits >> 32 << 32)),
        |it| super::complex::from_parts(Self::TYPE, [it.re, it.im]);
}

pub(super) enum CaseBuffer<T, D: InProcessDevice> {
    Host(Vec<T>),
    Resident(DeviceBuffer<T, D>),
}

impl<T: Bits, D: InProcessDevice> CaseBuffer<T, D> {
    pub(super) fn new(device: &D, bits: &[u64], resident: bool) -> Result<Self> {
        let values = Vec::from_iter(bits.iter().copied().map(T::decode));
        Ok(if resident {
            Self::Resident(DeviceBuffer::upload(device, &values)?)
        } else {
            Self::Host(values)
        })
    }

    pub(super) fn bits(&self) -> Result<Vec<u64>> {
        let encode = |values: &[T]| values.iter().copied().map(T::encode).collect();
        Ok(match self {
            Self::Host(values) => encode(values),
            Self::Resident(buffer) => encode(&buffer.download()?),
        })
    }
}

impl<T: Element, D: InProcessDevice> Buffer<D> for CaseBuffer<T, D> {
    type Element = T;

    fn lend<'a>(&'a self, device: &'a D) -> Result<Loan<'a, T>> {
        match self {
            Self::Host(values) => values.lend(device),
            Self::Resident(buffer) => buffer.lend(device),
        }
    }
}

impl<T: Element, D: InProcessDevice> BufferMut<D> for CaseBuffer<T, D> {
    fn lend_mut<'a>(&'a mut self, device: &'a D) -> Result<LoanMut<'a, T>> {
        match self {
            Self::Host(values) => values.lend_mut(device),
            Self::Resident(buffer) => buffer.lend_mut(device),
        }
    }
}
