//! The accelerator as ruccl sees it.

use std::sync::Arc;
use std::time::Duration;

use ruccl_inprocess::engine::{Access, Engine, EngineMemory, Resident};
use ruccl_inprocess::{InProcessDevice, Result};

use super::driver::{Block, Queue};
use super::engine::QueueEngine;

#[derive(Clone)]
pub(crate) struct Accelerator {
    pub(crate) queue: Queue,
    pub(crate) engine: Arc<dyn Engine>,
}

impl Accelerator {
    pub(crate) fn new() -> Self {
        let queue = Queue::new();
        Self { engine: Arc::new(QueueEngine(queue.clone())), queue }
    }
}

impl InProcessDevice for Accelerator {
    type Memory = Block;

    fn allocate(&self, bytes: usize) -> Result<Block> {
        Ok(Block::zeroed(bytes))
    }

    fn copy_to_device(&self, to: &mut Block, offset: usize, from: &[u8]) -> Result<()> {
        self.queue.record().wait();
        to.write(offset, from);
        Ok(())
    }

    fn copy_from_device(&self, from: &Block, offset: usize, to: &mut [u8]) -> Result<()> {
        self.queue.record().wait();
        to.copy_from_slice(&from.read(offset, to.len()));
        Ok(())
    }

    fn access(&self) -> Access<'_, Block> {
        Access::through(self)
    }

    fn queue_delayed_copy(&self, to: &mut Block, from: &[u8], delay: Duration) -> Result<()> {
        let (to, from) = (to.clone(), from.to_vec());
        self.queue.push(move || std::thread::sleep(delay));
        self.queue.push(move || to.write(0, &from));
        Ok(())
    }
}

impl EngineMemory<Block> for Accelerator {
    fn engine(&self) -> &Arc<dyn Engine> {
        &self.engine
    }

    fn lend<'a>(&'a self, memory: &'a Block) -> Result<Resident<'a>> {
        // SAFETY: a block has its own lock, so no use of it conflicts with another.
        Ok(unsafe { Resident::with_handle(&self.engine, memory.clone(), memory.len(), false) })
    }

    fn lend_mut<'a>(&'a self, memory: &'a mut Block) -> Result<Resident<'a>> {
        // SAFETY: a block has its own lock, so no use of it conflicts with another.
        Ok(unsafe { Resident::with_handle(&self.engine, memory.clone(), memory.len(), true) })
    }
}
