//! A device with only the three required methods, and the conformance suite run on it.
//!
//! ```text
//! cargo run --release --example custom_device --features ruccl-inprocess/conformance
//! ```

use ruccl_inprocess::conformance::Suite;
use ruccl_inprocess::{Error, InProcessCollective, InProcessDevice, ReduceOp, Result};

/// Stands for an accelerator, whose memory the host reaches only by copying over a bus.
#[derive(Clone)]
struct Board {
    /// The wires of the bus that work.
    wires: u8,
}

impl InProcessDevice for Board {
    type Memory = Vec<u8>;

    fn allocate(&self, bytes: usize) -> Result<Vec<u8>> {
        let mut memory = Vec::new();
        memory.try_reserve_exact(bytes).map_err(Error::device)?;
        memory.resize(bytes, 0);
        Ok(memory)
    }

    fn copy_to_device(&self, to: &mut Vec<u8>, offset: usize, from: &[u8]) -> Result<()> {
        to[offset..].iter_mut().zip(from).for_each(|(to, from)| *to = from & self.wires);
        Ok(())
    }

    fn copy_from_device(&self, from: &Vec<u8>, offset: usize, to: &mut [u8]) -> Result<()> {
        to.copy_from_slice(&from[offset..][..to.len()]);
        Ok(())
    }
}

const SOUND: Board = Board { wires: 0xff };
const BROKEN: Board = Board { wires: 0xef };

fn check(board: &Board) -> Result<usize> {
    Suite::new().with_sample(4).check_device(|ranks| Ok(vec![board.clone(); ranks]))
}

fn main() -> Result<()> {
    let group = InProcessCollective::new([SOUND; 2])?;
    let mut buffer = group.upload(&[[1.0f32, 2.0], [3.0, 4.0]])?;
    group.all_reduce(&mut buffer, ReduceOp::Sum)?;
    println!("an all-reduce on two boards gives {:?}", group.download(&buffer)?);

    println!("a sound board passes {} cases", check(&SOUND)?);
    println!("a broken one fails: {}", check(&BROKEN).expect_err("a wire is broken"));
    Ok(())
}

#[test]
fn the_required_methods_are_enough() {
    assert!(check(&SOUND).unwrap() > 30_000);
}

#[test]
fn the_suite_names_the_case_and_the_element_that_a_fault_spoils() {
    let report = check(&BROKEN).unwrap_err().to_string();
    for words in ["direct on 1 ranks", "resident buffers): on rank 0, element ", " are wrong"] {
        assert!(report.contains(words), "{report}");
    }
}
