//! Checking that the driver and the GPU are new enough. This must come before any other call,
//! because cudarc panics if the library or one of its functions is missing.

use cudarc::driver::{CudaContext, CudaEvent, DriverError, sys};
use libloading::Library;
use ruccl_core::{Error, ErrorKind, Result};

use super::{driver_error, in_context};

/// The common names of the driver's library, in the order in which cudarc tries them.
const NAMES: &[&str] =
    if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so", "libcuda.so.1"] };

/// A major and a minor number.
type Version = (u32, u32);

/// The CUDA version and compute capability that the shipped PTX needs.
const OLDEST_CUDA: Version = (11, 8);
const OLDEST_GPU: Version = (7, 0);

/// Starts the driver, and returns the CUDA version that it supports and the number of GPUs.
pub(crate) fn start() -> Result<(Version, usize)> {
    let _open_until_cudarc_has_it = load_library(NAMES)?;
    let failed = |error| driver_error("start the CUDA driver", error);
    let mut number = 0;
    // SAFETY: the function writes one integer, and may be called before `cuInit`.
    unsafe { sys::cuDriverGetVersion(&mut number) }.result().map_err(failed)?;
    let (major, minor) = (number.unsigned_abs() / 1000, number.unsigned_abs() % 1000 / 10);
    if (major, minor) < OLDEST_CUDA {
        return Err(unsupported(format!(
            "the NVIDIA driver supports CUDA {major}.{minor}, and ruccl needs 11.8; \
             update it to release 520 or later"
        )));
    }
    match CudaContext::device_count().map_err(failed)? {
        ..=0 => Err(failed(DriverError(sys::CUresult::CUDA_ERROR_NO_DEVICE))),
        count => Ok(((major, minor), count as usize)),
    }
}

/// Checks that the GPU can run the kernels.
pub(crate) fn check_capability(context: &CudaContext) -> Result<()> {
    let (major, minor) =
        in_context(context, "read the compute capability", || context.compute_capability())?;
    if (major.unsigned_abs(), minor.unsigned_abs()) < OLDEST_GPU {
        return Err(unsupported(format!(
            "GPU {} has compute capability {major}.{minor}, and ruccl needs 7.0 (Volta) or later; \
             use another GPU, or CpuDevice",
            context.ordinal()
        )));
    }
    Ok(())
}

/// The milliseconds between two events that are complete.
///
/// cudarc's own function, built for CUDA 13, calls a newer symbol that many drivers lack.
pub(crate) fn elapsed(start: &CudaEvent, end: &CudaEvent) -> Result<f32> {
    type ElapsedTime = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> sys::CUresult;
    let library = load_library(NAMES)?;
    // SAFETY: `ElapsedTime` is the signature that cuda.h gives this symbol.
    let measure =
        unsafe { library.get::<ElapsedTime>("cuEventElapsedTime") }.map_err(Error::device)?;
    let mut milliseconds = 0.0;
    in_context(start.context(), "read a timer", || {
        // SAFETY: both events are borrowed, and the function writes one float.
        unsafe { measure(&mut milliseconds, start.cu_event(), end.cu_event()) }.result()
    })?;
    Ok(milliseconds)
}

fn load_library(names: &[&str]) -> Result<Library> {
    // SAFETY: loading NVIDIA's driver has no preconditions.
    names.iter().find_map(|name| unsafe { Library::new(*name) }.ok()).ok_or_else(|| {
        unsupported(format!(
            "no NVIDIA driver was found (looked for {}); install release 520 or later, \
             give this container access to the GPUs, or use CpuDevice",
            names.join(" and ")
        ))
    })
}

fn unsupported(message: String) -> Error {
    Error::new(ErrorKind::Unsupported, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_driver_is_an_error_that_says_what_to_do() {
        let error = load_library(&["libabsent.so"]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains("(looked for libabsent.so); install release 520"));
    }
}
