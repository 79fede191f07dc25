//! One type of buffer for host and resident memory, so that each call is compiled once.

use ruccl_core::{
    Buffer, BufferMut, DeviceBuffer, Element, InProcessDevice, Loan, LoanMut, Result, bf16, f16,
};

/// An element as the low bits of a `u64`.
pub(super) trait Bits: Element {
    fn decode(bits: &[u64]) -> Vec<Self>;
    fn encode(values: &[Self]) -> Vec<u64>;
}

macro_rules! bits {
    ($($type:ty: $word:ty, $decode:expr, $encode:expr;)*) => {$(
        impl Bits for $type {
            fn decode(bits: &[u64]) -> Vec<Self> {
                bits.iter().map(|&bits| bits as $word).map($decode).collect()
            }

            fn encode(values: &[Self]) -> Vec<u64> {
                values.iter().copied().map($encode).map(u64::from).collect()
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
}

pub(super) enum CaseBuffer<T, D: InProcessDevice> {
    Host(Vec<T>),
    Resident(DeviceBuffer<T, D>),
}

impl<T: Bits, D: InProcessDevice> CaseBuffer<T, D> {
    pub(super) fn new(device: &D, bits: &[u64], resident: bool) -> Result<Self> {
        let values = T::decode(bits);
        Ok(if resident {
            Self::Resident(DeviceBuffer::upload(device, &values)?)
        } else {
            Self::Host(values)
        })
    }

    pub(super) fn bits(&self) -> Result<Vec<u64>> {
        Ok(match self {
            Self::Host(values) => T::encode(values),
            Self::Resident(buffer) => T::encode(&buffer.download()?),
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
