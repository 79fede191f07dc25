//! Element types beyond the basic ones, which a back end is given as runs of a basic type.

use std::any::{TypeId, type_name};
use std::fmt;

use crate::{Element, ElementType, Error, ErrorKind};

/// The type of the program's own elements, which ranks compare and reports name.
///
/// A call on three structs of eight bytes reaches a back end as one on 24 `u8`, with this beside it.
#[derive(Clone, Copy)]
pub struct DeclaredType(&'static Facts);

struct Facts {
    element: ElementType,
    size: usize,
    name: fn() -> &'static str,
    id: fn() -> TypeId,
}

impl DeclaredType {
    #[inline]
    pub(crate) fn of<T: Element>() -> Self {
        Self(
            const {
                &Facts {
                    element: T::TYPE,
                    size: size_of::<T>(),
                    name: type_name::<T>,
                    id: TypeId::of::<T>,
                }
            },
        )
    }

    #[inline]
    pub(super) fn unless_basic<T: Element>() -> Option<Self> {
        (!T::TYPE.is_basic()).then(Self::of::<T>)
    }

    /// The type as a value, which is the same for all [`Plain`](crate::Plain) types.
    #[inline]
    pub fn element(self) -> ElementType {
        self.0.element
    }

    /// How many elements of `given` make up one of `declared`.
    #[inline]
    pub(super) fn width(declared: Option<Self>, given: ElementType) -> usize {
        declared.map_or(1, |it| it.0.size / given.size())
    }

    /// Equality, in one comparison where the two are absent or come from the same code.
    #[inline(always)]
    pub(super) fn are_same(a: Option<Self>, b: Option<Self>) -> bool {
        let address = |it: Option<Self>| it.map_or(std::ptr::null(), |it| std::ptr::from_ref(it.0));
        address(a) == address(b) || a == b
    }

    /// What ranks in different processes compare.
    pub(super) fn summary(self) -> String {
        format!("{self} of {} bytes", self.0.size)
    }

    /// The error for two types that differ though their summaries do not.
    pub(super) fn namesakes(self, table: String) -> Error {
        Error::new(ErrorKind::Mismatch, format!("ranks gave different types called {self}{table}"))
    }
}

impl PartialEq for DeclaredType {
    #[cold]
    fn eq(&self, other: &Self) -> bool {
        (self.0.id)() == (other.0.id)()
    }
}

impl Eq for DeclaredType {}

impl fmt::Display for DeclaredType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.element {
            ElementType::Plain => f.pad((self.0.name)()),
            element => fmt::Display::fmt(&element, f),
        }
    }
}

impl fmt::Debug for DeclaredType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
