//! Calls of another interface, such as MPI's, that a layer above ruccl translates into its own.
//!
//! The translation may be only bytes. Ranks then compare the original, and reports print it.

use std::any::Any;
use std::fmt::{Debug, Display};
use std::panic::RefUnwindSafe;

use super::agreement::{dissent, table};
use super::{Call, Names, Site};
use crate::{Error, ErrorKind, Result};

/// A call as the program made it. It prints with its arguments and its line.
#[doc(hidden)]
pub trait Original: Any + Debug + Display + Send + Sync + RefUnwindSafe {
    /// The name of the function.
    fn method(&self) -> &'static str;

    /// A number that only calls from one place in the program share.
    fn place(&self) -> usize;

    /// Its file and line, if they can be found, which may be slow.
    fn line(&self) -> Option<(&str, u32)>;

    /// Whether it has a part of its own to play, as a root has, and so may come from any line.
    fn is_root(&self) -> bool;

    /// Whether it is a later call of one that has been translated into several.
    fn is_continuation(&self) -> bool;

    /// What every rank must give alike, by name. Calls of one method have the same names, as far as they go.
    fn terms(&self) -> &[(&'static str, String)];

    /// Learns that it has met `sender`, and checks that it can take what that sends it.
    fn meet(&self, sender: &dyn Original) -> Result<(), Conflict>;

    /// What to do about `mistake`, in this interface's words.
    fn advice(&self, mistake: Mistake) -> Option<&'static str>;
}

/// A mistake whose remedy depends on the interface.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mistake {
    /// Every rank of a deadlock is sending.
    AllSend,
    /// Every rank of a deadlock is receiving.
    AllReceive,
    /// Calls from different lines met.
    DifferentLines,
}

/// How the data that one call gives differs from what another takes.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Conflict {
    /// Such as "length".
    pub aspect: &'static str,
    pub given: String,
    pub expected: String,
}

impl Conflict {
    /// The report on a send and its receive, which `ranks` of the world made.
    pub fn of_message(&self, send: &dyn Display, recv: &dyn Display, ranks: [usize; 2]) -> Error {
        super::message::disagreement(self.aspect, send, recv, ranks)
    }
}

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

/// Checks the originals of `calls`, one for each of `members`, if they all have one.
#[cold]
pub(super) fn agree<'a>(
    calls: &dyn Fn(usize) -> &'a Call<'a>,
    members: &[usize],
    occasion: &dyn Display,
) -> Result<()> {
    let originals = (0..members.len()).map(|member| calls(member).form.names.original());
    let Some(originals) = originals.collect::<Option<Vec<_>>>() else { return Ok(()) };
    let parts = || members.iter().copied().zip(originals.iter().copied());
    let texts = |shown: &dyn Fn(usize) -> bool| {
        table(parts().filter(|it| shown(it.0)).map(|(rank, call)| (rank, call.to_string())))
    };

    let methods = parts().map(|(rank, call)| (rank, call.method()));
    dissent("operation", methods, occasion, || texts(&|_| true))?;
    let terms = originals.iter().map(|call| call.terms()).max_by_key(|terms| terms.len());
    for (index, (aspect, _)) in terms.unwrap_or_default().iter().enumerate() {
        let values = parts().filter_map(|(rank, call)| Some((rank, &call.terms().get(index)?.1)));
        dissent(aspect, values, occasion, || texts(&|_| true))?;
    }

    for (from, sender) in parts() {
        for (to, receiver) in parts() {
            let Err(Conflict { aspect, given, expected }) = receiver.meet(sender) else { continue };
            let detail =
                format!("rank {from} sends {given} to rank {to}, which expects {expected}");
            let texts = texts(&|rank| rank == from || rank == to);
            let report = format!("ranks disagree on the {aspect} in {occasion}\n  {detail}{texts}");
            return Err(Error::new(ErrorKind::Mismatch, report).with_ranks([from, to]));
        }
    }
    Ok(())
}
