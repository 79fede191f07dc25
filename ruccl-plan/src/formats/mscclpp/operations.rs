//! What each operation does, and which operands it takes.

use super::model::{ChannelType, Operation};
use crate::formats::check::Label;

/// Whose memory an operand is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Locality {
    Local,
    Remote,
    /// The same range on every rank of a switch channel's group.
    Switch,
}

/// What an operand must be.
#[derive(Clone, Copy)]
pub(super) struct OperandType {
    pub(super) locality: Locality,
    pub(super) is_packet: bool,
}

const LOCAL: OperandType = OperandType { locality: Locality::Local, is_packet: false };
const REMOTE: OperandType = OperandType { locality: Locality::Remote, is_packet: false };
const SWITCH: OperandType = OperandType { locality: Locality::Switch, is_packet: false };
const PACKETS: OperandType = OperandType { is_packet: true, ..LOCAL };
const REMOTE_PACKETS: OperandType = OperandType { is_packet: true, ..REMOTE };
const SWITCH_PACKETS: OperandType = OperandType { is_packet: true, ..SWITCH };

/// The operands that a list starts with, and what any number of further ones may be.
#[derive(Clone, Copy)]
pub(super) struct Operands(&'static [OperandType], Option<OperandType>);

#[derive(Clone, Copy)]
pub(super) enum Effect {
    /// The sum of all sources goes to every destination. It waits for the packets that it reads.
    Fold(Operands, Operands),
    /// Each source goes to the destination in the same place of its list.
    Pairs(OperandType, OperandType),
    Signal,
    Wait,
    Flush,
    Barrier,
    Acquire,
    Release,
    Pipeline,
    /// The threads of the block wait for each other.
    Nop,
    /// The compiler can write it, but the runtime does not load it.
    Refused,
}

const fn only(types: &'static [OperandType]) -> Operands {
    Operands(types, None)
}

const fn then(types: &'static [OperandType], more: OperandType) -> Operands {
    Operands(types, Some(more))
}

const EFFECTS: &[(&str, Effect)] = &[
    ("copy", Effect::Fold(only(&[LOCAL]), only(&[LOCAL]))),
    ("put", Effect::Pairs(LOCAL, REMOTE)),
    ("pws", Effect::Pairs(LOCAL, REMOTE)),
    ("pwsf", Effect::Pairs(LOCAL, REMOTE)),
    ("get", Effect::Pairs(REMOTE, LOCAL)),
    ("re", Effect::Fold(then(&[LOCAL], LOCAL), only(&[LOCAL]))),
    ("res", Effect::Fold(then(&[LOCAL], LOCAL), then(&[LOCAL], REMOTE))),
    ("rre", Effect::Fold(then(&[LOCAL], REMOTE), only(&[LOCAL]))),
    ("rres", Effect::Fold(then(&[LOCAL], REMOTE), then(&[LOCAL], REMOTE))),
    ("glres", Effect::Fold(only(&[SWITCH]), only(&[SWITCH]))),
    ("gstore", Effect::Fold(only(&[LOCAL]), only(&[SWITCH]))),
    ("glre", Effect::Refused),
    ("cpkt", Effect::Fold(only(&[LOCAL]), only(&[PACKETS]))),
    ("upkt", Effect::Fold(only(&[PACKETS]), only(&[LOCAL]))),
    ("ppkt", Effect::Pairs(LOCAL, REMOTE_PACKETS)),
    ("rppkt", Effect::Fold(only(&[PACKETS]), then(&[REMOTE_PACKETS], REMOTE_PACKETS))),
    ("repkt", Effect::Fold(then(&[LOCAL], PACKETS), only(&[LOCAL]))),
    ("respkt", Effect::Fold(then(&[LOCAL], PACKETS), then(&[LOCAL], REMOTE_PACKETS))),
    ("recpkt", Effect::Fold(then(&[LOCAL], PACKETS), only(&[LOCAL, PACKETS]))),
    ("recspkt", Effect::Fold(then(&[LOCAL], PACKETS), then(&[LOCAL, PACKETS], REMOTE_PACKETS))),
    ("gstorepkt", Effect::Fold(only(&[PACKETS]), only(&[SWITCH_PACKETS]))),
    ("signal", Effect::Signal),
    ("rlxsignal", Effect::Signal),
    ("wait", Effect::Wait),
    ("rlxwait", Effect::Wait),
    ("flush", Effect::Flush),
    ("nop", Effect::Nop),
    ("barrier", Effect::Barrier),
    ("sem_acquire", Effect::Acquire),
    ("sem_release", Effect::Release),
    ("pipeline", Effect::Pipeline),
];

impl Operands {
    /// The type of each of `len` operands, if the list may be that long.
    pub(super) fn types(self, len: usize) -> Option<Vec<OperandType>> {
        let Self(first, more) = self;
        let types: Vec<_> = first.iter().chain(more.iter().cycle()).copied().take(len).collect();
        (types.len() == len && len >= first.len()).then_some(types)
    }
}

impl Operation {
    fn entry(&self) -> Option<(&'static str, Effect)> {
        EFFECTS.iter().copied().find(|entry| entry.0 == self.name)
    }

    pub(super) fn effect(&self) -> Option<Effect> {
        match (self.name.as_str(), self.channel_type()) {
            // A port cannot make packets. It sends those that are there, without waiting for them.
            ("ppkt", ChannelType::Port) => Some(Effect::Pairs(PACKETS, REMOTE_PACKETS)),
            _ => self.entry().map(|entry| entry.1),
        }
    }

    pub(super) fn uses_packets(&self) -> bool {
        self.name.ends_with("pkt")
    }

    pub(super) fn label(&self, number: usize, inner: Option<usize>) -> Label {
        Label { number, inner, name: self.entry().map_or("unknown", |entry| entry.0) }
    }
}
