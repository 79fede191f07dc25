//! Buffers that only a device's engine can reach.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use ruccl_core::engine::{Access, Area, Engine, EngineMemory, Fence, Job, Region, Resident};
use ruccl_core::{Error, ErrorKind, InProcessDevice, Result};
use ruccl_mpi::{Communicator, MpiWorld, ReduceOp};

use crate::collectives::{compare, float};
use crate::launch::in_job;
use crate::plans::shift;

/// Added to the addresses that the device gives out, so that the host would fault on them.
const FAR: usize = 1 << 62;

/// An engine that can only copy.
#[derive(Default)]
struct CopyEngine {
    broken: AtomicBool,
    panics: AtomicBool,
    not_exited: AtomicUsize,
}

/// A fence.
struct Mark {
    panics: bool,
}

impl Drop for Mark {
    fn drop(&mut self) {
        assert!(!self.panics, "in a fence's destructor");
    }
}

// SAFETY: `launch` copies valid elements between the job's regions, and is done when it returns.
unsafe impl Engine for CopyEngine {
    fn enter(&self) -> Result<Fence> {
        Ok(Arc::new(Mark { panics: self.panics.load(Relaxed) }))
    }

    unsafe fn launch(&self, job: &Job) -> Result<Fence> {
        if self.broken.load(Relaxed) {
            return Err(Error::device("cable cut"));
        }
        let reach = |region: Region| match region.on_device() {
            true => std::ptr::with_exposed_provenance_mut(region.address().addr() - FAR),
            false => region.address(),
        };
        let (member, copy) = (&job.members[0], &job.steps[0][0]);
        assert_eq!((copy.sources[0].area, copy.destinations[0].area), (Area::Input, Area::Output));
        // SAFETY: the transfer lies within the regions, which are lent.
        unsafe {
            reach(member.output).copy_from(reach(member.input), copy.len * job.element.size())
        };
        self.not_exited.fetch_add(1, Relaxed);
        Ok(Arc::new(()))
    }

    fn exit(&self, _: &Fence) -> Result<()> {
        assert!(!self.panics.load(Relaxed), "in exit");
        self.not_exited.fetch_sub(1, Relaxed);
        Ok(())
    }
}

#[derive(Clone)]
struct Remote(Arc<CopyEngine>, Arc<dyn Engine>);

impl Remote {
    fn world() -> MpiWorld<Self> {
        let engine = Arc::new(CopyEngine::default());
        MpiWorld::new(|_| Ok(Self(Arc::clone(&engine), engine)))
    }

    fn resident(&self, address: *const u64, words: usize, writable: bool) -> Resident<'_> {
        // SAFETY: the callers keep the words borrowed, and only the engine can use this address.
        unsafe {
            Resident::new(&self.1, address.expose_provenance() + FAR, 8 * words, writable, ())
        }
    }
}

impl EngineMemory<Vec<u64>> for Remote {
    fn engine(&self) -> &Arc<dyn Engine> {
        &self.1
    }

    fn lend<'a>(&'a self, memory: &'a Vec<u64>) -> Result<Resident<'a>> {
        Ok(self.resident(memory.as_ptr(), memory.len(), false))
    }

    fn lend_mut<'a>(&'a self, memory: &'a mut Vec<u64>) -> Result<Resident<'a>> {
        Ok(self.resident(memory.as_mut_ptr(), memory.len(), true))
    }
}

impl InProcessDevice for Remote {
    type Memory = Vec<u64>;

    fn allocate(&self, bytes: usize) -> Result<Vec<u64>> {
        Ok(vec![0; bytes.div_ceil(8)])
    }

    fn copy_to_device(&self, to: &mut Vec<u64>, offset: usize, from: &[u8]) -> Result<()> {
        bytemuck::cast_slice_mut(to)[offset..][..from.len()].copy_from_slice(from);
        Ok(())
    }

    fn copy_from_device(&self, from: &Vec<u64>, offset: usize, to: &mut [u8]) -> Result<()> {
        to.copy_from_slice(&bytemuck::cast_slice(from)[offset..][..to.len()]);
        Ok(())
    }

    fn access(&self) -> Access<'_, Vec<u64>> {
        Access::through(self)
    }
}

