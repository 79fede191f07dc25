//! Finding the program's own lines from the return addresses of a call.

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use addr2line::Loader;

use super::lock;
use crate::mpi::settings::Sources;

/// How many callers a report shows.
const CALLERS_SHOWN: usize = 6;

/// An executable, and return addresses in it.
type Addresses = (Arc<Path>, Vec<usize>);

/// The stacks of a job, and the debug information of its executables.
pub(super) struct Symbols {
    sources: Sources,
    /// One of each, so that equal stacks have one address on every rank and in every run.
    stacks: Mutex<HashMap<Addresses, &'static Stack>>,
    /// None for an executable that cannot be read.
    loaders: Mutex<HashMap<Arc<Path>, Option<Loader>>>,
}

/// It prints as in `at src/main.rs:12`. With `{:#}` it shows the callers in the project too.
pub(super) struct Stack {
    symbols: &'static Symbols,
    addresses: Addresses,
    /// Looking these up is slow, and most stacks never need it.
    lines: OnceLock<Lines>,
}

#[derive(Default)]
struct Lines {
    /// The line that called the `mpi` crate, and then its callers in the project.
    lines: Vec<(String, u32)>,
    /// Whether the first of those is in a library.
    is_in_library: bool,
    /// Whether the `mpi` crate made the call, and not the program through `mpi::ffi`.
    is_through_rsmpi: bool,
    is_in_static_initializer: bool,
}

impl Symbols {
    pub(super) fn new(sources: Sources) -> Self {
        Self { sources, stacks: Mutex::default(), loaders: Mutex::default() }
    }

    pub(super) fn stack(
        &'static self,
        executable: &Arc<Path>,
        addresses: &[usize],
    ) -> &'static Stack {
        lock(&self.stacks).entry((Arc::clone(executable), addresses.to_vec())).or_insert_with_key(
            |key| {
                Box::leak(Box::new(Stack {
                    symbols: self,
                    addresses: key.clone(),
                    lines: OnceLock::new(),
                }))
            },
        )
    }

    /// The file and line of each frame that has them, innermost first.
    fn frames(&self, (executable, addresses): &Addresses) -> Vec<(PathBuf, u32)> {
        let mut loaders = lock(&self.loaders);
        let loader =
            loaders.entry(Arc::clone(executable)).or_insert_with(|| Loader::new(executable).ok());
        let mut found = Vec::new();
        for &address in addresses {
            // A return address is that of the instruction after the call.
            let frames = loader.as_ref().map(|it| it.find_frames(address.saturating_sub(1) as u64));
            let Some(Ok(mut frames)) = frames else { continue };
            while let Ok(Some(frame)) = frames.next() {
                found.extend(frame.location.and_then(|it| Some((it.file?.into(), it.line?))));
            }
        }
        found
    }

    /// Whether `file` is part of the standard library or of the `mpi` crate.
    pub(super) fn is_plumbing(&self, file: &Path) -> bool {
        ["/rustc", "library"].iter().any(|folder| file.starts_with(folder))
            || file.iter().any(|name| name == "rustlib")
            || self.is_rsmpi(file)
    }

    fn is_rsmpi(&self, file: &Path) -> bool {
        self.sources.rsmpi.iter().any(|folder| file.starts_with(folder.join("src")))
    }

    /// The name of a library's file, from its package on if cargo downloaded it.
    fn shorten(&self, file: &Path) -> String {
        let is_store = |it: &Path| it.ends_with("registry/src") || it.ends_with("git/checkouts");
        let store = file.ancestors().find(|it| it.parent().is_some_and(is_store));
        let name = store.and_then(|store| file.strip_prefix(store).ok()).map(Path::to_owned);
        let original = || Some(Path::new("/").join(file.strip_prefix(&self.sources.mirror).ok()?));
        name.or_else(original).as_deref().unwrap_or(file).display().to_string()
    }
}

/// Whether `file` is where a static gets its value on first use.
fn initializes_statics(file: &Path) -> bool {
    let is_crate = |name: &str| name.starts_with("once_cell-") || name.starts_with("lazy_static-");
    ["sync/once_lock.rs", "sync/lazy_lock.rs"].iter().any(|name| file.ends_with(name))
        || file.iter().filter_map(|name| name.to_str()).any(is_crate)
}

impl Stack {
    /// A number that no other stack has.
    pub(super) fn place(&'static self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// The line that called the `mpi` crate, and then its callers in the project.
    pub(super) fn lines(&self) -> &[(String, u32)] {
        &self.look_up().lines
    }

    pub(super) fn is_through_rsmpi(&self) -> bool {
        self.look_up().is_through_rsmpi
    }

    pub(super) fn is_in_static_initializer(&self) -> bool {
        self.look_up().is_in_static_initializer
    }

    fn look_up(&self) -> &Lines {
        self.lines.get_or_init(|| {
            let (symbols, mut found) = (self.symbols, Lines::default());
            for (file, line) in symbols.frames(&self.addresses) {
                found.is_in_static_initializer |= initializes_statics(&file);
                if symbols.is_plumbing(&file) {
                    found.is_through_rsmpi |= found.lines.is_empty() && symbols.is_rsmpi(&file);
                } else if let Ok(own) = file.strip_prefix(&symbols.sources.project) {
                    found.lines.push((own.display().to_string(), line));
                } else if found.lines.is_empty() {
                    found.lines.push((symbols.shorten(&file), line));
                    found.is_in_library = true;
                }
            }
            found
        })
    }
}

impl fmt::Display for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Lines { lines, is_in_library, .. } = self.look_up();
        let Some(((file, line), callers)) = lines.split_first() else {
            return f.write_str("at a line that has no debug information");
        };
        write!(f, "at {file}:{line}")?;
        let shown = if f.alternate() { CALLERS_SHOWN } else { usize::from(*is_in_library) };
        callers
            .iter()
            .take(shown)
            .try_for_each(|(file, line)| write!(f, ", called from {file}:{line}"))
    }
}

impl fmt::Debug for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self:#}")
    }
}
