//! Making every rank's call on one thread, and running them.

use std::error::Error as _;
use std::sync::{Arc, LazyLock};

use rayon::prelude::*;
use ruccl_core::backend::{
    Call, Form, Loans, Message, Operator, Participant, PhasedReduction, agree, catch_panic,
};
use ruccl_core::{Buffer, BufferMut, CollectiveStats, InProcessDevice, Result};

use super::recording::Recording;
use super::{InProcessCollective, RootedBuffer};
use crate::executor::{Bound, Job, WorkQueue, exit_engine};
use crate::planner::Planner;
use crate::settings::Settings;
use crate::sync::Mutex;
use crate::testing::Recorder;

/// The part of a group that does not depend on its type of device.
#[derive(Debug)]
pub(super) struct Runner {
    planner: Planner,
    /// Each member's rank in the original group, whose size is `world_size`.
    pub(super) members: Arc<[usize]>,
    world_size: usize,
    recorder: Option<Recorder>,
    recording: Option<Recording>,
    /// The result of checking the settings. An error is reported when they are first used.
    checked: Result<()>,
    /// Idle workspaces. A call takes one out while it runs, so no lock is held while rayon works.
    #[expect(clippy::vec_box, reason = "taking one out moves only a pointer")]
    idle: Mutex<Vec<Box<Workspace>>>,
}

/// The memory that a call needs, kept for the next.
#[derive(Debug, Default)]
struct Workspace {
    /// Always empty between calls.
    calls: Vec<Call<'static>>,
    /// For an uneven all-to-all, what each rank receives from each.
    recv_counts: Vec<usize>,
    job: Job,
    queue: WorkQueue,
}

/// An empty vector with the same allocation, for calls that borrow something else.
#[inline]
fn recycle<'b>(mut calls: Vec<Call<'_>>) -> Vec<Call<'b>> {
    calls.clear();
    calls.into_iter().map(|_| unreachable!("it was cleared")).collect()
}

impl Runner {
    pub(super) fn new(ranks: usize) -> Self {
        Self::of(Arc::new(Settings::new()), (0..ranks).collect(), ranks)
    }

    fn of(settings: Arc<Settings>, members: Arc<[usize]>, world_size: usize) -> Self {
        Self {
            checked: settings.check(world_size, crate::MAX_RANKS),
            planner: Planner::new(settings, &members, world_size),
            members,
            world_size,
            recorder: None,
            recording: None,
            idle: Mutex::default(),
        }
    }

    /// Returns this group with other settings, and perhaps another recorder. A record holds one set
    /// of settings, so this starts a new record.
    pub(super) fn configured(&self, settings: Settings, recorder: Option<&Recorder>) -> Self {
        let mut runner = Self::of(Arc::new(settings), Arc::clone(&self.members), self.world_size);
        runner.recorder = recorder.or(self.recorder.as_ref()).cloned();
        let begin = |recorder| Recording::new(recorder, runner.settings(), self.world_size);
        match runner.recorder.as_ref().map(begin).transpose() {
            Ok(recording) => runner.recording = recording,
            Err(error) => runner.checked = Err(error),
        }
        runner
    }

    /// Returns the runner for a subgroup of these `ranks`.
    pub(super) fn subgroup(&self, ranks: &[usize]) -> Self {
        let members: Arc<[usize]> = ranks.iter().map(|&rank| self.members[rank]).collect();
        Self {
            recorder: self.recorder.clone(),
            recording: self.recording.as_ref().map(Recording::for_subgroup),
            checked: self.checked.clone(),
            planner: self.planner.for_group(&members),
            members,
            world_size: self.world_size,
            idle: Mutex::default(),
        }
    }

    pub(super) fn settings(&self) -> &Settings {
        &self.planner.settings
    }

    #[inline(always)]
    fn with_workspace<R>(&self, work: impl FnOnce(&mut Workspace) -> Result<R>) -> Result<R> {
        self.checked.clone()?;
        let mut workspace = self.idle.lock().pop().unwrap_or_default();
        let result = work(&mut workspace);
        self.idle.lock().push(workspace);
        result
    }

