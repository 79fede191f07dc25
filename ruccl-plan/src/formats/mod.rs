//! Reading, verifying and writing plan files. [`Format`] describes each format.
//!
//! The reader detects the format from the file's content. It accepts:
//!
//! - gzip, UTF-8 or UTF-16, a byte-order mark, and CRLF line endings;
//! - a surrounding Markdown code fence;
//! - comments, including `//` and `/* */` in JSON;
//! - `2.0` for the integer `2` in JSON;
//! - reordered or unknown attributes.
//!
//! Reading fails if the plan is wrong. If the file does not say what it computes, the plan's goal
//! [has no result](crate::Goal::has_result). Such a plan is never selected for a standard
//! collective.
//!
//! # Thread-block formats
//!
//! XML and MSCCL++ files describe thread blocks that run concurrently. The check covers every
//! interleaving of the blocks. It assumes that each block runs its operations whole and in order.
//!
//! A race or a read of an unwritten chunk is an error even if it cannot affect an output. If the
//! file has no other error, the message then ends with "it lies only in scratch that reaches no
//! output".

mod check;
mod dependencies;
mod detect;
mod error;
pub(crate) mod file;
mod history;
mod json;
mod keys;
mod machine;
mod mscclpp;
mod native;
mod options;
mod purpose;
mod sccl;
mod step_order;
mod text;
mod unit;
mod xml;

use std::path::Path;
use std::sync::Arc;

pub use detect::Format;
pub use error::{FormatError, FormatErrorKind};
pub use file::{Overwrite, save};
pub use machine::Machine;
pub use options::{ReadOptions, Runtime, WriteOptions};
use serde::de::IgnoredAny;

use crate::limits::{MAX_FILE_BYTES, within};
use crate::lockstep::{Algorithm, Conditions};
use crate::{Plan, Topology};

type Result<T, E = FormatError> = std::result::Result<T, E>;

/// The result of reading a file.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The file's format.
    pub format: Format,
    /// The file's content.
    pub content: Content,
    /// Problems that do not make the file wrong.
    pub warnings: Vec<String>,
    /// For an algorithm in MSCCL JSON, its sends, rounds and topology.
    pub lockstep: Option<Algorithm>,
    /// The machine, if the file describes one. `content` is then the topology of one such machine.
    pub machine: Option<Machine>,
    /// The text of a thread-block file and the plan read from it. The plan alone does not record
    /// the blocks.
    original: Option<(Arc<str>, Plan)>,
}

/// The things that a file can hold.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Content {
    /// A verified plan.
    Plan(Plan),
    /// An interconnect.
    Topology(Topology),
    /// The definition of a collective, without an algorithm.
    Collective(Conditions),
}

impl Report {
    fn new(format: Format, content: Content, warnings: Vec<String>) -> Self {
        Self { format, content, warnings, lockstep: None, machine: None, original: None }
    }

    fn of_machine(format: Format, (machine, warnings): (Machine, Vec<String>)) -> Result<Self> {
        let content = Content::Topology(machine.topology(1)?);
        Ok(Self { machine: Some(machine), ..Self::new(format, content, warnings) })
    }

    /// Writes the plan, like [`write()`].
    ///
    /// If `format` is the file's own format and the runtime can run the file's thread blocks, they
    /// are kept. So a file that fits a runtime still fits after conversion. Otherwise new thread
    /// blocks are generated.
    ///
    /// ```
    /// use ruccl_plan::formats::{self, Format, ReadOptions, Runtime, WriteOptions};
    /// use ruccl_plan::{Collective, algorithms};
    ///
    /// let plan = algorithms::ring(Collective::ReduceScatter, 4)?;
    /// let for_rccl = WriteOptions::default().with_runtime(Runtime::Rccl);
    /// let xml = formats::write(&plan, Format::MscclXml, &for_rccl)?.text;
    /// let report = formats::read(xml.as_bytes(), &ReadOptions::default())?;
    /// assert_eq!(report.convert(Format::MscclXml, &WriteOptions::default())?.text, xml);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn convert(&self, format: Format, options: &WriteOptions) -> Result<Export> {
        let plan = self.plan()?;
        let original = self.original.as_ref().filter(|it| format == self.format && it.1 == *plan);
        write_from(plan, format, options, original.map(|it| &*it.0))
    }

    /// The plan, or an error if the file holds something else.
    pub fn plan(&self) -> Result<&Plan> {
        match &self.content {
            Content::Plan(plan) => Ok(plan),
            Content::Topology(_) => Err(FormatError::unsupported("this is a topology, not a plan")),
            Content::Collective(_) => {
                Err(FormatError::unsupported("this is a collective, not a plan"))
            }
        }
    }
}

