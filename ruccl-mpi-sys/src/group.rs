//! Groups, which are lists of ranks of the world.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::sync::{Arc, Mutex};

use crate::argument::Arg;
use crate::handles::{Handle, Table, lock};
use crate::sys::{MPI_Group, MPI_IDENT, MPI_SIMILAR, MPI_UNDEFINED, MPI_UNEQUAL};
use crate::{Result, invalid};

static GROUPS: Mutex<Table<Arc<[usize]>>> = Mutex::new(Table::new());

impl Arg<MPI_Group> {
    pub(crate) fn ranks(self) -> Result<Arc<[usize]>> {
        if self.value() == MPI_Group::EMPTY {
            Ok([].into())
        } else {
            lock(&GROUPS).get(self).cloned()
        }
    }

    /// The ranks at `places`, which must be distinct.
    pub(crate) fn pick(
        self,
        places: impl IntoIterator<Item = Result<usize>>,
    ) -> Result<Vec<usize>> {
        let (ranks, mut seen) = (self.ranks()?, BTreeSet::new());
        let pick = |place: Result<usize>| match place? {
            place if seen.insert(place) => Ok(ranks[place]),
            place => Err(invalid(format!("rank {place} is listed twice"))),
        };
        places.into_iter().map(pick).collect()
    }

    /// The ranks that a call lists.
    pub(crate) fn listed(self, n: Arg<c_int>, places: Arg<*const c_int>) -> Result<Vec<usize>> {
        let size = self.ranks()?.len();
        self.pick(places.list(n.count()?)?.into_iter().map(|place| place.index(size, "ranks")))
    }

    /// The ranks in `n` ranges, each of a first rank, a last one and a stride.
    pub(crate) fn in_ranges(self, n: Arg<c_int>, ranges: Arg<*const c_int>) -> Result<Vec<usize>> {
        let (size, mut places) = (self.ranks()?.len(), Vec::new());
        for range in ranges.list(n.count()? * 3)?.chunks(3) {
            let ([first, last], stride) =
                ([0, 1].map(|end| range[end].value() as isize), range[2].value() as isize);
            let steps = (last - first)
                .checked_div(stride)
                .filter(|_| (last - first).signum() * stride.signum() >= 0);
            let steps = steps.ok_or_else(|| {
                invalid(format!("no stride of {stride} leads from {first} to {last}"))
            })?;
            let end = usize::try_from(first + steps * stride).ok().filter(|&end| end < size);
            range[0].index(size, "ranks")?;
            end.map_or_else(|| range[1].index(size, "ranks"), Ok)?;
            places.extend((0..=steps).map(|step| Ok((first + step * stride) as usize)));
        }
        self.pick(places)
    }
}

impl Arg<*mut MPI_Group> {
    pub(crate) fn create(self, ranks: impl IntoIterator<Item = usize>) -> Result<()> {
        let ranks = Arc::<[usize]>::from_iter(ranks);
        self.set(if ranks.is_empty() { MPI_Group::EMPTY } else { lock(&GROUPS).add(ranks) })
    }

    pub(crate) fn free(self) -> Result<()> {
        match self.get()?.value() {
            MPI_Group::EMPTY => self.set(MPI_Group::NULL),
            _ => lock(&GROUPS).free(self).map(drop),
        }
    }
}

/// Those of `ranks` that are among `others`, or those that are not.
pub(crate) fn filter(ranks: &[usize], others: &[usize], are_among: bool) -> Vec<usize> {
    let others = BTreeSet::from_iter(others);
    ranks.iter().copied().filter(|rank| others.contains(rank) == are_among).collect()
}

/// The place of `rank` in `ranks`, or `MPI_UNDEFINED`.
pub(crate) fn place_of(rank: usize, ranks: &[usize]) -> c_int {
    ranks.iter().position(|&other| other == rank).map_or(MPI_UNDEFINED, |place| place as c_int)
}

/// `MPI_IDENT`, `MPI_SIMILAR` or `MPI_UNEQUAL`, which ascend.
pub(crate) fn compare(a: &[usize], b: &[usize]) -> u32 {
    if a == b {
        MPI_IDENT
    } else if a.len() == b.len() && filter(a, b, false).is_empty() {
        MPI_SIMILAR
    } else {
        MPI_UNEQUAL
    }
}
