//! A test's control of the simulated driver.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::path::PathBuf;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use libloading::Library;

use crate::machine::{Injection, Machine, Setup};

/// The shared library, which cargo builds beside any test that depends on this crate. Preloading it
/// gives another process two simulated GPUs.
pub fn library_path() -> PathBuf {
    let test = std::env::current_exe().expect("the test has a path");
    test.with_file_name(format!("{DLL_PREFIX}ruccl_cuda_sim{DLL_SUFFIX}"))
}

/// The machine inside the shared library, which from then on is this process's driver.
static MACHINE: LazyLock<&Mutex<Machine>> = LazyLock::new(|| {
    // SAFETY: the library has no initialisers, and is never unloaded. It comes from the same
    // compilation as this code, so the two agree on the function and on `Machine`.
    unsafe {
        std::mem::forget(Library::new(library_path()).expect("cargo has built the simulator"));
        // By the name that cudarc asks for first, so that a real driver cannot go unnoticed.
        let driver = Library::new("libcuda.so").expect("the simulator answers to libcuda.so");
        let machine = driver.get::<fn() -> &'static Mutex<Machine>>("ruccl_simulated_machine");
        machine.expect("a real driver was loaded before the simulator")()
    }
});

/// The process's one simulated host, for as long as a test holds it. Other tests wait their turn.
///
/// Dropping it fails the test if anything has leaked, or if there are faults that the test has not
/// taken, so make it before any other CUDA object.
#[derive(Debug)]
pub struct Simulator {
    _exclusive: MutexGuard<'static, ()>,
}

impl Simulator {
    /// Replaces the host with a fresh one.
    pub fn start(setup: Setup) -> Self {
        static ONE_TEST_AT_A_TIME: Mutex<()> = Mutex::new(());
        let simulator =
            Self { _exclusive: ONE_TEST_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner) };
        *simulator.machine() = Machine::new(setup);
        simulator
    }

    /// Takes the reports of the program's mistakes so far. Each starts with its kind.
    pub fn take_faults(&self) -> Vec<String> {
        std::mem::take(&mut self.machine().faults)
    }

    /// How often the driver's function `name` has been called.
    pub fn calls(&self, name: &str) -> usize {
        self.machine().calls.get(name).copied().unwrap_or(0)
    }

    /// How often the host has waited, or may have waited, for a GPU.
    pub fn host_waits(&self) -> usize {
        self.machine().host_waits
    }

    /// Lets `after` more calls of `name` pass, and makes the next one return `code` and do nothing.
    /// With 0 as the code, the call is silently dropped.
    pub fn inject(&self, name: &str, after: usize, code: u32) {
        self.machine().injection = Some(Injection { call: name.into(), after, code });
    }

    /// Cancels the injection, and says whether it had already struck.
    pub fn injection_struck(&self) -> bool {
        self.machine().injection.take().is_none()
    }

    fn machine(&self) -> MutexGuard<'static, Machine> {
        MACHINE.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Simulator {
    fn drop(&mut self) {
        let mut faults = self.take_faults();
        faults.truncate(10);
        faults.extend(self.machine().leaks());
        if std::thread::panicking() {
            eprintln!("the simulated driver found: {faults:#?}");
        } else {
            assert!(faults.is_empty(), "the simulated driver found: {faults:#?}");
        }
    }
}
