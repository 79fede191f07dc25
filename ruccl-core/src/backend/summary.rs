//! A call as plain values.

use super::{Call, DeclaredType, Message, Operation, Shares};
use crate::{Collective, Error, ReduceOp};

/// A call or message reduced to plain values, which can be [encoded](super::Encode), sent to another
/// process and [judged](super::judge) there. Most values are equal to any when absent.
///
/// A layer above ruccl can compare its own calls in the same way:
///
/// ```
/// use ruccl_core::backend::{Summary, judge};
///
/// let summaries = [[2, 3], [3, 2]].map(|shape| {
///     let mut summary = Summary::default();
///     summary.text = format!("transpose({shape:?})");
///     summary.shape = Some(shape.to_vec());
///     summary
/// });
/// let error = judge(&summaries, &[0, 1], &"step 7").unwrap_err();
/// assert!(error.to_string().starts_with("ranks disagree on the shape in step 7"));
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// The call as it prints.
    pub text: String,
    /// What it does, in any words that tell operations apart.
    pub operation: Option<String>,
    /// The name of the type of its elements.
    pub element: Option<String>,
    /// The [program's own type](DeclaredType). One that is absent differs from one that is present.
    pub declared: Option<String>,
    /// The [width](Call::width) of the program's elements, or 0 if it is unknown. It is not compared.
    pub width: usize,
    /// Its operator.
    pub op: Option<ReduceOp>,
    /// Its root.
    pub root: Option<usize>,
    /// The length of a share, or of a message.
    pub len: Option<usize>,
    /// For a receive of a message that may be shorter, the most elements that it takes.
    pub capacity: Option<usize>,
    /// The lengths of uneven shares, where every rank gives the same list.
    pub counts: Option<Vec<usize>>,
    /// The dimensions of its buffer.
    pub shape: Option<Vec<usize>>,
    /// Its label. One that is absent differs from one that is present.
    pub label: Option<String>,
    /// The name of its group.
    pub group_name: Option<String>,
    /// In an uneven all-to-all, what the rank sends to each rank.
    pub send: Vec<usize>,
    /// In an uneven all-to-all, what the rank expects from each rank.
    pub recv: Vec<usize>,
    /// Why the rank's own arguments are unacceptable, if they are.
    pub refusal: Option<Error>,
    /// The values that must be equal on all ranks, as text and by position, for a back end that
    /// sends only these. One counts where its named field is absent, and is equal to any if empty.
    pub aspects: Vec<String>,
}

/// One thing that ranks must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Aspect {
    Operation,
    Element,
    Op,
    Root,
    Len,
    Counts,
    Shape,
    Label,
    GroupName,
    Declared,
}

impl Aspect {
    /// Those of a collective, in the order of [`Summary::aspects`].
    pub(super) const OF_CALLS: &[Self] = &[
        Self::Operation,
        Self::Element,
        Self::Op,
        Self::Root,
        Self::Len,
        Self::Counts,
        Self::Shape,
        Self::Label,
        Self::GroupName,
        Self::Declared,
    ];

    /// Those of a send or a receive, in the order of [`Summary::aspects`].
    pub(super) const OF_MESSAGES: &[Self] =
        &[Self::Element, Self::Len, Self::Shape, Self::Label, Self::GroupName, Self::Declared];

    fn is_name(self) -> bool {
        matches!(self, Self::Label | Self::GroupName | Self::Declared)
    }

    /// `all` in the order in which a report looks for a difference. Names go first, since calls that
    /// are not meant for each other may differ in anything.
    pub(super) fn by_priority(all: &[Self]) -> impl Iterator<Item = Self> {
        let first = [Self::GroupName, Self::Label, Self::Operation, Self::Declared];
        let mut all = all.to_vec();
        all.sort_by_key(|aspect| first.iter().position(|it| it == aspect).unwrap_or(first.len()));
        all.into_iter()
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Operation => "operation",
            Self::Element | Self::Declared => "element type",
            Self::Op => "operator",
            Self::Root => "root",
            Self::Len => "length",
            Self::Counts => "counts",
            Self::Shape => "shape",
            Self::Label => "label",
            Self::GroupName => "name of the group",
        }
    }
}

