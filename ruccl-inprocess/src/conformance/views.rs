//! Checking that a device's copies and calls respect offsets.

use ruccl_core::{Communicator, InProcessDevice, ReduceOp, Result};

use super::comparison::failure;
use crate::World;

const LEN: usize = 41;

/// Runs each check on every device, and returns the number of cases.
pub(super) fn check<D: InProcessDevice>(devices: &[D]) -> Result<usize> {
    let ranks = devices.len() as u32;
    let numbers = Vec::from_iter(1..=LEN as u32);
    let with_part = |start: usize, part: &[u32]| {
        let mut all = numbers.clone();
        all[start..][..part.len()].copy_from_slice(part);
        all
    };
    let cases = World::new(devices.to_vec()).run(|comm| {
        let mut cases = 0;
        let mut expect = |what: &str, found: Vec<u32>, due: &[u32]| {
            cases += 1;
            if found == due {
                return Ok(());
            }
            Err(failure(format!("{what} gives {found:?}, and not {due:?}")))
        };

        let mut buffer = comm.upload(&numbers)?;
        expect(
            "a copy from the device at an offset",
            buffer.slice(3..8)?.download()?,
            &numbers[3..8],
        )?;
        buffer.slice_mut(3..8)?.overwrite(&[0; 5])?;
        expect("a copy to the device at an offset", buffer.download()?, &with_part(3, &[0; 5]))?;

        let (input, mut output) = (comm.upload(&numbers)?, comm.upload(&numbers)?);
        comm.all_reduce_into(&input.slice(5..12)?, &mut output.slice_mut(17..24)?, ReduceOp::Sum)?;
        let sums = Vec::from_iter(numbers[5..12].iter().map(|number| number * ranks));
        expect("an all-reduce between views", output.download()?, &with_part(17, &sums))?;
        Ok(cases)
    })?;
    Ok(cases[0])
}
