//! Options for reading and writing files.

use std::fmt;
use std::str::FromStr;

use ruccl_core::Collective;

use super::{Format, FormatError, FormatErrorKind};

/// How to read a file.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ReadOptions {
    /// The collective to verify the plan against. It overrides the one that the file states.
    pub collective: Option<Collective>,
    /// A runtime that must be able to load and finish the plan. It must support the file's format.
    pub runtime: Option<Runtime>,
    /// Whether to correct, with a warning, an MSCCL JSON header that contradicts a correct
    /// schedule.
    pub repair: bool,
}

impl ReadOptions {
    /// Verifies the plan against `collective`, instead of the one that the file states.
    #[must_use]
    pub fn with_collective(self, collective: Collective) -> Self {
        Self { collective: Some(collective), ..self }
    }

    /// Also checks that `runtime` can load the plan and finish it without stalling.
    #[must_use]
    pub fn with_runtime(self, runtime: Runtime) -> Self {
        Self { runtime: Some(runtime), ..self }
    }

    /// Corrects an MSCCL JSON header that contradicts a correct schedule.
    #[must_use]
    pub fn with_repair(self) -> Self {
        Self { repair: true, ..self }
    }
}

/// How to write a file.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct WriteOptions {
    /// A runtime that must be able to load and finish the plan. It must support the output format.
    pub runtime: Option<Runtime>,
}

impl WriteOptions {
    /// Writes for `runtime`, and fails if the plan exceeds its limits.
    #[must_use]
    pub fn with_runtime(mut self, runtime: Runtime) -> Self {
        self.runtime = Some(runtime);
        self
    }
}

/// A GPU runtime that loads plans. Its text form is `msccl`, `rccl`, `msccl-executor` or `mscclpp`.
///
/// The rules below come from each runtime's source, and assume its default build and buffer sizes.
/// `docs/runtimes.md` lists the main differences between the runtimes. No file that ruccl writes
/// has run on a GPU.
///
/// ruccl stores a plan's collective, root, node size and instances in attributes or keys that start
/// with `ruccl_`, which the runtimes ignore. The plan's tags and the definition of a custom
/// collective are lost.
///
/// # XML runtimes
///
/// All three have these limits:
///
/// - 1,024 GPUs, and 255 bytes in the plan's name;
/// - 71 chunks per step;
/// - 32 sending and 32 receiving thread blocks per channel;
/// - 4,095 XML elements per GPU;
/// - offsets up to 32,767, and `depid` up to 127.
///
/// Their parsers need plain UTF-8. They do not accept gzip, a byte-order mark, an XML declaration,
/// tabs, single quotes, leading zeros, or line breaks inside a tag.
///
/// The parsers merge adjacent `re` steps into one pass. MSCCL and msccl-executor can add at most 15
/// steps in a pass under `Simple`, and 17 under the other protocols. RCCL has no limit.
///
/// ruccl does not check the order of threads within a step. In particular, it treats a send as
/// finished once it is signalled. Under `LL`, RCCL signals a send before all its threads have read
/// the source.
///
/// ## Stalls
///
/// A FIFO holds 2 pieces under `Simple`, and 8 under `LL` and `LL128`. A piece is as many chunks of
/// one step as fit in the size below, and at least one chunk.
///
/// | Runtime | `Simple` | `LL` | `LL128` |
/// |---|---|---|---|
/// | RCCL | 2 MiB, or 512 KiB for broadcast and reduce | 16 KiB | 50,176 bytes |
/// | MSCCL, msccl-executor | as RCCL | 32 KiB | 576,000 bytes |
///
/// Two ranks stall if each sends more than a FIFO holds before receiving.
///
/// ## Generated XML
///
/// Transfers become sends, receives and local steps. Except for RCCL, a receive is fused with its
/// reduction and with the send that forwards it.
///
/// A message uses its transfer's channel, or channel 0 by default. It moves to a higher channel
/// when a thread block or channel is full.
///
/// MSCCL allocates scratch space for `maxBytes` at start-up, and ruccl rejects a file that would
/// need 1 TiB or more. So for MSCCL, a plan with scratch space and no size limit is written without
/// `maxBytes`, with a warning. MSCCL then uses the plan only below 128 MiB.
///
/// # MSCCL++
///
/// A thread block may have 64 operations, and 16 channels and 16 remote buffers of each type. An
/// operation may have 10 sources and 10 destinations. ruccl also rejects operations that the kernel
/// gets wrong, such as a standalone `flush`.
///
/// ## Generated MSCCL++ JSON
///
/// | | `Simple` | `LL` |
/// |---|---|---|
/// | Within a node (memory channels) | `put`, `signal`, `wait` | `ppkt`, `rppkt` |
/// | Between nodes (port channels) | `pwsf` from scratch, `wait` | `cpkt`, `rppkt` |
/// | Sums | `re` | `repkt`, which adds the packets first |
/// | Scratch space | the plan's own | the executor's, in two halves that calls use alternately |
/// | Barrier at the start | always | for rooted collectives, scan and custom collectives |
/// | Size limit | every buffer below 4 GiB | also 32 MiB of scratch space |
///
/// - Each message goes to its own scratch space on the receiver. No rank accesses another rank's
///   input or output.
/// - A rank gets one thread block per peer and instance, synchronised by semaphores. A plan that
///   needs more than 108 blocks is refused, because an A100 cannot run more at once.
/// - If the plan's range of message sizes exceeds the size limit, it is narrowed, with a warning.
/// - `LL128` is written as `Simple`.
/// - An `LL` plan that keeps plain data in scratch space gets a warning. A later call of another
///   size could mistake that data for a packet.
/// - All-reduce, all-gather, reduce-scatter and all-to-all are written under their own names. Other
///   collectives are written as `custom`. Run them through `Executor::execute`, giving every rank
///   buffers of the root's sizes.
///
/// ruccl's tests run generated files on a model of the loader and kernel. The model has two threads
/// per block, makes four consecutive calls, and lets ranks lag behind each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Runtime {
    /// Microsoft's MSCCL, as of September 2023.
    Msccl,
    /// AMD's RCCL, as of October 2024. It loads XML in ROCm 5.5 to 7.2, and not from ROCm 7.13.
    /// Previews between those versions may be built without XML support.
    Rccl,
    /// Azure's msccl-executor-nccl, as of December 2024.
    MscclExecutor,
    /// MSCCL++, as of August 2026. It loads its own JSON, and the others load XML.
    Mscclpp,
}

