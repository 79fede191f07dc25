//! A short description of a call, cheap enough to keep for every call in case a report needs it.

use std::fmt;

use super::{Call, Direction, Line, Message, Names, Operation, Shares, Site};
use crate::{Collective, ElementType, ReduceOp};

/// A call or message without its buffers, counts and shape. Making one allocates nothing.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct Brief {
    pub method: &'static str,
    pub site: Site,
    pub names: Names,
    /// Whether it is a later call of a method that is made of several.
    pub is_continuation: bool,
    /// None for a call without buffers.
    element: Option<ElementType>,
    /// None if it is unknown, as after a refusal.
    len: Option<usize>,
    op: Option<ReduceOp>,
    role: Role,
}

#[derive(Clone, Copy, Debug)]
enum Role {
    Member,
    Root(usize),
    To(usize, u32),
    From(Option<usize>, Option<u32>),
}

impl From<&Call<'_>> for Brief {
    #[inline(always)]
    fn from(call: &Call<'_>) -> Self {
        let form = &call.form;
        let element = match form.operation {
            _ if form.phase.is_some() && form.reduction.is_none() => form.shown_element.copied(),
            Operation::Barrier | Operation::Split => None,
            _ => Some(call.element),
        };
        let len = if call.input.is_empty() { call.output.len() } else { call.input.len() };
        // In a method of several calls, only a reduction's first call has the program's own input.
        let is_given = form.phase.is_none_or(|phase| phase == 0 && form.reduction.is_some());
        Self {
            method: form.method,
            site: form.site,
            names: form.names.clone(),
            is_continuation: form.phase.is_some_and(|phase| phase > 0),
            element,
            len: (call.refusal.is_none() && is_given).then_some(len),
            op: form.given_op(),
            role: form.collective().and_then(Collective::root).map_or(Role::Member, Role::Root),
        }
    }
}

impl From<&Message> for Brief {
    #[inline(always)]
    fn from(message: &Message) -> Self {
        let &Message { site, direction, peer, tag, element, region, .. } = message;
        let from = Role::From(peer, (!message.any_tag).then_some(tag));
        let (method, role) = match direction {
            Direction::Send => ("send", Role::To(peer.unwrap_or_default(), tag)),
            Direction::Recv => ("recv", from),
            Direction::Probe => ("recv_vec", from),
        };
        // A probe that the user asked for has no type, and one that sizes a receive has no length.
        let is_probe = direction == Direction::Probe;
        Self {
            method: message.method.unwrap_or(method),
            site,
            names: message.names.clone(),
            is_continuation: message.claimed.is_some()
                || !is_probe && matches!(message.method, Some("recv_vec" | "recv_value")),
            element: (!is_probe || message.method.is_none()).then_some(element),
            len: (!is_probe && message.refusal.is_none()).then_some(region.len()),
            op: None,
            role,
        }
    }
}

impl Brief {
    /// Where the program made the call.
    pub fn line(&self) -> Line<'_> {
        Line::of(self.site, &self.names)
    }

    /// Writes the call after the `leading` argument, with `shape` or `counts` in place of its length.
    pub(crate) fn write(
        &self,
        f: &mut dyn fmt::Write,
        leading: Option<String>,
        shape: &[usize],
        counts: Option<&[usize]>,
    ) -> fmt::Result {
        if let Some(original) = self.names.original() {
            return write!(f, "{original}");
        }
        let buffer = self.element.map(|element| match (self.len, counts) {
            (None, _) => element.to_string(),
            (_, Some(counts)) => format!("{element}, counts {counts:?}"),
            (Some(len), _) if shape.is_empty() => format!("{len} x {element}"),
            _ => format!("{shape:?} x {element}"),
        });
        let role = match self.role {
            Role::Member => None,
            Role::Root(root) => Some(format!("root {root}")),
            Role::To(peer, tag) => Some(format!("to {peer}, tag {tag}")),
            Role::From(peer, tag) => {
                let peer = peer.map_or("any".to_owned(), |peer| peer.to_string());
                Some(format!(
                    "from {peer}, {}",
                    tag.map_or("any tag".to_owned(), |it| format!("tag {it}"))
                ))
            }
        };
        let arguments = match self.names.description() {
            Some(description) => {
                let peer = role.filter(|_| !matches!(self.role, Role::Root(_)));
                [None, Some(description.text.clone()), None, peer]
            }
            None => [leading, buffer, self.op.map(|op| op.to_string()), role],
        };
        let arguments = Vec::from_iter(arguments.into_iter().flatten()).join(", ");
        write!(f, "{}({arguments})", self.method)?;
        self.names.label().map_or(Ok(()), |label| write!(f, " labelled {label:?}"))?;
        self.names.group().map_or(Ok(()), |name| write!(f, " on {name:?}"))?;
        write!(f, " at {}:{}", self.site.file(), self.site.line())
    }
}

impl fmt::Display for Brief {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write(f, None, &[], None)
    }
}

impl fmt::Display for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plan = match &self.form.operation {
            Operation::Custom(name) => Some(format!("{name:?}")),
            _ => None,
        };
        let counts = match &self.form.shares {
            Shares::Counts(counts) => Some(&**counts),
            _ => None,
        };
        Brief::from(self).write(f, plan, &self.shape, counts)
    }
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Brief::from(self).write(f, None, &self.shape, None)
    }
}
