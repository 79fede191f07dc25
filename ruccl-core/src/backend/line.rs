//! Where in the program a call was made.

use std::panic::Location;

use super::{Names, Original};

/// The `file:line` of a call in the user's program.
pub type Site = &'static Location<'static>;

/// Where a call was made. Two are equal if they are on one line.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub enum Line<'a> {
    Site(Site),
    Original(&'a dyn Original),
}

impl<'a> Line<'a> {
    /// The line of a call that reached ruccl from `site`.
    #[inline]
    pub fn of(site: Site, names: &'a Names) -> Self {
        names.original().map_or(Self::Site(site), Self::Original)
    }

    /// A number that only calls from one place in the program share.
    #[inline]
    pub fn place(self) -> usize {
        match self {
            Self::Site(site) => std::ptr::from_ref(site).addr(),
            Self::Original(original) => original.place(),
        }
    }

    fn find(self) -> Option<(&'a str, u32)> {
        match self {
            Self::Site(site) => Some((site.file(), site.line())),
            Self::Original(original) => original.line(),
        }
    }
}

impl PartialEq for Line<'_> {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.place() == other.place() || self.find() == other.find()
    }
}
