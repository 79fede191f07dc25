//! A method that is made of several calls, and is one call to its peers and in reports.

use std::hash::{DefaultHasher, Hasher};
use std::panic::Location;
use std::sync::Arc;

use super::dispatch::Link;
use super::span::Span;
use super::unsized_forms::Fresh;
use crate::backend::{Backend, Brief, Call, Encode, Form, Operation, Site, Summary, judge};
use crate::{Collective, Communicator, CpuDevice, Element, ElementType, Error, ReduceOp, Result};

/// Makes the calls of one method, and numbers them.
pub(super) struct Phases<'a> {
    pub(super) backend: &'a dyn Backend,
    method: &'static str,
    site: Site,
    element: Option<ElementType>,
    root: Option<usize>,
    next: u16,
}

impl<'a> Phases<'a> {
    #[track_caller]
    pub(super) fn new(comm: &'a impl Communicator, method: &'static str) -> Self {
        let (backend, site) = (&**comm.backend(), Location::caller());
        Self { backend, method, site, element: None, root: None, next: 0 }
    }

    /// Sets the type of the user's elements, for reports.
    pub(super) fn of(self, element: ElementType) -> Self {
        Self { element: Some(element), ..self }
    }

    #[cfg(any(feature = "ndarray", feature = "serde"))]
    pub(super) fn with_root(self, root: usize) -> Self {
        Self { root: Some(root), ..self }
    }

    pub(super) fn rank(&self) -> usize {
        self.backend.rank()
    }

    pub(super) fn ranks(&self) -> usize {
        self.backend.members().len()
    }

    /// The form of the next call.
    pub(super) fn next(&mut self, operation: impl Into<Operation<'static>>) -> Form<'static> {
        let form = self.form(operation.into());
        self.next = self.next.saturating_add(1);
        form
    }

    fn form(&self, operation: Operation<'static>) -> Form<'static> {
        let mut form = Form::new(self.method, operation).phase(self.next, self.element);
        form.site = self.site;
        form
    }

    /// For a call in which every rank has only host memory. It needs no device, and is compiled once.
    pub(super) fn on_host(&self) -> Link<'a, CpuDevice> {
        Link { backend: self.backend, device: &CpuDevice {} }
    }

    /// Meets the other ranks, and fails on all if `own` is an error on any.
    pub(super) fn all_or_none<T>(&mut self, own: Result<T>) -> Result<T> {
        let refusal = own.as_ref().err().cloned();
        match self.root {
            None => self.on_host().meet_or_refuse(self.next(Operation::Barrier), refusal),
            Some(root) => {
                let mut nothing = Fresh::<u8>(refusal.map_or(Ok(Vec::new()), Err));
                self.on_host().in_place(self.next(Collective::Broadcast { root }), &mut nothing)
            }
        }?;
        own
    }

    /// Compares what a back end cannot see of the method's arguments. Reports print them as `arguments`.
    pub(super) fn agree(&mut self, mut summary: Summary, arguments: &str) -> Result<()> {
        // Every call has the method's root, which may come from another line.
        let root = self.root.unwrap_or(0);
        // The summaries themselves travel only if their digests differ.
        let mut hasher = DefaultHasher::new();
        hasher.write(&summary.to_bytes());
        let mut extremes = [hasher.finish(), !hasher.finish()];
        let form = self.next(Collective::Reduce { root }).op(ReduceOp::Max);
        self.on_host().in_place(form, &mut extremes)?;
        self.on_host().in_place(self.next(Collective::Broadcast { root }), &mut extremes)?;
        if extremes[0] == !extremes[1] {
            return Ok(());
        }

        summary.text = self.describe(arguments);
        let (members, occasion) = (self.backend.members(), format!("a call of {}", self.method));
        let verdict = self.judge_on(root, &summary.to_bytes(), |all| {
            let all = all.iter().map(|bytes| Summary::decode(&mut &bytes[..]));
            judge(&all.collect::<Result<Vec<_>>>()?, members, &occasion)
        })?;
        let Some(mismatch) = verdict else { return Ok(()) };
        // The back end hears of it too, so that records and traces show a call that failed.
        let told = self.all_or_none::<()>(Err(mismatch.clone())).err();
        Err(told.filter(|error| error.kind().is_fatal()).unwrap_or(mismatch))
    }

    /// Runs `judge` on `root`, with every rank's `evidence`, and returns its error on all.
    pub(super) fn judge_on<T: Element>(
        &mut self,
        root: usize,
        evidence: &[T],
        judge: impl FnOnce(Vec<Vec<T>>) -> Result<()>,
    ) -> Result<Option<Error>> {
        let verdict = self.gather_vec(evidence, root)?.and_then(|all| judge(all).err());
        Encode::decode(&mut &self.broadcast_vec(&verdict.to_bytes(), root)?[..])
    }

    fn describe(&self, arguments: &str) -> String {
        let operation = self.root.map(|root| Collective::Broadcast { root }.into());
        let mut form = self.form(operation.unwrap_or(Operation::Barrier)).phase(0, None);
        form.names = self.backend.without_names().map(|(_, names)| names).unwrap_or_default();
        let mut text = String::new();
        let _ = Brief::from(&Call::new(form)).write(&mut text, Some(arguments.into()), &[], None);
        text
    }

    /// [`Communicator::split`], as the next call.
    pub(super) fn split(&mut self, color: usize, key: usize) -> Result<Arc<dyn Backend>> {
        let form = self.next(Operation::Split);
        let span = Span::of_form(self.backend, &form);
        span.around(|| self.backend.split_as(form, Some(color), key))?.ok_or_else(super::no_group)
    }
}
