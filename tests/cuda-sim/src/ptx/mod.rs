//! An interpreter for the PTX that ruccl's kernels compile to. It refuses every other form.

mod arithmetic;
mod launch;
mod parse;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

pub(crate) use launch::Grid;
pub(crate) use parse::parse;

pub(crate) type Module = BTreeMap<String, Arc<PtxKernel>>;

#[derive(Default)]
pub(crate) struct PtxKernel {
    /// Where each parameter lies among the parameters' bytes.
    pub(crate) parameters: Vec<Range<usize>>,
    /// A thread's registers as it starts. Constants are registers too, after `SPECIAL_REGISTERS`.
    registers: Vec<u64>,
    code: Vec<Instruction>,
}

const SPECIAL_REGISTERS: [&str; 6] =
    ["%tid.x", "%ctaid.x", "%ctaid.y", "%ntid.x", "%nctaid.x", "%nctaid.y"];

struct Instruction {
    /// The predicate that must be true.
    guard: Option<usize>,
    opcode: Opcode,
    ty: Type,
    /// Registers, in the order written. An address is two: its base and its offset.
    operands: Vec<usize>,
}

#[derive(Clone, Copy)]
enum Opcode {
    Compute(Function),
    /// Splits the last operand between the first two.
    Unpack,
    Load(Space),
    Store,
    Branch,
    Return,
}

#[derive(Clone, Copy)]
enum Space {
    Global,
    Parameter,
    Generic,
}

/// Sets the first operand from the others.
#[derive(Clone, Copy)]
enum Function {
    Move,
    Pack,
    Select,
    Convert {
        to: Type,
    },
    ParameterToGeneric,
    Add,
    Subtract,
    Multiply,
    MultiplyWide,
    Divide,
    Negate,
    Min,
    Max,
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRight,
    Permute,
    InsertBits,
    /// True for these results of comparing two operands, where `None` is unordered.
    Compare(&'static [Option<std::cmp::Ordering>]),
}

#[derive(Clone, Copy, PartialEq)]
struct Type {
    kind: Kind,
    bits: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Unsigned,
    Signed,
    Float,
}

/// Where generic addresses see the parameters.
const PARAMETER_WINDOW: u64 = 0x1000_0000;