#[test]
fn device_memory_travels_through_the_host() {
    in_job(3, || {
        let result = Remote::world().with_plan(shift()).run(|comm| {
            for len in [0, 5, 1001] {
                compare(&comm, (len, ReduceOp::Sum), float)?;
            }
            // The plan leaves the first rank's output as it was.
            let mut output = comm.upload(&[9u8])?;
            comm.custom(&comm.upload(&[1u8, 2])?, &mut output, "shift", ReduceOp::Sum)?;
            assert_eq!(output.download()?, [if comm.rank() == 0 { 9 } else { 3 }]);
            let (to, from) = ((comm.rank() + 1) % 3, (comm.rank() + 2) % 3);
            let received = comm.nonblocking().recv(comm.allocate::<u8>(3)?, from, 0);
            comm.send(&comm.upload(&[comm.rank() as u8; 3])?, to, 0)?;
            assert_eq!(received.wait()?.0.download()?, [from as u8; 3]);
            let longer = comm.nonblocking().recv_up_to(comm.upload(&[9u8; 3])?, None, None);
            comm.send(&[1u8], to, 0)?;
            assert_eq!(longer.finish()?.0.download()?, [1, 9, 9]);
            Ok(comm.device().0.not_exited.load(Relaxed))
        });
        assert_eq!(result, Ok(0));
    });
}

#[test]
fn a_dropped_future_gives_back_what_it_received_for_a_device() {
    in_job(2, || {
        let result = Remote::world().run(|comm| {
            if comm.rank() == 0 {
                return comm.send(&comm.upload(&[7u8; 5000])?, 1, 0).and_then(|_| comm.barrier());
            }
            let mut buffers = [comm.upload(&[0u8; 5000])?, comm.upload(&[0u8; 5000])?];
            let stats = comm.scope(|calls| {
                let _future = calls.recv(&mut buffers[0], 0, 0).into_future();
                comm.barrier()
            })?;
            comm.recv(&mut buffers[1], 0, 0)?;
            assert!(buffers[0].download()? == [0; 5000] && buffers[1].download()? == [7; 5000]);
            Ok(stats)
        });
        result.unwrap();
    });
}

#[test]
fn a_device_that_fails_or_panics_before_or_after_the_exchange_ends_the_group() {
    in_job(2, || {
        for (before, panics) in [(true, false), (false, false), (true, true), (false, true)] {
            let result = Remote::world().run(|comm| {
                let (buffer, engine) = (comm.upload(&[1u8; 4])?, &comm.device().0);
                let fault = if panics { &engine.panics } else { &engine.broken };
                fault.store(comm.rank() == 1, Relaxed);
                comm.nonblocking().broadcast(buffer, usize::from(before)).finish()?;
                comm.barrier()
            });
            let error = result.unwrap_err();
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::Device, &[1][..]));
            let cause = if panics { "its engine panicked: in exit" } else { "cable cut" };
            assert!(error.to_string().contains(cause), "{error}");
        }
    });
}

#[test]
fn the_device_is_chosen_by_the_rank_on_its_machine() {
    in_job(2, || {
        let chosen = Arc::new(AtomicUsize::new(9));
        let local = Arc::clone(&chosen);
        let world = MpiWorld::new(move |local_rank| {
            local.store(local_rank, Relaxed);
            Ok(ruccl_mpi::CpuDevice::default())
        });
        assert_eq!(world.run(|comm| Ok(comm.rank())), Ok(chosen.load(Relaxed)));
    });
}

#[test]
#[cfg(target_os = "linux")]
fn cuda_buffers_conform_on_a_simulated_driver() {
    use ruccl_cuda_sim::{Setup, Simulator};

    in_job(2, || {
        let simulator = Simulator::start(Setup::gpus(1));
        let world = MpiWorld::new(ruccl_cuda::CudaDevice::for_local_rank);
        assert_eq!(world.run(|comm| Ok(comm.device().ordinal())), Ok(0));
        drop(simulator);

        let _simulator = Simulator::start(Setup::gpus(2));
        let result = MpiWorld::new(ruccl_cuda::CudaDevice::for_local_rank).run(|comm| {
            assert_eq!(comm.device().ordinal(), comm.rank());
            ruccl_inprocess::conformance::Suite::new().with_sample(10).check_communicator(&comm)
        });
        assert!(result.unwrap() > 100);
    });
}
