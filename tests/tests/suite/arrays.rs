//! ndarray's arrays and views as buffers.

use ndarray::{
    Array, Array2, Array3, ArrayD, ArrayRef2, Axis, IxDyn, ShapeBuilder, arr0, array, s,
};
use ruccl_core::backend::{Call, Form, Loans, Participant};
use ruccl_inprocess::{
    Collective, Comm, Communicator, CpuDevice, ErrorKind, InProcessCollective, ReduceOp, Result,
    World,
};

fn on_two_ranks(program: impl Fn(Comm) -> Result<()> + Sync) {
    World::cpu(2).run(program).unwrap();
}

/// Every element differs from every other, on every rank.
fn numbered(rank: usize) -> Array2<i32> {
    Array::from_shape_fn((3, 4), |(row, column)| (100 * rank + 10 * row + column) as i32)
}

#[test]
fn a_view_in_standard_layout_is_lent_where_it_lies() {
    let (input, mut output) = (numbered(0), numbered(1));
    let (input, mut output) = (input.slice(s![1.., ..]), output.slice_mut(s![..2, ..]));
    let addresses = [input.as_ptr(), output.as_ptr()];
    let form = Form::new("all_reduce_into", Collective::AllReduce).op(ReduceOp::Sum);
    let participant = Participant { rank: 0, ranks: 1, device: &CpuDevice::default() };
    let mut call = Call::new(form);
    Loans::default().out_of_place(&mut call, participant, &input, &mut output);
    assert_eq!(
        [call.input, call.output].map(|region| region.address().cast_const().cast()),
        addresses
    );
}

#[test]
fn a_strided_reversed_or_offset_view_changes_and_the_rest_of_its_array_does_not() {
    for part in [s![.., 1..2], s![..;2, ..;3], s![..;-1, ..;-1], s![1..2, ..], s![1..1, ..]] {
        on_two_ranks(|comm| {
            let (mut own, mut expected) = (numbered(comm.rank()), numbered(comm.rank()));
            expected.slice_mut(part).assign(&(numbered(0) + numbered(1)).slice(part));
            comm.all_reduce(&mut own.slice_mut(part), ReduceOp::Sum)?;
            assert_eq!(own, expected);
            Ok(())
        });
    }
}

#[test]
fn ranks_may_disagree_on_memory_order() {
    on_two_ranks(|comm| {
        let mut own = Array2::zeros((3, 4).set_f(comm.rank() == 1));
        own.assign(&numbered(comm.rank()));
        let mut all = Array3::zeros((2, 3, 4).set_f(comm.rank() == 0));
        comm.all_gather(&own, &mut all)?;
        assert_eq!(all, ndarray::stack![Axis(0), numbered(0), numbered(1)]);
        comm.all_reduce(&mut own, ReduceOp::Sum)?;
        assert_eq!(own, numbered(0) + numbered(1));

        let mut square = array![[1, 2], [3, 4]];
        let mut view =
            if comm.rank() == 0 { square.view_mut().reversed_axes() } else { square.view_mut() };
        comm.broadcast(&mut view, 0)?;
        assert_eq!(view, array![[1, 3], [2, 4]]);
        Ok(())
    });
}

#[test]
fn arrays_of_any_dimension_and_ownership_go_in() {
    on_two_ranks(|comm| {
        let (mut scalar, mut six) = (arr0(1.5), ArrayD::<u8>::ones(IxDyn(&[2, 1, 2, 1, 2, 3])));
        comm.all_reduce(&mut scalar, ReduceOp::Sum)?;
        comm.all_reduce(&mut six, ReduceOp::Sum)?;
        assert_eq!((scalar[()], six.sum()), (3.0, 48));

        let original = numbered(0).into_shared();
        let mut shared = original.clone();
        comm.all_reduce(&mut shared, ReduceOp::Sum)?;
        assert_eq!((shared.to_owned(), original.to_owned()), (numbered(0) * 2, numbered(0)));

        let mut output = Array2::zeros((2, 2));
        let reference: &mut ArrayRef2<i32> = &mut output;
        comm.all_reduce_into(&array![1, 2].broadcast((2, 2)).unwrap(), reference, ReduceOp::Sum)?;
        assert_eq!(output, array![[2, 4], [2, 4]]);
        Ok(())
    });
}

