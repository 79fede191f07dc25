//! Methods that make several calls, which peers and reports see as one.

use std::panic::Location;

use super::context::Context;
use super::dispatch::Link;
use super::fresh::Fresh;
use crate::backend::{Backend, Form, Operation, Site};
use crate::{Collective, Comm, CpuDevice, ElementType, InProcessDevice, Result};

/// Makes the calls of one use of a method. Its context numbers them.
pub(super) struct Phases<'a> {
    pub(super) backend: &'a dyn Backend,
    pub(super) context: Context,
    pub(super) method: &'static str,
    site: Site,
    pub(super) root: Option<usize>,
}

impl<'a> Phases<'a> {
    /// Begins one use of `method`. `element` is the type of the user's elements, if there are any.
    #[track_caller]
    pub(super) fn new<D: InProcessDevice>(
        comm: &'a Comm<D>,
        method: &'static str,
        element: impl Into<Option<&'static ElementType>>,
    ) -> Self {
        let site = Location::caller();
        let context = comm.context.in_method(method, site, element.into());
        Self { backend: &*comm.backend, context, method, site, root: None }
    }

    /// Gives all of the method's calls this root. The root may then call from another line than its
    /// peers.
    #[cfg(any(feature = "ndarray", feature = "serde"))]
    pub(super) fn with_root(self, root: impl Into<Option<usize>>) -> Self {
        Self { root: root.into(), ..self }
    }

    pub(super) fn rank(&self) -> usize {
        self.backend.rank()
    }

    pub(super) fn ranks(&self) -> usize {
        self.backend.members().len()
    }

    /// Returns the form for one of the method's calls.
    pub(super) fn form(&self, operation: impl Into<Operation<'static>>) -> Form<'static> {
        let mut form = Form::new(self.method, operation);
        form.site = self.site;
        form
    }

    /// Returns a link for a call that uses only host memory on every rank. Such a call is not
    /// generic over the device, and so is compiled once.
    pub(super) fn on_host(&self) -> Link<'_, CpuDevice> {
        Link { backend: self.backend, device: &CpuDevice {}, context: &self.context }
    }

    /// Meets the other ranks, and fails on every rank if `own` is an error on any.
    pub(super) fn all_or_none<T>(&self, own: Result<T>) -> Result<T> {
        let refusal = own.as_ref().err().cloned();
        match self.root {
            None => self.on_host().meet_or_refuse(self.form(Operation::Barrier), refusal),
            Some(root) => {
                let mut nothing = Fresh::<u8>(refusal.map_or(Ok(Vec::new()), Err));
                self.on_host().in_place(self.form(Collective::Broadcast { root }), &mut nothing)
            }
        }?;
        own
    }
}
