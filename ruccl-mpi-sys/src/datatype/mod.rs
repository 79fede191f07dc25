//! Datatypes, flattened into the bytes that they cover and the basic types that lie there.

mod basic;
mod build;
mod items;
#[cfg(test)]
mod tests;

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

pub(crate) use self::basic::{Basic, Class};
pub(crate) use self::build::Piece;
pub(crate) use self::items::Items;
use self::items::Run;
use crate::argument::Arg;
use crate::handles::{Handle, Table, lock};
use crate::sys::{MPI_Datatype, MPI_ERR_TYPE};
use crate::{Error, Result};

#[derive(Clone, Debug)]
pub(crate) struct Datatype {
    /// Its name if it is predefined, or a duplicate of a type that is.
    name: Option<&'static str>,
    /// The bytes that one item covers, in the order in which they are sent.
    blocks: Vec<Range<isize>>,
    /// The basic types in those bytes. Neighbours differ.
    runs: Vec<Run>,
    pub(crate) size: usize,
    pub(crate) lower_bound: isize,
    pub(crate) extent: isize,
    /// From its lowest byte to its highest.
    pub(crate) true_bounds: Range<isize>,
    alignment: usize,
    /// Whether its bounds come from `MPI_Type_create_resized`, which makes them prevail.
    is_resized: bool,
    /// Whether one item covers a byte twice.
    overlaps: bool,
    /// The number by which the checker knows its signature, once it has been used.
    signature_number: OnceLock<usize>,
}

struct Registered {
    datatype: Arc<Datatype>,
    is_committed: bool,
}

static DATATYPES: LazyLock<Mutex<Table<Registered>>> = LazyLock::new(|| {
    let basics = basic::BASICS.iter().map(|basic| (basic.number, Datatype::of(basic)));
    let pairs = basic::PAIRS.map(|(number, name, value)| (number, Datatype::pair(name, value)));
    let mut table = Table::new();
    for (number, datatype) in basics.chain(pairs) {
        let registered = Registered { datatype: Arc::new(datatype), is_committed: true };
        table.define(MPI_Datatype::from_number(number), registered);
    }
    Mutex::new(table)
});

impl Datatype {
    fn of(basic: &'static Basic) -> Self {
        let bytes = 0..basic.size as isize;
        Self {
            name: Some(basic.name),
            blocks: vec![bytes.clone()],
            runs: vec![Run { basic, len: 1 }],
            size: basic.size,
            lower_bound: 0,
            extent: bytes.end,
            true_bounds: bytes,
            alignment: basic.alignment,
            is_resized: false,
            overlaps: false,
            signature_number: OnceLock::new(),
        }
    }

    fn pair(name: &'static str, value: &str) -> Self {
        let [value, index] = [value, "MPI_INT"].map(|name| Arc::new(Self::of(basic::named(name))));
        let offset = value.size.next_multiple_of(index.alignment) as i128;
        let pieces = [(0, value), (offset, index)];
        let pieces = pieces.map(|(offset, datatype)| Ok(Piece { offset, count: 1, datatype }));
        Self { name: Some(name), ..Self::build(2, pieces.into_iter()).expect("it is small") }
    }

    /// Gives it a handle, which must be committed before it is used to communicate.
    pub(crate) fn register(self) -> MPI_Datatype {
        lock(&DATATYPES).add(Registered { datatype: Arc::new(self), is_committed: false })
    }

    /// If it is predefined: its basic type, or that of its value if it is a pair.
    pub(crate) fn predefined(&self) -> Option<(&'static Basic, bool)> {
        self.name?;
        Some((self.runs[0].basic, self.size > self.runs[0].basic.size))
    }

    /// Whether items of it lie end to end, with no gaps.
    pub(crate) fn is_dense(&self) -> bool {
        self.blocks.len() == 1 && self.extent == self.size as isize
    }

    /// Whether `count` items cover a byte twice, so that they can be sent but not received.
    pub(crate) fn overlaps(&self, count: usize) -> bool {
        let interleave = count > 1 && self.extent.unsigned_abs() < self.true_bounds.len();
        self.overlaps || interleave && (self.extent == 0 || build::overlap(self.blocks(count)))
    }

    /// The bytes that `count` items cover. Their offsets must not overflow.
    pub(crate) fn blocks(&self, count: usize) -> impl Iterator<Item = Range<isize>> {
        let (repeats, scale) = match self.is_dense() {
            true => (count.min(1), count as isize),
            false => (if self.size == 0 { 0 } else { count }, 1),
        };
        (0..repeats as isize).flat_map(move |item| {
            self.blocks.iter().map(move |block| {
                let start = block.start + item * self.extent;
                start..start + (block.end - block.start) * scale
            })
        })
    }
}

impl Arg<MPI_Datatype> {
    pub(crate) fn datatype(self) -> Result<Arc<Datatype>> {
        Ok(Arc::clone(&lock(&DATATYPES).get(self)?.datatype))
    }

    pub(crate) fn committed(self) -> Result<Arc<Datatype>> {
        let mut table = lock(&DATATYPES);
        let Registered { datatype, is_committed } = table.get(self)?;
        let problem = || format!("{} has not been committed: {datatype}", self.name());
        is_committed
            .then(|| Arc::clone(datatype))
            .ok_or_else(|| Error::of_class(MPI_ERR_TYPE, problem()))
    }

    pub(crate) fn commit(self) -> Result<()> {
        lock(&DATATYPES).get(self).map(|registered| registered.is_committed = true)
    }

    pub(crate) fn duplicate(self) -> Result<MPI_Datatype> {
        let mut table = lock(&DATATYPES);
        let Registered { datatype, is_committed } = table.get(self)?;
        let twin = Registered { datatype: Arc::clone(datatype), is_committed: *is_committed };
        Ok(table.add(twin))
    }
}

pub(crate) fn free(handle: Arg<*mut MPI_Datatype>) -> Result<()> {
    lock(&DATATYPES).free(handle).map(drop)
}

/// Its name, or its basic types in braces.
impl fmt::Display for Datatype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name {
            Some(name) => f.write_str(name),
            None => write!(f, "{{{}}}", crate::wire::list(self.runs.iter())),
        }
    }
}
