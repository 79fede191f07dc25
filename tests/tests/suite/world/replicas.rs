//! Checking that ranks hold the same bits.

use insta::assert_snapshot;
use ndarray::Array2;
use ruccl_inprocess::{
    Comm, Communicator, Element, ErrorKind, Mesh, Plain, ReduceOp, Result, World,
};

use super::{report, shared_error, the_same};

#[test]
fn the_wrong_group_on_a_whole_stage_shows_as_replicas_that_drift() {
    let results = World::cpu(8).run_each(|comm| {
        let mesh = Mesh::new(&comm, 2, 2, 2)?;
        let mut weights = [1.0f32, 1.0, mesh.data().rank() as f32];
        let replicas = if mesh.pipeline().rank() == 1 { mesh.tensor() } else { mesh.data() };
        replicas.all_reduce(&mut weights, ReduceOp::Mean)?;
        mesh.data().with_label("weights").check_replicated(&weights)
    });
    let results = results.unwrap();
    assert!(results[..4].iter().all(Result::is_ok));
    let error = the_same([5, 7].map(|rank| results[rank].clone().unwrap_err()));
    assert_snapshot!(report(&error), @r#"
    Mismatch [7]
    rank 7, check_replicated(f32) labelled "weights" on "data" at SITE: the buffer differs from that of rank 5, first at element 2
      rank 5: 0.0
      rank 7: 1.0
    "#);
}

#[test]
fn the_largest_agreeing_set_is_found_over_the_whole_buffer() {
    // Most ranks agree with rank 0 at the first difference, and the largest set does not.
    let buffers = [[1, 0, 0, 0, 0, 4], [1, 0, 5, 0, 0, 0], [2; 6], [1, 0, 0, 6, 0, 0], [2; 6]];
    let error = shared_error(5, |comm| comm.check_replicated::<[i32]>(&buffers[comm.rank()]));
    assert_snapshot!(report(&error), @"
    Mismatch [0, 1, 3]
    ranks 0-1, 3, check_replicated(i32) at SITE: the buffer differs from that of ranks 2, 4, first at element 0
      ranks 0-1, 3: 1
      ranks 2, 4: 2
    ");
}

#[test]
fn one_wrong_element_is_found_wherever_it_lies_and_the_group_goes_on() {
    let result = World::cpu(4).with_fallible_devices().run(|comm| {
        for len in [0, 1, 3, 4, 9] {
            let same = vec![7i32; len];
            comm.check_replicated(&same)?;
            for (index, odd) in (0..len).flat_map(|index| [(index, 0), (index, 3)]) {
                let mut own = same.clone();
                own[index] += i32::from(comm.rank() == odd) << 24;
                let error = comm.check_replicated(&comm.upload(&own)?).unwrap_err();
                assert_eq!((error.kind(), error.ranks()), (ErrorKind::Mismatch, &[odd][..]));
                assert!(error.to_string().contains(&format!("at element {index}\n")), "{error}");
            }
        }
        Ok(())
    });
    result.unwrap();
}

#[test]
fn bits_are_compared_and_not_values() {
    let check = |values: [f32; 2]| {
        let results = World::cpu(2).run_each(|comm| comm.check_replicated(&[values[comm.rank()]]));
        results.unwrap().remove(0).map_err(|error| report(&error))
    };
    assert_eq!(check([f32::NAN; 2]), Ok(()));
    assert_snapshot!(check([0.0, -0.0]).unwrap_err(), @"
    Mismatch [1]
    rank 1, check_replicated(f32) at SITE: the buffer differs from that of rank 0, first at element 0
      rank 0: 0.0
      rank 1: -0.0
    ");
    assert_snapshot!(check([f32::NAN, -f32::NAN]).unwrap_err(), @"
    Mismatch [1]
    rank 1, check_replicated(f32) at SITE: the buffer differs from that of rank 0, first at element 0
      rank 0: NaN, bytes [00, 00, c0, 7f]
      rank 1: NaN, bytes [00, 00, c0, ff]
    ");
}

#[test]
fn an_element_of_an_array_is_named_by_its_indices_and_a_slice_matches_any_shape() {
    let error = shared_error(3, |comm| {
        let mut own = Array2::<i32>::zeros((2, 3));
        match comm.rank() {
            0 => comm.with_label("zeros").check_replicated(&own),
            _ => comm.with_label("zeros").check_replicated(&[0; 6]),
        }?;
        own[[1, 2]] = i32::from(comm.rank() == 0);
        comm.check_replicated(&own.t())
    });
    assert_snapshot!(report(&error), @"
    Mismatch [0]
    rank 0, check_replicated(i32) at SITE: the buffer differs from that of ranks 1-2, first at element [2, 1]
      rank 0: 1
      ranks 1-2: 0
    ");
}

#[test]
fn lengths_types_and_shapes_that_differ_are_a_mismatch() {
    let error = shared_error(3, |comm| comm.check_replicated(&vec![0; 4 + comm.rank() / 2]));
    assert_snapshot!(report(&error), @"
    Mismatch [2]
    ranks disagree on the length in a call of check_replicated
      ranks 0-1: check_replicated(4 x i32) at SITE
      rank 2: check_replicated(5 x i32) at SITE
    ");
    fn check<T: Element>(comm: Comm) -> Result<()> {
        comm.check_replicated(&[T::default()])
    }
    let error = shared_error(2, |comm| match comm.rank() {
        0 => check::<i32>(comm),
        _ => check::<f32>(comm),
    });
    assert_snapshot!(report(&error), @"
    Mismatch [1]
    ranks disagree on the element type in a call of check_replicated
      rank 0: check_replicated(1 x i32) at SITE
      rank 1: check_replicated(1 x f32) at SITE
    ");
    let error = shared_error(2, |comm| {
        comm.check_replicated(&Array2::<i32>::zeros([(2, 3), (3, 2)][comm.rank()]))
    });
    assert_snapshot!(report(&error), @"
    Mismatch [1]
    ranks disagree on the shape in a call of check_replicated
      rank 0: check_replicated([2, 3] x i32) at SITE
      rank 1: check_replicated([3, 2] x i32) at SITE
    ");
}

#[test]
fn structs_are_compared_and_printed_whole() {
    #[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
    #[repr(C)]
    struct Moments(f32, f32);
    impl Plain for Moments {}

    let error = shared_error(2, |comm| {
        let last = Moments(1.0, comm.rank() as f32);
        comm.check_replicated(&[Moments::default(), Moments::default(), last])
    });
    let values = "first at element 2\n  rank 0: Moments(1.0, 0.0)\n  rank 1: Moments(1.0, 1.0)";
    assert!(report(&error).ends_with(values), "{error}");
}
