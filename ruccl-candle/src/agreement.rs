//! Comparing the ranks' calls in terms of tensors.
//!
//! A communicator checks flat buffers, which would let through ranks that gather along different
//! dimensions. And one call on tensors may be several on buffers, so the ranks must agree first.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::panic::Location;

use candle_core::Tensor;
use ruccl_core::backend::{Summary, judge};
use ruccl_core::{Communicator, Error, ErrorKind, ReduceOp, Result};

/// The kinds of refusal that keep their identity between ranks.
const KINDS: [ErrorKind; 6] = [
    ErrorKind::TooLarge,
    ErrorKind::InvalidArgument,
    ErrorKind::InvalidLength,
    ErrorKind::OutOfBounds,
    ErrorKind::Unsupported,
    ErrorKind::UnsupportedOperator,
];

/// What must be the same on every rank.
#[derive(Hash)]
pub(crate) struct Terms {
    pub(crate) name: &'static str,
    /// The arguments apart from the tensor, each after a comma.
    pub(crate) arguments: String,
    pub(crate) dtype: &'static str,
    pub(crate) shape: String,
}

impl Terms {
    pub(crate) fn new(name: &'static str, tensor: &Tensor, arguments: String) -> Self {
        Self {
            name,
            arguments,
            dtype: tensor.dtype().as_str(),
            shape: format!("{:?}", tensor.dims()),
        }
    }
}

/// Whether every rank has the same `terms`. A rank with none agrees with nobody.
#[track_caller]
pub(crate) fn alike(comm: &impl Communicator, terms: Option<impl Hash>) -> Result<bool> {
    let mut extremes = terms.map_or([u64::MAX; 2], |terms| {
        let mut hasher = DefaultHasher::new();
        terms.hash(&mut hasher);
        [hasher.finish(), !hasher.finish()]
    });
    comm.all_reduce(&mut extremes, ReduceOp::Max)?;
    Ok(extremes[0] == !extremes[1])
}

/// Returns `prepared`, unless any rank has failed to prepare or has other `terms`.
#[track_caller]
pub(crate) fn agree<T>(comm: &impl Communicator, terms: &Terms, prepared: Result<T>) -> Result<T> {
    if !alike(comm, prepared.is_ok().then_some(terms))? {
        let notes = comm.all_gather_vec(write(terms, prepared.as_ref().err()).as_bytes())?;
        let summaries: Vec<_> =
            notes.iter().map(|note| read(&String::from_utf8_lossy(note))).collect();
        judge(&summaries, comm.members(), &"a call on tensors")?;
    }
    prepared
}

#[track_caller]
fn write(Terms { name, arguments, dtype, shape }: &Terms, refusal: Option<&Error>) -> String {
    let (file, line) = (Location::caller().file(), Location::caller().line());
    let text = format!("{name}({shape} x {dtype}{arguments}) at {file}:{line}");
    let refusal = refusal.map(|error| format!("{:?}\0{error}", error.kind())).unwrap_or_default();
    format!("{text}\0{name}{arguments}\0{dtype}\0{shape}\0{refusal}")
}

fn read(note: &str) -> Summary {
    let mut fields = note.splitn(6, '\0').map(str::to_owned);
    let [text, operation, dtype, shape, kind, refusal] =
        std::array::from_fn(|_| fields.next().unwrap_or_default());
    let known = KINDS.into_iter().find(|known| format!("{known:?}") == kind);
    let unused = String::new;
    let mut summary = Summary::default();
    summary.text = text;
    // The operator, root, length and counts come between, and here are part of the others.
    summary.aspects = vec![operation, dtype, unused(), unused(), unused(), unused(), shape];
    summary.refusal =
        (!kind.is_empty()).then(|| Error::new(known.unwrap_or(ErrorKind::Other), refusal));
    summary
}
