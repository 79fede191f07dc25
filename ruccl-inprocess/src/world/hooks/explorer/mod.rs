//! Making, one at a time, the choices that timing would make.
//!
//! Every thread runs until it blocks, and receives are held back. When no thread can run, the
//! explorer makes one *decision*: which send a receive takes, how a poll, a `wait_any` or a `cancel` comes
//! out, or when a message is given back. Its options are those that exist by then.
//!
//! A later event may change those options, as a send does that first needs some other match. If that event
//! does not follow from the decision, the two *race*. The search then gains a branch in which the decision
//! passes over its options, and *waits* for a new one. Decisions that do not race are made in one order only.

mod decision;
mod model;
mod outcome;
mod past;
mod polls;
mod post;
mod races;
mod stall;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock, Weak};

pub(super) use self::decision::{Answer, Question};
use self::decision::{Asked, Choice, Decision};
use self::model::Model;
pub(super) use self::model::RequestId;
use self::outcome::Effect;
use self::past::Event;
pub(super) use self::polls::Poll;
pub(super) use self::post::{Pattern, Post};
use self::stall::Stall;
use crate::sync::plain::Mutex;
use crate::testing::{Choices, Incomplete};
use crate::world::matching::{Observer, Shared};
use crate::world::waiting::{Arbiter, Scheduler, ThreadId, Topics, Waiter};

pub(super) struct Explorer {
    /// The world's scheduler owns the explorer.
    shared: Weak<Shared>,
    state: Mutex<State>,
}

/// Some threads may communicate for ever until another has its way. So after every this many events, the
/// order of the decisions and of their options is rotated. Any order finds every outcome.
const TURN: Event = 1000;

/// For the same reason, a decision waits for at most this many events.
const LONGEST_WAIT: Event = 20_000;

#[derive(Default)]
struct State {
    model: Model,
    waits: HashMap<Decision, Wait>,
    /// Whether decisions have waited in vain. The rest of this run then repeats another, and has no choices.
    is_repeat: bool,
    /// How often the order has been rotated.
    turns: usize,
    stall: Option<Stall>,
}

/// A decision's wait for a new option.
struct Wait {
    since: Event,
    /// Other branches take these.
    passed_over: Vec<Choice>,
}

fn rotate<T>(items: &mut [T], by: usize) {
    items.rotate_left(by.checked_rem(items.len()).unwrap_or(0));
}

fn scheduler(shared: &Shared) -> &Scheduler {
    shared.waiting.scheduler.as_ref().expect("an explored world has a scheduler")
}

impl Explorer {
    pub(super) fn new(shared: &Arc<Shared>, choices: Choices) -> Arc<Self> {
        let state = Mutex::new(State { model: Model::new(choices), ..State::default() });
        let explorer = Arc::new(Self { shared: Arc::downgrade(shared), state });
        scheduler(shared).set_arbiter(Arc::clone(&explorer) as _);
        explorer
    }

    fn shared(&self) -> Arc<Shared> {
        self.shared.upgrade().expect("only a running world calls its explorer")
    }

    /// Gives `work` the model, to tell it what a thread has done.
    pub(super) fn with_model<R>(&self, work: impl FnOnce(&mut Model) -> R) -> R {
        work(&mut self.state.lock().model)
    }

    /// Waits for the answer to `question`. There is none if the rank is gone, or the scheduler has given up.
    pub(super) fn ask(&self, rank: usize, thread: ThreadId, question: Question) -> Option<Answer> {
        let shared = self.shared();
        if shared.monitor.is_gone(rank) {
            return None;
        }
        let answer = Arc::new(OnceLock::new());
        self.with_model(|model| {
            model.ask(Asked { rank, thread, question, answer: Arc::clone(&answer) })
        });
        let ready = || answer.get().is_some() || !scheduler(&shared).has_arbiter();
        shared.waiting.until(
            Waiter { rank, thread, peers: &[], bytes: 0, topics: Topics::ALL },
            |_| false,
            ready,
            || || None,
        );
        answer.get().copied()
    }

    /// Notes a call that is about to be posted. If its rank has other threads, it first waits for its
    /// place among their calls.
    pub(super) fn post(&self, rank: usize, thread: ThreadId, post: Post) -> RequestId {
        if self.with_model(|model| model.has_threads(rank)) {
            self.ask(rank, thread, Question::Post(post));
        }
        self.with_model(|model| model.post(thread, post))
    }

