//! Visiting everything that a value's `Serialize` writes, without the losses of a data format.
//!
//! A *leaf* is a number, a string, a unit or an empty container, with the path that leads to it.

use std::fmt::{self, Display};
use std::hash::{DefaultHasher, Hash, Hasher};

use serde::ser::{self, Serialize, Serializer};

/// Why a value that is too deep is refused. The limit is that of ciborium's reader.
pub(super) const TOO_DEEP: &str = "it has more than 256 levels";

/// The longest path, which keeps a walk within the stack. CBOR does not count options and newtypes as
/// levels, so this leaves room for some at each.
const MAX_STEPS: usize = 4 * 256;

/// Calls `visit` with each leaf of `value`.
pub(super) fn walk(
    value: &impl Serialize,
    visit: &mut dyn FnMut(Leaf<'_>),
) -> Result<(), WalkError> {
    value.serialize(&mut Walker { path: Vec::new(), hasher: DefaultHasher::new(), visit })
}

/// One leaf of a value. It prints with its path, as in `Config { limit: Some(None) }`.
pub(super) struct Leaf<'a> {
    /// A hash of the leaf's path, type and bits.
    pub(super) hash: u64,
    path: &'a [Step],
    shown: fmt::Arguments<'a>,
}

impl Display for Leaf<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for step in self.path {
            match *step {
                Step::Position(name, index) => write!(f, "{name}({}", "_, ".repeat(index)),
                Step::Field(name, field) => write!(f, "{name} {{ {field}: "),
                Step::Element => f.write_str("["),
                Step::Key => f.write_str("{"),
                Step::Value => f.write_str("{_: "),
            }?;
        }
        f.write_fmt(self.shown)?;
        self.path.iter().rev().try_for_each(|step| {
            f.write_str(match step {
                Step::Position(..) => ")",
                Step::Field(..) => " }",
                Step::Element => "]",
                Step::Key => ": _}",
                Step::Value => "}",
            })
        })
    }
}

/// One step of a path, from a container to an item in it. Steps into sequences and maps have no
/// index, since those may be unordered.
#[derive(Clone, Copy, Hash)]
enum Step {
    Position(Name, usize),
    Field(Name, &'static str),
    Element,
    Key,
    Value,
}

/// A type's name, and its variant's if it is an enum.
#[derive(Clone, Copy, Hash)]
struct Name(&'static str, Option<&'static str>);

impl Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self(name, Some(variant)) => write!(f, "{name}::{variant}"),
            Self(name, None) => f.write_str(name),
        }
    }
}

/// An error from a value's `Serialize`, or from a value that is too deep.
#[derive(Debug)]
pub(super) struct WalkError(String);

impl Display for WalkError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for WalkError {}

impl ser::Error for WalkError {
    fn custom<T: Display>(message: T) -> Self {
        Self(message.to_string())
    }
}

type Walked<T = ()> = Result<T, WalkError>;

struct Walker<'v> {
    path: Vec<Step>,
    /// A hasher that has been fed the path so far.
    hasher: DefaultHasher,
    visit: &'v mut dyn FnMut(Leaf<'_>),
}

impl<'v> Walker<'v> {
    fn leaf(&mut self, contents: impl Hash, shown: fmt::Arguments<'_>) -> Walked {
        let mut hasher = self.hasher.clone();
        contents.hash(&mut hasher);
        (self.visit)(Leaf { hash: hasher.finish(), path: &self.path, shown });
        Ok(())
    }

    /// Visits a leaf that has a name and no data.
    fn unit(&mut self, name: Name) -> Walked {
        self.leaf(name, format_args!("{name}"))
    }

    fn enter(&mut self, step: Step, value: &(impl Serialize + ?Sized)) -> Walked {
        if self.path.len() == MAX_STEPS {
            return Err(WalkError(TOO_DEEP.into()));
        }
        let outer = self.hasher.clone();
        step.hash(&mut self.hasher);
        self.path.push(step);
        let walked = value.serialize(&mut *self);
        self.path.pop();
        self.hasher = outer;
        walked
    }

    fn open(&mut self, name: Name) -> Walked<Container<'_, 'v>> {
        Ok(Container { walker: self, name, len: 0 })
    }
}

macro_rules! scalars {
    ($($method:ident: $type:ty),*) => {$(
        fn $method(self, value: $type) -> Walked {
            self.leaf((stringify!($type), value), format_args!("{value:?}"))
        }
    )*};
}

macro_rules! integers {
    ($($method:ident: $type:ty),*) => {$(
        fn $method(self, value: $type) -> Walked {
            self.leaf((stringify!($type), value), format_args!("{value}{}", stringify!($type)))
        }
    )*};
}

macro_rules! floats {
    ($($method:ident: $type:ty),*) => {$(
        fn $method(self, value: $type) -> Walked {
            let contents @ (name, bits) = (stringify!($type), value.to_bits());
            match value.is_nan() {
                true => self.leaf(contents, format_args!("{name}::from_bits({bits:#x})")),
                false => self.leaf(contents, format_args!("{value:?}{name}")),
            }
        }
    )*};
}

