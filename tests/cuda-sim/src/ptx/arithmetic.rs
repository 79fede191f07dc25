//! What instructions compute. A register holds its value extended to 64 bits.

use std::cmp::Ordering;

use half::f16;

use super::{Function, Kind, PARAMETER_WINDOW, Type};

impl Type {
    /// Cuts `value` down to this type, and extends it again.
    pub(super) fn extend(self, value: u64) -> u64 {
        let unused = 64 - self.bits;
        match self.kind {
            Kind::Signed => ((value << unused) as i64 >> unused) as u64,
            _ => value << unused >> unused,
        }
    }

    fn integer(self, value: u64) -> i128 {
        let value = self.extend(value);
        if self.kind == Kind::Signed { (value as i64).into() } else { value.into() }
    }

    fn float(self, value: u64) -> f64 {
        match self.bits {
            16 => f16::from_bits(value as u16).to_f64(),
            32 => f32::from_bits(value as u32).into(),
            _ => f64::from_bits(value),
        }
    }

    /// Rounds to nearest even. An `f64` has enough bits that one operation on two `f32`s, rounded
    /// twice, is still right. A GPU's NaN is not the CPU's, so neither is this one.
    fn round(self, value: f64) -> u64 {
        match self.bits {
            _ if value.is_nan() => u64::MAX >> (65 - self.bits),
            16 => f16::from_f32(value as f32).to_bits().into(),
            32 => (value as f32).to_bits().into(),
            _ => value.to_bits(),
        }
    }

    fn compare(self, a: u64, b: u64) -> Option<Ordering> {
        match self.kind {
            Kind::Float => self.float(a).partial_cmp(&self.float(b)),
            _ => Some(self.integer(a).cmp(&self.integer(b))),
        }
    }
}

impl Function {
    /// The result for operands of type `ty`, where `input(0)` is the first.
    #[inline]
    pub(super) fn apply(self, ty: Type, input: impl Fn(usize) -> u64) -> u64 {
        let float = ty.kind == Kind::Float;
        let (a, b) = (input(0), || input(1));
        let shift = || (b() as u32).min(64);
        ty.extend(match self {
            Self::Compare(true_for) => return true_for.contains(&ty.compare(a, b())).into(),
            Self::MultiplyWide => return ty.extend(a).wrapping_mul(ty.extend(b())),
            Self::Convert { to } if float => return to.round(ty.float(a)),
            Self::Convert { to } if to.kind == Kind::Float => {
                return to.round(ty.integer(a) as f64);
            }
            Self::Convert { to } => return to.extend(ty.extend(a)),
            Self::Add if float => ty.round(ty.float(a) + ty.float(b())),
            Self::Multiply if float => ty.round(ty.float(a) * ty.float(b())),
            Self::Divide if float => ty.round(ty.float(a) / ty.float(b())),
            Self::Move => a,
            Self::Pack => Type { bits: ty.bits / 2, ..ty }.extend(a) | b() << (ty.bits / 2),
            Self::Select => input(usize::from(input(2) == 0)),
            Self::ParameterToGeneric => a + PARAMETER_WINDOW,
            Self::Add => a.wrapping_add(b()),
            Self::Subtract => a.wrapping_sub(b()),
            Self::Multiply => a.wrapping_mul(b()),
            Self::Divide => ty.integer(a).checked_div(ty.integer(b())).unwrap_or(-1) as u64,
            Self::Negate => a.wrapping_neg(),
            Self::Min => ty.integer(a).min(ty.integer(b())) as u64,
            Self::Max => ty.integer(a).max(ty.integer(b())) as u64,
            Self::And => a & b(),
            Self::Or => a | b(),
            Self::Xor => a ^ b(),
            Self::ShiftLeft => (u128::from(a) << shift()) as u64,
            Self::ShiftRight => (ty.integer(a) >> shift()) as u64,
            Self::Permute => permute(ty.extend(a) | b() << 32, input(2)),
            Self::InsertBits => {
                let (position, len) = (u32::from(input(2) as u8), u32::from(input(3) as u8));
                let field = (!u64::MAX.unbounded_shl(len)).unbounded_shl(position);
                b() & !field | a.unbounded_shl(position) & field
            }
        })
    }
}

/// Four of the eight `bytes`, chosen by the nibbles of `selector`. A nibble's top bit asks for the
/// byte's sign instead.
fn permute(bytes: u64, selector: u64) -> u64 {
    let chosen = std::array::from_fn(|index| {
        let nibble = selector >> (4 * index);
        let byte = bytes.to_le_bytes()[nibble as usize & 7];
        if nibble & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 }
    });
    u32::from_le_bytes(chosen).into()
}
