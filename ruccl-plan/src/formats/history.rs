//! Which earlier accesses each access must come after.

const NONE: u32 = u32::MAX;

/// For each cell, its last write and the reads since. Accessors are numbered by the caller.
pub(super) struct History {
    writes: Vec<u32>,
    /// The heads of lists in `reads`.
    last_reads: Vec<u32>,
    /// A reader, and the read before.
    reads: Vec<(u32, u32)>,
    conflicts: Vec<usize>,
}

impl History {
    pub(super) fn new(cells: usize) -> Self {
        let none = vec![NONE; cells];
        Self { writes: none.clone(), last_reads: none, reads: Vec::new(), conflicts: Vec::new() }
    }

    /// Notes the cells that `accessor` reads and then writes, and returns those that it must follow.
    pub(super) fn record(
        &mut self,
        accessor: usize,
        reads: impl IntoIterator<Item = usize>,
        writes: impl IntoIterator<Item = usize>,
    ) -> &[usize] {
        let conflicts = &mut self.conflicts;
        conflicts.clear();
        let mut follow = |earlier: u32| {
            let is_new =
                earlier as usize != accessor && conflicts.last() != Some(&(earlier as usize));
            if earlier != NONE && is_new {
                conflicts.push(earlier as usize);
            }
        };
        for cell in reads {
            follow(self.writes[cell]);
            self.reads.push((accessor as u32, self.last_reads[cell]));
            self.last_reads[cell] = self.reads.len() as u32 - 1;
        }
        for cell in writes {
            let writer = std::mem::replace(&mut self.writes[cell], accessor as u32);
            let mut read = std::mem::replace(&mut self.last_reads[cell], NONE);
            // Any read since that write follows it, and so stands in for it.
            if read == NONE {
                follow(writer);
            }
            while let Some(&(reader, before)) = self.reads.get(read as usize) {
                follow(reader);
                read = before;
            }
        }
        &self.conflicts
    }
}
