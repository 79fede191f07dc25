//! Small calls, whose inputs travel in the slots so that each member can compute its own output.

use std::mem::MaybeUninit;
use std::num::NonZeroU64;

use ruccl_core::backend::{Call, Operation, Region, Shares, Site};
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

/// All that the members of a small call must agree on, apart from the text of its names, in one word.
/// From the lowest bit: the length of its names, its element type, operator, length, root and kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Signature(NonZeroU64);

const _: () = assert!(NAMES_CAPACITY < 1 << 8 && CAPACITY < 1 << 16 && SMALL_GROUP < 1 << 8);

impl Signature {
    /// The signature of a call that is small and plain, in a small group.
    #[inline]
    fn of(call: &Call<'_>) -> Option<Self> {
        let (kind, root) = match call.form.operation {
            Operation::Barrier => (1, 0),
            Operation::Standard(Collective::Broadcast { root }) => (2, root),
            Operation::Standard(Collective::Reduce { root }) => (3, root),
            Operation::Standard(Collective::AllReduce) => (4, 0),
            Operation::Standard(Collective::Gather { root }) => (5, root),
            Operation::Standard(Collective::Scatter { root }) => (6, root),
            Operation::Standard(Collective::AllGather) => (7, 0),
            Operation::Standard(Collective::ReduceScatter) => (8, 0),
            Operation::Standard(Collective::AllToAll) => (9, 0),
            Operation::Standard(Collective::Scan) => (10, 0),
            _ => return None,
        };
        let mut names_len = 0;
        write_names(call, |bytes| names_len += bytes.len());
        let element = call.declared.map_or(call.element, |declared| declared.element());
        let is_plain = call.refusal.is_none()
            && element != ElementType::Plain
            && call.form.names.original().is_none()
            && names_len <= NAMES_CAPACITY
            && matches!(call.form.shares, Shares::Even)
            && call.shape().is_empty()
            && !(call.input.on_device() || call.output.on_device())
            && call.len.max(call.input.len()) * call.element.size() <= CAPACITY;
        let op = call.form.op.map_or(0xff, |op| op as usize);
        let fields = [
            (names_len, 0),
            (element as usize, 8),
            (op, 16),
            (call.len, 24),
            (root, 40),
            (kind, 48),
        ];
        let word = fields.iter().fold(0, |word, &(field, shift)| word | (field as u64) << shift);
        NonZeroU64::new(word).filter(|_| is_plain).map(Self)
    }

    #[inline]
    fn names_len(self) -> usize {
        usize::from(self.0.get() as u8)
    }
}

/// Gives `write` the label, the group's name and the phase of `call`, if it has any. No text holds
/// the bytes that separate them.
#[inline(always)]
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

    /// Whether the two hold one call, with this `signature`.
    #[inline]
    pub(super) fn matches(&self, other: &Self, signature: Signature) -> bool {
        // SAFETY: `fill` wrote that many bytes of names when it stored the signature.
        let names = |it: &Self| unsafe {
            std::slice::from_raw_parts(it.payload.as_ptr().cast::<u8>(), signature.names_len())
        };
        self.signature == Some(signature)
            && other.signature == Some(signature)
            && (signature.names_len() == 0 || names(self) == names(other))
    }
}

/// One member's part of each direct plan that it has used, and its last small call, ready to repeat.
#[derive(Default)]
pub(super) struct Projections {
    known: Vec<Projection>,
    last: Option<Prepared>,
}

struct Prepared {
    signature: Signature,
    in_place: bool,
    /// An index into the known projections, unless the call moves nothing.
    projection: Option<usize>,
    kernel: Kernel,
    /// The size of a share.
    bytes: usize,
    is_mean: bool,
}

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
    /// Gets ready for `call` of `member`, and returns its signature, unless it needs a leader.
    #[inline]
    pub(super) fn prepare(
        &mut self,
        planner: &Planner,
        member: usize,
        call: &Call<'_>,
    ) -> Option<Signature> {
        let signature = Signature::of(call)?;
        if self
            .last
            .as_ref()
            .is_none_or(|it| (it.signature, it.in_place) != (signature, call.in_place))
        {
            self.last = Some(self.prepare_another(planner, member, call, signature)?);
        }
        Some(signature)
    }

    fn prepare_another(
        &mut self,
        planner: &Planner,
        member: usize,
        call: &Call<'_>,
        signature: Signature,
    ) -> Option<Prepared> {
        let is_direct =
            matches!(planner.choose(call, false), Ok(None | Some(Choice::Direct { .. })));
        if !is_direct || planner.settings.window_bytes.is_some() {
            return None;
        }
        let (bytes, op) = (call.len * call.element.size(), call.form.op.unwrap_or(ReduceOp::Sum));
        let mut projection = None;
        if let Some(collective) = call.form.collective().filter(|_| bytes > 0) {
            projection = self.known.iter().position(|known| known.collective == collective);
            if projection.is_none() {
                self.known.push(Projection::new(planner, member, collective).ok()?);
                projection = Some(self.known.len() - 1);
            }
        }
        let (kernel, is_mean) = (Kernel::new(call.element, op), op == ReduceOp::Mean);
        Some(Prepared { signature, in_place: call.in_place, projection, kernel, bytes, is_mean })
    }

    /// Computes `output` from every member's payload.
    ///
    /// # Safety
    ///
    /// Every member has packed a call with the signature that was last prepared, and `output`, which is
    /// that of this member's call, is lent.
    #[inline]
    pub(super) unsafe fn run<'a>(
        &self,
        output: Region,
        slots: impl Fn(usize) -> &'a Packed,
    ) -> CollectiveStats {
        let mut stats = CollectiveStats::default();
        let Some(Prepared { signature, projection: Some(index), kernel, bytes, is_mean, .. }) =
            self.last
        else {
            return stats;
        };
        let Projection { folds, unit_stats, .. } = &self.known[index];
        for fold in folds {
            let mut sources = [const { MaybeUninit::<*const u8>::uninit() }; SMALL_GROUP];
            let sources = &mut sources[..fold.sources.len()];
            for (pointer, &(peer, share)) in sources.iter_mut().zip(&fold.sources) {
                let offset = signature.names_len() + share * bytes;
                pointer.write(slots(peer).payload.as_ptr().wrapping_add(offset).cast());
            }
            // SAFETY: each pointer has just been written. The plan reads only shares that the
            // members packed, and writes only shares that this member's output has.
            unsafe {
                kernel.run(&Operands {
                    sources: std::slice::from_raw_parts(sources.as_ptr().cast(), sources.len()),
                    destinations: &[output.address().add(fold.share * bytes)],
                    bytes,
                    divisor: if is_mean { fold.divisor } else { 1 },
                });
            }
        }
        stats.steps = unit_stats.steps;
        stats.transferred_bytes = unit_stats.transferred_bytes * bytes;
        stats.inter_node_bytes = unit_stats.inter_node_bytes * bytes;
        stats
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
