//! Running a grid, one thread after another, and checking each of its accesses.

use std::ops::Range;

use super::{Instruction, Opcode, PARAMETER_WINDOW, PtxKernel, Space, Type};
use crate::machine::{DriverResult, Failure, ILLEGAL_ADDRESS, INVALID_VALUE, Machine, fault};
use crate::streams::StreamOperation;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Grid {
    pub(crate) blocks: [u32; 2],
    pub(crate) threads: u32,
}

struct Access {
    range: Range<u64>,
    writes: bool,
    thread: u64,
}

struct Launch<'a> {
    machine: &'a mut Machine,
    gpu: usize,
    parameters: &'a [u8],
    registers: Vec<u64>,
    thread: u64,
    accesses: Vec<Access>,
}

impl Machine {
    pub(crate) fn launch(
        &mut self,
        operation: &StreamOperation,
        kernel: &PtxKernel,
        grid: Grid,
        parameters: &[u8],
    ) -> DriverResult {
        let Grid { blocks: [1..=0x7fff_ffff, 1..=65_535], threads: 1..=1024 } = grid else {
            return fault(INVALID_VALUE, format!("bad launch: {grid:?}"));
        };
        let (gpu, registers) = (operation.gpu, kernel.registers.clone());
        let mut launch =
            Launch { machine: self, gpu, parameters, registers, thread: 0, accesses: Vec::new() };
        // As on a GPU, the launch succeeds, and a fault shows when the host next waits.
        if let Err(Failure::Fault(_, report)) = launch.run_grid(kernel, grid) {
            self.faults.push(format!("{report} (in a kernel)"));
            self.gpus[gpu].broken = true;
            return Ok(());
        }
        let accesses = launch.accesses;
        self.record_accesses(operation, accesses)
    }

    /// Checks the threads against each other, and the launch against earlier work.
    fn record_accesses(
        &mut self,
        operation: &StreamOperation,
        mut accesses: Vec<Access>,
    ) -> DriverResult {
        accesses.sort_unstable_by_key(|access| access.range.start);
        accesses.dedup_by(|next, kept| {
            let overlaps = next.range.start < kept.range.end;
            if overlaps {
                kept.range.end = kept.range.end.max(next.range.end);
                kept.writes |= next.writes;
                kept.thread = if kept.thread == next.thread { kept.thread } else { u64::MAX };
            }
            overlaps
        });
        if let Some(shared) = accesses.iter().find(|it| it.writes && it.thread == u64::MAX) {
            self.faults
                .push(format!("race: two threads of a kernel use {:#x}", shared.range.start));
        }
        let runs = accesses.chunk_by(|a, b| a.range.end == b.range.start && a.writes == b.writes);
        for run in runs {
            self.record_access(
                operation,
                run[0].range.start..run[run.len() - 1].range.end,
                run[0].writes,
            )?;
        }
        Ok(())
    }
}

impl Launch<'_> {
    fn run_grid(&mut self, kernel: &PtxKernel, grid: Grid) -> DriverResult {
        let Grid { blocks: [columns, rows], threads } = grid;
        let run_columns = if self.machine.setup.first_block_only { 1 } else { columns };
        for (row, column) in (0..rows).flat_map(|row| (0..run_columns).map(move |x| (row, x))) {
            for thread in 0..threads {
                let special = [thread, column, row, threads, columns, rows].map(u64::from);
                self.registers[..special.len()].copy_from_slice(&special);
                self.thread += 1;
                self.run_thread(&kernel.code)?;
            }
        }
        Ok(())
    }

    fn run_thread(&mut self, code: &[Instruction]) -> DriverResult {
        let mut next = 0;
        while let Some(&Instruction { guard, opcode, ty, ref operands }) = code.get(next) {
            next += 1;
            let registers = &mut self.registers;
            if guard.is_some_and(|guard| registers[guard] == 0) {
                continue;
            }
            match opcode {
                Opcode::Compute(function) => {
                    registers[operands[0]] = function.apply(ty, |i| registers[operands[1 + i]]);
                }
                Opcode::Unpack => {
                    let whole = registers[operands[2]];
                    (registers[operands[0]], registers[operands[1]]) =
                        (whole, whole >> (ty.bits / 2));
                }
                Opcode::Load(space) => self.load(space, ty, operands)?,
                Opcode::Store => self.store(ty, operands)?,
                Opcode::Branch => next = registers[operands[0]] as usize,
                Opcode::Return => return Ok(()),
            }
        }
        fault(ILLEGAL_ADDRESS, "unknown: a jump out of the kernel")
    }

    fn load(&mut self, space: Space, ty: Type, operands: &[usize]) -> DriverResult {
        let (values, address) = operands.split_at(operands.len() - 2);
        let range = self.range(address, ty, values.len())?;
        let parameter = |window: u64| {
            let start = range.start.checked_sub(window)? as usize;
            self.parameters.get(start..start + (range.end - range.start) as usize)
        };
        let bytes = match (space, parameter(PARAMETER_WINDOW)) {
            (Space::Parameter, _) => parameter(0)
                .map_or_else(|| fault(ILLEGAL_ADDRESS, "out of bounds: a parameter"), Ok)?,
            (Space::Generic, Some(bytes)) => bytes,
            _ => self.global(range, false)?.unwrap_or_default(),
        };
        let loaded = bytes.iter().rev().fold(0u128, |all, &byte| all << 8 | u128::from(byte));
        for (lane, &register) in values.iter().enumerate() {
            self.registers[register] = ty.extend((loaded >> (lane as u32 * ty.bits)) as u64);
        }
        Ok(())
    }

    fn store(&mut self, ty: Type, operands: &[usize]) -> DriverResult {
        let (address, values) = operands.split_at(2);
        let range = self.range(address, ty, values.len())?;
        let mask = u64::MAX >> (64 - ty.bits);
        let lanes = values.iter().rev().map(|&register| self.registers[register] & mask);
        let stored = lanes.fold(0u128, |all, lane| all << ty.bits | u128::from(lane));
        if let Some(bytes) = self.global(range, true)? {
            bytes.copy_from_slice(&stored.to_le_bytes()[..bytes.len()]);
        }
        Ok(())
    }

    /// The bytes of an access, which must be aligned to its whole size.
    fn range(&self, address: &[usize], ty: Type, lanes: usize) -> DriverResult<Range<u64>> {
        let start = self.registers[address[0]].wrapping_add(self.registers[address[1]]);
        let len = u64::from(ty.bits / 8) * lanes as u64;
        if start & (len - 1) != 0 {
            return fault(ILLEGAL_ADDRESS, format!("misaligned: {len} bytes at {start:#x}"));
        }
        Ok(start..start.saturating_add(len))
    }

    /// Device memory that this GPU may use; `None` for a write that gets lost.
    fn global(&mut self, range: Range<u64>, writes: bool) -> DriverResult<Option<&mut [u8]>> {
        let Machine { memory, gpus, setup, .. } = &mut *self.machine;
        let (bytes, owner, pooled) = memory.bytes(&range)?;
        let users = if pooled { &gpus[owner].pool_users } else { &gpus[owner].peers };
        let (user, is_peer) = (self.gpu, owner != self.gpu);
        if is_peer && !users.contains(&user) {
            return fault(
                ILLEGAL_ADDRESS,
                format!("no access: GPU {user} has no grant on {owner}"),
            );
        }
        self.accesses.push(Access { range, writes, thread: self.thread });
        Ok((!(writes && is_peer && setup.loses_peer_writes)).then_some(bytes))
    }
}
