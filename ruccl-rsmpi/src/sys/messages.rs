//! Point-to-point calls.

use std::ffi::{c_int, c_void};
use std::ptr::with_exposed_provenance_mut;

use super::*;
use crate::entry::calls;
use crate::invalid;
use crate::memory::Span;
use crate::message::{Envelope, Mode, probe, receive, receive_held, replace, send};
use crate::rank::Rank;
use crate::request::Status;

calls! { call;
    fn MPI_Send / MPI_Isend(
        buf: *const c_void, count: c_int, datatype: MPI_Datatype, dest: c_int, tag: c_int,
        comm: MPI_Comm,
    ) {
        send(call, Mode::Standard, Span::of(buf, count, datatype)?, &Envelope::to(dest, tag, comm)?)?
    }

    fn MPI_Bsend / MPI_Ibsend(
        buf: *const c_void, count: c_int, datatype: MPI_Datatype, dest: c_int, tag: c_int,
        comm: MPI_Comm,
    ) {
        send(call, Mode::Buffered, Span::of(buf, count, datatype)?, &Envelope::to(dest, tag, comm)?)?
    }

    fn MPI_Ssend / MPI_Issend(
        buf: *const c_void, count: c_int, datatype: MPI_Datatype, dest: c_int, tag: c_int,
        comm: MPI_Comm,
    ) {
        send(call, Mode::Synchronous, Span::of(buf, count, datatype)?, &Envelope::to(dest, tag, comm)?)?
    }

    fn MPI_Rsend / MPI_Irsend(
        buf: *const c_void, count: c_int, datatype: MPI_Datatype, dest: c_int, tag: c_int,
        comm: MPI_Comm,
    ) {
        send(call, Mode::Ready, Span::of(buf, count, datatype)?, &Envelope::to(dest, tag, comm)?)?
    }

    fn MPI_Recv(
        buf: *mut c_void, count: c_int, datatype: MPI_Datatype, source: c_int, tag: c_int,
        comm: MPI_Comm, status: *mut MPI_Status,
    ) {
        let from = Envelope::from(source, tag, comm)?;
        status.report(receive(call, Span::of(buf, count, datatype)?, &from)?.finish()?)
    }

    fn MPI_Irecv(
        buf: *mut c_void, count: c_int, datatype: MPI_Datatype, source: c_int, tag: c_int,
        comm: MPI_Comm, request: *mut MPI_Request,
    ) {
        let from = Envelope::from(source, tag, comm)?;
        receive(call.immediate(), Span::of(buf, count, datatype)?, &from)?.issue(request)
    }

    fn MPI_Sendrecv(
        sendbuf: *const c_void, sendcount: c_int, sendtype: MPI_Datatype, dest: c_int,
        sendtag: c_int, recvbuf: *mut c_void, recvcount: c_int, recvtype: MPI_Datatype,
        source: c_int, recvtag: c_int, comm: MPI_Comm, status: *mut MPI_Status,
    ) {
        let (to, from) = (Envelope::to(dest, sendtag, comm)?, Envelope::from(source, recvtag, comm)?);
        let receiving = receive(call, Span::of(recvbuf, recvcount, recvtype)?, &from)?;
        send(call, Mode::Standard, Span::of(sendbuf, sendcount, sendtype)?, &to)?.finish()?;
        status.report(receiving.finish()?)
    }

    fn MPI_Sendrecv_replace(
        buf: *mut c_void, count: c_int, datatype: MPI_Datatype, dest: c_int, sendtag: c_int,
        source: c_int, recvtag: c_int, comm: MPI_Comm, status: *mut MPI_Status,
    ) {
        let (to, from) = (Envelope::to(dest, sendtag, comm)?, Envelope::from(source, recvtag, comm)?);
        status.report(replace(call, Span::of(buf, count, datatype)?, &to, &from)?)
    }

    fn MPI_Probe(source: c_int, tag: c_int, comm: MPI_Comm, status: *mut MPI_Status) {
        let found = probe(call, &Envelope::from(source, tag, comm)?)?;
        found.map_or(Ok(()), |found| status.report(found.status))
    }

    fn MPI_Iprobe(
        source: c_int, tag: c_int, comm: MPI_Comm, flag: *mut c_int, status: *mut MPI_Status,
    ) {
        let found = probe(call.immediate(), &Envelope::from(source, tag, comm)?)?;
        flag.set_flag(found.is_some())?;
        found.map_or(Ok(()), |found| status.report(found.status))
    }

    fn MPI_Mprobe(
        source: c_int, tag: c_int, comm: MPI_Comm, message: *mut MPI_Message,
        status: *mut MPI_Status,
    ) {
        let from = Envelope::from(source, tag, comm)?;
        let Some(found) = probe(call, &from)? else { return Ok(()) };
        status.report(found.status)?;
        message.set(found.hold(call, from.comm)?)
    }

    fn MPI_Improbe(
        source: c_int, tag: c_int, comm: MPI_Comm, flag: *mut c_int, message: *mut MPI_Message,
        status: *mut MPI_Status,
    ) {
        let from = Envelope::from(source, tag, comm)?;
        let Some(found) = probe(call.immediate(), &from)? else { return flag.set_flag(false) };
        flag.set_flag(true).and(status.report(found.status))?;
        message.set(found.hold(call, from.comm)?)
    }

    fn MPI_Mrecv(
        buf: *mut c_void, count: c_int, datatype: MPI_Datatype, message: *mut MPI_Message,
        status: *mut MPI_Status,
    ) {
        status.report(receive_held(call, Span::of(buf, count, datatype)?, message)?.finish()?)
    }

    fn MPI_Imrecv(
        buf: *mut c_void, count: c_int, datatype: MPI_Datatype, message: *mut MPI_Message,
        request: *mut MPI_Request,
    ) {
        receive_held(call, Span::of(buf, count, datatype)?, message)?.issue(request)
    }

    fn MPI_Get_count(status: *const MPI_Status, datatype: MPI_Datatype, count: *mut c_int) {
        let (bytes, size) = (Status::from(status.get()?.value()).bytes, datatype.datatype()?.size);
        let items = bytes.checked_div(size).unwrap_or(0);
        count.set(items.try_into().ok().filter(|_| items * size == bytes).unwrap_or(MPI_UNDEFINED))
    }

    fn MPI_Buffer_attach(buffer: *mut c_void, size: c_int) {
        let new = (buffer.value().expose_provenance(), size.count()?);
        let old = Rank::current()?.attached.borrow_mut().buffer.replace(new);
        old.map_or(Ok(()), |_| Err(invalid("a buffer is attached already")))
    }

    // It cannot wait for the sends, since the `mpi` crate calls it with a lock held that all ranks need.
    fn MPI_Buffer_detach(buffer_addr: *mut c_void, size: *mut c_int) {
        let (address, len) = Rank::current()?.attached.take().buffer.unwrap_or_default();
        buffer_addr.cast::<*mut c_void>().set(with_exposed_provenance_mut(address))?;
        size.set_count(len)
    }
}
