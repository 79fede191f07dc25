//! Listing the driver's version and the GPUs.

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
};
use cudarc::driver::{DriverError, result::device};
use ruccl_core::Result;

use crate::driver::{self, driver_error};

/// The driver and the GPUs of this machine.
///
/// ```
/// match ruccl_cuda::Inventory::take() {
///     Ok(found) => println!("{} GPUs", found.gpus.len()),
///     Err(why_not) => println!("{why_not}"),
/// }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Inventory {
    /// The newest CUDA version that the driver supports, as major and minor.
    pub cuda_version: (u32, u32),
    /// The visible GPUs, by ordinal. There is at least one.
    pub gpus: Vec<GpuInfo>,
}

/// One GPU of an [`Inventory`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpuInfo {
    /// The product's name.
    pub name: String,
    /// Its compute capability, as major and minor.
    pub compute_capability: (u32, u32),
    /// The size of its memory.
    pub memory_bytes: usize,
}

impl Inventory {
    /// Queries the driver, without opening any GPU. If there is no usable driver or no GPU, the
    /// error says why.
    pub fn take() -> Result<Self> {
        let (cuda_version, count) = driver::start()?;
        let gpus = (0..count).map(|ordinal| {
            describe(ordinal)
                .map_err(|error| driver_error(format!("describe GPU {ordinal}"), error))
        });
        Ok(Self { cuda_version, gpus: gpus.collect::<Result<_>>()? })
    }
}

fn describe(ordinal: usize) -> Result<GpuInfo, DriverError> {
    let gpu = device::get(ordinal as i32)?;
    // SAFETY: `gpu` came from `cuDeviceGet`.
    let attribute = |name| unsafe { device::get_attribute(gpu, name) }.map(i32::unsigned_abs);
    Ok(GpuInfo {
        name: device::get_name(gpu)?,
        compute_capability: (
            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        ),
        // SAFETY: `gpu` came from `cuDeviceGet`.
        memory_bytes: unsafe { device::total_mem(gpu) }?,
    })
}
