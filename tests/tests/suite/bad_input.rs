//! One caller's mistakes are typed errors that give the values, and change nothing.

use std::ops::Range;

use ruccl_inprocess::ErrorKind::{
    InvalidArgument, InvalidLength, Mismatch, OutOfBounds, OutOfMemory, TooLarge,
    UnsupportedOperator, WrongDevice,
};
use ruccl_inprocess::ReduceOp::{BitXor, Sum};
use ruccl_inprocess::{
    CpuDevice, ErrorKind, HostMemory, InProcessCollective, InProcessDevice, MAX_RANKS,
    PointToPointTransfer, Result, RootedBuffer, Strategy, World,
};
use ruccl_tests::cpu_group;

type Buffers = Vec<Vec<f64>>;

fn buffers(lens: &[usize]) -> Buffers {
    let values = |(rank, &len)| (0..len).map(|index| (100 * rank + index) as f64).collect();
    lens.iter().enumerate().map(values).collect()
}

#[track_caller]
fn assert_error<T>(result: Result<T>, kind: ErrorKind, words: &str) {
    let Err(error) = result else { panic!("there was no error that says {words:?}") };
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

/// Under every strategy, `call` fails, leaves the buffers that it may write, and spoils no later call.
#[track_caller]
fn assert_refused<T>(
    lens: &[usize],
    (kind, words): (ErrorKind, &str),
    call: &dyn Fn(&InProcessCollective, &mut Buffers) -> Result<T>,
) {
    for &strategy in Strategy::ALL {
        let (group, mut written) = (cpu_group(3).with_strategy(strategy), buffers(lens));
        assert_error(call(&group, &mut written), kind, words);
        assert_eq!(written, buffers(lens));
        let mut next = buffers(&[1; 3]);
        group.all_reduce(&mut next, Sum).unwrap();
        assert_eq!(next, [[300.0]; 3]);
    }
}

#[test]
fn a_group_has_from_one_rank_to_the_limit() {
    let group = |ranks| InProcessCollective::new(vec![CpuDevice::default(); ranks]);
    assert_error(group(0), InvalidArgument, "at least one rank");
    assert_error(group(MAX_RANKS + 1), TooLarge, "at most 2048 ranks, and this has 2049");
    assert_error(World::cpu(0).handles(), InvalidArgument, "at least one rank");
}

#[test]
fn a_root_must_be_a_rank() {
    let (inputs, error) = (buffers(&[3; 3]), (OutOfBounds, "root 3 is not one of the 3 ranks"));
    assert_refused(&[3; 3], error, &|group, all| group.broadcast(all, 3));
    assert_refused(&[3; 3], error, &|group, all| group.reduce_in_place(all, Sum, 3));
    assert_refused(&[9], error, &|group, one| {
        group.gather_into(&inputs, &mut RootedBuffer::new(&mut one[0], 3))
    });
    assert_refused(&[1; 3], error, &|group, all| {
        group.scatter_into(&RootedBuffer::new(&inputs[0], 3), all)
    });
    assert_error(cpu_group(3).gather(&inputs, 3), error.0, error.1);
    assert_error(cpu_group(3).allocate_rooted::<f64>(1, 3), error.0, error.1);
}

#[test]
fn a_range_must_lie_within_both_buffers() {
    let inputs = buffers(&[4; 3]);
    for (from, range, to, offset, words) in [
        (3, 0..1, 0, 0, "source rank 3 is not one of the 3 ranks"),
        (0, 0..1, 7, 0, "destination rank 7 is not one of the 3 ranks"),
        (0, 2..5, 1, 0, "2..5 is not within a buffer of 4"),
        (0, Range { start: 3, end: 1 }, 1, 0, "3..1 is not within a buffer of 4"),
        (0, 0..3, 1, 2, "2..5 is not within a buffer of 4"),
        (1, 0..3, 1, 2, "2..5 is not within a buffer of 4"),
        (1, 0..usize::MAX, 1, 0, "is not within a buffer of 4"),
        (0, 0..2, 1, usize::MAX, "is not within a buffer of 4"),
    ] {
        let (transfer, error) =
            (PointToPointTransfer::new(from, range, to, offset), (OutOfBounds, words));
        assert_refused(&[4; 3], error, &|group, all| group.send_recv(&inputs, all, &transfer));
        assert_refused(&[4; 3], error, &|group, all| group.send_recv_within(all, &transfer));
    }
}

#[test]
fn there_must_be_a_buffer_for_each_rank() {
    let error = |words| (InvalidLength, words);
    assert_refused(&[2; 2], error("2 buffers for 3 ranks"), &|group, all| {
        group.all_reduce(all, Sum)
    });
    assert_refused(&[2; 4], error("4 outputs for 3 ranks"), &|group, all| {
        group.all_reduce_into(&buffers(&[2; 3]), all, Sum)
    });
    assert_error(cpu_group(3).all_gather(&buffers(&[])), InvalidLength, "0 inputs for 3 ranks");
    assert_error(cpu_group(3).upload(&buffers(&[1])), InvalidLength, "1 lists of values for 3");
}

#[test]
fn lengths_that_differ_are_a_mismatch_even_against_none() {
    assert_refused(&[8, 8, 6], (Mismatch, "rank 2: all_reduce(6 x f64"), &|group, all| {
        group.all_reduce(all, Sum)
    });
    assert_refused(&[0, 1, 0], (Mismatch, "rank 1: broadcast(1 x f64"), &|group, all| {
        group.broadcast(all, 0)
    });
    let error = cpu_group(3).all_reduce(&mut buffers(&[8, 8, 6]), Sum).unwrap_err();
    assert!(error.ranks() == [2] && error.to_string().contains("bad_input.rs:"), "{error:?}");
}

#[test]
fn an_output_must_fit_its_input() {
    let error = (InvalidLength, "the output has 5 elements, but an input of 2 on 3 ranks needs 6");
    assert_refused(&[6, 5, 6], error, &|group, all| group.all_gather_into(&buffers(&[2; 3]), all));
}

#[test]
fn a_length_that_does_not_divide_points_to_the_uneven_form() {
    let inputs = buffers(&[73; 3]);
    let error = (InvalidLength, "73 elements of the input do not divide among 3 ranks");
    assert_refused(&[24; 3], error, &|group, all| group.reduce_scatter_into(&inputs, all, Sum));
    assert_refused(&[73; 3], (InvalidLength, "all_to_all_v"), &|group, all| {
        group.all_to_all_into(&inputs, all)
    });
    assert_refused(&[73; 3], (InvalidLength, "all_gather_v"), &|group, all| {
        group.all_gather_in_place(all)
    });
    assert_error(
        cpu_group(3).scatter(&RootedBuffer::new(&inputs[0], 0)),
        InvalidLength,
        "scatter_v",
    );
}

#[test]
fn counts_must_match_the_ranks_and_the_buffers() {
    let inputs = buffers(&[1, 2, 3]);
    for (counts, words) in [
        (&[1, 2][..], "2 counts for 3 ranks"),
        (&[1, 2, 4], "the counts [1, 2, 4] need 7"),
        (&[1, usize::MAX, 6], "the output has 6 elements"),
    ] {
        assert_refused(&[6; 3], (InvalidLength, words), &|group, all| {
            group.all_gather_v_into(&inputs, all, counts)
        });
    }
    assert_refused(&[3; 3], (InvalidLength, "2 counts in a row for 3 ranks"), &|group, all| {
        group.all_to_all_v_into(&inputs, all, &[&[1, 0, 0][..], &[1, 1], &[1, 1, 1]])
    });
}

#[test]
fn sizes_that_overflow_or_cannot_be_allocated_do_not_abort() {
    let (group, huge) = (cpu_group(3), usize::MAX / 2);
    assert_error(group.allocate::<f64>(huge), TooLarge, &format!("{huge} elements of f64"));
    let overflowing = group.all_gather_v(&buffers(&[1; 3]), &[huge; 3]);
    assert_error(overflowing, TooLarge, "more than a buffer can hold");
    if cfg!(target_pointer_width = "64") {
        assert_error(group.allocate::<u8>(huge / 2), OutOfMemory, &format!("{} bytes", huge / 2));
    }
}

#[test]
fn a_bad_setting_is_an_error_when_it_is_used() {
    for (group, words) in [
        (cpu_group(3).with_ranks_per_node(2), "3 ranks do not divide into nodes of 2"),
        (cpu_group(3).with_ranks_per_node(0), "3 ranks do not divide into nodes of 0"),
        (cpu_group(3).with_window_bytes(0), "a window of 0 bytes"),
    ] {
        assert_refused(&[2; 3], (InvalidArgument, words), &|_, all| group.all_reduce(all, Sum));
    }
}

#[test]
fn a_type_must_have_the_operator_even_with_nothing_to_reduce() {
    for len in [0, 2] {
        assert_refused(&[len; 3], (UnsupportedOperator, "f64 has no bit-xor"), &|group, all| {
            group.all_reduce(all, BitXor)
        });
    }
}

/// Devices that can tell each other's memory apart.
#[derive(Clone)]
struct Card(usize);

impl InProcessDevice for Card {
    type Memory = (usize, HostMemory);

    fn allocate(&self, bytes: usize) -> Result<Self::Memory> {
        Ok((self.0, CpuDevice::default().allocate(bytes)?))
    }

    fn copy_to_device(&self, to: &mut Self::Memory, offset: usize, from: &[u8]) -> Result<()> {
        CpuDevice::default().copy_to_device(&mut to.1, offset, from)
    }

    fn copy_from_device(&self, from: &Self::Memory, offset: usize, to: &mut [u8]) -> Result<()> {
        CpuDevice::default().copy_from_device(&from.1, offset, to)
    }

    fn owns(&self, memory: &Self::Memory) -> bool {
        memory.0 == self.0
    }
}

#[test]
fn a_buffer_must_live_on_the_device_of_its_rank() -> Result<()> {
    let group = InProcessCollective::new((0..3).map(Card))?;
    let mut resident = group.upload(&buffers(&[2; 3]))?;
    resident.swap(1, 2);
    let error = group.all_reduce(&mut resident, Sum).unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (WrongDevice, &[1, 2][..]));
    resident.swap(1, 2);
    assert_eq!(group.download(&resident)?, buffers(&[2; 3]));
    assert_error(group.download_rank(&resident, 3), OutOfBounds, "rank 3 is not one of the 3");
    Ok(())
}
