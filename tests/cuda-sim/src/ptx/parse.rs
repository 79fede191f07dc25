//! Reading PTX that has one statement on each line.

use std::cmp::Ordering::{Equal, Greater, Less};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use super::{
    Function, Instruction, Kind, Module, Opcode, PtxKernel, SPECIAL_REGISTERS, Space, Type,
};

/// Parses a module, or returns the line that it does not know.
pub(crate) fn parse(text: &str) -> Result<Arc<Module>, String> {
    static PARSED: Mutex<Vec<(String, Arc<Module>)>> = Mutex::new(Vec::new());
    let mut parsed = PARSED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, module)) = parsed.iter().find(|(known, _)| known == text) {
        return Ok(module.clone());
    }
    let mut entries = text.split(".visible .entry ");
    let preamble = ["//", ".version 7.", ".target sm_70", ".address_size 64"];
    let is_known = |line: &str| preamble.iter().any(|start| line.starts_with(start));
    if let Some(line) = lines(entries.next().unwrap_or("")).find(|line| !is_known(line)) {
        return Err(line.into());
    }
    let module = Arc::new(entries.map(parse_kernel).collect::<Result<Module, _>>()?);
    parsed.push((text.into(), module.clone()));
    Ok(module)
}

fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.lines().map(|line| line.trim().trim_end_matches([',', ';'])).filter(|it| !it.is_empty())
}

fn parse_kernel(text: &str) -> Result<(String, Arc<PtxKernel>), String> {
    let (name, body) = text.split_once('(').ok_or(text)?;
    let mut parser = Parser::default();
    SPECIAL_REGISTERS.iter().for_each(|name| _ = parser.register(name));
    for line in lines(body) {
        parser.statement(line).ok_or(line)?;
    }
    Ok((name.into(), Arc::new(parser.kernel)))
}

#[derive(Default)]
struct Parser<'a> {
    kernel: PtxKernel,
    registers: HashMap<&'a str, usize>,
}

impl<'a> Parser<'a> {
    fn statement(&mut self, line: &'a str) -> Option<()> {
        match line.split(' ').collect::<Vec<_>>()[..] {
            [")" | "{" | "}"] | [".reg", _, _] | [".pragma", _] => {}
            [".param", ".align", "8", ".b8", array] => {
                let (name, len) = array.strip_suffix(']')?.split_once('[')?;
                self.parameter(name, len.parse().ok()?, 8);
            }
            [".param", ty, name] => {
                let size = parse_type(ty.strip_prefix('.')?)?.bits as usize / 8;
                self.parameter(name, size, size);
            }
            [label] if label.ends_with(':') => {
                self.define(&label[..label.len() - 1], self.kernel.code.len() as u64);
            }
            _ => {
                let instruction = self.instruction(line)?;
                self.kernel.code.push(instruction);
            }
        }
        Some(())
    }

    fn parameter(&mut self, name: &'a str, size: usize, alignment: usize) {
        let end = self.kernel.parameters.last().map_or(0, |last| last.end);
        let start = end.next_multiple_of(alignment);
        self.kernel.parameters.push(start..start + size);
        self.define(name, start as u64);
    }

    fn instruction(&mut self, line: &'a str) -> Option<Instruction> {
        let (guard, line) = match line.strip_prefix('@') {
            Some(rest) => rest.split_once(' ').map(|(guard, rest)| (Some(guard), rest))?,
            None => (None, line),
        };
        let guard = guard.map_or(Some(None), |name| self.operand(name).map(Some))?;
        let (name, rest) = line.split_once(' ').unwrap_or((line, ""));
        let mut operands = Vec::new();
        for word in rest.split([' ', ',', '{', '}']).filter(|word| !word.is_empty()) {
            if let Some(address) = word.strip_prefix('[') {
                let address = address.strip_suffix(']')?;
                let (base, offset) = address.split_once('+').unwrap_or((address, "0"));
                operands.extend([self.operand(base)?, self.operand(offset)?]);
            } else {
                operands.push(self.operand(word)?);
            }
        }
        let (opcode, ty) = parse_opcode(name, rest)?;
        Some(Instruction { guard, opcode, ty, operands })
    }

    fn operand(&mut self, word: &'a str) -> Option<usize> {
        let is_plain_register =
            word.starts_with('%') && word.ends_with(|c: char| c.is_ascii_digit());
        if self.registers.contains_key(word) || is_plain_register || word.starts_with('$') {
            return Some(self.register(word));
        }
        let value = match word.split_at_checked(2) {
            Some(("0f" | "0d", float_bits)) => u64::from_str_radix(float_bits, 16).ok()?,
            _ => word.parse::<i64>().ok()? as u64,
        };
        Some(self.define(word, value))
    }

