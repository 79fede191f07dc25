//! Comparing, across ranks, those arguments of a method that never reach the back end.

use std::hash::{DefaultHasher, Hasher};

use super::phases::Phases;
use crate::backend::{Brief, Call, Encode, Operation, Summary, judge};
use crate::{Collective, Element, Error, ReduceOp, Result};

impl Phases<'_> {
    /// Checks that `summary` is the same on every rank. Reports show it as `arguments`.
    pub(super) fn agree(&self, mut summary: Summary, arguments: &str) -> Result<()> {
        // Every call has the method's root, which may come from another line.
        let root = self.root.unwrap_or(0);
        // The summaries themselves travel only if their digests differ.
        let mut hasher = DefaultHasher::new();
        hasher.write(&summary.to_bytes());
        let mut extremes = [hasher.finish(), !hasher.finish()];
        let form = self.form(Collective::Reduce { root }).op(ReduceOp::Max);
        self.on_host().in_place(form, &mut extremes)?;
        self.on_host().in_place(self.form(Collective::Broadcast { root }), &mut extremes)?;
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

    /// Gathers every rank's `evidence`, runs `judge` on `root`, and returns its error on every
    /// rank.
    pub(super) fn judge_on<T: Element>(
        &self,
        root: usize,
        evidence: &[T],
        judge: impl FnOnce(Vec<Vec<T>>) -> Result<()>,
    ) -> Result<Option<Error>> {
        let verdict = self.gather_vec(evidence, root)?.and_then(|all| judge(all).err());
        Encode::decode(&mut &self.broadcast_vec(&verdict.to_bytes(), root)?[..])
    }

    fn describe(&self, arguments: &str) -> String {
        let operation = self.root.map(|root| Collective::Broadcast { root }.into());
        let mut form = self.form(operation.unwrap_or(Operation::Barrier));
        (form.names, form.phase) = (self.context.names.clone(), Some(0));
        let mut text = String::new();
        let _ = Brief::from(&Call::new(form)).write(&mut text, Some(arguments.into()), &[], None);
        text
    }
}
