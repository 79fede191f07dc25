//! Packed bytes on their way through the world.

use std::mem::ManuallyDrop;

use ruccl_core::backend::{
    Backend, Call, Direction, Form, Message, Outcome, Pending, Region, Shares,
};
use ruccl_core::kernel::{Kernel, Operands};
use ruccl_inprocess::{ElementType, ReduceOp, Result};
use ruccl_mpi_sys::wire::{Arithmetic, Bytes};

/// A call that the world has been given, with the bytes that it reads and writes. Dropping one that has
/// not been waited for leaks them, which happens only as the job ends with an error.
pub(super) struct Transfer(ManuallyDrop<(Box<dyn Pending>, Bytes, Bytes)>);

impl Transfer {
    /// Posts `message`, which sends `bytes` or fills them.
    pub(super) fn post(backend: &dyn Backend, mut message: Message, mut bytes: Bytes) -> Self {
        assert!(message.peer.is_none_or(|peer| peer < backend.members().len()));
        (message.element, message.region) = (ElementType::U8, region(&mut bytes, ElementType::U8));
        let is_send = message.direction == Direction::Send;
        // SAFETY: the region is the bytes, which stay where they are until the wait has returned.
        let pending = unsafe { backend.post(message) };
        let (input, output) =
            if is_send { (bytes, Bytes::default()) } else { (Bytes::default(), bytes) };
        Self(ManuallyDrop::new((pending, input, output)))
    }

    /// Starts a collective whose `input` and `output` are as long as `form` needs them.
    pub(super) fn start(
        backend: &dyn Backend,
        form: Form<'static>,
        element: ElementType,
        [mut input, mut output]: [Bytes; 2],
    ) -> Self {
        let mut call = Call::new(form);
        (call.input, call.output) = (region(&mut input, element), region(&mut output, element));
        let (rank, ranks) = (backend.rank(), backend.members().len());
        let lens = [call.input.len(), call.output.len()];
        let due = match (&call.form.shares, call.form.collective()) {
            (Shares::Pairwise { send, recv }, _) => [send, recv].map(|lens| lens.iter().sum()),
            (_, Some(collective)) => {
                assert!(collective.root().is_none_or(|root| root < ranks));
                let shares =
                    [collective.input_shares(rank, ranks), collective.output_shares(rank, ranks)];
                call.len = lens[0].checked_div(shares[0]).unwrap_or(lens[1]);
                shares.map(|shares| shares * call.len)
            }
            (_, None) => [0, 0],
        };
        assert_eq!(lens, due, "the lengths of {call}");
        call.element = element;
        // SAFETY: the regions have the call's lengths, and stay where they are until the wait has returned.
        Self(ManuallyDrop::new((unsafe { backend.start(call) }, input, output)))
    }

    pub(super) fn pending(&mut self) -> &mut dyn Pending {
        &mut *self.0.0
    }

    /// The size of what it sends.
    pub(super) fn input_len(&self) -> usize {
        self.0.1.len()
    }

    /// Returns the outcome, and the output.
    pub(super) fn wait(self) -> Result<(Outcome, Bytes)> {
        let (pending, _input, output) = ManuallyDrop::into_inner(self.0);
        Ok((pending.wait()?, output))
    }
}

fn region(bytes: &mut Bytes, element: ElementType) -> Region {
    Region::host(bytes.as_mut_ptr(), bytes.len() / element.size())
}

pub(super) fn parse(Arithmetic { element, op }: &Arithmetic) -> Result<(ElementType, ReduceOp)> {
    Ok((element.parse()?, op.parse()?))
}

/// The reduction of `operands`, which have `len` bytes each.
pub(super) fn fold(arithmetic: &Arithmetic, operands: &[u8], len: usize) -> Result<Bytes> {
    let ((element, op), mut result) = (parse(arithmetic)?, Bytes::zeroed(len));
    let sources = &Vec::from_iter(operands.chunks_exact(len).map(<[u8]>::as_ptr));
    assert!(!sources.is_empty() && len.is_multiple_of(element.size()));
    let operands =
        Operands { sources, destinations: &[result.as_mut_ptr()], bytes: len, divisor: 1 };
    // SAFETY: there is a source, and each operand has `len` bytes of whole elements. The result is apart.
    unsafe { Kernel::new(element, op).run(&operands) };
    Ok(result)
}
