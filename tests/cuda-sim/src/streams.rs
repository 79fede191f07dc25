//! Streams and events, and the order that they create.

use std::thread::{self, ThreadId};

use crate::clock::{Clock, Timestamp};
use crate::machine::{
    CAPTURE_IMPLICIT, DriverResult, Failure, Handle, ILLEGAL_ADDRESS, Machine, bad_handle, unknown,
};

#[derive(Clone, Copy, PartialEq)]
enum Identity {
    /// The default stream, which synchronizes with the per-thread ones.
    Legacy,
    PerThread(ThreadId),
    Created(Handle),
    Destroyed,
}

pub(crate) struct Stream {
    gpu: usize,
    identity: Identity,
    clock: Clock,
    is_capturing: bool,
}

impl Stream {
    fn new(gpu: usize, identity: Identity) -> Self {
        Self { gpu, identity, clock: Clock::default(), is_capturing: false }
    }

    pub(crate) fn needs_destroying(&self) -> bool {
        matches!(self.identity, Identity::Created(_))
    }

    fn synchronizes_with(&self, other: &Self) -> bool {
        use Identity::{Legacy, PerThread};
        self.gpu == other.gpu
            && matches!(
                (self.identity, other.identity),
                (Legacy, PerThread(_)) | (PerThread(_), Legacy)
            )
    }
}

pub(crate) struct Event {
    pub(crate) gpu: usize,
    pub(crate) timed: bool,
    pub(crate) clock: Clock,
}

/// One piece of work on a stream.
pub(crate) struct StreamOperation {
    pub(crate) name: &'static str,
    pub(crate) gpu: usize,
    pub(crate) timestamp: Timestamp,
    /// What is complete before it starts.
    pub(crate) clock: Clock,
}

impl Machine {
    pub(crate) fn create_stream(&mut self) -> DriverResult<Handle> {
        let (gpu, handle) = (self.current()?, self.new_handle());
        self.streams.push(Stream::new(gpu, Identity::Created(handle)));
        Ok(handle)
    }

    pub(crate) fn destroy_stream(&mut self, handle: Handle) -> DriverResult {
        let found = self.streams.iter_mut().find(|it| it.identity == Identity::Created(handle));
        found.map_or_else(|| bad_handle("stream", handle), Ok)?.identity = Identity::Destroyed;
        Ok(())
    }

    /// The number of a stream of the current context. Default streams come into being on first use.
    fn find_stream(&mut self, handle: Handle) -> DriverResult<usize> {
        let gpu = self.current()?;
        let identity = match handle {
            0 | 1 => Identity::Legacy,
            2 => Identity::PerThread(thread::current().id()),
            _ => Identity::Created(handle),
        };
        match self.streams.iter().rposition(|it| it.gpu == gpu && it.identity == identity) {
            Some(index) => Ok(index),
            None if handle > 2 => bad_handle("stream", handle),
            None => {
                self.streams.push(Stream::new(gpu, identity));
                Ok(self.streams.len() - 1)
            }
        }
    }

    pub(crate) fn set_capturing(&mut self, handle: Handle, is_capturing: bool) -> DriverResult {
        let index = self.find_stream(handle)?;
        self.streams[index].is_capturing = is_capturing;
        Ok(())
    }

    /// The default stream cannot be used, or asked, while one that it synchronizes with captures.
    pub(crate) fn is_capturing(&mut self, handle: Handle) -> DriverResult<bool> {
        let index = self.find_stream(handle)?;
        let stream = &self.streams[index];
        if self.streams.iter().any(|other| other.is_capturing && stream.synchronizes_with(other)) {
            return Err(Failure::Status(CAPTURE_IMPLICIT));
        }
        Ok(stream.is_capturing)
    }

    /// Queues an operation that follows the stream's earlier work, and `after`.
    fn queue_after(
        &mut self,
        name: &'static str,
        stream: Handle,
        after: Clock,
    ) -> DriverResult<StreamOperation> {
        let (index, mut clock) = (self.find_stream(stream)?, after);
        if !matches!(self.is_capturing(stream), Ok(false)) {
            return unknown(format!("{name} during the capture of a graph"));
        }
        let stream = &self.streams[index];
        clock.follow(&self.host);
        clock.follow(&stream.clock);
        for other in self.streams.iter().filter(|other| stream.synchronizes_with(other)) {
            clock.follow(&other.clock);
        }
        let (gpu, timestamp) = (stream.gpu, clock.tick(index));
        self.streams[index].clock.clone_from(&clock);
        Ok(StreamOperation { name, gpu, timestamp, clock })
    }

    pub(crate) fn queue(
        &mut self,
        name: &'static str,
        stream: Handle,
    ) -> DriverResult<StreamOperation> {
        self.queue_after(name, stream, Clock::default())
    }

    pub(crate) fn event(&mut self, handle: Handle) -> DriverResult<&mut Event> {
        self.events.get_mut(&handle).map_or_else(|| bad_handle("event", handle), Ok)
    }

    pub(crate) fn record(&mut self, handle: Handle, stream: Handle) -> DriverResult {
        let operation = self.queue("a record", stream)?;
        let event = self.event(handle)?;
        if event.gpu != operation.gpu {
            return bad_handle("event", handle);
        }
        event.clock = operation.clock;
        Ok(())
    }

    pub(crate) fn wait_for_event(&mut self, stream: Handle, event: Handle) -> DriverResult {
        let after = self.event(event)?.clock.clone();
        self.queue_after("a wait", stream, after).map(drop)
    }

    /// Makes the host wait for `clock`, which belongs to `gpu`.
    pub(crate) fn wait_on_host(&mut self, gpu: usize, clock: &Clock) -> DriverResult {
        self.host_waits += 1;
        self.host.follow(clock);
        if self.gpus[gpu].broken { Err(Failure::Status(ILLEGAL_ADDRESS)) } else { Ok(()) }
    }

    pub(crate) fn synchronize_context(&mut self) -> DriverResult {
        let (gpu, mut all) = (self.current()?, Clock::default());
        self.streams.iter().filter(|it| it.gpu == gpu).for_each(|it| all.follow(&it.clock));
        self.wait_on_host(gpu, &all)
    }
}
