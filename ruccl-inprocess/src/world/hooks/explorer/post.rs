//! What a thread posts, reduced to what decides its match.

/// A group, and one of its members.
pub(super) type Member = (usize, usize);

/// A sender and a tag. In a receive, either may be left open.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Pattern {
    pub(crate) sender: Option<usize>,
    pub(crate) tag: Option<u32>,
}

/// A collective or a message that a member posts. A message's `Member` is its receiver.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Post {
    Collective { place: Member, size: usize },
    Send(Member, Pattern),
    Recv(Member, Pattern),
    Probe(Member, Pattern),
}

impl Pattern {
    /// Whether some message fits both.
    pub(super) fn overlaps(self, other: Self) -> bool {
        self.sender.zip(other.sender).is_none_or(|(own, other)| own == other)
            && self.tag.zip(other.tag).is_none_or(|(own, other)| own == other)
    }
}

impl Post {
    /// The member that posts it.
    pub(super) fn poster(self) -> Member {
        match self {
            Self::Send((group, _), pattern) => (group, pattern.sender.unwrap_or_default()),
            Self::Collective { place, .. } | Self::Recv(place, _) | Self::Probe(place, _) => place,
        }
    }

    /// For a message, its receiver and the pattern that it matches.
    pub(super) fn envelope(self) -> Option<(Member, Pattern)> {
        match self {
            Self::Send(at, it) | Self::Recv(at, it) | Self::Probe(at, it) => Some((at, it)),
            Self::Collective { .. } => None,
        }
    }

    /// Whether it matters which of the two a member posts first.
    pub(super) fn conflicts(self, other: Self) -> bool {
        match (self, other) {
            (Self::Collective { .. }, Self::Collective { .. }) => true,
            (Self::Send(own, _), Self::Send(other, _)) => own == other,
            (Self::Recv(_, own), Self::Recv(_, other) | Self::Probe(_, other))
            | (Self::Probe(_, own), Self::Recv(_, other)) => own.overlaps(other),
            _ => false,
        }
    }
}
