//! Where in the program a call was made.

use std::panic::Location;

use super::{Mistake, Names, Original};
use crate::{Error, ErrorKind};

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

    /// A number that identifies the call's place in the program.
    #[inline]
    pub fn place(self) -> usize {
        match self {
            Self::Site(site) => std::ptr::from_ref(site).addr(),
            Self::Original(original) => original.place(),
        }
    }
}

impl PartialEq for Line<'_> {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.place() == other.place()
            || match (self, other) {
                (Self::Site(a), Self::Site(b)) => (a.file(), a.line()) == (b.file(), b.line()),
                (Self::Original(a), Self::Original(b)) => a.lines() == b.lines(),
                _ => false,
            }
    }
}

/// Returns the error for calls that agree, but come from different `lines`, each given with its
/// rank. `occasion` says where the calls met, and lists them. `names` are those of one of the
/// calls.
#[doc(hidden)]
#[cold]
pub fn different_lines<L: PartialEq>(lines: &[(usize, L)], occasion: &str, names: &Names) -> Error {
    let support = |line: &&L| lines.iter().filter(|other| other.1 == **line).count();
    let usual = lines.iter().rev().map(|it| &it.1).max_by_key(support);
    let odd = lines.iter().filter(|it| Some(&it.1) != usual).map(|it| it.0);
    let own = "if these are meant to meet, give them one label with `with_label`, or make the world `with_relaxed_checks`";
    let hint = names.advice(Mistake::DifferentLines, own).map(|hint| format!("\n  hint: {hint}"));
    let report =
        format!("ranks come from different lines in {occasion}{}", hint.unwrap_or_default());
    Error::new(ErrorKind::Mismatch, report).with_ranks(odd)
}
