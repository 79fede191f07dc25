//! Ranks along named axes.

use insta::assert_snapshot;
use ruccl_inprocess::{Comm, Communicator, ErrorKind, Grid, Mesh, World};

use super::{report, shared_error};

const AXES: &[(&str, usize)] = &[("data", 2), ("context", 3), ("tensor", 2)];

fn on_rank_9<T: Send>(program: impl Fn(Grid) -> ruccl_inprocess::Result<T> + Sync) -> T {
    World::cpu(12).run(|comm| program(Grid::new(&comm, AXES)?)).unwrap().remove(9)
}

#[test]
fn each_axis_and_each_list_of_axes_has_a_group() {
    let members = |group: &Comm| group.all_gather_vec(&[group.members()[group.rank()] as u8]);
    let groups = on_rank_9(|grid| {
        let mut groups = Vec::new();
        for (name, _) in AXES {
            groups.push(members(grid.axis(name)?)?.concat());
        }
        for names in [&["data", "context"][..], &["tensor", "data"], &[]] {
            groups.push(members(&grid.split_along(names)?)?.concat());
        }
        Ok(groups)
    });
    let expected: [&[u8]; 6] =
        [&[3, 9], &[7, 9, 11], &[8, 9], &[1, 3, 5, 7, 9, 11], &[2, 8, 3, 9], &[9]];
    assert_eq!(groups, expected);
}

#[test]
fn coordinates_and_ranks_are_each_others_inverse() {
    let result = World::cpu(13).run(|world| {
        // The ranks of this group are not the world's.
        let comm = world.split(world.rank().min(1), 12 - world.rank())?;
        let grid = Grid::new(&comm, if world.rank() == 0 { &[] } else { AXES })?;
        assert_eq!(grid.rank_at(&grid.coordinates())?, comm.rank());
        for outside in [&[0, 3, 0][..], &[0, 0], &[usize::MAX; 3]] {
            assert_eq!(grid.rank_at(outside).unwrap_err().kind(), ErrorKind::OutOfBounds);
        }
        Ok(grid.coordinates())
    });
    assert_eq!(result.unwrap()[..4], [vec![], vec![1, 2, 1], vec![1, 2, 0], vec![1, 1, 1]]);
}

#[test]
fn neighbours_end_at_the_edge_or_wrap() {
    let steps = [isize::MIN, -2, -1, 0, 1, 2, isize::MAX];
    let (open, wrapped) = on_rank_9(|grid| {
        let open = steps.map(|steps| grid.neighbor("context", steps).unwrap());
        Ok((open, steps.map(|steps| grid.wrapping_neighbor("context", steps).unwrap())))
    });
    assert_eq!(open, [None, None, Some(7), Some(9), Some(11), None, None]);
    assert_eq!(wrapped, [11, 11, 7, 9, 11, 7, 11]);
}

#[test]
fn ranks_that_disagree_on_names_or_sizes_mismatch() {
    let disagree = |odd: &[(&str, usize)]| {
        let usual = [("row", 2), ("column", 2)];
        report(&shared_error(4, |comm| {
            Grid::new(&comm, if comm.rank() == 0 { odd } else { &usual })
        }))
    };
    assert_snapshot!(disagree(&[("column", 2), ("row", 2)]), @r#"
    Mismatch [0]
    ranks disagree on the operation in a call of Grid::new
      rank 0: Grid::new([("column", 2), ("row", 2)]) at SITE
      ranks 1-3: Grid::new([("row", 2), ("column", 2)]) at SITE
    "#);
    assert_snapshot!(disagree(&[("row", 4), ("column", 1)]), @r#"
    Mismatch [0]
    ranks disagree on the shape in a call of Grid::new
      rank 0: Grid::new([("row", 4), ("column", 1)]) at SITE
      ranks 1-3: Grid::new([("row", 2), ("column", 2)]) at SITE
    "#);
    let error = shared_error(4, |comm| {
        let grid = Grid::new(&comm, &[("row", 2), ("column", 2)])?;
        grid.split_along(&[if comm.rank() == 3 { "row" } else { "column" }])
    });
    assert_snapshot!(report(&error), @r#"
    Mismatch [3]
    ranks disagree on the operation in a call of split_along
      ranks 0-2: split_along(["column"]) at SITE
      rank 3: split_along(["row"]) at SITE
    "#);
}

#[test]
fn axes_that_make_no_sense_are_refused_on_all_ranks() {
    let refusal = |axes: &[_]| report(&shared_error(2, |comm| Grid::new(&comm, axes)));
    assert_snapshot!(refusal(&[("a", 2), ("b", 0)]), @r#"
    InvalidArgument []
    a grid of [("a", 2), ("b", 0)] does not have 2 ranks
    "#);
    assert_snapshot!(refusal(&[("a", 1), ("a", 2)]), @r#"
    InvalidArgument []
    the axis "a" is listed twice
    "#);
    assert!(refusal(&[("a", usize::MAX), ("b", 2)]).ends_with("does not have 2 ranks"));
    let error = shared_error(2, |comm| {
        Grid::new(&comm, &[("data", 2)])?.split_along(&[["data", "dada"][comm.rank()]])
    });
    assert_snapshot!(report(&error), @r#"
    InvalidArgument [1]
    rank 1, split_along() at SITE: the grid has no axis "dada", only ["data"]
    "#);
}

#[test]
fn reports_call_groups_by_their_axes() {
    let name_in_report = |group: &Comm| {
        let error = group.broadcast(&mut [0u8], 9).unwrap_err().to_string();
        error.split('"').nth(1).map(str::to_owned).unwrap_or(error)
    };
    let names = World::cpu(1).run(|comm| {
        let (mesh, grid) = (Mesh::new(&comm, 1, 1, 1)?, Grid::new(&comm, &[("a", 1), ("b", 1)])?);
        let both = grid.split_along(&["a", "b"])?;
        Ok([mesh.data(), mesh.tensor(), mesh.pipeline(), grid.axis("b")?, &both]
            .map(name_in_report))
    });
    assert_eq!(names.unwrap(), [["data", "tensor", "pipeline", "b", "a+b"]]);
}
