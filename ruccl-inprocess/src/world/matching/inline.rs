//! Small calls, whose inputs travel in the slots so that each member can compute its own output.

use std::mem::MaybeUninit;

use ruccl_core::backend::{Call, Operation, Outcome, Shares, Site};
use ruccl_core::kernel::{Kernel, Operands};
use ruccl_core::{Collective, CollectiveStats, ElementType, ReduceOp, Result};

use crate::planner::{Choice, Planner};

/// In groups up to this size everyone reads everyone's slot. Beyond it, that many reads cost more than
/// a shared counter. Loom can run only a few threads, so to it three ranks are a large group.
pub(super) const SMALL_GROUP: usize = if cfg!(ruccl_loom) { 2 } else { 16 };

/// The largest input that a slot holds. Beyond it, copying twice costs more than a second phase.
const CAPACITY: usize = 2048;

/// The most bytes that a slot holds of a call's names and phase.
const NAMES_CAPACITY: usize = 192;

/// All that the members of a small call must agree on, apart from the text of its names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Signature {
    /// None for a barrier.
    collective: Option<Collective>,
    len: u32,
    element: ElementType,
    op: Option<ReduceOp>,
    /// How many bytes its names take, ahead of its input.
    names_len: u16,
}

impl Signature {
    /// The signature of a call that is small, plain and direct. Any other needs a leader.
    #[inline]
    pub(super) fn of(call: &Call<'_>, planner: &Planner) -> Option<Self> {
        let collective = match call.form.operation {
            Operation::Barrier => None,
            Operation::Standard(collective) => Some(collective),
            _ => return None,
        };
        let (size, mut names_len) = (call.element.size(), 0);
        write_names(call, |bytes| names_len += bytes.len());
        let element = call.declared.map_or(call.element, |declared| declared.element());
        let is_plain = call.refusal.is_none()
            && element != ElementType::Plain
            && names_len <= NAMES_CAPACITY
            && call.form.shares == Shares::Even
            && call.shape().is_empty()
            && !(call.input.on_device() || call.output.on_device())
            && call.len.max(call.input.len()) * size <= CAPACITY
            && planner.settings.window_bytes.is_none();
        (is_plain && matches!(planner.choose(call, false), Ok(None | Some(Choice::Direct { .. }))))
            .then_some(Self {
                collective,
                len: call.len as u32,
                element,
                op: call.form.op,
                names_len: names_len as u16,
            })
    }
}

/// Gives `write` the label, the group's name and the phase of `call`, if it has any. No text holds
/// the bytes that separate them.
#[inline]
fn write_names(call: &Call<'_>, mut write: impl FnMut(&[u8])) {
    let form = &call.form;
    if form.names.is_empty() && form.phase.is_none() {
        return;
    }
    for text in [form.names.label(), form.names.group(), form.phase.map(|_| form.method)] {
        write(text.unwrap_or_default().as_bytes());
        write(&[0xfe + u8::from(text.is_some())]);
    }
    write(&form.phase.unwrap_or(0).to_ne_bytes());
}

/// A call as it lies in a slot.
#[repr(C)]
pub(super) struct Packed {
    /// Present if the call can be served from the payloads.
    signature: Option<Signature>,
    /// The line that it must share with its peers.
    pub(super) line: Option<Site>,
    /// Its names, and then its input.
    payload: [MaybeUninit<u8>; NAMES_CAPACITY + CAPACITY],
}

impl Packed {
    pub(super) const EMPTY: Self = Self {
        signature: None,
        line: None,
        payload: [MaybeUninit::uninit(); NAMES_CAPACITY + CAPACITY],
    };

    /// # Safety
    ///
    /// `signature` is that of `call`, whose input is lent.
    #[inline]
    pub(super) unsafe fn fill(
        &mut self,
        call: &Call<'_>,
        signature: Option<Signature>,
        line: Option<Site>,
    ) {
        if signature.is_some() {
            let mut next = self.payload.as_mut_ptr().cast::<u8>();
            // SAFETY: a call with a signature has its input on the host, and both that and its names
            // are within their capacities.
            unsafe {
                write_names(call, |bytes| {
                    next.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
                    next = next.add(bytes.len());
                });
                next.copy_from_nonoverlapping(
                    call.input.address(),
                    call.input.len() * call.element.size(),
                );
            }
        }
        (self.signature, self.line) = (signature, line);
    }

