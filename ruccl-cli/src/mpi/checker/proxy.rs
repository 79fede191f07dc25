//! Making a process's calls on the world.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Write;
use std::sync::Arc;
use std::task::Waker;

use ruccl_core::backend::{Backend, Claim, Direction, Message, Operation, Shares};
use ruccl_inprocess::{Collective, Comm, Communicator, ElementType, Error, ErrorKind, Result};
use ruccl_mpi_sys::wire::{
    self, Bytes, Call, Ended, Envelope, Mode, Peer, Request, Route, Wanted, Welcome,
};

use super::buffered::{Attached, Detached};
use super::description::{Data, Description};
use super::notes::Topic;
use super::process::Process;
use super::request::{Joined, Open, Regrouping, ended};
use super::signature::Items;
use super::transfer::{self, Transfer};
use super::{Job, threads};

/// How many leftovers or leaks a report lists.
const LINES_SHOWN: usize = 8;

/// What MPI keeps for a process, apart from its handles.
pub(super) struct Proxy<'a> {
    job: &'static Job,
    process: &'a Process,
    /// Each with the number of times that it has been duplicated without waiting.
    groups: HashMap<usize, (Comm, usize)>,
    requests: BTreeMap<usize, Open>,
    /// The messages that probes have claimed, by the probes' requests.
    claims: BTreeMap<usize, (Claim, Arc<Description>)>,
    detached: Detached,
    attached: Attached,
    /// Present if the proxy must never wait, since it serves several threads.
    pub(super) waker: Option<Waker>,
    /// The number of the answer to `MPI_Finalize`.
    finalize: Option<usize>,
}

/// Serves `process` until it finalizes or ends.
pub(super) fn run(job: &'static Job, process: &Arc<Process>, world: Comm) -> Result<()> {
    let checks = &job.settings.checks;
    let Some(has_threads) = process.hello() else {
        process.wait_for_success();
        return Ok(());
    };
    let welcome = Welcome {
        rank: world.rank(),
        ranks: world.world_size(),
        is_strict: checks.strict,
        takes_turns: checks.seed.is_some(),
        is_searching: checks.is_searching(),
        allows_threads: has_threads && checks.seed.is_none() && !checks.is_searching(),
    };
    process.answer(1, &welcome);

    let (requests, claims, detached, attached, waker, finalize) = Default::default();
    let groups = [(0, (world, 0))].into();
    let mut proxy =
        Proxy { job, process, groups, requests, claims, detached, attached, waker, finalize };
    if welcome.allows_threads {
        threads::serve(&mut proxy, process)?;
    } else {
        while let Some((number, request)) =
            (!proxy.is_finalized()).then(|| process.next_request()).flatten()
        {
            let hint =
                "\n  hint: under a seed or a search, ruccl sees only one thread of each rank";
            proxy.serve(number, request).map_err(|error| match error.kind() {
                ErrorKind::Deadlock if has_threads => error.with_notes(hint),
                _ => error,
            })?;
        }
    }
    match proxy.finalize {
        Some(number) => Arc::clone(process).hold(number),
        None => {
            process.wait_for_success();
            proxy.check_complete(|| format!("rank {} ended, and", process.rank))?;
        }
    }
    proxy.detached.finish()
}

