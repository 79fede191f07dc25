//! Gathering and scattering arrays along any axis.

use insta::assert_snapshot;
use ndarray::{Array, Array2, Array3, ArrayD, Axis, ShapeBuilder, concatenate};
use ruccl_inprocess::{Communicator, ErrorKind, ReduceOp, World};

use super::{report, shared_error};

fn part(rank: usize) -> Array3<i32> {
    Array::from_shape_fn((2, 3, 2), |(a, b, c)| (1000 * rank + 100 * a + 10 * b + c) as i32)
}

fn zeros(shape: &[usize]) -> ArrayD<i32> {
    ArrayD::zeros(shape)
}

#[test]
fn arrays_are_joined_and_cut_along_each_axis() {
    let result = World::cpu(3).run(|comm| {
        let (rank, own, nothing) = (comm.rank(), part(comm.rank()), Array3::zeros((0, 0, 0)));
        for axis in [0, 1, 2].map(Axis) {
            let whole = concatenate![axis, part(0), part(1), part(2)];
            let mut all = Array3::zeros(whole.raw_dim().set_f(rank == 1));
            comm.all_gather_along(&own, &mut all, axis)?;
            assert_eq!(all, whole);

            let mut on_root = if rank == 2 { Array3::zeros(whole.dim()) } else { nothing.clone() };
            comm.gather_along(&own, &mut on_root, axis, 2)?;
            assert_eq!(&on_root, if rank == 2 { &whole } else { &nothing });

            let mut share = Array3::zeros(own.dim());
            comm.scatter_along(&on_root, &mut share, axis, 2)?;
            assert_eq!(share, own);
        }
        Ok(())
    });
    result.unwrap();
}

#[test]
fn axes_and_shapes_that_differ_or_do_not_fit_fail_on_all_ranks() {
    let failure = |arguments: [(&[usize], usize); 2]| {
        report(&shared_error(2, |comm| {
            let (shape, axis) = arguments[comm.rank()];
            comm.all_gather_along(&zeros(&[2, 2]), &mut zeros(shape), Axis(axis))
        }))
    };
    assert_snapshot!(failure([(&[4, 2], 0), (&[2, 4], 1)]), @"
    Mismatch [1]
    ranks disagree on the operation in a call of all_gather_along
      rank 0: all_gather_along([2, 2] x i32, axis 0) at SITE
      rank 1: all_gather_along([2, 2] x i32, axis 1) at SITE
    ");
    assert_snapshot!(failure([(&[2, 4], 1), (&[4, 2], 1)]), @"
    InvalidLength [1]
    rank 1, all_gather_along(i32) at SITE: 2 arrays of shape [2, 2] make [2, 4] along axis 1, and not [4, 2]
    ");
    assert_snapshot!(failure([(&[2, 4], 2); 2]), @"
    OutOfBounds [0, 1]
    ranks 0-1, all_gather_along(i32) at SITE: an array of shape [2, 2] has no axis 2
    ");
}

#[test]
fn a_plain_gather_into_a_later_axis_is_refused_with_the_call_to_use() {
    let gather = |part: &[usize], whole: &[usize]| {
        report(&shared_error(2, |comm| comm.all_gather(&zeros(part), &mut zeros(whole))))
    };
    assert_snapshot!(gather(&[2, 2], &[2, 4]), @"
    InvalidLength [0, 1]
    ranks 0-1, all_gather(i32) at SITE: the shapes [2, 2] and [2, 4] differ along axis 1, but shares lie along the first; use all_gather_along with Axis(1)
    ");
    assert_snapshot!(gather(&[3, 4], &[3, 4, 2]), @"
    InvalidLength [0, 1]
    ranks 0-1, all_gather(i32) at SITE: the shapes [3, 4] and [3, 4, 2] differ along axis 2, but shares lie along the first; give the smaller that axis with insert_axis, and use all_gather_along with Axis(2)
    ");

    let result = World::cpu(2).run(|comm| {
        let (mut part, mut whole) = (zeros(&[2, 2]), zeros(&[2, 4]));
        let refusals = [
            (comm.gather(&part, &mut whole, 1), "use gather_along with Axis(1)"),
            (comm.scatter(&whole, &mut part, 1), "use scatter_along with Axis(1)"),
            (comm.reduce_scatter(&whole, &mut part, ReduceOp::Sum), "swap_axes(0, 1)"),
            (comm.all_gather_v(&part, &mut whole, &[4, 4]), "swap_axes(0, 1)"),
        ];
        for (result, cure) in refusals {
            let error = result.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidLength);
            assert!(error.to_string().contains(cure), "{error}");
        }
        Ok(())
    });
    result.unwrap();
}

#[test]
fn a_plain_gather_fills_any_shape_that_keeps_rank_order() {
    let shapes: [(&[usize], &[usize]); 8] = [
        (&[2, 3], &[4, 3]),
        (&[2, 3], &[2, 2, 3]),
        (&[2, 3], &[12]),
        (&[2, 3], &[1, 12]),
        (&[3, 2], &[2, 6]),
        (&[1, 6], &[1, 12]),
        (&[1, 6], &[1, 2, 6]),
        (&[6], &[6, 2]),
    ];
    let result = World::cpu(2).run(|comm| {
        let first = 6 * comm.rank() as i32;
        for (part, whole) in shapes {
            let own = ArrayD::from_shape_vec(part, (first..first + 6).collect()).unwrap();
            let mut all = zeros(whole);
            comm.all_gather(&own, &mut all)?;
            assert!(all.into_iter().eq(0..12), "{part:?} into {whole:?}");
        }
        comm.all_gather(&Array2::<i32>::zeros((2, 0)), &mut zeros(&[2, 5, 0]))
    });
    result.unwrap();
}
