//! Packed bytes on their way through the world.

use std::mem::ManuallyDrop;

use ruccl_core::backend::{
    Backend, Call, Direction, Form, Message, Outcome, Pending, Region, Shares,
};
use ruccl_inprocess::ElementType;

use crate::Result;
use crate::memory::Bytes;

/// A call that the world has been given, with the bytes that it has been lent. Dropping one that has
/// not been waited for leaks them, which happens only as the job ends with an error.
pub(crate) struct Transfer(ManuallyDrop<(Box<dyn Pending>, Bytes, Bytes)>);

/// A transfer that has ended.
pub(crate) struct Transferred {
    pub(crate) input: Bytes,
    pub(crate) output: Bytes,
    pub(crate) outcome: Outcome,
}

impl Transfer {
    /// Posts `message`, which sends `bytes` or fills them. Its peer must be in the group.
    pub(crate) fn post(backend: &dyn Backend, mut message: Message, mut bytes: Bytes) -> Self {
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
    pub(crate) fn start(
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

    pub(crate) fn pending(&mut self) -> &mut dyn Pending {
        &mut *self.0.0
    }

    pub(crate) fn bytes(&self) -> usize {
        self.0.1.len() + self.0.2.len()
    }

    pub(crate) fn wait(self) -> Result<Transferred> {
        let (pending, input, output) = ManuallyDrop::into_inner(self.0);
        Ok(Transferred { outcome: pending.wait()?, input, output })
    }
}

fn region(bytes: &mut Bytes, element: ElementType) -> Region {
    Region::host(bytes.as_mut_ptr(), bytes.len() / element.size())
}