/// A plan in the text of one format.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Export {
    /// The contents of the file.
    pub text: String,
    /// Information that the format could not store, and runtime limits that the plan exceeds.
    pub warnings: Vec<String>,
}

impl Export {
    /// Writes the text to a file, as [`save`] does. It replaces only a file of the same kind.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        save(path, &self.text, Overwrite::SameKind)
    }
}

/// Reads and verifies the contents of a file.
pub fn read(bytes: &[u8], options: &ReadOptions) -> Result<Report> {
    let text = json::prepare(text::unfence(text::decode(bytes)?))?;
    let format = Format::detect(&text)?;
    check_runtime_applies(format, options.runtime)?;
    let of_plan = |(plan, warnings)| Report::new(format, Content::Plan(plan), warnings);
    let mut report = match format {
        Format::MscclXml => of_plan(xml::read(&text, options)?),
        Format::MscclJson => sccl::read(&text, options)?,
        Format::MscclppJson => of_plan(mscclpp::read(&text, options)?),
        Format::RucclJson => of_plan(native::read(&text, options)?),
        Format::NcclTopology => Report::of_machine(format, xml::system::read(&text)?)?,
        Format::NvidiaSmi => Report::of_machine(format, machine::nvidia_smi::read(&text)?)?,
    };
    if let Some(runtime) = options.runtime {
        check_plain(bytes, &text, runtime)?;
        report.warnings.extend(runtime.versions_warning());
    }
    if let Content::Plan(plan) = &report.content {
        report.warnings.extend(purpose::unchecked(plan.spec()));
        if matches!(format, Format::MscclXml | Format::MscclppJson) {
            report.original = Some((Arc::from(&*text), plan.clone()));
        }
    }
    Ok(report)
}

/// Reads and verifies a file.
pub fn read_file(path: impl AsRef<Path>, options: &ReadOptions) -> Result<Report> {
    let path = path.as_ref();
    file::read(path).and_then(|bytes| read(&bytes, options)).map_err(|error| error.in_file(path))
}

/// Converts `plan` to text in `format`.
pub fn write(plan: &Plan, format: Format, options: &WriteOptions) -> Result<Export> {
    write_from(plan, format, options, None)
}

/// `original` is the text in `format` that `plan` was read from.
fn write_from(
    plan: &Plan,
    format: Format,
    options: &WriteOptions,
    original: Option<&str>,
) -> Result<Export> {
    check_runtime_applies(format, options.runtime)?;
    let mut export = match format {
        Format::MscclXml => xml::write(plan, options.runtime, original)?,
        Format::MscclJson => sccl::write(plan)?,
        Format::MscclppJson => mscclpp::write(plan, original)?,
        Format::RucclJson => Export { text: native::write(plan)?, warnings: Vec::new() },
        Format::NcclTopology | Format::NvidiaSmi => {
            return Err(FormatError::unsupported(format!("{format} holds a machine, not a plan")));
        }
    };
    within("bytes in its file", export.text.len(), MAX_FILE_BYTES)?;
    export.warnings.extend(options.runtime.and_then(Runtime::versions_warning));
    Ok(export)
}

/// Writes `plan` in the format that [`Format::for_path`] picks, with [`Export::save`].
pub fn write_file(path: impl AsRef<Path>, plan: &Plan, options: &WriteOptions) -> Result<Export> {
    let path = path.as_ref();
    let export = Format::for_path(path).and_then(|format| write(plan, format, options));
    let export = export.map_err(|error| error.in_file(path))?;
    export.save(path).map(|()| export)
}

fn check_runtime_applies(format: Format, runtime: Option<Runtime>) -> Result<()> {
    match runtime {
        Some(runtime) if format != runtime.format() => Err(FormatError::unsupported(format!(
            "the runtime {runtime} loads {}, not {format}",
            runtime.format()
        ))),
        _ => Ok(()),
    }
}

/// A runtime parses a file's `bytes` as they are, and not the `text` that ruccl makes of them.
fn check_plain(bytes: &[u8], text: &str, runtime: Runtime) -> Result<()> {
    let (is_plain, extra) = match runtime {
        Runtime::Mscclpp => {
            let json = bytes.strip_prefix(text::UTF8_MARK).unwrap_or(bytes);
            (serde_json::from_slice::<IgnoredAny>(json).is_ok(), "comment")
        }
        _ => (bytes == text.as_bytes(), "byte-order mark"),
    };
    is_plain.then_some(()).ok_or_else(|| {
        runtime.cannot_run(format_args!(
            "its parser needs plain UTF-8, with no gzip, code fence or {extra}; \
             `ruccl plan convert` writes that"
        ))
    })
}
