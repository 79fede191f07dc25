//! Making, one at a time, the choices that timing would make.
//!
//! Every thread runs until it blocks, and receives are held back. When no thread can run, the
//! explorer makes one *decision*: which send a receive takes, or how a `test`, `try_probe`,
//! `wait_any` or `cancel` comes out. Its options are those that exist by then.
//!
//! Another option may appear later, such as a sender that first needs some other match. If that event
//! does not follow from the decision, the two *race*, and the walk gains a branch in which the decision
//! sleeps until it has a new option. Decisions that do not race are made in one order only.

mod decision;
mod model;
mod past;

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

pub(super) use self::decision::Question;
use self::decision::{Asked, Decision, LONGEST_LOOP};
use self::model::Model;
pub(super) use self::model::{Part, Pattern, RequestId};
use crate::sync::plain::Mutex;
use crate::testing::Choices;
use crate::world::matching::{Observer, Shared};
use crate::world::waiting::{Arbiter, Scheduler, ThreadId, Topics, Waiter};

const UNANSWERED: usize = usize::MAX;

pub(super) struct Explorer {
    shared: Arc<Shared>,
    state: Mutex<State>,
}

struct State {
    model: Model,
    /// The options that decisions have passed over, to wait for others.
    asleep: HashSet<(Decision, usize)>,
    /// Whether they have waited in vain, so that this run repeats another.
    is_repeat: bool,
}

impl Explorer {
    pub(super) fn new(shared: &Arc<Shared>, choices: Choices) -> Arc<Self> {
        let state = State { model: Model::new(choices), asleep: HashSet::new(), is_repeat: false };
        let explorer = Arc::new(Self { shared: Arc::clone(shared), state: Mutex::new(state) });
        explorer.scheduler().set_arbiter(Arc::downgrade(&explorer) as _);
        explorer
    }

    fn scheduler(&self) -> &Scheduler {
        self.shared.waiting.scheduler.as_ref().expect("an explored world has a scheduler")
    }

    /// Gives `work` the model, to tell it what a thread has done.
    pub(super) fn with_model<R>(&self, work: impl FnOnce(&mut Model) -> R) -> R {
        work(&mut self.state.lock().model)
    }

    /// Waits for the answer to `question`. There is none once the rank or the schedule is lost.
    pub(super) fn ask(&self, rank: usize, thread: ThreadId, question: Question) -> Option<usize> {
        if self.shared.monitor.is_gone(rank) {
            return None;
        }
        let answer = Arc::new(AtomicUsize::new(UNANSWERED));
        self.with_model(|model| {
            model.ask(Asked { rank, thread, question, answer: Arc::clone(&answer) })
        });
        let answer = || Some(answer.load(Ordering::Relaxed)).filter(|&it| it != UNANSWERED);
        let ready = || answer().is_some() || !self.scheduler().has_arbiter();
        self.shared.waiting.until(
            Waiter { rank, thread, peers: &[], bytes: 0, topics: Topics::ALL },
            |_| false,
            ready,
            || || None,
        );
        answer()
    }

    /// Notes a call that is about to be posted. If its rank has other threads, it first waits for its
    /// place among their calls.
    pub(super) fn post(&self, rank: usize, thread: ThreadId, part: Part) -> RequestId {
        if self.with_model(|model| model.has_threads(rank)) {
            self.ask(rank, thread, Question::Post(part));
        }
        self.with_model(|model| model.post(thread, part))
    }

    fn carry_out(&self, effect: Effect) -> bool {
        match effect {
            Effect::Release(receive, sender) => receive.release(sender),
            Effect::Wake(rank) => self.shared.waiting.wake(&[rank]),
        }
        true
    }
}

/// What a decision needs done once the model is unlocked.
enum Effect {
    Release(Arc<Observer>, usize),
    Wake(usize),
}

impl State {
    /// Makes the first decision that has an option and does not choose to wait.
    fn decide(&mut self) -> Option<Effect> {
        let Self { model, asleep, is_repeat } = self;
        model.decisions().into_iter().find_map(|decision| {
            let all = model.options(decision);
            let awake =
                Vec::from_iter(all.iter().copied().filter(|&it| !asleep.contains(&(decision, it))));
            awake.first()?;
            let (node, chosen) = match *is_repeat {
                true => (usize::MAX, Some(0)),
                false => model.choices.choose(awake.len()),
            };
            let Some(chosen) = chosen else {
                asleep.extend(awake.into_iter().map(|option| (decision, option)));
                return None;
            };
            Some(model.apply(decision, awake[chosen], &all, node))
        })
    }

    fn next(&mut self) -> Option<Effect> {
        self.decide().or_else(|| self.model.repeat_a_poll(LONGEST_LOOP)).or_else(|| {
            let due = self.model.decisions();
            self.is_repeat |= due.into_iter().any(|it| !self.model.options(it).is_empty());
            self.asleep.clear();
            self.decide()
        })
    }
}

impl Arbiter for Explorer {
    fn decide(&self) -> bool {
        let next = self.state.lock().next();
        if let Some(effect) = next {
            return self.carry_out(effect);
        }
        // Nothing is being held back, so a wait that looks hopeless is.
        let tested = self.with_model(|model| model.tested());
        Observer::review(&self.shared, &Vec::from_iter(tested.iter().map(|it| &**it)));
        if self.scheduler().can_any_run() {
            return true;
        }
        // Only loops are left, and only time can end them.
        let next = self.state.lock().next();
        let next = next.or_else(|| self.with_model(|model| model.repeat_a_poll(usize::MAX)));
        next.is_some_and(|effect| {
            self.scheduler().advance(Duration::from_millis(1));
            self.carry_out(effect)
        })
    }
}
