//! Reductions and their operators.

use std::ffi::{c_int, c_void};

use super::*;
use crate::argument::Arg;
use crate::collective::{Exchange, Operands, Reduction};
use crate::entry::calls;
use crate::memory::{self, Span};
use crate::operator::{self, Operator};

calls! { call;
    fn MPI_Reduce / MPI_Ireduce(
        sendbuf: *const c_void, recvbuf: *mut c_void, count: c_int, datatype: MPI_Datatype,
        op: MPI_Op, root: c_int, comm: MPI_Comm,
    ) {
        let operands = Operands { sendbuf, recvbuf, datatype, op };
        Exchange::new(call, comm)?.reduce(Reduction::ToRoot(root), count.count()?, operands)?
    }

    fn MPI_Allreduce / MPI_Iallreduce(
        sendbuf: *const c_void, recvbuf: *mut c_void, count: c_int, datatype: MPI_Datatype,
        op: MPI_Op, comm: MPI_Comm,
    ) {
        let operands = Operands { sendbuf, recvbuf, datatype, op };
        Exchange::new(call, comm)?.reduce(Reduction::ToAll, count.count()?, operands)?
    }

    fn MPI_Scan / MPI_Iscan(
        sendbuf: *const c_void, recvbuf: *mut c_void, count: c_int, datatype: MPI_Datatype,
        op: MPI_Op, comm: MPI_Comm,
    ) {
        let operands = Operands { sendbuf, recvbuf, datatype, op };
        Exchange::new(call, comm)?.reduce(Reduction::Scan, count.count()?, operands)?
    }

    fn MPI_Exscan / MPI_Iexscan(
        sendbuf: *const c_void, recvbuf: *mut c_void, count: c_int, datatype: MPI_Datatype,
        op: MPI_Op, comm: MPI_Comm,
    ) {
        let operands = Operands { sendbuf, recvbuf, datatype, op };
        Exchange::new(call, comm)?.reduce(Reduction::ExclusiveScan, count.count()?, operands)?
    }

    fn MPI_Reduce_scatter_block / MPI_Ireduce_scatter_block(
        sendbuf: *const c_void, recvbuf: *mut c_void, recvcount: c_int, datatype: MPI_Datatype,
        op: MPI_Op, comm: MPI_Comm,
    ) {
        let counts = vec![recvcount.count()?; comm.communicator()?.size()];
        Exchange::new(call, comm)?.reduce_scatter(counts, Operands { sendbuf, recvbuf, datatype, op })?
    }

    fn MPI_Reduce_scatter / MPI_Ireduce_scatter(
        sendbuf: *const c_void, recvbuf: *mut c_void, recvcounts: *const c_int,
        datatype: MPI_Datatype, op: MPI_Op, comm: MPI_Comm,
    ) {
        let counts = recvcounts.list(comm.communicator()?.size())?;
        let counts = counts.into_iter().map(Arg::count).collect::<Result<_, _>>()?;
        Exchange::new(call, comm)?.reduce_scatter(counts, Operands { sendbuf, recvbuf, datatype, op })?
    }

    fn MPI_Reduce_local(
        inbuf: *const c_void, inoutbuf: *mut c_void, count: c_int, datatype: MPI_Datatype,
        op: MPI_Op,
    ) {
        let spans = [Span::of(inbuf, count, datatype)?, Span::of(inoutbuf, count, datatype)?];
        let operator = Operator::new(op, datatype.value(), spans[0].items().clone())?;
        spans[1].unpack(&operator.reduce(memory::pack(&spans))?);
        Ok(())
    }

    fn MPI_Op_create(user_fn: MPI_User_function, commute: c_int, op: *mut MPI_Op) {
        op.set(operator::create(user_fn, commute.value() != 0)?)
    }

    fn MPI_Op_commutative(op: MPI_Op, commute: *mut c_int) {
        commute.set_flag(operator::is_commutative(op)?)
    }

    fn MPI_Op_free(op: *mut MPI_Op) {
        operator::free(op)
    }
}
