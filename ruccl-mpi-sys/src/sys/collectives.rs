//! Collective calls that move data.

use std::ffi::{c_int, c_void};

use super::*;
use crate::collective::Shares::{Even, Same, Typed, Uneven};
use crate::collective::{Exchange, Offsets, Route};
use crate::entry::calls;
use crate::memory::Span;

calls! { call;
    fn MPI_Barrier / MPI_Ibarrier(comm: MPI_Comm) {
        Exchange::new(call, comm)?.start(Route::Barrier, None)?
    }

    fn MPI_Bcast / MPI_Ibcast(
        buffer: *mut c_void, count: c_int, datatype: MPI_Datatype, root: c_int, comm: MPI_Comm,
    ) {
        Exchange::new(call, comm)?.broadcast(|| Span::of(buffer, count, datatype), root)?
    }

    fn MPI_Gather / MPI_Igather(
        sendbuf: *const c_void, sendcount: c_int, sendtype: MPI_Datatype,
        recvbuf: *mut c_void, recvcount: c_int, recvtype: MPI_Datatype, root: c_int, comm: MPI_Comm,
    ) {
        let send = Same(sendbuf.into(), sendcount, sendtype);
        let receive = Even(recvbuf.into(), recvcount, recvtype);
        Exchange::new(call, comm)?.gather(send, receive, root)?
    }

    fn MPI_Gatherv / MPI_Igatherv(
        sendbuf: *const c_void, sendcount: c_int, sendtype: MPI_Datatype, recvbuf: *mut c_void,
        recvcounts: *const c_int, rdispls: *const c_int, recvtype: MPI_Datatype, root: c_int,
        comm: MPI_Comm,
    ) {
        let send = Same(sendbuf.into(), sendcount, sendtype);
        let receive = Uneven(recvbuf.into(), recvcounts, rdispls, recvtype);
        Exchange::new(call, comm)?.gather(send, receive, root)?
    }

    fn MPI_Scatter / MPI_Iscatter(
        sendbuf: *const c_void, sendcount: c_int, sendtype: MPI_Datatype,
        recvbuf: *mut c_void, recvcount: c_int, recvtype: MPI_Datatype, root: c_int, comm: MPI_Comm,
    ) {
        let send = Even(sendbuf.into(), sendcount, sendtype);
        let receive = Same(recvbuf.into(), recvcount, recvtype);
        Exchange::new(call, comm)?.scatter(send, receive, root)?
    }

    fn MPI_Scatterv / MPI_Iscatterv(
        sendbuf: *const c_void, sendcounts: *const c_int, sdispls: *const c_int,
        sendtype: MPI_Datatype, recvbuf: *mut c_void, recvcount: c_int, recvtype: MPI_Datatype,
        root: c_int, comm: MPI_Comm,
    ) {
        let send = Uneven(sendbuf.into(), sendcounts, sdispls, sendtype);
        let receive = Same(recvbuf.into(), recvcount, recvtype);
        Exchange::new(call, comm)?.scatter(send, receive, root)?
    }

    fn MPI_Allgather / MPI_Iallgather(
        sendbuf: *const c_void, sendcount: c_int, sendtype: MPI_Datatype,
        recvbuf: *mut c_void, recvcount: c_int, recvtype: MPI_Datatype, comm: MPI_Comm,
    ) {
        let send = Same(sendbuf.into(), sendcount, sendtype);
        let receive = Even(recvbuf.into(), recvcount, recvtype);
        Exchange::new(call, comm)?.with_all(send, receive)?
    }

    fn MPI_Allgatherv / MPI_Iallgatherv(
        sendbuf: *const c_void, sendcount: c_int, sendtype: MPI_Datatype, recvbuf: *mut c_void,
        recvcounts: *const c_int, rdispls: *const c_int, recvtype: MPI_Datatype, comm: MPI_Comm,
    ) {
        let send = Same(sendbuf.into(), sendcount, sendtype);
        let receive = Uneven(recvbuf.into(), recvcounts, rdispls, recvtype);
        Exchange::new(call, comm)?.with_all(send, receive)?
    }

    fn MPI_Alltoall / MPI_Ialltoall(
        sendbuf: *const c_void, sendcount: c_int, sendtype: MPI_Datatype,
        recvbuf: *mut c_void, recvcount: c_int, recvtype: MPI_Datatype, comm: MPI_Comm,
    ) {
        let send = Even(sendbuf.into(), sendcount, sendtype);
        let receive = Even(recvbuf.into(), recvcount, recvtype);
        Exchange::new(call, comm)?.with_all(send, receive)?
    }

    fn MPI_Alltoallv / MPI_Ialltoallv(
        sendbuf: *const c_void, sendcounts: *const c_int, sdispls: *const c_int,
        sendtype: MPI_Datatype, recvbuf: *mut c_void, recvcounts: *const c_int,
        rdispls: *const c_int, recvtype: MPI_Datatype, comm: MPI_Comm,
    ) {
        let send = Uneven(sendbuf.into(), sendcounts, sdispls, sendtype);
        let receive = Uneven(recvbuf.into(), recvcounts, rdispls, recvtype);
        Exchange::new(call, comm)?.with_all(send, receive)?
    }

    fn MPI_Alltoallw / MPI_Ialltoallw(
        sendbuf: *const c_void, sendcounts: *const c_int, sdispls: *const c_int,
        sendtypes: *const MPI_Datatype,
        recvbuf: *mut c_void, recvcounts: *const c_int, rdispls: *const c_int,
        recvtypes: *const MPI_Datatype, comm: MPI_Comm,
    ) {
        let send = Typed(sendbuf.into(), sendcounts, Offsets::Narrow(sdispls), sendtypes);
        let receive = Typed(recvbuf.into(), recvcounts, Offsets::Narrow(rdispls), recvtypes);
        Exchange::new(call, comm)?.with_all(send, receive)?
    }

    fn MPI_Neighbor_allgather / MPI_Ineighbor_allgather(
        sendbuf: *const c_void, sendcount: c_int, sendtype: MPI_Datatype,
        recvbuf: *mut c_void, recvcount: c_int, recvtype: MPI_Datatype, comm: MPI_Comm,
    ) {
        let send = Same(sendbuf.into(), sendcount, sendtype);
        let receive = Even(recvbuf.into(), recvcount, recvtype);
        Exchange::new(call, comm)?.with_neighbours(send, receive)?
    }

    fn MPI_Neighbor_allgatherv / MPI_Ineighbor_allgatherv(
        sendbuf: *const c_void, sendcount: c_int, sendtype: MPI_Datatype, recvbuf: *mut c_void,
        recvcounts: *const c_int, rdispls: *const c_int, recvtype: MPI_Datatype, comm: MPI_Comm,
    ) {
        let send = Same(sendbuf.into(), sendcount, sendtype);
        let receive = Uneven(recvbuf.into(), recvcounts, rdispls, recvtype);
        Exchange::new(call, comm)?.with_neighbours(send, receive)?
    }

    fn MPI_Neighbor_alltoall / MPI_Ineighbor_alltoall(
        sendbuf: *const c_void, sendcount: c_int, sendtype: MPI_Datatype,
        recvbuf: *mut c_void, recvcount: c_int, recvtype: MPI_Datatype, comm: MPI_Comm,
    ) {
        let send = Even(sendbuf.into(), sendcount, sendtype);
        let receive = Even(recvbuf.into(), recvcount, recvtype);
        Exchange::new(call, comm)?.with_neighbours(send, receive)?
    }

    fn MPI_Neighbor_alltoallv / MPI_Ineighbor_alltoallv(
        sendbuf: *const c_void, sendcounts: *const c_int, sdispls: *const c_int,
        sendtype: MPI_Datatype, recvbuf: *mut c_void, recvcounts: *const c_int,
        rdispls: *const c_int, recvtype: MPI_Datatype, comm: MPI_Comm,
    ) {
        let send = Uneven(sendbuf.into(), sendcounts, sdispls, sendtype);
        let receive = Uneven(recvbuf.into(), recvcounts, rdispls, recvtype);
        Exchange::new(call, comm)?.with_neighbours(send, receive)?
    }

    fn MPI_Neighbor_alltoallw / MPI_Ineighbor_alltoallw(
        sendbuf: *const c_void, sendcounts: *const c_int, sdispls: *const MPI_Aint,
        sendtypes: *const MPI_Datatype,
        recvbuf: *mut c_void, recvcounts: *const c_int, rdispls: *const MPI_Aint,
        recvtypes: *const MPI_Datatype, comm: MPI_Comm,
    ) {
        let send = Typed(sendbuf.into(), sendcounts, Offsets::Wide(sdispls), sendtypes);
        let receive = Typed(recvbuf.into(), recvcounts, Offsets::Wide(rdispls), recvtypes);
        Exchange::new(call, comm)?.with_neighbours(send, receive)?
    }
}
