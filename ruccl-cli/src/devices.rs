//! `ruccl devices`.

use std::io::Write;
use std::num::NonZeroUsize;

use ruccl_cuda::{CudaDevice, GpuInfo, Inventory};

use crate::exit::{Outcome, Status};

/// Lists the CPU and each GPU. Finding no GPU is an answer, and no failure.
pub(crate) fn run(out: &mut dyn Write) -> Outcome {
    let threads = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    writeln!(out, "cpu     {threads} threads")?;
    let Inventory { cuda_version: (major, minor), gpus, .. } = match Inventory::take() {
        Ok(inventory) => inventory,
        Err(why) => {
            writeln!(out, "cuda    none: {why}")?;
            return Ok(Status::Good);
        }
    };
    writeln!(out, "cuda    driver for CUDA {major}.{minor}")?;
    let devices: Vec<_> = (0..gpus.len()).map(CudaDevice::new).collect();
    let usable: Vec<_> = devices.iter().flatten().collect();
    for (ordinal, (gpu, device)) in gpus.iter().zip(&devices).enumerate() {
        let state = match device {
            Ok(device) => peers(device, &usable),
            Err(why) => format!("unusable: {why}"),
        };
        writeln!(out, "cuda:{ordinal:<2} {}, {state}", describe(gpu))?;
    }
    Ok(Status::Good)
}

fn describe(gpu: &GpuInfo) -> String {
    let (major, minor) = gpu.compute_capability;
    let gibibytes = gpu.memory_bytes as f64 / f64::from(1 << 30);
    format!("{}, compute capability {major}.{minor}, {gibibytes:.1} GiB", gpu.name)
}

/// The other GPUs for which the self-test passes.
fn peers(device: &CudaDevice, all: &[&CudaDevice]) -> String {
    let others = all.iter().filter(|other| other.ordinal() != device.ordinal());
    let reached = others.filter(|other| device.reaches(other));
    let reached: Vec<_> = reached.map(|other| other.ordinal().to_string()).collect();
    if reached.is_empty() {
        return "no peer access".into();
    }
    format!("peer access to {}", reached.join(" "))
}
