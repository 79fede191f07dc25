//! Device memory, and the history of its use.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::clock::Timestamp;
use crate::machine::{DriverResult, Failure, INVALID_VALUE, Machine, OUT_OF_MEMORY, fault};
use crate::streams::StreamOperation;

const FIRST_ADDRESS: u64 = 0x7000_0000_0000;
const ALIGNMENT: u64 = 256;
/// Fresh memory holds this, up to a size beyond which filling it would take too long.
const POISON: u8 = 0xcd;
const MAX_POISONED_BYTES: usize = 64 << 20;

pub(crate) struct Allocation {
    pub(crate) gpu: usize,
    pub(crate) pooled: bool,
    bytes: Vec<u8>,
    /// The uses that something could still race with.
    history: Vec<PastAccess>,
}

struct PastAccess {
    range: Range<u64>,
    writes: bool,
    timestamp: Timestamp,
    name: &'static str,
    gpu: usize,
}

/// Allocations by address. There is a gap after each, and no address is used twice.
#[derive(Default)]
pub(crate) struct Memory {
    live: BTreeMap<u64, Allocation>,
    used: u64,
}

impl Memory {
    pub(crate) fn allocations(&self) -> usize {
        self.live.len()
    }

    /// The allocation that holds all of `range`, and where it starts.
    fn find(&mut self, range: &Range<u64>) -> DriverResult<(&mut Allocation, u64)> {
        match self.live.range_mut(..=range.start).next_back() {
            Some((&start, found)) if range.end - start <= found.bytes.len() as u64 => {
                Ok((found, start))
            }
            _ => fault(
                INVALID_VALUE,
                format!(
                    "out of bounds: {:#x} to {:#x} is in no allocation",
                    range.start, range.end
                ),
            ),
        }
    }

    /// The bytes in `range`, with their GPU and whether they are from its pool.
    pub(crate) fn bytes(&mut self, range: &Range<u64>) -> DriverResult<(&mut [u8], usize, bool)> {
        let (Allocation { bytes, gpu, pooled, .. }, start) = self.find(range)?;
        Ok((
            &mut bytes[(range.start - start) as usize..(range.end - start) as usize],
            *gpu,
            *pooled,
        ))
    }
}

impl Machine {
    pub(crate) fn allocate(&mut self, len: usize, pooled: bool) -> DriverResult<u64> {
        let gpu = self.current()?;
        let mine = self.memory.live.values().filter(|allocation| allocation.gpu == gpu);
        if len > self.setup.memory_bytes - mine.map(|it| it.bytes.len()).sum::<usize>() {
            return Err(Failure::Status(OUT_OF_MEMORY));
        }
        let address = FIRST_ADDRESS + self.memory.used;
        self.memory.used += (len as u64).next_multiple_of(ALIGNMENT) + ALIGNMENT;
        let bytes = vec![if len <= MAX_POISONED_BYTES { POISON } else { 0 }; len];
        self.memory.live.insert(address, Allocation { gpu, pooled, bytes, history: Vec::new() });
        Ok(address)
    }

    pub(crate) fn free(&mut self, address: u64, operation: &StreamOperation) -> DriverResult {
        match self.memory.live.get(&address) {
            Some(allocation) if allocation.gpu == operation.gpu => {
                self.record_access(
                    operation,
                    address..address + allocation.bytes.len() as u64,
                    true,
                )?;
                self.memory.live.remove(&address);
                Ok(())
            }
            _ => fault(INVALID_VALUE, format!("bad free: {address:#x} on GPU {}", operation.gpu)),
        }
    }

    /// Records a copy's use of `len` bytes that must be on `gpu`, and returns them.
    pub(crate) fn copied_bytes(
        &mut self,
        operation: &StreamOperation,
        (gpu, address): (usize, u64),
        len: usize,
        writes: bool,
    ) -> DriverResult<&mut [u8]> {
        if len == 0 {
            return Ok(&mut []);
        }
        let range = address..address.saturating_add(len as u64);
        self.record_access(operation, range.clone(), writes)?;
        match self.memory.bytes(&range)? {
            (bytes, owner, _) if owner == gpu => Ok(bytes),
            _ => fault(INVALID_VALUE, format!("no access: {address:#x} is not on GPU {gpu}")),
        }
    }

    /// Adds to the history of `range`, and reports an earlier use that it races with.
    pub(crate) fn record_access(
        &mut self,
        operation: &StreamOperation,
        range: Range<u64>,
        writes: bool,
    ) -> DriverResult {
        let StreamOperation { name, gpu, timestamp, ref clock } = *operation;
        let history = &mut self.memory.find(&range)?.0.history;
        let racing = history.iter().find(|old| {
            let overlaps = old.range.start < range.end && range.start < old.range.end;
            overlaps && (writes || old.writes) && !clock.follows(old.timestamp)
        });
        if let Some(old) = racing {
            self.faults.push(format!(
                "race: nothing orders {name} on GPU {gpu} after {} on GPU {}, at {:#x}",
                old.name, old.gpu, range.start
            ));
        }
        // Whatever races with a use that this one covers and follows, races with this one too.
        history.retain(|old| {
            let covered = range.start <= old.range.start && old.range.end <= range.end;
            let replaced = covered && (writes || !old.writes) && clock.follows(old.timestamp);
            !replaced && !self.host.follows(old.timestamp)
        });
        history.push(PastAccess { range, writes, timestamp, name, gpu });
        Ok(())
    }
}
