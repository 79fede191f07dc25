//! Element types beyond the basic ones, which a back end is given as runs of a basic type.

use std::any::{TypeId, type_name};
use std::fmt;
use std::hash::{Hash, Hasher};

use crate::{Element, ElementType};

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

    /// Its name and size, which stand for it in another process.
    pub(super) fn describe(self) -> String {
        format!("{self} of {} bytes", self.0.size)
    }
}

impl PartialEq for DeclaredType {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0) || (self.0.id)() == (other.0.id)()
    }
}

impl Eq for DeclaredType {}

/// A `TypeId` could differ between the builds of two processes.
impl Hash for DeclaredType {
    fn hash<H: Hasher>(&self, state: &mut H) {
        ((self.0.name)(), self.0.size).hash(state);
    }
}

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
