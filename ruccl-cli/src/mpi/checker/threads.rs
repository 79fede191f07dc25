//! Serving a rank whose threads may make concurrent MPI calls.
//!
//! The proxy starts the calls in the order that they arrive, and polls those that a thread is
//! waiting for. It never blocks inside the world, so the world counts the rank as running. That is
//! correct, because another thread of the process may still make a call. A deadlock is therefore
//! reported only by the time limit.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::task::{Wake, Waker};
use std::thread;
use std::time::Duration;

use ruccl_inprocess::Result;
use ruccl_mpi_sys::wire::Request;

use super::process::Process;
use super::proxy::Proxy;

/// How often waits are polled without a wake-up, to see whether they are overdue.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

enum Event {
    Request(usize, Box<Request>),
    /// A request may have ended.
    Progress,
    Exit,
}

struct Notifier(Sender<Event>);

impl Wake for Notifier {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(Event::Progress);
    }
}

/// Serves `process` until it finalizes or ends.
pub(super) fn serve(proxy: &mut Proxy<'_>, process: &Arc<Process>) -> Result<()> {
    let (sender, events) = mpsc::channel();
    let waker = Waker::from(Arc::new(Notifier(sender.clone())));
    proxy.waker = Some(waker.clone());
    let process = Arc::clone(process);
    thread::spawn(move || {
        while let Some((number, request)) = process.next_request() {
            let _ = sender.send(Event::Request(number, Box::new(request)));
        }
        let _ = sender.send(Event::Exit);
    });

    let mut waits = Vec::new();
    while !proxy.is_finalized() {
        match events.recv_timeout(POLL_INTERVAL) {
            Ok(Event::Request(number, request)) => waits.push((number, *request)),
            Ok(Event::Progress) | Err(RecvTimeoutError::Timeout) => {}
            Ok(Event::Exit) | Err(RecvTimeoutError::Disconnected) => break,
        }
        let ready =
            Vec::from_iter(waits.extract_if(.., |(_, request)| proxy.can_serve(request, &waker)));
        ready.into_iter().try_for_each(|(number, request)| proxy.serve(number, request))?;
    }
    Ok(())
}
