//! Small calls, whose inputs travel in the slots so that each member can compute its own output.

use std::mem::MaybeUninit;
use std::num::NonZeroU64;

use ruccl_core::backend::{Call, Operation, Region, Shares, Site};
use ruccl_core::kernel::{Kernel, Operands};
use ruccl_core::{Collective, CollectiveStats, ElementType, ReduceOp};

use crate::executor::direct;
use crate::planner::{Choice, Planner};

/// In groups up to this size everyone reads everyone's slot. Beyond it, that many reads cost more than
/// a shared counter. Loom can run only a few threads, so to it three ranks are a large group.
pub(super) const SMALL_GROUP: usize = if cfg!(ruccl_loom) { 2 } else { 16 };

/// The largest input that a slot holds. Beyond it, copying twice costs more than a second phase.
const CAPACITY: usize = 2048;

/// The most bytes that a slot holds of a call's names and phase.
const NAMES_CAPACITY: usize = 192;

/// The kind of an all-to-all with uneven shares. Its counts travel before its input: for each member,
/// the bytes that are sent to it and the bytes that are due from it.
const PAIRWISE: usize = 11;
type Counts = [u16; 2];

const PAYLOAD: usize = NAMES_CAPACITY + SMALL_GROUP * size_of::<Counts>() + CAPACITY;

/// All that the members of a small call must agree on, apart from its names and counts, in one word.
/// From the lowest bit: the length of its names, its element type, operator, length, root and kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Signature(NonZeroU64);

const _: () = assert!(NAMES_CAPACITY < 1 << 8 && SMALL_GROUP * CAPACITY < 1 << 16);

impl Signature {
    /// The signature of a call that is small and plain, in a small group.
    #[inline]
    fn of(call: &Call<'_>) -> Option<Self> {
        let (kind, root) = match call.form.operation {
            _ if !matches!(call.form.shares, Shares::Even) => (Self::uneven_kind(call)?, 0),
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

    fn uneven_kind(call: &Call<'_>) -> Option<usize> {
        let is_pairwise = matches!(call.form.shares, Shares::Pairwise { .. })
            && call.form.collective() == Some(Collective::AllToAll);
        let fits = call.output.len() * call.element.size() <= SMALL_GROUP * CAPACITY;
        // A phase of a reduction has an operator that a signature does not hold.
        (is_pairwise && fits && call.form.phase.is_none()).then_some(PAIRWISE)
    }

    #[inline]
    pub(super) fn is_pairwise(self) -> bool {
        self.0.get() >> 48 == PAIRWISE as u64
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
    /// Its names, its counts if it is pairwise, and then its input.
    payload: [MaybeUninit<u8>; PAYLOAD],
}

impl Packed {
    pub(super) const EMPTY: Self =
        Self { signature: None, line: None, payload: [MaybeUninit::uninit(); PAYLOAD] };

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
            // SAFETY: a call with a signature has its input on the host, and that and its names are
            // within their capacities. Having no refusal, it has a count for each member of a small group.
            unsafe {
                write_names(call, |bytes| {
                    next.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
                    next = next.add(bytes.len());
                });
                if let Shares::Pairwise { send, recv } = &call.form.shares {
                    let bytes = |count: usize| (count * call.element.size()) as u16;
                    for (&sent, &due) in send.iter().zip(&**recv) {
                        next.cast::<Counts>().write_unaligned([bytes(sent), bytes(due)]);
                        next = next.add(size_of::<Counts>());
                    }
                }
                next.copy_from_nonoverlapping(
                    call.input.address(),
                    call.input.len() * call.element.size(),
                );
            }
        }
        (self.signature, self.line) = (signature, line);
    }

    /// Writes to each cache line of a payload of `bytes`, but the one with the stamp, which peers watch.
    #[inline]
    pub(super) fn warm(&mut self, bytes: usize) {
        if let Some(lines) = self.payload.get_mut(32..bytes) {
            lines.chunks_mut(64).for_each(|line| _ = line[0].write(0));
        }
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

    /// The bytes that it sends to `peer`, and that it expects from it.
    ///
    /// # Safety
    ///
    /// It holds a call with this `signature`, which is pairwise, and `peer` is a member.
    #[inline]
    unsafe fn counts(&self, signature: Signature, peer: usize) -> [usize; 2] {
        // SAFETY: `fill` wrote the counts for each member after the names.
        let counts = unsafe {
            self.payload
                .as_ptr()
                .add(signature.names_len())
                .cast::<Counts>()
                .add(peer)
                .read_unaligned()
        };
        counts.map(usize::from)
    }
}

/// Runs the part of `member` in an uneven all-to-all, unless any two members disagree on a count. Every
/// member looks at them all, and so all give one answer.
///
/// # Safety
///
/// Every member has packed a call with this `signature`, which is pairwise, and `output`, which is that
/// of this member's call, is lent.
pub(super) unsafe fn run_pairwise<'a>(
    (planner, member): (&Planner, usize),
    signature: Signature,
    output: Region,
    slots: impl Fn(usize) -> &'a Packed,
) -> Option<CollectiveStats> {
    let members = || 0..planner.ranks();
    // SAFETY: each slot holds a call with this signature, and only members are asked about.
    let counts = |of: usize, peer| unsafe { slots(of).counts(signature, peer) };
    if !members().all(|from| members().all(|to| counts(from, to)[0] == counts(to, from)[1])) {
        return None;
    }
    let inputs_start = signature.names_len() + planner.ranks() * size_of::<Counts>();
    let mut next = output.address();
    for from in members() {
        let start = inputs_start + (0..member).map(|to| counts(from, to)[0]).sum::<usize>();
        let [bytes, _] = counts(from, member);
        // SAFETY: a call's counts add up to the lengths of its input, which was packed, and its output.
        unsafe {
            next.copy_from_nonoverlapping(slots(from).payload.as_ptr().add(start).cast(), bytes);
            next = next.add(bytes);
        }
    }
    Some(direct::pairwise_stats(planner.nodes(), |from, to| counts(from, to)[0]))
}

/// A member's last small call, ready to repeat.
pub(super) struct Prepared {
    signature: Signature,
    in_place: bool,
    /// None if the call moves nothing.
    collective: Option<Collective>,
    kernel: Kernel,
    /// The size of a share.
    bytes: usize,
    is_mean: bool,
    stats: CollectiveStats,
}

impl Prepared {
    /// Makes `last` ready for `call`, and returns its signature, unless it needs a leader.
    #[inline]
    pub(super) fn update(
        last: &mut Option<Self>,
        planner: &Planner,
        call: &Call<'_>,
    ) -> Option<Signature> {
        let signature = Signature::of(call)?;
        if last.as_ref().is_none_or(|it| (it.signature, it.in_place) != (signature, call.in_place))
        {
            *last = Some(Self::new(planner, call, signature)?);
        }
        Some(signature)
    }

