//! Whether the ranks' calls, which agree, also come from one line of the program.

use std::sync::atomic::Ordering;

use ruccl_core::backend::{Call, Operation, Site};
use ruccl_core::{Collective, Error, ErrorKind, Result};

use super::group::Group;
use super::history::Divergence;
use super::seats::shown_number;
use super::shared::Shared;

/// The line that `member` must share with its peers. A label says what a call is for, a root has its
/// own part to play, and so has a rank in a split. A method's first phase speaks for the rest.
#[inline]
pub(super) fn line_of(call: &Call<'_>, member: usize) -> Option<Site> {
    let form = &call.form;
    let is_exempt = form.names.label().is_some()
        || matches!(form.operation, Operation::Split)
        || matches!(form.phase, Some(1..))
        || form.collective().and_then(Collective::root) == Some(member);
    (!is_exempt).then_some(form.site)
}

#[inline]
pub(super) fn are_one(lines: impl Iterator<Item = Option<Site>>) -> bool {
    let mut lines = lines.flatten();
    lines.next().is_none_or(|first| lines.all(|line| is_same(first, line)))
}

#[inline]
fn is_same(a: Site, b: Site) -> bool {
    std::ptr::eq(a, b) || a.line() == b.line() && a.file() == b.file()
}

/// Under strict checks, fails calls from different lines. Otherwise it records a group's first such.
#[inline]
pub(super) fn check<'a>(
    shared: &Shared,
    group: &Group,
    number: u64,
    calls: impl Fn(usize) -> &'a Call<'a>,
) -> Result<()> {
    let lines = || (0..group.members.len()).map(|member| line_of(calls(member), member));
    if group.has_diverged_before(number) || are_one(lines()) {
        return Ok(());
    }
    let calls = (0..group.members.len()).map(|member| calls(member).into()).collect();
    let divergence = Divergence { group: group.name.clone(), number: shown_number(number), calls };
    if !shared.is_strict {
        group.first_divergence.store(number, Ordering::Relaxed);
        shared.monitor.history.record_divergence(divergence);
        return Ok(());
    }
    let lines =
        Vec::from_iter(group.members.iter().zip(lines()).filter_map(|it| Some((*it.0, it.1?))));
    let support = |line| lines.iter().filter(|other| is_same(line, other.1)).count();
    let usual =
        lines.iter().rev().map(|it| it.1).max_by_key(|&line| support(line)).expect("they differ");
    let hint = "if these are meant to meet, give them one label with `with_label`";
    let report =
        format!("ranks come from different lines in {}\n  hint: {hint}", divergence.describe());
    let odd = lines.iter().filter(|it| !is_same(usual, it.1)).map(|it| it.0);
    Err(Error::new(ErrorKind::Mismatch, report).with_ranks(odd))
}
