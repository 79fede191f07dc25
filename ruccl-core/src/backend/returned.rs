//! A message that goes back to its queue, because the future that received it was dropped.

use std::any::Any;
use std::ptr::NonNull;

use super::entered::enter;
use super::{Direction, Message, Outcome, Region, Staging};
use crate::Result;
use crate::allocation::zeroed_vec;

/// A received message that is put back for another receive, with its own copy of the data in host
/// memory. A back end makes one in [`Pending::give_back`](super::Pending::give_back).
#[derive(Debug)]
pub struct Returned {
    send: Message,
    /// What the send's region points to. Words align every element type.
    _data: Vec<u64>,
}

impl Returned {
    /// Copies the data that `recv` has received. `receiver` is its rank in the group, and `outcome`
    /// is its result.
    ///
    /// # Safety
    ///
    /// `recv` has succeeded, and its region is still lent.
    pub unsafe fn new(recv: &Message, receiver: usize, outcome: &Outcome) -> Result<Self> {
        let engine = recv.entered.as_ref().map(|entered| &entered.engine);
        let mut send = Message {
            direction: Direction::Send,
            peer: Some(receiver),
            tag: if recv.any_tag { outcome.tag } else { recv.tag },
            background: false,
            entered: enter(engine)?,
            any_tag: false,
            may_be_shorter: false,
            method: Some("message of a dropped recv"),
            ..recv.clone()
        };
        if recv.may_be_shorter {
            send.region.len = outcome.len.min(recv.region.len);
        }
        if send.region.on_device() && engine.is_some_and(|engine| !engine.moves_data()) {
            // There is nothing to copy, and the region's own handle ends with its loan.
            static NO_HANDLE: Option<Box<dyn Any + Send + Sync>> = None;
            send.region.handle = Some(NonNull::from(&NO_HANDLE));
            return Ok(Self { send, _data: Vec::new() });
        }
        // SAFETY: the region is lent, and only this function reads the staged copy.
        let _staging = unsafe { Staging::of_message(&mut send) };
        send.refusal.take().map_or(Ok(()), Err)?;

        let bytes = send.element.bytes(send.region.len)?;
        let mut data = zeroed_vec::<u64>(bytes.div_ceil(size_of::<u64>()))?;
        let copy = Region::host(data.as_mut_ptr().cast(), send.region.len);
        // SAFETY: staging has left the region on the host, and the copy has room for all of it.
        unsafe { copy.address.copy_from_nonoverlapping(send.region.address, bytes) };
        // Staging has taken the engine, without which no receive into device memory could be served.
        (send.region, send.entered) = (copy, enter(engine)?);
        Ok(Self { send, _data: data })
    }

    /// The message as a send. Its region can be read for as long as `self` lives.
    pub fn send(&self) -> &Message {
        &self.send
    }
}
