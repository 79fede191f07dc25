//! Synchronising the threads of one block.
//!
//! All threads move data, but a single thread performs each signal or wait. Only a `nop` orders
//! that thread with the others.

use crate::formats::mscclpp::model::Operation;

/// A block's operations so far.
#[derive(Default)]
pub(super) struct OperationList {
    pub(super) operations: Vec<Operation>,
    /// Whether a thread has waited since the last `nop`.
    has_waited: bool,
    /// The first instruction that has moved data since the last `nop`.
    first_unfinished: Option<usize>,
}

impl OperationList {
    pub(super) fn wait(&mut self, operation: Operation) {
        self.operations.push(operation);
        self.has_waited = true;
    }

    /// Adds an operation that vouches for all before it.
    pub(super) fn signal(&mut self, operation: Operation) {
        self.synchronize_if(self.first_unfinished.is_some());
        self.operations.push(operation);
    }

    /// Adds the data operation of `instruction`, which must come after the instruction `follows`.
    pub(super) fn work(
        &mut self,
        operation: Operation,
        instruction: usize,
        follows: Option<usize>,
    ) {
        self.synchronize_if(self.first_unfinished.is_some_and(|first| follows >= Some(first)));
        self.operations.push(operation);
        self.first_unfinished.get_or_insert(instruction);
    }

    fn synchronize_if(&mut self, needs_unfinished_work: bool) {
        if self.has_waited || needs_unfinished_work {
            self.operations.push(Operation::named("nop"));
            (self.has_waited, self.first_unfinished) = (false, None);
        }
    }
}
