//! What a rank and the checker say to each other, over a socket that the rank inherits.
//!
//! A rank sends [`Frame`]s. A frame that needs an answer has a number, which the answer repeats. No
//! answer is an error: when a call fails, the checker ends the job.
//!
//! The rank numbers its requests and groups. A group has the number of the request that made it, and the
//! world is group 0. Stacks and signatures are numbered from 0, in the order in which they are defined.

#![allow(missing_docs, reason = "only the `ruccl` program uses these")]

mod bytes;
mod encoding;

pub use self::bytes::Bytes;
pub use self::encoding::{Wire, put_frame, read_frame};
use self::encoding::{enums, structs};

/// The variable that names a rank's socket, as `DESCRIPTOR:INODE`. If `:PID` follows, only a child of that
/// process may use it.
pub const SOCKET_VARIABLE: &str = "RUCCL_MPI_SOCKET";

/// The variable that holds the path of the `ruccl` program.
pub const PROGRAM_VARIABLE: &str = "RUCCL_MPI_PROGRAM";

/// In a report, the number of a stack stands between two of these. The checker replaces it with its lines.
pub const STACK_MARK: char = '\0';

enums! {
    /// What a rank sends. The answer is `()` unless another is named.
    #[expect(clippy::large_enum_variant, reason = "most frames are requests")]
    enum Frame {
        /// The first frame. It is answered with a [`Welcome`].
        Hello { executable: String, has_threads: bool },
        /// Defines a stack, by the return addresses in the executable's file.
        Stack { addresses: Vec<usize> },
        /// Defines a signature.
        Signature { signature: Signature },
        Panicked { file: String, report: String },
        /// The rank makes a call while its panic unwinds.
        Unwinding,
        /// The rank makes a call after its panic was caught.
        Recovered,
        /// A call failed, and the process is about to end.
        Failed { report: String },
        /// What the rank's part of the world must do.
        Ask { request: Request },
    }

    /// What a rank asks of the world. The answer is `()` unless another is named.
    enum Request {
        Send { call: Call, envelope: Envelope, mode: Mode, data: Bytes },
        /// `claimed` is the request of the probe that claimed its message.
        Receive { call: Call, envelope: Envelope, claimed: Option<usize> },
        Probe { call: Call, envelope: Envelope, claims: bool },
        /// Answered with an `Option<Ended>`.
        TryProbe { call: Call, envelope: Envelope, claims: bool },
        Collective { call: Call, route: Route, input: Bytes, output_len: usize },
        Split { call: Call, color: Option<usize>, key: usize },
        /// Makes a group of these members, which alone make the call.
        List { call: Call, members: Vec<usize>, tag: usize },
        /// Makes a copy of the group, without waiting.
        Duplicate { call: Call },
        /// Completes a request. Answered with an [`Ended`].
        Wait { request: usize },
        /// Answered with the index of one that has ended.
        WaitAny { requests: Vec<usize> },
        /// Answered with the indices of those that have ended. Only a search needs the `stack`.
        Test { requests: Vec<usize>, wanted: Wanted, stack: Option<usize> },
        /// Answered with whether it was withdrawn.
        Cancel { request: usize },
        /// Lets a send finish by itself.
        Detach { request: usize },
        FreeGroup { group: usize },
        /// The size of the buffer for buffered sends.
        Attach { bytes: Option<usize> },
        /// Answered with the reduction of the `operands`, which have `len` bytes each.
        Fold { arithmetic: Arithmetic, operands: Bytes, len: usize },
        /// A call is about to return an error code.
        ReturnError { stack: usize, report: String },
        /// `leaks` has the kind and the stack of each handle that was never freed.
        Finalize { stack: usize, leaks: Vec<(String, usize)> },
    }

    #[derive(Clone, Copy, PartialEq, Eq)]
    enum Mode {
        Standard,
        Buffered,
        Synchronous,
        Ready,
    }

    #[derive(Clone, Copy, PartialEq, Eq)]
    enum Peer {
        Rank { rank: usize },
        Any,
        Nobody,
    }

    /// Which of several requests a test looks for.
    #[derive(Clone, Copy, PartialEq, Eq)]
    enum Wanted {
        All,
        First,
        /// Some that have ended. This starts no time limit, since the rank is not polling.
        Some,
    }

    /// The world's call for a collective.
    enum Route {
        Barrier,
        /// A collective on parts of one size, by ruccl's name. It moves bytes unless it folds.
        Even { collective: String, root: usize, arithmetic: Option<Arithmetic> },
        /// An uneven all-to-all, which can carry any parts.
        Pairwise,
    }
}

structs! {
    struct Welcome {
        rank: usize,
        ranks: usize,
        is_strict: bool,
        /// Whether one rank runs at a time, so that it must wait for the answer to every request.
        takes_turns: bool,
        is_searching: bool,
        /// Whether several of its threads may be in calls at once.
        allows_threads: bool,
    }

    /// A call as the program made it.
    struct Call {
        request: usize,
        group: usize,
        name: String,
        /// What a report prints after the name.
        arguments: String,
        stack: usize,
        is_immediate: bool,
        /// The named values that must be equal on all ranks.
        terms: Vec<(String, String)>,
        /// Whether the rank has a role of its own, and so may call from another line.
        is_root: bool,
        /// What it sends to each member of the group, ordered by member. A message has one entry.
        sends: Vec<(usize, Items)>,
        receives: Vec<(usize, Items)>,
    }

    /// The peer is a member of the group. No tag stands for any.
    struct Envelope {
        peer: Peer,
        tag: Option<usize>,
    }

    #[derive(Clone, Copy)]
    struct Items {
        count: usize,
        signature: usize,
    }

    /// The sequence of basic types in a datatype.
    #[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
    struct Signature {
        text: String,
        /// The handle of each basic type, with its number of bytes. Neighbours differ.
        runs: Vec<(usize, usize)>,
        /// Whether it is `MPI_PACKED`, which matches any type.
        is_packed: bool,
    }

    /// An element type and an operator, by ruccl's names.
    struct Arithmetic {
        element: String,
        op: String,
    }

    /// The result of a request.
    #[derive(Default)]
    struct Ended {
        /// For a receive or a probe, the sending member and the tag.
        envelope: Option<(usize, usize)>,
        /// The size of the message in bytes.
        len: usize,
        data: Bytes,
        is_cancelled: bool,
        /// The ranks of the world in the group that it made.
        members: Option<Vec<usize>>,
    }
}

impl Request {
    /// The call that it starts, unless it only polls or concerns an earlier one.
    pub fn call(&self) -> Option<&Call> {
        match self {
            Self::Send { call, .. }
            | Self::Receive { call, .. }
            | Self::Probe { call, .. }
            | Self::Collective { call, .. }
            | Self::Split { call, .. }
            | Self::List { call, .. }
            | Self::Duplicate { call } => Some(call),
            _ => None,
        }
    }
}

/// Lists in reports show this many entries.
const ENTRIES_SHOWN: usize = 8;

/// The first few `entries`, with commas.
pub fn list(entries: impl ExactSizeIterator<Item = impl std::fmt::Display>) -> String {
    let more = entries.len().checked_sub(ENTRIES_SHOWN).filter(|&more| more > 0);
    let shown = entries.take(ENTRIES_SHOWN).map(|entry| entry.to_string());
    Vec::from_iter(shown.chain(more.map(|more| format!("and {more} more")))).join(", ")
}