    fn new(planner: &Planner, call: &Call<'_>, signature: Signature) -> Option<Self> {
        let is_direct =
            matches!(planner.choose(call, false), Ok(None | Some(Choice::Direct { .. })));
        if !is_direct || planner.settings.window_bytes.is_some() {
            return None;
        }
        let (bytes, op) = (call.len * call.element.size(), call.form.op.unwrap_or(ReduceOp::Sum));
        let collective = call.form.collective().filter(|_| bytes > 0);
        let stats = collective.map(|it| direct::stats(it, planner.nodes(), |_| bytes));
        Some(Self {
            signature,
            in_place: call.in_place,
            collective,
            kernel: Kernel::new(call.element, op),
            bytes,
            is_mean: op == ReduceOp::Mean,
            stats: stats.unwrap_or_default(),
        })
    }

    /// Computes the `output` of `member` from the payloads of all `ranks`.
    ///
    /// # Safety
    ///
    /// Every member has packed a call with its signature, which is not pairwise, and `output`, which is
    /// that of this member's call, is lent.
    #[inline]
    pub(super) unsafe fn run<'a>(
        &self,
        (ranks, member): (usize, usize),
        output: Region,
        slots: impl Fn(usize) -> &'a Packed,
    ) -> CollectiveStats {
        let Self { signature, kernel, bytes, is_mean, ref stats, .. } = *self;
        let Some(collective) = self.collective else { return CollectiveStats::default() };
        for share in 0..collective.output_shares(member, ranks) {
            let (peers, read) = direct::sources(collective, ranks, member, share);
            let mut sources = [const { MaybeUninit::<*const u8>::uninit() }; SMALL_GROUP];
            let sources = &mut sources[..peers.len()];
            let offset = signature.names_len() + read * bytes;
            for (pointer, peer) in sources.iter_mut().zip(peers) {
                pointer.write(slots(peer).payload.as_ptr().wrapping_add(offset).cast());
            }
            // SAFETY: each pointer has just been written, and is to a share that its member packed. This
            // member's output has this share.
            unsafe {
                kernel.run(&Operands {
                    sources: std::slice::from_raw_parts(sources.as_ptr().cast(), sources.len()),
                    destinations: &[output.address().add(share * bytes)],
                    bytes,
                    divisor: if is_mean { sources.len() } else { 1 },
                });
            }
        }
        direct::stats_of([stats.transferred_bytes, stats.inter_node_bytes])
    }
}