    /// # Safety
    ///
    /// There is one call for each rank, and the loans that made them last until this returns. If they
    /// `are_alike`, they agree.
    #[inline(always)]
    unsafe fn run(
        &self,
        (calls, are_alike): (&[Call<'_>], bool),
        job: &mut Job,
        queue: &mut WorkQueue,
    ) -> Result<CollectiveStats> {
        // SAFETY: there is a call for each rank, and the caller keeps them lent.
        let mut run = || unsafe { self.run_unrecorded((calls, are_alike), job, queue) };
        match &self.recording {
            None => run(),
            Some(recording) => recording.collective(calls, &self.members, &self.planner, &mut run),
        }
    }

    /// # Safety
    ///
    /// There is one call for each rank, and the loans that made them last until this returns. If they
    /// `are_alike`, they agree.
    unsafe fn run_unrecorded(
        &self,
        (calls, are_alike): (&[Call<'_>], bool),
        job: &mut Job,
        queue: &mut WorkQueue,
    ) -> Result<CollectiveStats> {
        if !are_alike {
            agree(|rank| &calls[rank], &self.members, "this call")?;
        }
        // SAFETY: the calls agree, and the caller keeps them lent.
        unsafe {
            let bound = job.bind(&self.planner, |rank| &calls[rank], false)?;
            self.complete(bound, calls, job, queue)
        }
    }

    /// Runs a reduction that this thread folds.
    ///
    /// # Safety
    ///
    /// There is one reduction for each rank, and the loans that made them last until this returns.
    pub(super) unsafe fn fold(
        &self,
        mut reductions: Vec<PhasedReduction<'_>>,
        mut operator: Operator<'_>,
    ) -> Result<CollectiveStats> {
        let run = |calls: Vec<Call<'_>>| {
            // SAFETY: each call's regions are the loans' or its reduction's, which both outlive it.
            self.with_workspace(|Workspace { job, queue, .. }| unsafe {
                self.run((&calls, false), job, queue)
            })
        };
        let exchange = run(reductions.iter_mut().map(PhasedReduction::exchange).collect())?;
        reductions.iter_mut().for_each(|reduction| reduction.fold(&mut operator));
        let delivery = run(reductions.iter_mut().map(PhasedReduction::deliver).collect())?;
        Ok(PhasedReduction::stats(&exchange, delivery))
    }

    /// Runs a send and its receive, which `ranks` made.
    ///
    /// # Safety
    ///
    /// The loans that made them last until this returns, and their regions do not overlap.
    pub(super) unsafe fn run_message(
        &self,
        send: &Message,
        recv: &Message,
        ranks: [usize; 2],
    ) -> Result<CollectiveStats> {
        let in_world = ranks.map(|rank| self.members[rank]);
        let mut run = || {
            Message::check_pair(send, recv, in_world)?;
            let calls = [send.to_call(), recv.to_call()];
            // SAFETY: the halves agree, and the caller keeps them lent.
            self.with_workspace(|Workspace { job, queue, .. }| unsafe {
                let bound = job.bind_message(&self.planner, &calls, ranks, false)?;
                self.complete(bound, &calls, job, queue)
            })
        };
        match &self.recording {
            None => run(),
            Some(recording) => recording.message([send, recv], in_world, &self.members, &mut run),
        }
    }

    /// # Safety
    ///
    /// `job` has just been bound to `calls`, which are still lent.
    #[inline]
    unsafe fn complete(
        &self,
        bound: Bound,
        calls: &[Call<'_>],
        job: &Job,
        queue: &mut WorkQueue,
    ) -> Result<CollectiveStats> {
        if let Some(done) = &bound.launched {
            let engines = calls.iter().filter_map(|call| call.entered.as_ref());
            // Every engine is exited, even after one has failed or panicked.
            engines.map(|entered| exit_engine(entered, done)).fold(Ok(()), Result::and)?;
        }
        let workers = self.workers_for(job);
        if workers > 1 {
            queue.reset(job.items(), workers);
            let queue = &*queue;
            (0..workers).into_par_iter().with_max_len(1).for_each(|_| {
                let home = rayon::current_thread_index().unwrap_or(0);
                // SAFETY: the calls are lent until `for_each` returns, and each item is claimed once.
                unsafe { job.run(queue.claim(home)) };
            });
        } else if job.items() > 0 {
            // SAFETY: the calls are lent, and this thread runs each item once.
            unsafe { job.run(0..job.items()) };
        }
        Ok(bound.stats)
    }

    /// Chooses how many threads run `job`. Waking rayon takes about as long as one core needs to go
    /// through its own cache twice.
    #[inline]
    fn workers_for(&self, job: &Job) -> usize {
        let settings = self.settings();
        let worthwhile = match settings.window_bytes {
            Some(_) => job.items(),
            None => job.items().min(job.traffic() / (2 * settings.machine.l2)),
        };
        if worthwhile > 1 { worthwhile.min(pool_size()) } else { 1 }
    }
}

/// The size of the ambient rayon pool, or 1 if the system would not give it threads.
fn pool_size() -> usize {
    // rayon tries to start its global pool once, and panics on every use if that failed.
    static HAS_GLOBAL_POOL: LazyLock<bool> = LazyLock::new(|| {
        // The only failure with a source is the system's. The other is a pool that exists already.
        let refused =
            rayon::ThreadPoolBuilder::new().build_global().is_err_and(|it| it.source().is_some());
        !refused && catch_panic(rayon::current_num_threads).is_ok()
    });
    let has_pool = rayon::current_thread_index().is_some() || *HAS_GLOBAL_POOL;
    if has_pool { rayon::current_num_threads() } else { 1 }
}

impl<D: InProcessDevice> InProcessCollective<D> {
    #[inline]
    pub(super) fn participant(&self, rank: usize) -> Participant<'_, D> {
        Participant { rank, ranks: self.devices.len(), device: &self.devices[rank] }
    }

    /// Runs `form` on every rank. `lend` fills in each rank's call, using the loans that it is
    /// given.
    #[inline(always)]
    fn run_with<'a, 'f>(
        &'a self,
        (calls, job, queue): (&mut Vec<Call<'static>>, &mut Job, &mut WorkQueue),
        form: impl Fn() -> Form<'f>,
        mut lend: impl FnMut(&mut Loans<'a>, &mut Call<'f>, Participant<'a, D>),
    ) -> Result<CollectiveStats> {
        let mut loans = Loans::default();
        let mut lent = recycle(std::mem::take(calls));
        lent.reserve(self.world_size());
        // Bare calls of one form and type can differ only in their lengths.
        let mut are_alike = true;
        for rank in 0..self.world_size() {
            // Written where it stays: `push` would build it elsewhere and copy it.
            lent.spare_capacity_mut()[0].write(Call::new(form()));
            // SAFETY: the next element has just been written.
            unsafe { lent.set_len(rank + 1) };
            lend(&mut loans, &mut lent[rank], self.participant(rank));
            are_alike &= lent[rank].is_bare() && lent[rank].len == lent[0].len;
        }
        // SAFETY: there is a call for each rank, and `loans`, which made them, is settled below.
        let result = unsafe { self.runner.run((&lent, are_alike), job, queue) };
        if are_alike {
            // SAFETY: an empty vector has no element to initialise. Bare calls have nothing to leak.
            unsafe { lent.set_len(0) };
        }
        *calls = recycle(lent);
        result.and_then(|stats| loans.settle().map(|()| stats))
    }

    #[inline(always)]
    pub(crate) fn run<'a, 'f>(
        &'a self,
        form: &Form<'f>,
        lend: impl FnMut(&mut Loans<'a>, &mut Call<'f>, Participant<'a, D>),
    ) -> Result<CollectiveStats> {
        let form = form.cloner();
        self.runner.with_workspace(
            #[inline(always)]
            |Workspace { calls, job, queue, .. }| self.run_with((calls, job, queue), form, lend),
        )
    }

    #[inline(always)]
    pub(super) fn in_place(
        &self,
        form: Form<'_>,
        buffers: &mut [impl BufferMut<D>],
    ) -> Result<CollectiveStats> {
        self.check_count("buffers", buffers.len())?;
        self.run(&form, lend_in_place(buffers))
    }

    #[inline(always)]
    pub(super) fn out_of_place<I: Buffer<D>>(
        &self,
        form: Form<'_>,
        inputs: &[I],
        outputs: &mut [impl BufferMut<D, Element = I::Element>],
    ) -> Result<CollectiveStats> {
        self.check_count("inputs", inputs.len())?;
        self.check_count("outputs", outputs.len())?;
        self.run(&form, lend_each(inputs, outputs))
    }

    pub(super) fn towards_root<I: Buffer<D>>(
        &self,
        form: Form<'_>,
        inputs: &[I],
        output: &mut RootedBuffer<impl BufferMut<D, Element = I::Element>>,
    ) -> Result<CollectiveStats> {
        self.check_count("inputs", inputs.len())?;
        self.run(&form, lend_towards_root(inputs, output))
    }

    pub(super) fn away_from_root<I: Buffer<D>>(
        &self,
        form: Form<'_>,
        input: &RootedBuffer<I>,
        outputs: &mut [impl BufferMut<D, Element = I::Element>],
    ) -> Result<CollectiveStats> {
        self.check_count("outputs", outputs.len())?;
        let mut outputs = outputs.iter_mut();
        self.run(&form, |loans, call, participant| {
            let output = next(&mut outputs);
            if participant.rank == input.root {
                loans.out_of_place(call, participant, &input.buffer, output);
            } else {
                loans.out_of_place::<D, [I::Element], _>(call, participant, &[], output);
            }
        })
    }

    /// Runs an all-to-all in which rank `from` sends `counts[from][to]` elements to rank `to`.
    pub(super) fn pairwise<I: Buffer<D>>(
        &self,
        form: Form<'static>,
        inputs: &[I],
        outputs: &mut [impl BufferMut<D, Element = I::Element>],
        counts: &[impl AsRef<[usize]>],
    ) -> Result<CollectiveStats> {
        self.check_count("inputs", inputs.len())?;
        self.check_count("outputs", outputs.len())?;
        self.check_matrix(counts)?;
        let ranks = self.world_size();
        self.runner.with_workspace(|Workspace { calls, recv_counts, job, queue }| {
            recv_counts.clear();
            for to in 0..ranks {
                recv_counts.extend(counts.iter().map(|row| row.as_ref()[to]));
            }
            let mut each = inputs.iter().zip(outputs).zip(counts).zip(recv_counts.chunks(ranks));
            self.run_with((calls, job, queue), form.cloner(), |loans, call, participant| {
                let (((input, output), send), recv) = next(&mut each);
                call.form = form.clone().pairwise(send.as_ref(), recv);
                loans.out_of_place(call, participant, input, output);
            })
        })
    }

    pub(super) fn check_matrix(&self, counts: &[impl AsRef<[usize]>]) -> Result<()> {
        self.check_count("rows of counts", counts.len())?;
        counts.iter().try_for_each(|row| self.check_count("counts in a row", row.as_ref().len()))
    }
}

// These fill in each rank's call in turn. The lists have been counted.

#[inline(always)]
pub(super) fn lend_in_place<'a, D: InProcessDevice>(
    buffers: &'a mut [impl BufferMut<D>],
) -> impl FnMut(&mut Loans<'a>, &mut Call<'_>, Participant<'a, D>) {
    let mut buffers = buffers.iter_mut();
    #[inline(always)]
    move |loans, call, participant| loans.in_place(call, participant, next(&mut buffers))
}

#[inline(always)]
pub(super) fn lend_each<'a, D: InProcessDevice, I: Buffer<D>>(
    inputs: &'a [I],
    outputs: &'a mut [impl BufferMut<D, Element = I::Element>],
) -> impl FnMut(&mut Loans<'a>, &mut Call<'_>, Participant<'a, D>) {
    let mut pairs = inputs.iter().zip(outputs);
    move |loans, call, participant| {
        let (input, output) = next(&mut pairs);
        loans.out_of_place(call, participant, input, output);
    }
}

pub(super) fn lend_towards_root<'a, D: InProcessDevice, I: Buffer<D>>(
    inputs: &'a [I],
    output: &'a mut RootedBuffer<impl BufferMut<D, Element = I::Element>>,
) -> impl FnMut(&mut Loans<'a>, &mut Call<'_>, Participant<'a, D>) {
    let (root, mut output) = (output.root, Some(&mut output.buffer));
    move |loans, call, participant| {
        let input = &inputs[participant.rank];
        match output.take_if(|_| participant.rank == root) {
            Some(output) => loans.out_of_place(call, participant, input, output),
            None => loans.out_of_place(call, participant, input, &mut []),
        }
    }
}

fn next<T>(each: &mut impl Iterator<Item = T>) -> T {
    each.next().expect("there is one for each rank")
}
