//! A plan's metadata.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::{Goal, PlanError};

/// What a plan computes, and which calls it is meant for.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Spec {
    /// The plan's name. It appears in the statistics of calls that run the plan.
    pub name: String,
    /// What the plan computes.
    pub goal: Goal,
    /// The world size.
    pub ranks: usize,
    /// The node size that the plan was designed for, if any.
    pub ranks_per_node: Option<usize>,
    /// Whether the plan treats its input and output as the same memory. An in-place plan can also
    /// run out-of-place calls, and the reverse.
    pub in_place: bool,
    /// The number of parallel copies in the plan. See [`Plan::replicate`](crate::Plan::replicate).
    pub instances: usize,
    /// A hint for GPU runtimes.
    pub protocol: Protocol,
    /// The message sizes that the plan is meant for. A message size is the bytes in a rank's input
    /// or output, whichever is larger.
    pub bytes: RangeInclusive<u64>,
    /// Free-form labels for the plan's author.
    pub tags: BTreeMap<String, String>,
}

impl Spec {
    /// An out-of-place plan for every message size and node size.
    pub fn new(name: impl Into<String>, goal: impl Into<Goal>, ranks: usize) -> Self {
        Self {
            name: name.into(),
            goal: goal.into(),
            ranks,
            ranks_per_node: None,
            in_place: false,
            instances: 1,
            protocol: Protocol::default(),
            bytes: 0..=u64::MAX,
            tags: BTreeMap::new(),
        }
    }
}

/// The wire protocol of the MSCCL family of runtimes. Results do not depend on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Protocol {
    /// Full bandwidth, with fences.
    #[default]
    Simple,
    /// Low latency: a flag travels with every word.
    Ll,
    /// Low latency: a flag travels with every 128 bytes.
    Ll128,
}

impl FromStr for Protocol {
    type Err = PlanError;

    fn from_str(text: &str) -> Result<Self, PlanError> {
        let all = [Self::Simple, Self::Ll, Self::Ll128];
        all.into_iter().find(|it| text.eq_ignore_ascii_case(&it.to_string())).ok_or_else(|| {
            PlanError::Invalid(format!("unknown protocol {text:?}; choose from Simple, LL, LL128"))
        })
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Simple => "Simple",
            Self::Ll => "LL",
            Self::Ll128 => "LL128",
        })
    }
}
