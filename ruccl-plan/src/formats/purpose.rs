//! Determining a thread-block file's collective and shares, and warning about what the file cannot
//! store.

use ruccl_core::Collective;

use super::{FormatError, Result, keys};
use crate::limits::{MAX_FILE_BYTES, within};
use crate::{Area, CustomCollective, Goal, Plan, Schedule, Spec};

/// The collective that the MSCCL family calls `name`, with root 0 if it has one.
pub(super) fn collective_called(name: &str) -> Option<Collective> {
    let bare = |name: &str| name.replace(['-', '_'], "").to_ascii_lowercase();
    Collective::ALL.iter().copied().find(|collective| bare(&collective.to_string()) == bare(name))
}

/// The warning for a collective's `name` that is nearly a known one.
pub(super) fn misspelt(name: &str) -> Option<String> {
    let known = Vec::from_iter(Collective::ALL.iter().map(|it| it.to_string().replace('-', "")));
    let known = Vec::from_iter(known.iter().map(String::as_str));
    let meant = keys::resembled(name, &known).filter(|_| collective_called(name).is_none())?;
    Some(format!("the collective {name:?} is unknown; did you mean {meant:?}?"))
}

/// `collective` with the root that its file gives. A root is never guessed.
pub(super) fn with_stated_root(collective: Collective, root: Option<usize>) -> Option<Collective> {
    match collective.root() {
        Some(_) => root.map(|root| collective.with_root(root)),
        None => Some(collective),
    }
}

/// A schedule without steps, for buffers of these many chunks. With no `collective`, any result
/// will do.
pub(super) fn frame(
    name: &str,
    collective: Option<Collective>,
    ranks: usize,
    [input, output]: [usize; 2],
) -> Result<Schedule> {
    let Some(collective) = collective else {
        let unstated = CustomCollective::new("unstated", input.max(1), output);
        return Ok(Schedule::new(Spec::new(name, unstated, ranks), 1));
    };
    let root = collective.root().unwrap_or(0);
    let shares = collective.input_shares(root, ranks).max(collective.output_shares(root, ranks));
    let chunks = input.max(output);
    if chunks == 0 || !chunks.is_multiple_of(shares) {
        return Err(FormatError::invalid(format!(
            "{collective} on {ranks} ranks needs a positive multiple of {shares} chunks in its \
             larger buffer, but the file has {chunks}"
        )));
    }
    Ok(Schedule::new(Spec::new(name, collective, ranks), chunks / shares))
}

/// The warning for a plan whose result was not checked. Generators put the collective into the
/// name, as in `Gather(n=8,root=3)`, which is a hint but no promise.
pub(super) fn unchecked(spec: &Spec) -> Option<String> {
    let guess = |name: &str| {
        let (collective, rest) = name.split_once('(')?;
        let root = rest.split([',', ')']).find_map(|it| it.strip_prefix("root=")?.parse().ok());
        let goal = Goal::from(collective_called(collective)?.with_root(root.unwrap_or(0)));
        Some(format!("; its name suggests {goal}"))
    };
    (!spec.goal.has_result()).then(|| {
        let hint = guess(&spec.name).unwrap_or_default();
        format!("the result was not checked: the file does not say what it should compute{hint}")
    })
}

/// The warning for an out-of-place plan that a GPU runtime would let spoil its caller's input.
pub(super) fn overwrites_input(plan: &Plan) -> Option<String> {
    let mut written = plan.schedule().steps.iter().flatten().flat_map(|it| &it.destinations);
    let chunk =
        written.find(|chunk| chunk.area == Area::Input).filter(|_| !plan.spec().in_place)?;
    Some(format!("it is out of place, yet writes to its input buffer on rank {}", chunk.rank))
}

/// Refuses, before any work, a plan whose thread blocks cannot fit a file.
pub(super) fn check_message_count(plan: &Plan) -> Result<()> {
    // In both formats a message takes at least this much text.
    const MESSAGE_BYTES: usize = 100;
    let messages = plan.schedule().steps.iter().flatten().map(|it| it.crossings().count()).sum();
    within("messages to write", messages, MAX_FILE_BYTES / MESSAGE_BYTES)?;
    Ok(())
}

/// Warnings about what a file of thread blocks, in the format called `format`, cannot say.
pub(super) fn losses(plan: &Plan, format: &str) -> impl Iterator<Item = String> {
    let spec = plan.spec();
    let has_own_result = spec.goal.standard().is_none() && spec.goal.has_result();
    let losses = [
        has_own_result.then(|| format!("{format} cannot state the result of {}", spec.goal)),
        only_for_root(plan),
        (!spec.tags.is_empty()).then(|| format!("{format} has no place for the plan's tags")),
    ];
    losses.into_iter().flatten()
}

/// The warning that a runtime selects a rooted plan whatever the call's root.
pub(super) fn only_for_root(plan: &Plan) -> Option<String> {
    let root = plan.spec().goal.standard()?.root()?;
    Some(format!("the runtimes do not know that it is only for root {root}"))
}