impl Summary {
    /// The value of `aspect`, which is one of `all`, unless any will do.
    pub(super) fn value(&self, aspect: Aspect, all: &[Aspect]) -> Option<String> {
        // An operation without an operator or a root differs from one that has them.
        let is_named = self.operation.is_some();
        let named = match aspect {
            Aspect::Operation => self.operation.clone(),
            Aspect::Element => self.element.clone(),
            Aspect::Declared => self.declared.clone(),
            Aspect::Op => (is_named || self.op.is_some()).then(|| format!("{:?}", self.op)),
            Aspect::Root => (is_named || self.root.is_some()).then(|| format!("{:?}", self.root)),
            Aspect::Len => self.len.map(|len| len.to_string()),
            Aspect::Counts => self.counts.as_ref().map(|counts| format!("{counts:?}")),
            Aspect::Shape => self.shape.as_ref().map(|shape| format!("{shape:?}")),
            Aspect::Label => self.label.as_ref().map(|label| format!("{label:?}")),
            Aspect::GroupName => self.group_name.as_ref().map(|name| format!("{name:?}")),
        };
        let listed = || {
            let listed = self.aspects.get(all.iter().position(|&other| other == aspect)?)?;
            Some(listed.clone()).filter(|value| !value.is_empty())
        };
        named
            .or_else(listed)
            .or_else(|| matches!(aspect, Aspect::Label | Aspect::Declared).then(String::new))
    }

    /// Fills in [`aspects`](Self::aspects) from the named fields. Names are listed only if there are any.
    pub(super) fn listing(mut self, all: &[Aspect]) -> Self {
        let has_names =
            self.label.is_some() || self.group_name.is_some() || self.declared.is_some();
        let listed = all.iter().filter(|aspect| has_names || !aspect.is_name());
        self.aspects = listed.map(|&it| self.value(it, all).unwrap_or_default()).collect();
        self
    }
}

impl From<&Call<'_>> for Summary {
    fn from(call: &Call<'_>) -> Self {
        let form = &call.form;
        let evenness = if form.shares == Shares::Even { "even" } else { "uneven" };
        let operation = match &form.operation {
            Operation::Standard(collective) => format!("{evenness} {collective}"),
            other => format!("{evenness} {other:?}"),
        };
        let phase = form.phase.map(|phase| format!(", phase {phase} of {}", form.method));
        let (counts, send, recv) = match &form.shares {
            Shares::Even => (None, vec![], vec![]),
            Shares::Counts(counts) => (Some(counts.to_vec()), vec![], vec![]),
            Shares::Pairwise { send, recv } => (None, send.to_vec(), recv.to_vec()),
        };
        let summary = Self {
            text: call.to_string(),
            operation: Some(operation + &phase.unwrap_or_default()),
            element: Some(call.element.to_string()),
            declared: call.declared.map(DeclaredType::summary),
            width: call.width(),
            op: form.given_op(),
            root: form.collective().and_then(Collective::root),
            len: Some(call.len),
            capacity: None,
            label: form.names.label().map(str::to_owned),
            group_name: form.names.group().map(str::to_owned),
            counts,
            shape: (!call.shape.is_empty()).then(|| call.shape.to_vec()),
            send,
            recv,
            refusal: call.refusal.clone(),
            aspects: Vec::new(),
        };
        summary.listing(Aspect::OF_CALLS)
    }
}

impl Message {
    /// This half as plain values, which can be sent to another process and judged there.
    pub fn summary(&self) -> Summary {
        let summary = Summary {
            text: self.to_string(),
            element: Some(self.element.to_string()),
            declared: self.declared.map(DeclaredType::summary),
            width: self.width(),
            len: (!self.may_be_shorter).then_some(self.region.len()),
            capacity: self.may_be_shorter.then_some(self.region.len()),
            label: self.names.label().map(str::to_owned),
            group_name: self.names.group().map(str::to_owned),
            shape: (!self.shape.is_empty()).then(|| self.shape.to_vec()),
            refusal: self.refusal.clone(),
            ..Summary::default()
        };
        summary.listing(Aspect::OF_MESSAGES)
    }
}
