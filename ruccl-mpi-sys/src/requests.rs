//! The requests that the program holds.

use std::sync::{Arc, Mutex};

use crate::argument::Arg;
use crate::entry::Entry;
use crate::handles::{self, Handle, Table, lock};
use crate::request::{Request, Status};
use crate::stack::Stack;
use crate::sys::{MPI_ERR_REQUEST, MPI_Request};
use crate::wire::{self, Wanted};
use crate::{Error, Result, link};

static REQUESTS: Mutex<Table<Slot>> = Mutex::new(Table::new());

struct Slot {
    /// None in a persistent request that is inactive.
    active: Option<Request>,
    /// How a persistent request is started.
    start: Option<Arc<dyn Fn() -> Result<Request> + Send + Sync>>,
}

impl Request {
    /// Hands it to the program.
    pub(crate) fn issue(self, handle: Arg<*mut MPI_Request>) -> Result<()> {
        let slot = Slot { active: Some(self.watched()), start: None };
        handle.set(lock(&REQUESTS).add(slot))
    }
}

impl Arg<*mut MPI_Request> {
    /// Makes a persistent request, each of whose starts is this `call`.
    pub(crate) fn persist(
        self,
        call: Entry,
        start: impl Fn(Entry) -> Result<Request> + Send + Sync + 'static,
    ) -> Result<()> {
        let slot = Slot { active: None, start: Some(Arc::new(move || start(call.immediate()))) };
        let handle = lock(&REQUESTS).add(slot);
        handles::note_creation(handle);
        self.set(handle)
    }

    pub(crate) fn start(self) -> Result<()> {
        let handle = self.get()?;
        let refuse = |problem| Error::of_class(MPI_ERR_REQUEST, problem);
        let start = match &*lock(&REQUESTS).get(handle)? {
            Slot { start: None, .. } => {
                return Err(refuse("the request is not persistent".to_owned()));
            }
            Slot { active: Some(it), .. } => {
                return Err(refuse(format!("{} is not complete", it.heading)));
            }
            Slot { start: Some(start), .. } => Arc::clone(start),
        };
        let request = start()?.watched();
        lock(&REQUESTS).get(handle).map(|slot| slot.active = Some(request))
    }

    pub(crate) fn cancel(self) -> Result<()> {
        let handle = self.get()?;
        let request = match &lock(&REQUESTS).get(handle)?.active {
            Some(request) if request.is_message() => request.heading.request,
            Some(Request { heading, .. }) => {
                let problem = format!("a collective cannot be cancelled: {heading}");
                return Err(Error::of_class(MPI_ERR_REQUEST, problem));
            }
            None => return Ok(()),
        };
        let is_withdrawn: bool = link::ask(wire::Request::Cancel { request })?;
        // Another thread may have completed it by now.
        if let Ok(Slot { active: Some(request), .. }) = lock(&REQUESTS).get(handle) {
            request.is_void |= is_withdrawn;
        }
        Ok(())
    }

    pub(crate) fn free(self) -> Result<()> {
        let slot = lock(&REQUESTS).free(self)?;
        slot.active.map_or(Ok(()), Request::free)
    }
}

/// The requests that a call is given, without those that are null or inactive.
pub(crate) struct Requests {
    array: Arg<*mut MPI_Request>,
    /// The index of each in the array.
    indices: Vec<usize>,
    /// The number by which the checker knows each.
    numbers: Vec<usize>,
}

impl Requests {
    pub(crate) fn of(array: Arg<*mut MPI_Request>, count: usize) -> Result<Self> {
        let mut requests = Self { array, indices: Vec::new(), numbers: Vec::new() };
        let table = &mut *lock(&REQUESTS);
        for (index, handle) in array.as_const().list(count)?.into_iter().enumerate() {
            if handle.value() != MPI_Request::NULL
                && let Some(request) = &table.get(handle)?.active
            {
                requests.indices.push(index);
                requests.numbers.push(request.heading.request);
            }
        }
        Ok(requests)
    }

    /// How many are active.
    pub(crate) fn active(&self) -> usize {
        self.indices.len()
    }

    /// The indices of the `wanted` ones that have ended.
    pub(crate) fn test(&self, wanted: Wanted) -> Result<Vec<usize>> {
        if self.indices.is_empty() {
            return Ok(Vec::new());
        }
        let stack = link::welcome().is_searching.then(|| Stack::capture().0);
        let requests = self.numbers.clone();
        let ended: Vec<usize> = link::ask(wire::Request::Test { requests, wanted, stack })?;
        Ok(ended.into_iter().map(|ended| self.indices[ended]).collect())
    }

    /// Waits until one has ended, and returns its index. None if none is active.
    pub(crate) fn wait_any(&self) -> Result<Option<usize>> {
        let wait = || link::ask::<usize>(wire::Request::WaitAny { requests: self.numbers.clone() });
        Ok((self.active() > 0).then(wait).transpose()?.map(|ended| self.indices[ended]))
    }

    /// Waits for the one at `index`. That makes it null, or inactive if it is persistent.
    pub(crate) fn complete(&self, index: usize) -> Result<Status> {
        let (place, mut table) = (self.array.at(index), lock(&REQUESTS));
        let request = match place.get()? {
            handle if handle.value() == MPI_Request::NULL => None,
            handle if table.get(handle)?.start.is_some() => table.get(handle)?.active.take(),
            _ => table.free(place)?.active,
        };
        drop(table);
        request.map_or(Ok(Status::EMPTY), Request::finish)
    }
}
