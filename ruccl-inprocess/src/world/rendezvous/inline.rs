//! Calls that need no leader. A small one's input travels in its slot, so that each member can compute its
//! own output. A larger one's slot says where its buffers are.

use std::mem::MaybeUninit;

use ruccl_core::backend::{Call, Region, Shares, Site};
use ruccl_core::kernel::{Kernel, Operands};
use ruccl_core::{Collective, CollectiveStats, ReduceOp};

use super::signature::{CAPACITY, NAMES_CAPACITY, SMALL_GROUP, Signature, write_names};
use crate::executor::direct;
use crate::planner::{Choice, Planner};

/// For each member, a pairwise call's counts: the bytes that are sent to it and that are due from it.
type Counts = [u16; 2];

const PAYLOAD: usize = NAMES_CAPACITY + SMALL_GROUP * size_of::<Counts>() + CAPACITY;

const _: () = assert!(SMALL_GROUP * CAPACITY < 1 << 16);

/// A call as it lies in a slot.
#[repr(C)]
pub(crate) struct Packed {
    /// Present if the call can be served from the payloads.
    signature: Option<Signature>,
    /// The line that it must share with its peers.
    pub(crate) line: Option<Site>,
    /// Its names, its counts if it is pairwise, and then its input, or both regions if it is striped.
    payload: [MaybeUninit<u8>; PAYLOAD],
}

impl Packed {
    pub(crate) const EMPTY: Self =
        Self { signature: None, line: None, payload: [MaybeUninit::uninit(); PAYLOAD] };

    /// # Safety
    ///
    /// `signature` is that of `call`, whose input is lent.
    #[inline]
    pub(crate) unsafe fn fill(
        &mut self,
        call: &Call<'_>,
        signature: Option<Signature>,
        line: Option<Site>,
    ) {
        if let Some(signature) = signature {
            let mut next = self.payload.as_mut_ptr().cast::<u8>();
            // SAFETY: a call with a signature has its input on the host. Its names are within their capacity,
            // and so is its input unless it is striped. Having no refusal, it has a count for each member.
            unsafe {
                if signature.names_len() > 0 {
                    write_names(call.key(), |bytes| {
                        next.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
                        next = next.add(bytes.len());
                    });
                }
                if let Shares::Pairwise { send, recv } = &call.form.shares {
                    let bytes = |count: usize| (count * call.element.size()) as u16;
                    for (&sent, &due) in send.iter().zip(&**recv) {
                        next.cast::<Counts>().write_unaligned([bytes(sent), bytes(due)]);
                        next = next.add(size_of::<Counts>());
                    }
                }
                if signature.is_striped() {
                    next.cast::<[Region; 2]>().write_unaligned([call.input, call.output]);
                } else {
                    let bytes = call.input.len() * call.element.size();
                    next.copy_from_nonoverlapping(call.input.address(), bytes);
                }
            }
        }
        (self.signature, self.line) = (signature, line);
    }

    /// Writes to each cache line of a payload of `bytes`, but the one with the stamp, which peers watch.
    #[inline]
    pub(crate) fn warm(&mut self, bytes: usize) {
        if let Some(lines) = self.payload.get_mut(32..bytes) {
            lines.chunks_mut(64).for_each(|line| _ = line[0].write(0));
        }
    }

    /// Whether the two hold one call, with this `signature`.
    #[inline]
    pub(crate) fn matches(&self, other: &Self, signature: Signature) -> bool {
        // SAFETY: `fill` wrote that many bytes of names when it stored the signature.
        let names = |it: &Self| unsafe {
            std::slice::from_raw_parts(it.payload.as_ptr().cast::<u8>(), signature.names_len())
        };
        self.signature == Some(signature)
            && other.signature == Some(signature)
            && (signature.names_len() == 0 || names(self) == names(other))
    }

    /// Its input and output.
    ///
    /// # Safety
    ///
    /// It holds a call with this `signature`, which is striped.
    #[inline]
    pub(crate) unsafe fn regions(&self, signature: Signature) -> [Region; 2] {
        // SAFETY: `fill` wrote them after the names.
        unsafe {
            self.payload.as_ptr().add(signature.names_len()).cast::<[Region; 2]>().read_unaligned()
        }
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
pub(crate) unsafe fn run_pairwise<'a>(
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

/// A member's last call without a leader, ready to repeat.
pub(crate) struct Prepared {
    signature: Signature,
    in_place: bool,
    /// The size of an element, which a signature leaves open for a struct.
    element_size: usize,
    /// None if the call moves nothing.
    collective: Option<Collective>,
    kernel: Kernel,
    /// The size of a share.
    bytes: usize,
    is_mean: bool,
    pub(crate) stats: CollectiveStats,
}

impl Prepared {
    /// Makes `last` ready for `call`, and returns its signature, unless it needs a leader.
    #[inline]
    pub(crate) fn update(
        last: &mut Option<Self>,
        planner: &Planner,
        call: &Call<'_>,
    ) -> Option<Signature> {
        let signature = Signature::of(call, planner.ranks())?;
        let is_same = |it: &Self| {
            (it.signature, it.in_place, it.element_size)
                == (signature, call.in_place, call.element.size())
        };
        if !last.as_ref().is_some_and(is_same) {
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
        let in_all = |it| bytes.saturating_mul(direct::shares(it, planner.ranks()));
        if signature.is_striped()
            && planner.settings.is_worth_a_leader(collective.map_or(0, in_all))
        {
            return None;
        }
        let stats = collective.map(|it| direct::stats(it, planner.nodes(), |_| bytes));
        Some(Self {
            signature,
            in_place: call.in_place,
            element_size: call.element.size(),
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
    /// Every member has packed a call with its signature, which is neither pairwise nor striped, and
    /// `output`, which is that of this member's call, is lent.
    #[inline]
    pub(crate) unsafe fn run<'a>(
        &self,
        (ranks, member): (usize, usize),
        output: Region,
        slots: impl Fn(usize) -> &'a Packed,
    ) -> CollectiveStats {
        let Self { signature, ref kernel, bytes, is_mean, ref stats, .. } = *self;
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
