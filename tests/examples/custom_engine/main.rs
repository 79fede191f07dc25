//! An accelerator with its own queue and kernel, and the conformance suite run on it.
//! `docs/devices.md` goes through it.
//!
//! ```text
//! cargo run --example custom_engine
//! ```

mod device;
mod driver;
mod engine;
mod kernel;
mod operand;

use ruccl_inprocess::conformance::{FenceCheck, Suite};
use ruccl_inprocess::{Communicator, ElementType, ReduceOp, Result, World};

use crate::device::Accelerator;

fn accelerators(ranks: usize) -> Result<Vec<Accelerator>> {
    Ok((0..ranks).map(|_| Accelerator::new()).collect())
}

fn main() -> Result<()> {
    let results = World::new(accelerators(2)?).run(|comm| {
        let mut flat = comm.upload(&[1.0f32, 2.0, 3.0, 4.0].map(|it| it + comm.rank() as f32))?;
        comm.all_reduce(&mut flat.slice_mut(..2)?, ReduceOp::Sum)?; // by its own kernel
        comm.all_reduce(&mut flat.slice_mut(2..)?, ReduceOp::Mean)?; // by the host
        flat.download()
    })?;
    assert_eq!(results, [[3.0, 5.0, 3.5, 4.5]; 2]);
    println!("a sum and a mean on two accelerators give {:?}", results[0]);

    let fences = Suite::new().check_fences(accelerators)?;
    assert_ne!(fences, FenceCheck::NotRun);
    println!("{fences}");

    let own_types = Suite::new().with_elements([ElementType::F32, ElementType::I32]);
    let cases = own_types.with_sample(5).check_device(accelerators)?;
    println!("the types that its kernel has pass {cases} cases");
    let cases = Suite::new().with_sample(23).check_device(accelerators)?;
    println!("all types pass {cases} cases");
    Ok(())
}