impl Runtime {
    const ALL: [Self; 4] = [Self::Msccl, Self::Rccl, Self::MscclExecutor, Self::Mscclpp];

    pub(super) fn format(self) -> Format {
        if self == Self::Mscclpp { Format::MscclppJson } else { Format::MscclXml }
    }

    /// The warning for a runtime whose current versions load no plans.
    pub(super) fn versions_warning(self) -> Option<String> {
        let warning = "RCCL loads XML in ROCm 5.5 to 7.2; from ROCm 7.13 it has no MSCCL, and ignores the file";
        (self == Self::Rccl).then(|| warning.to_owned())
    }

    pub(super) fn cannot_run(self, reason: impl fmt::Display) -> FormatError {
        FormatError::new(FormatErrorKind::RuntimeLimit, format!("{self} cannot run this: {reason}"))
    }

    /// Fails if there are any `objections` to running a plan on this runtime.
    pub(super) fn require(self, objections: &[String]) -> Result<(), FormatError> {
        if objections.is_empty() { Ok(()) } else { Err(self.cannot_run(objections.join("; "))) }
    }
}

impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Msccl => "msccl",
            Self::Rccl => "rccl",
            Self::MscclExecutor => "msccl-executor",
            Self::Mscclpp => "mscclpp",
        })
    }
}

impl FromStr for Runtime {
    type Err = FormatError;

    fn from_str(text: &str) -> Result<Self, FormatError> {
        let name = match &*text.to_ascii_lowercase() {
            "msccl-executor-nccl" => Self::MscclExecutor.to_string(),
            name => name.replace("++", "pp"),
        };
        Self::ALL.into_iter().find(|runtime| runtime.to_string() == name).ok_or_else(|| {
            let names = Self::ALL.map(|runtime| runtime.to_string()).join(", ");
            FormatError::unsupported(format!("unknown runtime {text:?}; choose from {names}"))
        })
    }
}