    fn register(&mut self, name: &'a str) -> usize {
        *self.registers.entry(name).or_insert_with(|| {
            self.kernel.registers.push(u64::MAX);
            self.kernel.registers.len() - 1
        })
    }

    fn define(&mut self, name: &'a str, value: u64) -> usize {
        let register = self.register(name);
        self.kernel.registers[register] = value;
        register
    }
}

fn parse_type(name: &str) -> Option<Type> {
    let kind = match name.split_at_checked(1)? {
        ("p", "red") => return Some(Type { kind: Kind::Unsigned, bits: 1 }),
        ("b" | "u", _) => Kind::Unsigned,
        ("s", _) => Kind::Signed,
        ("f", _) => Kind::Float,
        _ => return None,
    };
    Some(Type { kind, bits: name[1..].parse().ok().filter(|bits| [8, 16, 32, 64].contains(bits))? })
}

fn parse_opcode(name: &str, operands: &str) -> Option<(Opcode, Type)> {
    let untyped = parse_type("pred")?;
    let (ty, parts) = match &name.split('.').collect::<Vec<_>>()[..] {
        ["ret"] => return Some((Opcode::Return, untyped)),
        ["bra"] | ["bra", "uni"] => return Some((Opcode::Branch, untyped)),
        [parts @ .., ty] => (parse_type(ty)?, parts.to_vec()),
        [] => return None,
    };
    let opcode = match parts[..] {
        ["ld"] | ["ld", "v2"] => Opcode::Load(Space::Generic),
        ["ld", "param"] => Opcode::Load(Space::Parameter),
        ["ld", "global"] | ["ld", "global", "v2" | "v4"] => Opcode::Load(Space::Global),
        ["st", "global"] | ["st", "global", "v2" | "v4"] => Opcode::Store,
        ["mov"] if operands.contains('{') && operands.split(',').count() != 3 => return None,
        ["mov"] if operands.starts_with('{') => Opcode::Unpack,
        ["mov"] if operands.contains('{') => Opcode::Compute(Function::Pack),
        _ => Opcode::Compute(parse_function(&parts, ty)?),
    };
    Some((opcode, ty))
}

fn parse_function(parts: &[&str], ty: Type) -> Option<Function> {
    use Function::*;
    let float = ty.kind == Kind::Float;
    let convert = |to: &str| parse_type(to).map(|to| Convert { to });
    Some(match (parts, float, ty.bits) {
        (["cvt", "f32"], true, 16) => convert("f32")?,
        (["cvt", "rn", "f16"], true, 32) => convert("f16")?,
        (_, true, 8 | 16) => return None,
        (["cvt", "rn", to @ ("f32" | "f64")], false, _) => convert(to)?,
        (["cvt", to], false, _) if !to.starts_with('f') => convert(to)?,
        (["cvta", "param"], false, 64) => ParameterToGeneric,
        (["mov"], ..) => Move,
        (["selp"], ..) => Select,
        (["add"], false, _) | (["add", "rn"], true, _) => Add,
        (["mul", "lo"], false, _) | (["mul", "rn"], true, _) => Multiply,
        (["div"], false, _) | (["div", "rn"], true, _) => Divide,
        (["mul", "wide"], false, 32) => MultiplyWide,
        (["sub"], false, _) => Subtract,
        (["neg"], false, _) => Negate,
        (["min"], false, _) => Min,
        (["max"], false, _) => Max,
        (["and"], false, _) => And,
        (["or"], false, _) => Or,
        (["xor"], false, _) => Xor,
        (["shl"], false, _) => ShiftLeft,
        (["shr"], false, _) => ShiftRight,
        (["prmt"], false, 32) => Permute,
        (["bfi"], false, _) => InsertBits,
        (["setp", "eq"], ..) => Compare(&[Some(Equal)]),
        (["setp", "ne"], ..) => Compare(&[Some(Less), Some(Greater)]),
        (["setp", "lt"], ..) => Compare(&[Some(Less)]),
        (["setp", "gt"], ..) => Compare(&[Some(Greater)]),
        (["setp", "ge"], ..) => Compare(&[Some(Greater), Some(Equal)]),
        (["setp", "neu"], true, _) => Compare(&[Some(Less), Some(Greater), None]),
        (["setp", "nan"], true, _) => Compare(&[None]),
        _ => return None,
    })
}