#[test]
fn views_can_be_sent_and_lent_to_non_blocking_calls() {
    on_two_ranks(|comm| {
        let (peer, own, mut other) =
            (1 - comm.rank(), numbered(comm.rank()), Array2::<i32>::zeros((4, 3)));
        comm.send_recv(&own, &mut other.view_mut().reversed_axes(), peer, peer, 0)?;
        assert_eq!(other.t(), numbered(peer));
        comm.scope(|scope| {
            other
                .columns_mut()
                .into_iter()
                .for_each(|column| drop(scope.all_reduce(column, ReduceOp::Max)));
            Ok(())
        })?;
        assert_eq!(other.t(), numbered(1));
        Ok(())
    });
}

#[test]
fn one_caller_can_lend_a_view_for_each_rank() {
    let mut array = numbered(0);
    let mut columns: Vec<_> = array.columns_mut().into_iter().take(2).collect();
    let group = InProcessCollective::new(vec![CpuDevice::default(); 2]).unwrap();
    group.all_reduce(&mut columns, ReduceOp::Sum).unwrap();
    assert_eq!(array, array![[1, 1, 2, 3], [21, 21, 12, 13], [41, 41, 22, 23]]);
}

#[test]
fn shapes_that_differ_are_a_mismatch_and_change_nothing() {
    on_two_ranks(|comm| {
        let (rank, shape) = (comm.rank(), [(2, 4), (4, 2)][comm.rank()]);
        let mut own = Array2::<f32>::ones(shape.set_f(rank == 0));
        let results = [
            comm.all_reduce(&mut own, ReduceOp::Sum),
            comm.broadcast(&mut own, 0),
            comm.all_gather(&own, &mut [0.0; 16]),
            comm.reduce_scatter(&own, &mut [0.0; 4], ReduceOp::Sum),
            comm.all_to_all(&own, &mut [0.0; 8]),
            if rank == 0 { comm.send(&own, 1, 0) } else { comm.recv(&mut own, 0, 0) },
        ];
        for error in results.map(Result::unwrap_err) {
            let report = error.to_string();
            assert_eq!(error.kind(), ErrorKind::Mismatch);
            assert!(
                report.contains("([2, 4] x f32") && report.contains("([4, 2] x f32"),
                "{report}"
            );
        }
        assert_eq!(own, Array2::<f32>::ones(shape));
        Ok(())
    });
}

#[test]
fn a_flat_buffer_matches_any_shape_of_its_length() {
    on_two_ranks(|comm| {
        let (mut shaped, mut flat) = (Array2::<u8>::ones((2, 3)), [1u8; 6]);
        let comm = comm.with_label("ones");
        match comm.rank() {
            0 => comm.all_reduce(&mut shaped, ReduceOp::Sum)?,
            _ => comm.all_reduce(&mut flat, ReduceOp::Sum)?,
        };
        assert_eq!(shaped.sum() + flat.iter().sum::<u8>(), 18);
        Ok(())
    });
}

#[test]
fn a_broadcast_view_too_large_to_copy_is_refused() {
    on_two_ranks(|comm| {
        let one = array![1.0f64];
        let vast = one.broadcast((isize::MAX as usize / 2, 1)).unwrap();
        assert_eq!(comm.all_gather(&vast, &mut [0.0; 2]).unwrap_err().kind(), ErrorKind::TooLarge);
        Ok(())
    });
}

#[test]
fn a_call_that_would_cut_an_array_in_mid_row_is_refused() {
    on_two_ranks(|comm| {
        let (mut rows, mut share) = (Array2::<i32>::ones((3, 2)), [0; 3]);
        let errors = [
            comm.reduce_scatter(&rows, &mut share, ReduceOp::Sum),
            comm.reduce_scatter_in_place(&mut rows, ReduceOp::Sum),
            comm.scatter(&rows, &mut share, 0),
            comm.all_to_all(&rows, &mut [0; 6]),
        ];
        for error in errors.map(Result::unwrap_err) {
            assert_eq!(error.kind(), ErrorKind::InvalidLength);
            assert!(
                error.to_string().contains("the 3 rows of shape [3, 2] do not divide"),
                "{error}"
            );
        }
        comm.reduce_scatter(&rows.flatten(), &mut share, ReduceOp::Sum)?;
        comm.reduce_scatter(&Array2::<i32>::ones((1, 6)), &mut share, ReduceOp::Sum)?;
        assert_eq!(share, [2; 3]);
        Ok(())
    });
}
