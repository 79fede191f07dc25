//! Whether the ranks' calls, which agree, also come from one line of the program.

use std::hash::{DefaultHasher, Hash, Hasher};

use ruccl_core::Result;
use ruccl_core::backend::{Call, Line, different_lines};

use super::shared::{Checks, Shared};
use crate::world::rendezvous::group::Group;
use crate::world::rendezvous::seats::shown_number;
use crate::world::supervision::history::Divergence;

#[inline]
pub(super) fn are_one<'a>(lines: impl Iterator<Item = Option<Line<'a>>>) -> bool {
    let mut lines = lines.flatten();
    lines.next().is_none_or(|first| lines.all(|line| line == first))
}

/// Whether the world lets calls like `call` meet from different lines.
fn may_differ(shared: &Shared, call: &Call<'_>) -> bool {
    match shared.checks {
        Checks::Relaxed => true,
        Checks::Default => !call.form.carries_data(),
        Checks::Strict => false,
    }
}

fn digest<'a>(lines: impl Iterator<Item = Option<Line<'a>>>) -> u64 {
    let mut hasher = DefaultHasher::new();
    lines.for_each(|line| line.map(Line::place).hash(&mut hasher));
    hasher.finish()
}

/// Whether calls like `call` may come from these different `lines`, and have done so before `number`.
/// There is then nothing for a leader to say about them.
#[cold]
pub(super) fn are_known<'a>(
    (shared, group): (&Shared, &Group),
    (number, call): (u64, &Call<'_>),
    lines: impl Iterator<Item = Option<Line<'a>>>,
) -> bool {
    may_differ(shared, call) && group.has_diverged_before(digest(lines), number)
}

/// Fails calls from different lines, or records them if the world allows that.
#[inline]
pub(super) fn check<'a>(
    shared: &Shared,
    group: &Group,
    number: u64,
    calls: impl Fn(usize) -> &'a Call<'a>,
) -> Result<()> {
    let line =
        |member| Some(Line::of(calls(member).form.shared_line(member)?, &calls(member).form.names));
    let lines = || (0..group.members.len()).map(line);
    if are_one(lines()) || are_known((shared, group), (number, calls(0)), lines()) {
        return Ok(());
    }
    let divergence = Divergence {
        group: group.name.clone(),
        number: shown_number(number),
        digest: digest(lines()),
        calls: (0..group.members.len()).map(|member| calls(member).into()).collect(),
    };
    if may_differ(shared, calls(0)) {
        group.note_divergence(divergence.digest, number);
        shared.monitor.history.record_divergence(divergence);
        return Ok(());
    }
    let lines =
        Vec::from_iter(group.members.iter().zip(lines()).filter_map(|it| Some((*it.0, it.1?))));
    Err(different_lines(&lines, &divergence.describe(), &calls(0).form.names))
}
