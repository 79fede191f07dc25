//! Finding the program's own line, since `#[track_caller]` does not reach through the `mpi` crate.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};

use crate::handles::lock;
use crate::launch::Options;

/// Enough to pass through this crate, `mpi` and a library, unoptimised.
const MOST_FRAMES: usize = 48;

/// The return addresses of a call. Reading them takes microseconds, and their lines are looked up
/// only for a report.
#[derive(Debug)]
pub(crate) struct Stack {
    addresses: &'static [usize],
    lines: OnceLock<Lines>,
}

#[derive(Debug, Default)]
struct Lines {
    /// Where the `mpi` crate was called.
    call: Option<(String, u32)>,
    /// If that is in a library, where the project called the library.
    project: Option<(String, u32)>,
}

/// One of each, so that equal stacks have one address.
static KNOWN: Mutex<BTreeMap<&[usize], &Stack>> = Mutex::new(BTreeMap::new());

impl Stack {
    pub(crate) fn capture() -> &'static Self {
        let mut addresses = Vec::with_capacity(MOST_FRAMES);
        backtrace::trace(|frame| {
            addresses.push(frame.ip().expose_provenance());
            addresses.len() < MOST_FRAMES
        });
        let mut known = lock(&KNOWN);
        known.get(&addresses[..]).copied().unwrap_or_else(|| {
            let addresses = &*addresses.leak();
            let stack = &*Box::leak(Box::new(Self { addresses, lines: OnceLock::new() }));
            known.insert(addresses, stack);
            stack
        })
    }

    /// A number that no other stack has.
    pub(crate) fn place(&'static self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Whether the `mpi` crate made the call, and not the program through `mpi::ffi`.
    pub(crate) fn is_through_rsmpi(&self) -> bool {
        self.frames().take_while(|(file, _)| is_plumbing(file)).any(|(file, _)| is_rsmpi(&file))
    }

    pub(crate) fn line(&self) -> Option<(&str, u32)> {
        self.lines().call.as_ref().map(|(file, line)| (&**file, *line))
    }

    fn lines(&self) -> &Lines {
        self.lines.get_or_init(|| {
            let (project, mut lines) = (&Options::get().project, Lines::default());
            for (file, line) in self.frames().filter(|(file, _)| !is_plumbing(file)) {
                let Ok(own) = file.strip_prefix(project) else {
                    lines.call.get_or_insert_with(|| (shorten(&file), line));
                    continue;
                };
                let place = if lines.call.is_some() { &mut lines.project } else { &mut lines.call };
                *place = Some((own.display().to_string(), line));
                break;
            }
            lines
        })
    }

    /// Those that have lines, innermost first, short of the C library's that started the thread.
    fn frames(&self) -> impl Iterator<Item = (PathBuf, u32)> {
        let resolve = |&address: &usize| {
            let (mut frames, mut is_last) = (Vec::new(), false);
            backtrace::resolve(std::ptr::with_exposed_provenance_mut(address), |symbol| {
                let name = symbol.name().and_then(|name| name.as_str()).unwrap_or_default();
                is_last |= name.contains("__rust_begin_short_backtrace");
                frames.extend(symbol.filename().map(Path::to_owned).zip(symbol.lineno()));
            });
            (!is_last).then_some(frames)
        };
        self.addresses.iter().map_while(resolve).flatten()
    }
}

/// Whether `file` is part of the standard library, `backtrace`, `mpi` or ruccl.
fn is_plumbing(file: &Path) -> bool {
    let has_folder = |test: fn(&str) -> bool| file.iter().filter_map(|it| it.to_str()).any(test);
    let ruccl = Path::new(env!("CARGO_MANIFEST_DIR"));
    let crates = ["ruccl-core", "ruccl-inprocess"].map(|name| ruccl.with_file_name(name));
    file.starts_with("/rustc")
        || has_folder(|name| name == "rustlib" || name.starts_with("backtrace-0."))
        || crates
            .iter()
            .map(PathBuf::as_path)
            .chain([ruccl])
            .any(|it| file.starts_with(it.join("src")))
        || is_rsmpi(file)
}

fn is_rsmpi(file: &Path) -> bool {
    Options::get().rsmpi.as_ref().is_some_and(|folder| file.starts_with(folder.join("src")))
}

/// The name of a library's file, from its package on if cargo downloaded it.
fn shorten(file: &Path) -> String {
    let registry =
        file.ancestors().find(|it| it.parent().is_some_and(|it| it.ends_with("registry/src")));
    registry.and_then(|it| file.strip_prefix(it).ok()).unwrap_or(file).display().to_string()
}

impl fmt::Display for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Lines { call: Some((file, line)), project } = self.lines() else {
            return f.write_str("at a line that has no debug information");
        };
        write!(f, "at {file}:{line}")?;
        project.iter().try_for_each(|(file, line)| write!(f, ", called from {file}:{line}"))
    }
}