impl Proxy<'_> {
    pub(super) fn is_finalized(&self) -> bool {
        self.finalize.is_some()
    }

    /// Whether serving `request` would not wait. If it would, `waker` is woken when that may have changed.
    pub(super) fn can_serve(&mut self, request: &Request, waker: &Waker) -> bool {
        let requests = match request {
            Request::Wait { request } => std::slice::from_ref(request),
            Request::WaitAny { requests } => requests,
            _ => return true,
        };
        let limit = self.job.settings.checks.time_limit();
        requests
            .iter()
            .any(|it| self.requests.get_mut(it).is_none_or(|open| open.poll(waker, limit)))
    }

    /// Does what `request` asks, and sends the answer with this `number`.
    pub(super) fn serve(&mut self, number: usize, request: Request) -> Result<()> {
        let process = self.process;
        macro_rules! answer {
            ($answer:expr) => {
                process.answer(number, &$answer)
            };
        }
        match request {
            Request::Send { call, envelope, mode, data } => {
                answer!(self.send(&call, &envelope, mode, data)?)
            }
            Request::Receive { call, envelope, claimed } => {
                answer!(self.receive(&call, &envelope, claimed)?)
            }
            Request::Probe { call, envelope, claims } => {
                answer!(self.probe(&call, &envelope, claims)?)
            }
            Request::TryProbe { call, envelope, claims } => {
                answer!(self.try_probe(&call, &envelope, claims)?)
            }
            Request::Collective { call, route, input, output_len } => {
                answer!(self.collective(&call, &route, [input, Bytes::zeroed(output_len)])?);
            }
            Request::Split { call, color, key } => answer!(self.split(&call, color, key)?),
            Request::List { call, members, tag } => answer!(self.list(&call, members, tag)?),
            Request::Duplicate { call } => answer!(self.duplicate(&call)?),
            Request::Wait { request } => answer!(self.wait(request)?),
            Request::WaitAny { requests } => answer!(self.wait_any(&requests)?),
            Request::Test { requests, wanted, stack } => {
                answer!(self.test(&requests, wanted, stack))
            }
            Request::Cancel { request } => answer!(self.cancel(request)?),
            Request::Detach { request } => answer!(self.detach(request)?),
            Request::FreeGroup { group } => drop(self.groups.remove(&group)),
            Request::Attach { bytes } => {
                self.attached = Attached::new(bytes);
                answer!(());
            }
            Request::Fold { arithmetic, operands, len } => {
                answer!(transfer::fold(&arithmetic, &operands, len)?)
            }
            Request::ReturnError { stack, report } => answer!(self.allow_error(stack, &report)?),
            Request::Finalize { stack, leaks } => self.finalize(number, stack, &leaks)?,
        }
        Ok(())
    }

    fn describe(&self, call: &Call, data: Data) -> Arc<Description> {
        Description::new(
            call,
            (self.process.rank, self.process.stack(call.stack)),
            data,
            &self.job.notes,
        )
    }

    fn items(&self, items: wire::Items) -> Items {
        Items { count: items.count, signature: self.process.signature(items.signature) }
    }

    fn group(&self, call: &Call) -> Result<&Comm> {
        let problem = "its communicator comes from an MPI_Comm_idup that is not complete";
        let group = self.groups.get(&call.group).map(|(comm, _)| comm);
        group.ok_or_else(|| self.describe(call, Data::None).refuse(problem))
    }

    /// None if there is no peer.
    fn message(
        call: &Call,
        envelope: &Envelope,
        direction: Direction,
        description: &Arc<Description>,
    ) -> Option<Message> {
        let peer = match envelope.peer {
            Peer::Rank { rank } => Some(rank),
            Peer::Any => None,
            Peer::Nobody => return None,
        };
        let mut message =
            Message::without_buffer(direction, peer, envelope.tag.map(|tag| tag as u32));
        message.may_be_shorter = direction == Direction::Recv;
        (message.background, message.names) = (call.is_immediate, description.names(None));
        Some(message)
    }

    fn post(
        &self,
        call: &Call,
        message: Option<Message>,
        bytes: Bytes,
    ) -> Result<Option<Transfer>> {
        let backend = self.group(call)?.backend();
        Ok(message.map(|message| Transfer::post(&**backend, message, bytes)))
    }

    fn send(&mut self, call: &Call, envelope: &Envelope, mode: Mode, data: Bytes) -> Result<()> {
        let checks = &self.job.settings.checks;
        let is_small = checks.buffer_sends.is_some_and(|most| data.len() <= most);
        let is_buffered = mode == Mode::Buffered || mode == Mode::Standard && is_small;
        let description =
            self.describe(call, Data::Send { items: self.items(call.sends[0].1), is_buffered });
        let message = Self::message(call, envelope, Direction::Send, &description);
        if mode == Mode::Buffered && message.is_some() {
            self.attached.reserve(&description, data.len(), checks.strict)?;
        }
        let mut open = Open::new(Arc::clone(&description), self.post(call, message, data)?);
        // A search holds receives back, to choose their senders later.
        if mode == Mode::Ready && !open.is_settled() && !checks.is_searching() {
            return Err(
                description.refuse("its peer has not posted the receive for this ready send")
            );
        }
        if let Some(send) = open.transfer.take_if(|_| is_buffered) {
            self.detached.add(call.request, description, send)?;
        }
        self.requests.insert(call.request, open);
        Ok(())
    }

    fn receive(&mut self, call: &Call, envelope: &Envelope, claimed: Option<usize>) -> Result<()> {
        let items = self.items(call.receives[0].1);
        let (room, description) =
            (Bytes::zeroed(items.bytes()), self.describe(call, Data::Receive(items)));
        let mut message = Self::message(call, envelope, Direction::Recv, &description);
        if let Some(message) = &mut message {
            message.claimed =
                claimed.and_then(|probe| self.claims.remove(&probe)).map(|(claim, _)| claim);
        }
        self.listen(call, description, message, room)
    }

    fn probe(&mut self, call: &Call, envelope: &Envelope, claims: bool) -> Result<()> {
        let description = self.describe(call, Data::None);
        let mut message = Self::message(call, envelope, Direction::Probe, &description);
        message.iter_mut().for_each(|message| message.claims = claims);
        self.listen(call, description, message, Bytes::default())
    }

    /// Posts a receive or a probe.
    fn listen(
        &mut self,
        call: &Call,
        description: Arc<Description>,
        message: Option<Message>,
        room: Bytes,
    ) -> Result<()> {
        let is_from_any = message.as_ref().map(|message| message.peer.is_none());
        let mut open = Open::new(description, self.post(call, message, room)?);
        open.is_from_any = is_from_any;
        self.requests.insert(call.request, open);
        Ok(())
    }

    fn try_probe(
        &mut self,
        call: &Call,
        envelope: &Envelope,
        claims: bool,
    ) -> Result<Option<Ended>> {
        let description = self.describe(call, Data::None);
        let Some(message) = Self::message(call, envelope, Direction::Probe, &description) else {
            return Ok(Some(Ended::default()));
        };
        let Some(found) = self.group(call)?.backend().try_probe(message)? else { return Ok(None) };
        if !claims {
            return Ok(Some(ended(Some(&found), Bytes::default())));
        }
        let sender =
            Envelope { peer: Peer::Rank { rank: found.sender }, tag: Some(found.tag as usize) };
        self.probe(call, &sender, true)?;
        self.wait(call.request).map(Some)
    }

    fn collective(&mut self, call: &Call, route: &Route, bytes: [Bytes; 2]) -> Result<()> {
        let comm = self.group(call)?;
        let [sends, receives] = [&call.sends, &call.receives].map(|parts| {
            Vec::from_iter(parts.iter().map(|&(peer, items)| (peer, self.items(items))))
        });
        let shares = matches!(route, Route::Pairwise).then(|| {
            let [send, recv] = [&sends, &receives].map(|parts| {
                let mut bytes = vec![0; comm.world_size()];
                parts.iter().for_each(|(peer, items)| bytes[*peer] += items.bytes());
                bytes.into()
            });
            Shares::Pairwise { send, recv }
        });
        let description = self.describe(call, Data::Parts { member: comm.rank(), sends, receives });
        let (operation, arithmetic) = match route {
            Route::Barrier => (Operation::Barrier, None),
            Route::Pairwise => (Collective::AllToAll.into(), None),
            Route::Even { collective, root, arithmetic } => {
                let collective = collective.parse::<Collective>()?.with_root(*root);
                (collective.into(), arithmetic.as_ref().map(transfer::parse).transpose()?)
            }
        };
        let (mut form, (element, op)) = (description.form(operation, None), arithmetic.unzip());
        (form.shares, form.op) = (shares.unwrap_or(Shares::Even), op);
        let transfer =
            Transfer::start(&**comm.backend(), form, element.unwrap_or(ElementType::U8), bytes);
        self.requests.insert(call.request, Open::new(description, Some(transfer)));
        Ok(())
    }

    fn split(&mut self, call: &Call, color: Option<usize>, key: usize) -> Result<()> {
        let description = self.describe(call, Data::None);
        let form = description.form(Operation::Split, None);
        self.regroup(call, description, move |parent| parent.split(form, color, key))
    }

    fn list(&mut self, call: &Call, members: Vec<usize>, tag: usize) -> Result<()> {
        let description = self.describe(call, Data::None);
        let form =
            description.form(Operation::Split, Some(&format!("{} with tag {tag}", call.name)));
        self.regroup(call, description, move |parent| parent.group(form, &members).map(Some))
    }

    fn regroup(
        &mut self,
        call: &Call,
        description: Arc<Description>,
        make: impl FnOnce(&dyn Backend) -> Result<Joined> + Send + 'static,
    ) -> Result<()> {
        let (parent, mut open) = (self.group(call)?, Open::new(description, None));
        open.regrouping = Some(match &self.waker {
            Some(waker) => Regrouping::spawn(parent, waker.clone(), make),
            None => Regrouping::Done(make(&**parent.backend())?),
        });
        self.requests.insert(call.request, open);
        Ok(())
    }

    /// A barrier takes the call's place in the group's order. Once that has ended, every member has started
    /// the thread that makes the group.
    fn duplicate(&mut self, call: &Call) -> Result<()> {
        self.collective(call, &Route::Barrier, Default::default())?;
        let (Some((parent, count)), Some(open)) =
            (self.groups.get_mut(&call.group), self.requests.get_mut(&call.request))
        else {
            unreachable!("the barrier has been started on that group")
        };
        *count += 1;
        let form = open.description.form(Operation::Split, Some(&format!("duplicate {count}")));
        let make = move |parent: &dyn Backend| {
            parent.group(form, &Vec::from_iter(0..parent.members().len())).map(Some)
        };
        open.regrouping = Some(Regrouping::spawn(parent, Waker::noop().clone(), make));
        Ok(())
    }

    fn take(&mut self, request: usize) -> Result<Open> {
        let problem = || format!("two threads of rank {} complete one request", self.process.rank);
        self.requests
            .remove(&request)
            .ok_or_else(|| Error::new(ErrorKind::ConcurrentUse, problem()))
    }

    fn wait(&mut self, request: usize) -> Result<Ended> {
        let open = self.take(request)?;
        let description = Arc::clone(&open.description);
        let completion = open.wait()?;
        self.claims.extend(completion.claim.map(|claim| (request, (claim, description))));
        let joined = completion.joined.map(|backend| self.groups[&0].0.with_backend(backend));
        self.groups.extend(joined.map(|comm| (request, (comm, 0))));
        Ok(completion.ended)
    }

    fn wait_any(&mut self, requests: &[usize]) -> Result<usize> {
        let mut taken = requests.iter().map(|&it| self.take(it)).collect::<Result<Vec<_>>>()?;
        let first = taken.iter().position(|open| open.transfer.is_none()).unwrap_or_else(|| {
            let transfers = taken.iter_mut().filter_map(|open| open.transfer.as_mut());
            self.groups[&0]
                .0
                .backend()
                .wait_any(&mut Vec::from_iter(transfers.map(Transfer::pending)))
        });
        self.requests.extend(requests.iter().copied().zip(taken));
        Ok(first)
    }

    fn test(&mut self, requests: &[usize], wanted: Wanted, stack: Option<usize>) -> Vec<usize> {
        let place = stack.map(|stack| self.process.stack(stack).place());
        let limit = self.job.settings.checks.time_limit();
        let has_ended = |&index: &usize| {
            self.requests.get_mut(&requests[index]).is_none_or(|open| match (wanted, place) {
                // A test would start the clock of its time limit, but only that lets a search try both answers.
                (Wanted::Some, None) => open.is_settled(),
                _ => open.test(place.unwrap_or(0), limit),
            })
        };
        let most = if wanted == Wanted::First { 1 } else { usize::MAX };
        (0..requests.len()).filter(has_ended).take(most).collect()
    }

    fn cancel(&mut self, request: usize) -> Result<bool> {
        let Some(open) = self.requests.get_mut(&request) else { return Ok(false) };
        open.is_cancelled |= match &mut open.transfer {
            Some(transfer) => transfer.pending().cancel(),
            None => self.detached.cancel(request)?,
        };
        if open.is_cancelled {
            open.description.set_matched();
        }
        Ok(open.is_cancelled)
    }

    fn detach(&mut self, request: usize) -> Result<()> {
        let Open { description, transfer, .. } = self.take(request)?;
        transfer.map_or(Ok(()), |send| self.detached.add(request, description, send))
    }

    /// Lets a call return an error code, if anything is going to look at it.
    fn allow_error(&self, stack: usize, report: &str) -> Result<()> {
        if !self.process.stack(stack).is_through_rsmpi() {
            return Ok(());
        }
        let note = "the error handler would return it, but the `mpi` crate ignores error codes";
        Err(Error::new(
            ErrorKind::InvalidArgument,
            format!("{}\n  {note}", self.process.with_lines(report)),
        ))
    }

    fn finalize(&mut self, number: usize, stack: usize, leaks: &[(String, usize)]) -> Result<()> {
        let (process, rank) = (self.process, self.process.rank);
        let call = || format!("rank {rank}, MPI_Finalize {}:", process.stack(stack));
        self.check_complete(call)?;
        self.finalize = Some(number);

        // What is made for a static is meant to last. So are the datatypes of `#[derive(Equivalence)]`.
        let leaks = leaks.iter().map(|(kind, stack)| (kind, process.stack(*stack)));
        let leaks =
            leaks.filter(|(_, stack)| !process.is_unwinding() && !stack.is_in_static_initializer());
        let text = |kind, stack| format!("{kind} that was made {stack}");
        if self.job.settings.checks.strict {
            return refuse_any(leaks.map(|(kind, stack)| text(kind, stack)), || {
                call() + " handles were never freed"
            });
        }
        for (kind, stack) in leaks {
            self.job.notes.add(Topic::Leaks, rank, (kind, stack.place()), || text(kind, stack));
        }
        Ok(())
    }

    /// Fails if the program still holds requests or probed messages. The report starts with the `occasion`.
    fn check_complete(&self, occasion: impl Fn() -> String) -> Result<()> {
        let requests =
            self.requests.values().map(|open| format!("the request of {}", open.description));
        let messages = self.claims.values().map(|(_, probe)| format!("the message of {probe}"));
        refuse_any(requests.chain(messages), || occasion() + " not all is complete")
    }
}

/// Fails if there are any `lines`, with the first few under a `heading`.
fn refuse_any(
    mut lines: impl Iterator<Item = String>,
    heading: impl FnOnce() -> String,
) -> Result<()> {
    let mut list =
        String::from_iter(lines.by_ref().take(LINES_SHOWN).map(|line| format!("\n  {line}")));
    if let more @ 1.. = lines.count() {
        let _ = write!(list, "\n  and {more} more");
    }
    if list.is_empty() {
        Ok(())
    } else {
        Err(Error::new(ErrorKind::InvalidArgument, heading() + &list))
    }
}
