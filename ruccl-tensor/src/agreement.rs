//! Comparing the ranks' calls in terms of tensors.
//!
//! A communicator checks flat buffers, which would let through ranks that gather along different
//! dimensions. And one call on tensors may be several on buffers, so the ranks must agree first.

use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};

use ruccl_core::backend::{Encode, Summary, judge};
use ruccl_core::{Communicator, Result};

use crate::{Caller, TensorType};

/// Tells a call from every other, even from the same line. It is the same on all of the call's ranks.
pub(crate) type CallId = u64;

/// What must be the same on every rank, and who asks.
#[derive(Debug)]
pub(crate) struct Terms {
    pub(crate) caller: Caller,
    /// The arguments apart from the tensor, each after a comma.
    pub(crate) arguments: String,
    pub(crate) dtype: &'static str,
    /// An extent that may differ between ranks is absent.
    pub(crate) shape: Vec<Option<usize>>,
    /// In a backward pass, the call that this is the gradient of.
    pub(crate) forward: Option<CallId>,
}

impl Hash for Terms {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (self.caller.method, &self.arguments, self.dtype, &self.shape, self.forward).hash(hasher);
    }
}

impl Terms {
    pub(crate) fn new(caller: Caller, tensor: &TensorType, arguments: String) -> Self {
        let shape = tensor.dims.iter().copied().map(Some).collect();
        Self { caller, arguments, dtype: tensor.dtype, shape, forward: None }
    }

    /// The call as reports show it, with the names that `comm` gives it.
    pub(crate) fn text(&self, comm: &impl Communicator) -> String {
        let Self { caller: Caller { method, site }, arguments, dtype, .. } = self;
        let extent = |extent: &Option<usize>| extent.map_or("_".into(), |it| it.to_string());
        let shape = Vec::from_iter(self.shape.iter().map(extent)).join(", ");
        let names = comm.names();
        let label = names.label().map(|it| format!(" labelled {it:?}")).unwrap_or_default();
        let group = names.group().map(|it| format!(" on {it:?}")).unwrap_or_default();
        let (file, line) = (site.file(), site.line());
        format!("{method}([{shape}] x {dtype}{arguments}){label}{group} at {file}:{line}")
    }

    fn summary(&self, comm: &impl Communicator) -> Summary {
        let mut summary = Summary::default()
            .with("operation", (self.caller.method, &self.arguments, self.forward))
            .with("element type", self.dtype)
            .with("shape", &self.shape);
        summary.text = self.text(comm);
        summary
    }
}

/// The call's id, if every rank has the same `terms`. A rank with none agrees with nobody.
pub(crate) fn alike(comm: &impl Communicator, terms: Option<impl Hash>) -> Result<Option<CallId>> {
    let hash = terms.map_or(0, |terms| {
        let mut hasher = DefaultHasher::new();
        terms.hash(&mut hasher);
        hasher.finish() | 1
    });
    // A communicator keeps no count that could serve, so rank 0 draws the id at random.
    let mut all = vec![0; 2 * comm.world_size()];
    comm.all_gather(&[hash, RandomState::new().hash_one(())], &mut all)?;
    Ok((hash != 0 && all.iter().step_by(2).all(|&theirs| theirs == hash)).then_some(all[1]))
}

/// Returns `prepared` and the call's id, unless any rank has failed to prepare or has other `terms`.
///
/// The ranks talk on `attributed`, which [`Caller::on`] made of the user's `comm`.
pub(crate) fn agree<C: Communicator, T>(
    (comm, attributed): (&C, &C),
    terms: &Terms,
    prepared: Result<T>,
) -> Result<(T, CallId)> {
    if let Some(id) = alike(attributed, prepared.is_ok().then_some(terms))? {
        return Ok((prepared?, id));
    }
    let mut summary = terms.summary(comm);
    summary.refusal = prepared.as_ref().err().cloned();
    let all = attributed.all_gather_vec(&summary.to_bytes())?;
    let summaries = all.iter().map(|bytes| Summary::decode(&mut &bytes[..]));
    judge(&summaries.collect::<Result<Vec<_>>>()?, comm.members(), &"a call on tensors")?;
    // Only hashes differed, as they may between programs from two compilers.
    let id = alike(attributed, Some(()))?;
    Ok((prepared?, id.unwrap_or_default()))
}

/// Checks `root`, and returns the handle on which to compare the rest of a rooted call. A root
/// may come from its own line, but only in a rooted or a labelled call.
pub fn agree_on_root<C: Communicator>(attributed: &C, root: usize) -> Result<C> {
    attributed.broadcast(&mut [0u8; 0], root)?;
    Ok(attributed.with_label("shapes"))
}