    #[inline]
    fn names_len(&self) -> usize {
        self.signature.map_or(0, |signature| signature.names_len.into())
    }

    /// Whether the two hold one call, which can be served from the payloads.
    #[inline]
    pub(super) fn matches(&self, other: &Self) -> bool {
        // SAFETY: `fill` wrote that many bytes of names when it stored the signature.
        let names = |it: &Self| unsafe {
            std::slice::from_raw_parts(it.payload.as_ptr().cast::<u8>(), it.names_len())
        };
        self.signature.is_some()
            && self.signature == other.signature
            && (self.names_len() == 0 || names(self) == names(other))
    }
}

/// One member's part of each direct plan that it has used.
#[derive(Default)]
pub(super) struct Projections(Vec<Projection>);

struct Projection {
    collective: Collective,
    folds: Vec<Fold>,
    /// The whole plan's traffic for shares of one byte.
    unit_stats: CollectiveStats,
}

/// How one share of the output is made.
struct Fold {
    /// Each a member, and a share of its input.
    sources: Vec<(usize, usize)>,
    share: usize,
    divisor: usize,
}

impl Projections {
    /// Computes the output of `member` from every member's payload.
    ///
    /// # Safety
    ///
    /// Every member has packed a call with this one's signature, and the output is lent.
    #[inline]
    pub(super) unsafe fn run<'a>(
        &mut self,
        planner: &Planner,
        member: usize,
        call: &Call<'_>,
        slots: impl Fn(usize) -> &'a Packed,
    ) -> Result<Outcome> {
        let mut outcome = Outcome::default();
        let bytes = call.len * call.element.size();
        let Some(collective) = call.form.collective().filter(|_| bytes > 0) else {
            return Ok(outcome);
        };
        let Projection { folds, unit_stats, .. } = self.get(planner, member, collective)?;
        let op = call.form.op.unwrap_or(ReduceOp::Sum);
        let (kernel, input) = (Kernel::new(call.element, op), slots(member).names_len());
        for fold in folds {
            let mut sources = [const { MaybeUninit::<*const u8>::uninit() }; SMALL_GROUP];
            let sources = &mut sources[..fold.sources.len()];
            for (pointer, &(peer, share)) in sources.iter_mut().zip(&fold.sources) {
                pointer
                    .write(slots(peer).payload.as_ptr().wrapping_add(input + share * bytes).cast());
            }
            // SAFETY: each pointer has just been written. The plan reads only shares that the
            // members packed, and writes only shares that this member's output has.
            unsafe {
                kernel.run(&Operands {
                    sources: std::slice::from_raw_parts(sources.as_ptr().cast(), sources.len()),
                    destinations: &[call.output.address().add(fold.share * bytes)],
                    bytes,
                    divisor: if op == ReduceOp::Mean { fold.divisor } else { 1 },
                });
            }
        }
        outcome.stats.steps = unit_stats.steps;
        outcome.stats.transferred_bytes = unit_stats.transferred_bytes * bytes;
        outcome.stats.inter_node_bytes = unit_stats.inter_node_bytes * bytes;
        Ok(outcome)
    }

    #[inline]
    fn get(
        &mut self,
        planner: &Planner,
        member: usize,
        collective: Collective,
    ) -> Result<&Projection> {
        let known = self.0.iter().position(|projection| projection.collective == collective);
        if known.is_none() {
            self.0.push(Projection::new(planner, member, collective)?);
        }
        Ok(&self.0[known.unwrap_or(self.0.len() - 1)])
    }
}

impl Projection {
    /// Out of place and unsharded, a direct plan moves whole shares from inputs to outputs.
    #[cold]
    fn new(planner: &Planner, member: usize, collective: Collective) -> Result<Self> {
        let compiled = planner.compile(Choice::Direct { collective, sharded: false }, false)?;
        let program = &compiled.program;
        let mut folds = Vec::new();
        for step in program.lanes().iter().flat_map(|lane| program.moves(lane)) {
            let (reads, writes) = program.operands(step);
            folds.extend(writes.iter().filter(|write| write.rank() == member).map(|write| Fold {
                sources: reads.iter().map(|read| (read.rank(), read.slot())).collect(),
                share: write.slot(),
                divisor: step.divisor(),
            }));
        }
        Ok(Self { collective, folds, unit_stats: program.stats(|_| 1) })
    }
}
