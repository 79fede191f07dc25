//! A simple call in one word, by which members can tell that they agree without a leader.

use std::num::NonZeroU64;

use ruccl_core::backend::{Call, Counts, Key, Operation};
use ruccl_core::{Collective, ElementType};

/// In groups up to this size everyone reads everyone's slot. Beyond it, that many reads cost more than
/// a shared counter. Loom can run only a few threads, so to it three ranks are a large group.
pub(crate) const SMALL_GROUP: usize = if cfg!(ruccl_loom) { 2 } else { 16 };

/// The largest input that a slot holds. Beyond it, copying twice costs more than lending the buffers.
pub(crate) const CAPACITY: usize = 2048;

/// The most bytes that a slot holds of a call's names, phase and struct type.
pub(crate) const NAMES_CAPACITY: usize = 192;

/// The kind of an all-to-all with uneven shares, which must be small.
const PAIRWISE: usize = 11;

/// What is added to the kind of a call whose input is too large for a slot.
const STRIPED: usize = 0x80;

/// The key of a call in one word, apart from its names, phase and struct type, which follow it in a slot.
/// From the lowest bit: the length of its names, its element type, operator, length, root and kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Signature(NonZeroU64);

const _: () = assert!(NAMES_CAPACITY < 1 << 8 && SMALL_GROUP <= 1 << 8);

impl Signature {
    /// The signature of a simple call in a small group of `ranks`.
    #[inline]
    pub(crate) fn of(call: &Call<'_>, ranks: usize) -> Option<Self> {
        #[rustfmt::skip]
        let key @ Key {
            operation, element, op, len, counts, shape, terms, is_translation,
            // These are what `write_names` gives.
            group_name: _, label: _, phase: _,
        } = call.key();
        let len = len?;
        // The shares are those of the largest input, since only the root of a scatter has one.
        let (kind, root, shares) = match *operation? {
            _ if counts != Counts::Even => (Self::uneven_kind(call)?, 0, 0),
            Operation::Barrier if call.input.is_empty() => (1, 0, 0),
            Operation::Standard(Collective::Broadcast { root }) => (2, root, 1),
            Operation::Standard(Collective::Reduce { root }) => (3, root, 1),
            Operation::Standard(Collective::AllReduce) => (4, 0, 1),
            Operation::Standard(Collective::Gather { root }) => (5, root, 1),
            Operation::Standard(Collective::Scatter { root }) => (6, root, ranks),
            Operation::Standard(Collective::AllGather) => (7, 0, 1),
            Operation::Standard(Collective::ReduceScatter) => (8, 0, ranks),
            Operation::Standard(Collective::AllToAll) => (9, 0, ranks),
            Operation::Standard(Collective::Scan) => (10, 0, 1),
            _ => return None,
        };
        let names_len = names_len(key);
        let is_simple = call.refusal.is_none()
            && !is_translation
            && names_len <= NAMES_CAPACITY
            && shape.is_empty()
            && terms.is_empty()
            && !(call.input.on_device() || call.output.on_device())
            && len < 1 << 24;
        let is_striped = len.saturating_mul(shares * call.element.size()) > CAPACITY;
        let op = op.map_or(0xff, |op| op as usize);
        let fields = [
            (names_len, 0),
            (type_code(element).into(), 8),
            (op, 16),
            (len, 24),
            (root, 48),
            (kind + usize::from(is_striped) * STRIPED, 56),
        ];
        let word = fields.iter().fold(0, |word, &(field, shift)| word | (field as u64) << shift);
        NonZeroU64::new(word).filter(|_| is_simple).map(Self)
    }

    fn uneven_kind(call: &Call<'_>) -> Option<usize> {
        let is_pairwise = call.key().counts == Counts::Pairwise
            && call.form.collective() == Some(Collective::AllToAll);
        let [input, output] = [call.input, call.output].map(|it| it.len() * call.element.size());
        let fits = input <= CAPACITY && output <= SMALL_GROUP * CAPACITY;
        // A phase of a reduction has an operator that a signature does not hold.
        (is_pairwise && fits && call.form.phase.is_none()).then_some(PAIRWISE)
    }

    #[inline]
    pub(crate) fn is_pairwise(self) -> bool {
        self.0.get() >> 56 == PAIRWISE as u64
    }

    /// Whether the slots say where the buffers are, and do not hold the inputs.
    #[inline]
    pub(crate) fn is_striped(self) -> bool {
        self.0.get() >> 56 >= STRIPED as u64
    }

    #[inline]
    pub(crate) fn names_len(self) -> usize {
        usize::from(self.0.get() as u8)
    }
}

/// The code of a built-in type. All structs have one more code, and [`write_names`] tells them apart.
#[inline]
pub(crate) fn type_code(element: ElementType) -> u8 {
    element.code().unwrap_or(u8::MAX)
}

/// How many bytes [`write_names`] gives.
#[inline(always)]
pub(crate) fn names_len(key: Key<'_>) -> usize {
    let mut len = 0;
    write_names(key, |bytes| len += bytes.len());
    len
}

/// Gives `write` the struct type, the label, the group's name and the phase of `key`, if it has any. No text
/// holds the bytes that separate them.
#[inline(always)]
pub(crate) fn write_names(key: Key<'_>, mut write: impl FnMut(&[u8])) {
    if let ElementType::Plain(plain) = key.element {
        // With the size here, no collision of fingerprints could make two lengths differ in bytes.
        write(
            [plain.fingerprint(), key.element.size() as u64].map(u64::to_ne_bytes).as_flattened(),
        );
    }
    let texts = [key.label, key.group_name, key.phase.map(|(method, _)| method)];
    if texts.iter().all(Option::is_none) {
        return;
    }
    for text in texts {
        write(text.unwrap_or_default().as_bytes());
        write(&[0xfe + u8::from(text.is_some())]);
    }
    write(&key.phase.map_or(0, |(_, number)| number).to_ne_bytes());
}
