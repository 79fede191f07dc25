//! The driver's status codes, as errors that say what to do.

use std::fmt::Display;

use cudarc::driver::DriverError;
use cudarc::driver::sys::CUresult::*;
use ruccl_core::{Error, ErrorKind};

/// The error for a driver call that failed while trying to do `action`.
#[cold]
pub(crate) fn driver_error(action: impl Display, DriverError(code): DriverError) -> Error {
    let (kind, advice) = match code {
        CUDA_ERROR_OUT_OF_MEMORY => (
            ErrorKind::OutOfMemory,
            "free some of the GPU's memory, or use smaller buffers or fewer ranks on it",
        ),
        CUDA_ERROR_NO_DEVICE => (
            ErrorKind::Unsupported,
            "the driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES",
        ),
        CUDA_ERROR_STUB_LIBRARY => (
            ErrorKind::Unsupported,
            "the toolkit's stub was loaded; take its `stubs` folder off the library path",
        ),
        CUDA_ERROR_SYSTEM_DRIVER_MISMATCH | CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE => (
            ErrorKind::Unsupported,
            "the driver's library does not match its kernel module; reboot or reinstall the driver",
        ),
        CUDA_ERROR_SYSTEM_NOT_READY => (
            ErrorKind::Unsupported,
            "a service that the driver needs is not running; on a host with NVSwitch, start \
             nvidia-fabricmanager, of the same release as the driver",
        ),
        CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED | CUDA_ERROR_STREAM_CAPTURE_IMPLICIT => (
            ErrorKind::Unsupported,
            "a stream is capturing a CUDA graph, which ruccl cannot join; end the capture first",
        ),
        CUDA_ERROR_UNSUPPORTED_PTX_VERSION | CUDA_ERROR_JIT_COMPILER_NOT_FOUND => (
            ErrorKind::Unsupported,
            "the driver cannot compile PTX 7.8; install a complete driver of release 520 or later",
        ),
        CUDA_ERROR_ILLEGAL_ADDRESS | CUDA_ERROR_MISALIGNED_ADDRESS | CUDA_ERROR_LAUNCH_FAILED => (
            ErrorKind::Device,
            "a kernel has faulted, perhaps an earlier one, and the process must restart to use \
             this GPU; compute-sanitizer finds the kernel",
        ),
        _ => (ErrorKind::Device, "check the GPU with nvidia-smi, and try `ruccl devices`"),
    };
    let message = format!("cannot {action} ({code:?}): {advice}");
    match kind {
        ErrorKind::Device => Error::device(message),
        _ => Error::new(kind, message),
    }
}
