//! Operators: which types have them, and folding packed operands with them.

use std::cmp::Ordering;
use std::ffi::c_int;
use std::fmt;
use std::sync::Mutex;

use crate::argument::Arg;
use crate::datatype::{Basic, Class, Items};
use crate::handles::{Handle, Table, lock};
use crate::sys::{MPI_Datatype, MPI_ERR_OP, MPI_Op, MPI_User_function};
use crate::wire::{Arithmetic, Bytes, Request};
use crate::{Error, Result, invalid, link, mistake};

/// The first three have ruccl's name for the operator.
#[derive(Clone, Copy)]
enum Kind {
    Arithmetic(&'static str),
    Extreme(&'static str),
    Bitwise(&'static str),
    Logical(fn(bool, bool) -> bool),
    /// The pair whose value compares like this with the other's.
    Location(Ordering),
    OneSided,
}

/// The predefined operators, with their handles in the standard ABI.
const PREDEFINED: [(usize, &str, Kind); 14] = [
    (0x21, "MPI_SUM", Kind::Arithmetic("sum")),
    (0x22, "MPI_MIN", Kind::Extreme("min")),
    (0x23, "MPI_MAX", Kind::Extreme("max")),
    (0x24, "MPI_PROD", Kind::Arithmetic("product")),
    (0x28, "MPI_BAND", Kind::Bitwise("bit-and")),
    (0x29, "MPI_BOR", Kind::Bitwise("bit-or")),
    (0x2a, "MPI_BXOR", Kind::Bitwise("bit-xor")),
    (0x30, "MPI_LAND", Kind::Logical(|a, b| a && b)),
    (0x31, "MPI_LOR", Kind::Logical(|a, b| a || b)),
    (0x32, "MPI_LXOR", Kind::Logical(|a, b| a != b)),
    (0x38, "MPI_MINLOC", Kind::Location(Ordering::Less)),
    (0x39, "MPI_MAXLOC", Kind::Location(Ordering::Greater)),
    (0x3c, "MPI_REPLACE", Kind::OneSided),
    (0x3d, "MPI_NO_OP", Kind::OneSided),
];

#[derive(Clone, Copy)]
struct UserOperator {
    function: <MPI_User_function as IntoIterator>::Item,
    is_commutative: bool,
}

static USER_OPERATORS: Mutex<Table<UserOperator>> = Mutex::new(Table::new());

/// An operator, for operands of certain items.
pub(crate) struct Operator {
    name: &'static str,
    items: Items,
    method: Method,
}

enum Method {
    /// The checker folds, with the element type and the operator of these names.
    Checker(&'static str, &'static str),
    /// On elements of this size.
    Logical(fn(bool, bool) -> bool, usize),
    Location(Ordering, &'static Basic),
    /// With the handle that the program gave for the datatype.
    User(UserOperator, MPI_Datatype),
}

impl Operator {
    pub(crate) fn new(op: Arg<MPI_Op>, datatype: MPI_Datatype, items: Items) -> Result<Self> {
        let Some((_, name, kind)) = predefined(op.value()) else {
            let user = *lock(&USER_OPERATORS).get(op)?;
            let name =
                if user.is_commutative { "a commutative user operator" } else { "a user operator" };
            return Ok(Self { name, items, method: Method::User(user, datatype) });
        };
        let refuse = |problem: String| Error::of_class(MPI_ERR_OP, problem);
        let undefined = || format!("{name} is not defined for {}", items.datatype());
        let derived =
            || refuse(format!("{}; a derived datatype needs a user operator", undefined()));
        let (basic, is_pair) = items.datatype().predefined().ok_or_else(derived)?;
        let method = match (kind, basic.class) {
            (Kind::OneSided, _) => {
                return Err(refuse(format!("{name} is only for one-sided calls")));
            }
            (_, Class::Extended) => return Err(mistake("ruccl has no arithmetic on long double")),
            (Kind::Location(wanted), _) if is_pair => Method::Location(wanted, basic),
            _ if is_pair => return Err(refuse(undefined())),
            (Kind::Arithmetic(op), Class::Integer(it) | Class::Float(it) | Class::Complex(it))
            | (Kind::Extreme(op), Class::Integer(it) | Class::Float(it))
            | (Kind::Bitwise(op), Class::Integer(it)) => Method::Checker(it, op),
            (Kind::Bitwise(op), Class::Byte) => Method::Checker("u8", op),
            (Kind::Logical(fold), Class::Integer(_) | Class::Logical) => {
                Method::Logical(fold, basic.size)
            }
            _ => return Err(refuse(undefined())),
        };
        Ok(Self { name, items, method })
    }

    pub(crate) fn items(&self) -> &Items {
        &self.items
    }

    /// The same in ruccl's terms, if it has any.
    pub(crate) fn arithmetic(&self) -> Option<Arithmetic> {
        let Method::Checker(element, op) = self.method else { return None };
        Some(Arithmetic { element: element.to_owned(), op: op.to_owned() })
    }

    /// The reduction of `operands`, which are packed end to end, in that order.
    pub(crate) fn reduce(&self, mut operands: Bytes) -> Result<Bytes> {
        let len = self.items.bytes();
        if operands.len() > len {
            if let Some(arithmetic) = self.arithmetic() {
                return link::ask(Request::Fold { arithmetic, operands, len });
            }
            let (first, rest) = operands.split_at_mut(len);
            rest.chunks(len).try_for_each(|operand| self.fold(first, operand))?;
            operands.truncate(len);
        }
        Ok(operands)
    }

    /// Makes `left` the result for `left` and `right`, in that order.
    fn fold(&self, left: &mut [u8], right: &[u8]) -> Result<()> {
        match self.method {
            Method::Checker(..) => unreachable!("the checker folds it"),
            Method::Logical(fold, size) => {
                let is_true = |element: &[u8]| element.iter().any(|&byte| byte != 0);
                for (left, right) in left.chunks_mut(size).zip(right.chunks(size)) {
                    let result = fold(is_true(left), is_true(right));
                    left.fill(0);
                    left[if cfg!(target_endian = "little") { 0 } else { size - 1 }] = result.into();
                }
            }
            Method::Location(wanted, basic) => {
                let size = self.items.datatype().size;
                let index = |pair: &[u8]| c_int::from_ne_bytes(start_of(&pair[basic.size..]));
                for (left, right) in left.chunks_mut(size).zip(right.chunks(size)) {
                    let order = compare(basic, right, left);
                    if order == Some(wanted)
                        || order == Some(Ordering::Equal) && index(right) < index(left)
                    {
                        left.copy_from_slice(right);
                    }
                }
            }
            Method::User(user, datatype) => self.call(user, datatype, left, right)?,
        }
        Ok(())
    }

    /// A user's function sees its operands laid out as the datatype says, and overwrites the second.
    fn call(
        &self,
        user: UserOperator,
        mut datatype: MPI_Datatype,
        left: &mut [u8],
        right: &[u8],
    ) -> Result<()> {
        let (layout, count) = (self.items.datatype(), self.items.count());
        let mut len =
            c_int::try_from(count).map_err(|_| invalid(format!("{count} items are no int")))?;
        let reach = layout.true_reach(0, count)?;
        // The function may touch the padding at either end, and its pointers must be aligned.
        let margin = layout.extent.unsigned_abs().min(reach.len());
        let origin = reach.start.saturating_sub_unsigned(margin) & -(align_of::<u128>() as isize);
        let blocks =
            || layout.blocks(count).map(|it| it.start.abs_diff(origin)..it.end.abs_diff(origin));
        let spread = |mut packed: &[u8]| {
            let mut bytes = Bytes::zeroed(reach.end.abs_diff(origin).saturating_add(margin));
            for block in blocks() {
                let part = packed.split_off(..block.len()).expect("the blocks add up to the items");
                bytes[block].copy_from_slice(part);
            }
            bytes
        };
        let (mut first, mut second) = (spread(left), spread(right));
        let base =
            |bytes: &mut Bytes| bytes.as_mut_ptr().wrapping_offset(origin.wrapping_neg()).cast();
        // SAFETY: the program made this an operator for this datatype, and each operand has `len` items.
        unsafe { (user.function)(base(&mut first), base(&mut second), &mut len, &mut datatype) };
        left.iter_mut()
            .zip(blocks().flat_map(|block| &second[block]))
            .for_each(|(to, from)| *to = *from);
        Ok(())
    }
}

fn predefined(op: MPI_Op) -> Option<(usize, &'static str, Kind)> {
    PREDEFINED.into_iter().find(|&(number, ..)| number == op.number())
}

fn start_of<const N: usize>(bytes: &[u8]) -> [u8; N] {
    *bytes.first_chunk().expect("a pair holds its value and its index")
}

/// The order of the values that begin two pairs.
fn compare(basic: &Basic, a: &[u8], b: &[u8]) -> Option<Ordering> {
    fn by<const N: usize, T: PartialOrd>(
        read: fn([u8; N]) -> T,
        a: &[u8],
        b: &[u8],
    ) -> Option<Ordering> {
        read(start_of(a)).partial_cmp(&read(start_of(b)))
    }
    match (basic.class, basic.size) {
        (Class::Float(_), 4) => by(f32::from_ne_bytes, a, b),
        (Class::Float(_), _) => by(f64::from_ne_bytes, a, b),
        (_, 2) => by(i16::from_ne_bytes, a, b),
        (_, 4) => by(i32::from_ne_bytes, a, b),
        _ => by(i64::from_ne_bytes, a, b),
    }
}

pub(crate) fn create(function: Arg<MPI_User_function>, is_commutative: bool) -> Result<MPI_Op> {
    let function =
        function.value().ok_or_else(|| invalid(format!("{} is null", function.name())))?;
    Ok(lock(&USER_OPERATORS).add(UserOperator { function, is_commutative }))
}

pub(crate) fn free(op: Arg<*mut MPI_Op>) -> Result<()> {
    lock(&USER_OPERATORS).free(op).map(drop)
}

pub(crate) fn is_commutative(op: Arg<MPI_Op>) -> Result<bool> {
    Ok(predefined(op.value()).is_some() || lock(&USER_OPERATORS).get(op)?.is_commutative)
}

impl fmt::Display for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
