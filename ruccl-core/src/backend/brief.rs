//! A call in a few words, cheap enough to keep for every call in case a report needs it.

use std::fmt;

use super::{Call, Direction, Message, Operation, Shares, Site};
use crate::{Collective, ElementType, ReduceOp};

/// A call or message without its buffers, counts and shape. Making one allocates nothing.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct Brief {
    pub method: &'static str,
    pub site: Site,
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
    From(Option<usize>, u32),
}

impl From<&Call<'_>> for Brief {
    #[inline]
    fn from(call: &Call<'_>) -> Self {
        let form = &call.form;
        let has_buffers = !matches!(form.operation, Operation::Barrier | Operation::Split);
        let len = if call.input.is_empty() { call.output.len() } else { call.input.len() };
        Self {
            method: form.method,
            site: form.site,
            element: has_buffers.then_some(call.element),
            len: call.refusal.is_none().then_some(len),
            op: form.op,
            role: form.collective().and_then(Collective::root).map_or(Role::Member, Role::Root),
        }
    }
}

impl From<&Message> for Brief {
    #[inline]
    fn from(message: &Message) -> Self {
        let &Message { site, direction, peer, tag, element, region, .. } = message;
        let (method, role) = match direction {
            Direction::Send => ("send", Role::To(peer.unwrap_or_default(), tag)),
            Direction::Recv => ("recv", Role::From(peer, tag)),
            Direction::Probe => ("recv_vec", Role::From(peer, tag)),
        };
        let has_len = message.refusal.is_none() && direction != Direction::Probe;
        let len = has_len.then_some(region.len());
        Self { method, site, element: Some(element), len, op: None, role }
    }
}

impl Brief {
    /// Writes it after the `leading` argument, with `shape` or `counts` in place of its length.
    fn write(
        &self,
        f: &mut fmt::Formatter<'_>,
        leading: Option<String>,
        shape: &[usize],
        counts: Option<&[usize]>,
    ) -> fmt::Result {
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
            Role::From(Some(peer), tag) => Some(format!("from {peer}, tag {tag}")),
            Role::From(None, tag) => Some(format!("from any, tag {tag}")),
        };
        let arguments = [leading, buffer, self.op.map(|op| op.to_string()), role];
        let arguments = Vec::from_iter(arguments.into_iter().flatten()).join(", ");
        write!(f, "{}({arguments}) at {}:{}", self.method, self.site.file(), self.site.line())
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
            Shares::Counts(counts) => Some(&counts[..]),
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
