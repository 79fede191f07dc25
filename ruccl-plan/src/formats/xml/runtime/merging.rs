//! The runtimes' parsers merge adjacent `re` steps into one pass over their destination.

use super::Profile;
use crate::Protocol;
use crate::formats::xml::model::{Kind, Step};

/// A parser ends a pass when its block has had exactly this many `re` steps, and so only once.
const CUT_AT: usize = 16;

/// The first step that is merged into a pass which then goes wrong, and how.
pub(crate) fn first_fault(
    steps: &[Step],
    profile: &Profile,
    protocol: Protocol,
) -> Option<(usize, String)> {
    // Under Simple the destination is one of the 16 operands that are added. The others have an
    // array of 17 for the sources alone.
    let most = if protocol == Protocol::Simple { 15 } else { 17 };
    let (mut in_block, mut in_pass) = (0, 0);
    let mut open: Option<&Step> = None;
    for (number, step) in steps.iter().enumerate() {
        let shape = |step: &Step| (step.kind, step.destination, step.source.area);
        let before =
            open.filter(|before| shape(before) == shape(step) && step.dependency.is_none());
        in_pass = if before.is_some() { in_pass + 1 } else { 1 };
        in_block += usize::from(step.kind == Kind::Reduce);
        open = (step.kind == Kind::Reduce && !step.announces && in_block != CUT_AT).then_some(step);

        let Some(before) = before else { continue };
        let fault = if before.count != step.count {
            "the step before, although their cnt differs".to_owned()
        } else if step.source == step.destination {
            "the step before, and so miss that step's result in its source".to_owned()
        } else if profile.limits_merged_steps && in_pass > most {
            format!("the {most} steps before, and under {protocol} a pass adds {most} at most")
        } else {
            continue;
        };
        return Some((number, format!("would be merged with {fault}")));
    }
    None
}

/// Ends each pass before it would go wrong. A step that announces itself is the last of its pass.
pub(crate) fn cut_passes(steps: &mut [Step], profile: &Profile, protocol: Protocol) {
    while let Some((number, _)) = first_fault(steps, profile, protocol) {
        steps[number - 1].announces = true;
    }
}
