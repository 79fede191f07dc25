//! Elements beyond the basic types: `usize`, structs, complex numbers and 8-bit floats.

use bytemuck::{Pod, Zeroable};
use float8::F8E4M3;
use num_complex::Complex32;
use ruccl_inprocess::ReduceOp::{Max, Mean, Product, Sum};
use ruccl_inprocess::testing::Recorder;
use ruccl_inprocess::{
    Communicator, Error, ErrorKind, InProcessCollective, Plain, PointToPointTransfer, Result,
    Strategy, World,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Pixel([u8; 3]);
impl Plain for Pixel {}

#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Voxel([u8; 3]);
impl Plain for Voxel {}

fn pixel(value: usize) -> Pixel {
    Pixel([value as u8, 100, 200])
}

#[track_caller]
pub(crate) fn assert_reports<T>(result: Result<T>, kind: ErrorKind, parts: &[&str]) {
    let error: Error = result.err().expect("the call fails");
    assert_eq!(error.kind(), kind, "{error}");
    assert!(parts.iter().all(|part| error.to_string().contains(part)), "{error}");
}

#[test]
fn ranks_and_single_numbers_are_buffers() -> Result<()> {
    World::cpu(3).run(|comm| {
        let (mut ranks, mut loss, mut lowest) =
            ([0; 3], comm.rank() as f32, -1 - comm.rank() as isize);
        comm.all_gather(&[comm.rank()], &mut ranks)?;
        comm.all_reduce(&mut loss, Mean)?;
        comm.all_reduce(&mut lowest, Max)?;
        assert_eq!((ranks, loss, lowest), ([0, 1, 2], 1.0, -1));
        assert_eq!(comm.nonblocking().all_reduce(comm.rank(), Sum).wait()?.0, 3);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn structs_move_whole_under_every_strategy() -> Result<()> {
    for &strategy in Strategy::ALL {
        World::cpu(4).with_strategy(strategy).with_ranks_per_node(2).run(|comm| {
            let (rank, all) = (comm.rank(), [0, 1, 2, 3].map(pixel));
            let mut gathered = comm.upload(&[pixel(rank); 4])?;
            comm.all_gather_in_place(&mut gathered)?;
            assert_eq!(gathered.download()?, all);

            let mut own = vec![Pixel::default(); [2, 0, 1, 1][rank]];
            comm.scatter_v(&all, &mut own, &[2, 0, 1, 1], 1)?;
            assert_eq!(comm.all_gather_vec(&own)?.concat(), all);
            match rank {
                0 => drop(comm.send(&all[1..], 1, 0)?),
                1 => assert_eq!(comm.recv_vec::<Pixel>(0, 0)?, all[1..]),
                _ => {}
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_shorter_message_is_counted_and_recorded_in_its_own_elements() -> Result<()> {
    let recorder = Recorder::new();
    World::cpu(2).with_strict_checks().with_recorder(&recorder).run(|comm| {
        if comm.rank() == 0 {
            return comm.send(&[Complex32::I; 3], 1, 0).map(drop);
        }
        let mut buffer = [Complex32::ONE; 4];
        assert_eq!(comm.probe(None, None)?.len, 3);
        assert_eq!(comm.recv_up_to(&mut buffer, None, None)?.len, 3);
        assert_eq!(buffer[2..], [Complex32::I, Complex32::ONE]);
        Ok(())
    })?;
    assert_eq!(recorder.record()?.traffic().bytes(0, 1), 24);
    Ok(())
}

#[test]
fn one_caller_counts_ranges_in_structs() -> Result<()> {
    let (group, mut buffers) =
        (InProcessCollective::cpu(2)?, [[1, 2, 3].map(pixel), [pixel(0); 3]]);
    group.send_recv_within(&mut buffers, &PointToPointTransfer::new(0, 1..3, 1, 0))?;
    assert_eq!(buffers[1], [2, 3, 0].map(pixel));
    let beyond = group.send_recv_within(&mut buffers, &PointToPointTransfer::new(0, 2..4, 1, 0));
    assert_reports(beyond, ErrorKind::OutOfBounds, &["2..4 is not within a buffer of 3 elements"]);
    Ok(())
}

#[test]
fn a_struct_may_be_more_aligned_than_device_memory() -> Result<()> {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
    #[repr(C, align(256))]
    struct Line([u64; 32]);
    impl Plain for Line {}

    let group = InProcessCollective::cpu(4)?;
    let mut lines = group.upload(&[0, 1, 2, 3].map(|rank| [Line([rank; 32])]))?;
    group.broadcast(&mut lines, 2)?;
    assert_eq!(group.download(&lines)?, [[Line([2; 32])]; 4]);
    Ok(())
}

#[test]
fn types_of_one_size_mismatch_and_are_named() -> Result<()> {
    let (kind, what) = (ErrorKind::Mismatch, "disagree on the element type");
    World::cpu(2).run(|comm| {
        let (mut pixels, mut voxels) = ([pixel(1); 2], [Voxel::default(); 2]);
        let results = match comm.rank() {
            0 => [
                comm.broadcast(&mut pixels, 0),
                comm.broadcast(&mut pixels, 0),
                comm.send(&pixels, 1, 0),
                comm.all_reduce(&mut 1usize, Sum),
            ],
            _ => [
                comm.broadcast(&mut voxels, 0),
                comm.broadcast(&mut [0u8; 6], 0),
                comm.recv(&mut voxels, 0, 0),
                comm.all_reduce(&mut 1u64, Sum),
            ],
        };
        let [structs, bytes, message, sizes] = results;
        assert_reports(
            structs,
            kind,
            &[what, "broadcast(2 x ", "::Pixel, root 0)", "::Voxel, root 0)"],
        );
        assert_reports(bytes, kind, &[what, "::Pixel, root 0)", "(6 x u8, root 0)"]);
        assert_reports(message, kind, &[what, "send(2 x ", "::Pixel, to 1", "::Voxel, from 0"]);
        assert_reports(sizes, kind, &[what, "(1 x usize, sum)", "(1 x u64, sum)"]);
        assert_eq!(voxels, [Voxel::default(); 2]);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn types_of_one_name_mismatch() -> Result<()> {
    World::cpu(2).run(|comm| {
        macro_rules! with_a_new_type {
            ($call:expr) => {{
                #[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
                #[repr(C)]
                struct Local(u8);
                impl Plain for Local {}
                let mut buffer = [Local(0)];
                [comm.broadcast(&mut buffer, 0), $call(&mut buffer)]
            }};
        }
        let results = match comm.rank() {
            0 => with_a_new_type!(|buffer| comm.send(buffer, 1, 0)),
            _ => with_a_new_type!(|buffer| comm.recv(buffer, 0, 0)),
        };
        for result in results {
            assert_reports(result, ErrorKind::Mismatch, &["different types called", "::Local"]);
        }
        Ok(())
    })?;
    Ok(())
}

#[test]
fn reports_count_structs_and_not_their_bytes() -> Result<()> {
    World::cpu(2).run(|comm| {
        let (input, mut output) = ([pixel(0); 3], [pixel(0); 3]);
        let uneven = comm.all_to_all_v(&input, &mut output, &[1, 2], &[1, 2]);
        assert_reports(uneven, ErrorKind::Mismatch, &["rank 0 sends 2 to rank 1, which expects 1"]);
        let counts = [[1, 2], [2, 1]][comm.rank()];
        let lists = comm.all_gather_v(&input[..1], &mut output, &counts);
        assert_reports(
            lists,
            ErrorKind::Mismatch,
            &["Pixel, counts [1, 2]", "Pixel, counts [2, 1]"],
        );
        let indivisible = comm.all_to_all(&input, &mut output);
        assert_reports(indivisible, ErrorKind::InvalidLength, &["the 3 elements of the input"]);
        let sum = comm.all_reduce(&mut output, Sum);
        assert_reports(sum, ErrorKind::UnsupportedOperator, &["::Pixel", "`all_reduce_with`"]);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn i_times_i_is_minus_one() -> Result<()> {
    let i = Complex32::I;
    World::cpu(2).run(|comm| {
        let (mut product, mut mean) = (i, [Complex32::new(comm.rank() as f32, 3.0)]);
        comm.all_reduce(&mut product, Product)?;
        comm.all_reduce(&mut mean, Mean)?;
        assert_eq!((product, mean), (-Complex32::ONE, [Complex32::new(0.5, 3.0)]));
        let greatest = comm.all_reduce(&mut product, Max);
        assert_reports(greatest, ErrorKind::UnsupportedOperator, &["use sum, product or mean"]);
        Ok(())
    })?;
    let mut powers = [i; 4];
    InProcessCollective::cpu(4)?.scan(&mut powers, Product)?;
    assert_eq!(powers, [i, -Complex32::ONE, -i, Complex32::ONE]);
    Ok(())
}

#[test]
fn eight_bit_floats_are_rounded_once_under_every_strategy() -> Result<()> {
    // Beside 16 the steps are of 2, so each 1 alone would be lost.
    let inputs = [16.0, 1.0, 1.0, 1.0, 1.0].map(F8E4M3::from_f32);
    for &strategy in Strategy::ALL {
        let mut sums = inputs;
        InProcessCollective::cpu(5)?.with_strategy(strategy).all_reduce(&mut sums, Sum)?;
        assert_eq!(sums.map(|sum| sum.to_f32()), [20.0; 5]);
        let sums = World::cpu(5).with_strategy(strategy).run(|comm| {
            let mut sum = inputs[comm.rank()];
            let (started, _) = comm.nonblocking().all_reduce(sum, Sum).wait()?;
            comm.all_reduce(&mut sum, Sum)?;
            assert_eq!(started, sum);
            Ok(sum.to_f32())
        })?;
        assert_eq!(sums, [20.0; 5]);
    }
    Ok(())
}