impl<'w, 'v> Serializer for &'w mut Walker<'v> {
    type Ok = ();
    type Error = WalkError;
    type SerializeSeq = Container<'w, 'v>;
    type SerializeTuple = Container<'w, 'v>;
    type SerializeTupleStruct = Container<'w, 'v>;
    type SerializeTupleVariant = Container<'w, 'v>;
    type SerializeMap = Container<'w, 'v>;
    type SerializeStruct = Container<'w, 'v>;
    type SerializeStructVariant = Container<'w, 'v>;

    scalars!(serialize_bool: bool, serialize_char: char);
    scalars!(serialize_str: &str, serialize_bytes: &[u8]);
    integers!(serialize_i8: i8, serialize_i16: i16, serialize_i32: i32, serialize_i64: i64);
    integers!(serialize_u8: u8, serialize_u16: u16, serialize_u32: u32, serialize_u64: u64);
    integers!(serialize_i128: i128, serialize_u128: u128);
    floats!(serialize_f32: f32, serialize_f64: f64);

    fn serialize_none(self) -> Walked {
        self.unit(Name("None", None))
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Walked {
        self.serialize_newtype_struct("Some", value)
    }

    fn serialize_unit(self) -> Walked {
        self.unit(Name("()", None))
    }

    fn serialize_unit_struct(self, name: &'static str) -> Walked {
        self.unit(Name(name, None))
    }

    fn serialize_unit_variant(self, name: &'static str, _: u32, variant: &'static str) -> Walked {
        self.unit(Name(name, Some(variant)))
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        value: &T,
    ) -> Walked {
        self.enter(Step::Position(Name(name, None), 0), value)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        _: u32,
        variant: &'static str,
        value: &T,
    ) -> Walked {
        self.enter(Step::Position(Name(name, Some(variant)), 0), value)
    }

    fn serialize_seq(self, _: Option<usize>) -> Walked<Container<'w, 'v>> {
        self.open(Name("[]", None))
    }

    fn serialize_tuple(self, _: usize) -> Walked<Container<'w, 'v>> {
        self.open(Name("", None))
    }

    fn serialize_tuple_struct(self, name: &'static str, _: usize) -> Walked<Container<'w, 'v>> {
        self.open(Name(name, None))
    }

    fn serialize_tuple_variant(
        self,
        name: &'static str,
        _: u32,
        variant: &'static str,
        _: usize,
    ) -> Walked<Container<'w, 'v>> {
        self.open(Name(name, Some(variant)))
    }

    fn serialize_map(self, _: Option<usize>) -> Walked<Container<'w, 'v>> {
        self.open(Name("{}", None))
    }

    fn serialize_struct(self, name: &'static str, _: usize) -> Walked<Container<'w, 'v>> {
        self.open(Name(name, None))
    }

    fn serialize_struct_variant(
        self,
        name: &'static str,
        _: u32,
        variant: &'static str,
        _: usize,
    ) -> Walked<Container<'w, 'v>> {
        self.open(Name(name, Some(variant)))
    }

    /// Answers as ciborium does, so that a type serializes in the same way for both.
    fn is_human_readable(&self) -> bool {
        false
    }
}

/// A sequence, tuple, map or struct that is being walked.
struct Container<'w, 'v> {
    walker: &'w mut Walker<'v>,
    /// The container's name, which is printed as a leaf if the container is empty.
    name: Name,
    len: usize,
}

impl Container<'_, '_> {
    fn push(&mut self, step: Step, value: &(impl Serialize + ?Sized)) -> Walked {
        self.len += 1;
        self.walker.enter(step, value)
    }
}

macro_rules! containers {
    ($($trait:ident { $($method:ident($this:ident $(, $field:ident)?) => $step:expr),+ })*) => {$(
        impl ser::$trait for Container<'_, '_> {
            type Ok = ();
            type Error = WalkError;

            $(fn $method<T>(&mut $this, $($field: &'static str,)? value: &T) -> Walked
            where
                T: Serialize + ?Sized,
            {
                $this.push($step, value)
            })+

            fn end(self) -> Walked {
                if self.len == 0 { self.walker.unit(self.name) } else { Ok(()) }
            }
        }
    )*};
}

containers! {
    SerializeSeq { serialize_element(self) => Step::Element }
    SerializeTuple { serialize_element(self) => Step::Position(self.name, self.len) }
    SerializeTupleStruct { serialize_field(self) => Step::Position(self.name, self.len) }
    SerializeTupleVariant { serialize_field(self) => Step::Position(self.name, self.len) }
    SerializeMap { serialize_key(self) => Step::Key, serialize_value(self) => Step::Value }
    SerializeStruct { serialize_field(self, field) => Step::Field(self.name, field) }
    SerializeStructVariant { serialize_field(self, field) => Step::Field(self.name, field) }
}
