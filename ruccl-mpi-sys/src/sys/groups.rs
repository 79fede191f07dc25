//! Calls on groups.

use std::ffi::c_int;

use super::*;
use crate::entry::calls;
use crate::group::{compare, filter, place_of};
use crate::link;

calls! { call;
    fn MPI_Group_size(group: MPI_Group, size: *mut c_int) {
        size.set_count(group.ranks()?.len())
    }

    fn MPI_Group_rank(group: MPI_Group, rank: *mut c_int) {
        rank.set(place_of(link::welcome().rank, &group.ranks()?))
    }

    fn MPI_Group_translate_ranks(
        group1: MPI_Group, n: c_int, ranks1: *const c_int, group2: MPI_Group, ranks2: *mut c_int,
    ) {
        let (from, to) = (group1.ranks()?, group2.ranks()?);
        ranks1.list(n.count()?)?.into_iter().enumerate().try_for_each(|(at, rank)| {
            let index = rank.unless(MPI_PROC_NULL).map(|rank| rank.index(from.len(), "ranks"));
            ranks2.at(at).set(index.transpose()?.map_or(MPI_PROC_NULL, |it| place_of(from[it], &to)))
        })
    }

    fn MPI_Group_compare(group1: MPI_Group, group2: MPI_Group, result: *mut c_int) {
        result.set(compare(&group1.ranks()?, &group2.ranks()?) as c_int)
    }

    fn MPI_Group_union(group1: MPI_Group, group2: MPI_Group, newgroup: *mut MPI_Group) {
        let first = group1.ranks()?;
        newgroup.create(first.iter().copied().chain(filter(&group2.ranks()?, &first, false)))
    }

    fn MPI_Group_intersection(group1: MPI_Group, group2: MPI_Group, newgroup: *mut MPI_Group) {
        newgroup.create(filter(&group1.ranks()?, &group2.ranks()?, true))
    }

    fn MPI_Group_difference(group1: MPI_Group, group2: MPI_Group, newgroup: *mut MPI_Group) {
        newgroup.create(filter(&group1.ranks()?, &group2.ranks()?, false))
    }

    fn MPI_Group_incl(group: MPI_Group, n: c_int, ranks: *const c_int, newgroup: *mut MPI_Group) {
        newgroup.create(group.listed(n, ranks)?)
    }

    fn MPI_Group_excl(group: MPI_Group, n: c_int, ranks: *const c_int, newgroup: *mut MPI_Group) {
        newgroup.create(filter(&group.ranks()?, &group.listed(n, ranks)?, false))
    }

    fn MPI_Group_range_incl(
        group: MPI_Group, n: c_int, ranges: *mut [c_int; 3], newgroup: *mut MPI_Group,
    ) {
        newgroup.create(group.in_ranges(n, ranges.cast().as_const())?)
    }

    fn MPI_Group_free(group: *mut MPI_Group) {
        group.free()
    }
}