    /// Carries out the effect that `step` returns, and returns whether there was one.
    fn act(&self, step: impl FnOnce(&mut State) -> Option<Effect>) -> bool {
        let Some(effect) = step(&mut self.state.lock()) else { return false };
        match effect {
            Effect::Release(receive, sender) => receive.release(sender),
            Effect::Wake(rank) => self.shared().waiting.wake(&[rank]),
        }
        true
    }
}

impl State {
    /// Makes the first decision that has a new option and does not choose to wait.
    fn decide(&mut self) -> Option<Effect> {
        let mut due = self.model.decisions();
        if self.model.last_event / TURN > self.turns {
            self.turns += 1;
            rotate(&mut due, self.turns);
        }
        let effect = due.into_iter().find_map(|decision| self.offer(decision))?;
        self.stall = None;
        Some(effect)
    }

    /// Makes `decision`, unless it has no new option or chooses to wait.
    fn offer(&mut self, decision: Decision) -> Option<Effect> {
        // Waiting can itself give a poll a new option: the success that it had deferred.
        loop {
            let mut options = self.new_options(decision);
            rotate(&mut options, self.turns);
            let &first = options.first()?;
            if self.is_repeat {
                return Some(self.model.apply(decision, first, None));
            }
            if let (node, Some(chosen)) = self.model.choices.choose(options.len()) {
                return Some(self.model.apply(decision, options[chosen], Some(node)));
            }
            let wait = Wait { since: self.model.last_event, passed_over: Vec::new() };
            self.waits.entry(decision).or_insert(wait).passed_over.extend(options);
        }
    }

    /// The options of `decision` that it has not passed over. After the longest wait, it gets them all.
    fn new_options(&self, decision: Decision) -> Vec<Choice> {
        let Some(wait) = self.waits.get(&decision) else {
            return self.model.options(decision, false);
        };
        let mut options = self.model.options(decision, true);
        if self.model.last_event - wait.since <= LONGEST_WAIT {
            options.retain(|option| !wait.passed_over.contains(option));
        } else {
            self.model.choices.note_incomplete(Incomplete::LongRace);
        }
        options
    }

    /// The decisions that have options. Once [`decide`](Self::decide) has failed, they are all waiting.
    fn possible(&mut self) -> Vec<Decision> {
        let mut due = self.model.decisions();
        due.retain(|&decision| !self.model.options(decision, true).is_empty());
        due
    }

    /// Makes a decision that has waited in vain, if there is one.
    fn stop_waiting(&mut self) -> Option<Effect> {
        self.possible().first()?;
        self.is_repeat = true;
        self.waits.clear();
        self.model.polls.end_all();
        self.decide()
    }

    /// Lets a poll fail once more and moves the clock, or makes the poll block if its loop seems endless.
    fn force_a_poll(&mut self, scheduler: &Scheduler) -> Option<Effect> {
        let posted = self.model.requests.len();
        self.stall.take_if(|stall| stall.posted != posted);
        let tick = self.stall.get_or_insert_with(|| Stall::new(posted)).tick();
        let effect = self.model.force_a_poll(tick.is_none())?;
        scheduler.advance(tick.unwrap_or_default());
        Some(effect)
    }
}

impl Arbiter for Explorer {
    fn decide(&self) -> bool {
        if self.act(State::decide) {
            return true;
        }
        let shared = self.shared();
        let scheduler = scheduler(&shared);
        // A match that is held back would look like a deadlock. A thread that waits for an answer does not.
        if !self.state.lock().possible().iter().any(|it| matches!(it, Decision::Match(_))) {
            let tested = self.with_model(|model| model.tested());
            Observer::review(&shared, &Vec::from_iter(tested.iter().map(|it| &**it)));
        }
        scheduler.can_any_run()
            || self.act(State::decide)
            || self.act(State::stop_waiting)
            || self.act(|state| state.force_a_poll(scheduler))
    }

    fn conclude(&self) {
        let has_crashes = self.shared().monitor.has_crashes();
        self.with_model(|model| model.conclude(has_crashes));
    }

    fn give_up(&self) {
        self.with_model(|model| model.note_failure());
    }
}
