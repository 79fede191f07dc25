//! Point-to-point calls.

use std::ffi::{c_int, c_void};
use std::ptr::with_exposed_provenance_mut;

use std::sync::Mutex;

use super::*;
use crate::argument::Arg;
use crate::entry::{Entry, calls};
use crate::handles::lock;
use crate::memory::Span;
use crate::message::{Envelope, probe, receive, receive_claimed, replace, send, try_probe};
use crate::request::Status;
use crate::wire::{Mode, Request};
use crate::{Result, invalid, link};

/// The address and size of the buffer from `MPI_Buffer_attach`. Only its size matters, since the checker
/// keeps the sends.
static ATTACHED: Mutex<Option<(usize, usize)>> = Mutex::new(None);

calls! { call;
    fn MPI_Send / MPI_Isend(
        buf: *const c_void, count: c_int, datatype: MPI_Datatype, dest: c_int, tag: c_int,
        comm: MPI_Comm,
    ) {
        send(call, Mode::Standard, &Envelope::to(dest, tag, comm)?, &Span::of(buf, count, datatype)?)?
    }

    fn MPI_Bsend / MPI_Ibsend(
        buf: *const c_void, count: c_int, datatype: MPI_Datatype, dest: c_int, tag: c_int,
        comm: MPI_Comm,
    ) {
        send(call, Mode::Buffered, &Envelope::to(dest, tag, comm)?, &Span::of(buf, count, datatype)?)?
    }

    fn MPI_Ssend / MPI_Issend(
        buf: *const c_void, count: c_int, datatype: MPI_Datatype, dest: c_int, tag: c_int,
        comm: MPI_Comm,
    ) {
        send(call, Mode::Synchronous, &Envelope::to(dest, tag, comm)?, &Span::of(buf, count, datatype)?)?
    }

    fn MPI_Rsend / MPI_Irsend(
        buf: *const c_void, count: c_int, datatype: MPI_Datatype, dest: c_int, tag: c_int,
        comm: MPI_Comm,
    ) {
        send(call, Mode::Ready, &Envelope::to(dest, tag, comm)?, &Span::of(buf, count, datatype)?)?
    }

    fn MPI_Recv(
        buf: *mut c_void, count: c_int, datatype: MPI_Datatype, source: c_int, tag: c_int,
        comm: MPI_Comm, status: *mut MPI_Status,
    ) {
        let from = Envelope::from(source, tag, comm)?;
        status.report(receive(call, &Span::of(buf, count, datatype)?, &from)?.finish()?)
    }

    fn MPI_Irecv(
        buf: *mut c_void, count: c_int, datatype: MPI_Datatype, source: c_int, tag: c_int,
        comm: MPI_Comm, request: *mut MPI_Request,
    ) {
        let from = Envelope::from(source, tag, comm)?;
        receive(call.immediate(), &Span::of(buf, count, datatype)?, &from)?.issue(request)
    }

    fn MPI_Sendrecv(
        sendbuf: *const c_void, sendcount: c_int, sendtype: MPI_Datatype, dest: c_int,
        sendtag: c_int, recvbuf: *mut c_void, recvcount: c_int, recvtype: MPI_Datatype,
        source: c_int, recvtag: c_int, comm: MPI_Comm, status: *mut MPI_Status,
    ) {
        let (to, from) = (Envelope::to(dest, sendtag, comm)?, Envelope::from(source, recvtag, comm)?);
        let (sent, room) = (Span::of(sendbuf, sendcount, sendtype)?, Span::of(recvbuf, recvcount, recvtype)?);
        let receiving = receive(call, &room, &from)?;
        send(call, Mode::Standard, &to, &sent)?.finish()?;
        status.report(receiving.finish()?)
    }

    fn MPI_Sendrecv_replace(
        buf: *mut c_void, count: c_int, datatype: MPI_Datatype, dest: c_int, sendtag: c_int,
        source: c_int, recvtag: c_int, comm: MPI_Comm, status: *mut MPI_Status,
    ) {
        let (to, from) = (Envelope::to(dest, sendtag, comm)?, Envelope::from(source, recvtag, comm)?);
        status.report(replace(call, &Span::of(buf, count, datatype)?, &to, &from)?)
    }

    fn MPI_Send_init(
        buf: *const c_void, count: c_int, datatype: MPI_Datatype, dest: c_int, tag: c_int,
        comm: MPI_Comm, request: *mut MPI_Request,
    ) {
        persist_send(call, Mode::Standard, Envelope::to(dest, tag, comm)?, Span::of(buf, count, datatype)?, request)
    }

    fn MPI_Bsend_init(
        buf: *const c_void, count: c_int, datatype: MPI_Datatype, dest: c_int, tag: c_int,
        comm: MPI_Comm, request: *mut MPI_Request,
    ) {
        persist_send(call, Mode::Buffered, Envelope::to(dest, tag, comm)?, Span::of(buf, count, datatype)?, request)
    }

    fn MPI_Ssend_init(
        buf: *const c_void, count: c_int, datatype: MPI_Datatype, dest: c_int, tag: c_int,
        comm: MPI_Comm, request: *mut MPI_Request,
    ) {
        persist_send(call, Mode::Synchronous, Envelope::to(dest, tag, comm)?, Span::of(buf, count, datatype)?, request)
    }

    fn MPI_Rsend_init(
        buf: *const c_void, count: c_int, datatype: MPI_Datatype, dest: c_int, tag: c_int,
        comm: MPI_Comm, request: *mut MPI_Request,
    ) {
        persist_send(call, Mode::Ready, Envelope::to(dest, tag, comm)?, Span::of(buf, count, datatype)?, request)
    }

    fn MPI_Recv_init(
        buf: *mut c_void, count: c_int, datatype: MPI_Datatype, source: c_int, tag: c_int,
        comm: MPI_Comm, request: *mut MPI_Request,
    ) {
        let (from, span) = (Envelope::from(source, tag, comm)?, Span::of(buf, count, datatype)?);
        request.persist(call, move |call| receive(call, &span, &from))
    }

    fn MPI_Probe(source: c_int, tag: c_int, comm: MPI_Comm, status: *mut MPI_Status) {
        status.report(probe(call, &Envelope::from(source, tag, comm)?, false)?.0)
    }

    fn MPI_Iprobe(
        source: c_int, tag: c_int, comm: MPI_Comm, flag: *mut c_int, status: *mut MPI_Status,
    ) {
        let found = try_probe(call.immediate(), &Envelope::from(source, tag, comm)?, false)?;
        flag.set_flag(found.is_some())?;
        found.map_or(Ok(()), |found| status.report(found.0))
    }

    fn MPI_Mprobe(
        source: c_int, tag: c_int, comm: MPI_Comm, message: *mut MPI_Message,
        status: *mut MPI_Status,
    ) {
        let found = probe(call, &Envelope::from(source, tag, comm)?, true)?;
        status.report(found.0).and(message.set(found.1))
    }

    fn MPI_Improbe(
        source: c_int, tag: c_int, comm: MPI_Comm, flag: *mut c_int, message: *mut MPI_Message,
        status: *mut MPI_Status,
    ) {
        let found = try_probe(call.immediate(), &Envelope::from(source, tag, comm)?, true)?;
        flag.set_flag(found.is_some())?;
        found.map_or(Ok(()), |found| status.report(found.0).and(message.set(found.1)))
    }

    fn MPI_Mrecv(
        buf: *mut c_void, count: c_int, datatype: MPI_Datatype, message: *mut MPI_Message,
        status: *mut MPI_Status,
    ) {
        status.report(receive_claimed(call, &Span::of(buf, count, datatype)?, message)?.finish()?)
    }

    fn MPI_Imrecv(
        buf: *mut c_void, count: c_int, datatype: MPI_Datatype, message: *mut MPI_Message,
        request: *mut MPI_Request,
    ) {
        receive_claimed(call.immediate(), &Span::of(buf, count, datatype)?, message)?.issue(request)
    }

    fn MPI_Get_count(status: *const MPI_Status, datatype: MPI_Datatype, count: *mut c_int) {
        let (bytes, size) = (Status::from(status.get()?.value()).bytes, datatype.datatype()?.size);
        let items = bytes.checked_div(size).unwrap_or(0);
        count.set(items.try_into().ok().filter(|_| items * size == bytes).unwrap_or(MPI_UNDEFINED))
    }

    fn MPI_Buffer_attach(buffer: *mut c_void, size: c_int) {
        let bytes = size.count()?;
        match &mut *lock(&ATTACHED) {
            Some(_) => return Err(invalid("a buffer is attached already")),
            attached => *attached = Some((buffer.value().expose_provenance(), bytes)),
        }
        link::tell(Request::Attach { bytes: Some(bytes) })
    }

    fn MPI_Buffer_detach(buffer_addr: *mut c_void, size: *mut c_int) {
        let (address, bytes) = lock(&ATTACHED).take().unwrap_or_default();
        buffer_addr.cast::<*mut c_void>().set(with_exposed_provenance_mut(address))?;
        size.set_count(bytes)?;
        link::tell(Request::Attach { bytes: None })
    }
}

fn persist_send(
    call: Entry,
    mode: Mode,
    to: Envelope,
    span: Span,
    request: Arg<*mut MPI_Request>,
) -> Result<()> {
    request.persist(call, move |call| send(call, mode, &to, &span))
}
