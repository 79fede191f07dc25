//! Starting and completing requests.

use std::collections::BTreeSet;
use std::ffi::c_int;

use super::*;
use crate::Result;
use crate::argument::Arg;
use crate::entry::calls;
use crate::request::Status;
use crate::requests::Requests;
use crate::wire::Wanted;

calls! { call;
    fn MPI_Wait(request: *mut MPI_Request, status: *mut MPI_Status) {
        status.report(Requests::of(request, 1)?.complete(0)?)
    }

    fn MPI_Test(request: *mut MPI_Request, flag: *mut c_int, status: *mut MPI_Status) {
        test_all(&Requests::of(request, 1)?, 1, flag, status)
    }

    fn MPI_Waitall(count: c_int, requests: *mut MPI_Request, statuses: *mut MPI_Status) {
        complete(&Requests::of(requests, count.count()?)?, 0..count.count()?, statuses)
    }

    fn MPI_Testall(
        count: c_int, requests: *mut MPI_Request, flag: *mut c_int, statuses: *mut MPI_Status,
    ) {
        test_all(&Requests::of(requests, count.count()?)?, count.count()?, flag, statuses)
    }

    fn MPI_Waitany(
        count: c_int, requests: *mut MPI_Request, index: *mut c_int, status: *mut MPI_Status,
    ) {
        let requests = Requests::of(requests, count.count()?)?;
        complete_one(&requests, requests.wait_any()?, index, status)
    }

    fn MPI_Testany(
        count: c_int, requests: *mut MPI_Request, index: *mut c_int, flag: *mut c_int,
        status: *mut MPI_Status,
    ) {
        let requests = Requests::of(requests, count.count()?)?;
        let ended = requests.test(Wanted::First)?.pop();
        flag.set_flag(ended.is_some() || requests.active() == 0)?;
        complete_one(&requests, ended, index, status)
    }

    fn MPI_Waitsome(
        incount: c_int, requests: *mut MPI_Request, outcount: *mut c_int, indices: *mut c_int,
        statuses: *mut MPI_Status,
    ) {
        let requests = Requests::of(requests, incount.count()?)?;
        let ended = requests.wait_any()?.into_iter().chain(requests.test(Wanted::Some)?);
        complete_some(&requests, ended, outcount, indices, statuses)
    }

    fn MPI_Testsome(
        incount: c_int, requests: *mut MPI_Request, outcount: *mut c_int, indices: *mut c_int,
        statuses: *mut MPI_Status,
    ) {
        let requests = Requests::of(requests, incount.count()?)?;
        complete_some(&requests, requests.test(Wanted::All)?, outcount, indices, statuses)
    }

    fn MPI_Start(request: *mut MPI_Request) {
        request.start()
    }

    fn MPI_Startall(count: c_int, requests: *mut MPI_Request) {
        (0..count.count()?).try_for_each(|index| requests.at(index).start())
    }

    fn MPI_Cancel(request: *mut MPI_Request) {
        request.cancel()
    }

    fn MPI_Test_cancelled(status: *const MPI_Status, flag: *mut c_int) {
        flag.set_flag(Status::from(status.get()?.value()).is_cancelled)
    }

    fn MPI_Request_free(request: *mut MPI_Request) {
        request.free()
    }
}

fn complete(
    requests: &Requests,
    indices: impl IntoIterator<Item = usize>,
    statuses: Arg<*mut MPI_Status>,
) -> Result<()> {
    indices
        .into_iter()
        .enumerate()
        .try_for_each(|(at, index)| statuses.at(at).report(requests.complete(index)?))
}

fn test_all(
    requests: &Requests,
    count: usize,
    flag: Arg<*mut c_int>,
    statuses: Arg<*mut MPI_Status>,
) -> Result<()> {
    let have_ended = requests.test(Wanted::All)?.len() == requests.active();
    flag.set_flag(have_ended)?;
    complete(requests, 0..if have_ended { count } else { 0 }, statuses)
}

fn complete_one(
    requests: &Requests,
    ended: Option<usize>,
    index: Arg<*mut c_int>,
    status: Arg<*mut MPI_Status>,
) -> Result<()> {
    index.set(ended.map_or(MPI_UNDEFINED, |ended| ended as c_int))?;
    status.report(ended.map_or(Ok(Status::EMPTY), |ended| requests.complete(ended))?)
}

fn complete_some(
    requests: &Requests,
    ended: impl IntoIterator<Item = usize>,
    outcount: Arg<*mut c_int>,
    indices: Arg<*mut c_int>,
    statuses: Arg<*mut MPI_Status>,
) -> Result<()> {
    let ended = BTreeSet::from_iter(ended);
    outcount.set(if requests.active() == 0 { MPI_UNDEFINED } else { ended.len() as c_int })?;
    indices.set_all(ended.iter().map(|&index| index as c_int))?;
    complete(requests, ended, statuses)
}
