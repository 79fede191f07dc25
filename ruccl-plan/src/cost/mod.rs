//! A latency-bandwidth model of a plan's time.

mod routing;

use std::ops::RangeInclusive;
use std::time::Duration;

use routing::Router;

use crate::{Area, Plan, Quoted, Topology, TopologyError, Transfer};

/// The predicted time of one plan on one topology, as a function of the message size.
///
/// The prediction comes from this model. Nothing is measured.
///
/// - Steps run one after another.
/// - A step costs the latency of its slowest transfer, plus the time that its busiest link or
///   switch needs for all the bytes that cross it.
/// - A transfer with both remote sources and remote destinations pays two latencies.
/// - Between ranks with no direct link, bytes spread over the paths with the fewest hops, and the
///   hops' latencies add up.
/// - Local copies, arithmetic and kernel launches are free, and nothing else uses the links.
///
/// For an all-reduce of `L` bytes on `N` ranks, over links with latency α and bandwidth β, the
/// model gives the usual formulas:
///
/// | Algorithm | Topology | Time |
/// |---|---|---|
/// | ring | `ring:N` | 2(N-1)(α + L/(Nβ)) |
/// | tree | `full:N` | 2⌈log₂N⌉(α + L/β) |
/// | direct | `full:N` | 2(α + L/(Nβ)) |
///
/// Creating a `Cost` walks the plan once. After that, [`time`](Self::time) takes constant time.
///
/// ```
/// use ruccl_plan::{Collective, Cost, Topology, algorithms};
///
/// let topology: Topology = "cluster:4x8".parse()?;
/// let direct = Cost::of(&algorithms::direct(Collective::AllReduce, 32)?, &topology)?;
/// let nested = Cost::of(&algorithms::hierarchical(Collective::AllReduce, 4, 8)?, &topology)?;
/// assert!(direct.time(1 << 10) < nested.time(1 << 10));
/// assert!(direct.time(1 << 30) > nested.time(1 << 30));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    steps: usize,
    latency: Duration,
    seconds_per_byte: f64,
}

impl Cost {
    /// The cost of `plan` on `topology`. The two must have the same number of ranks.
    pub fn of(plan: &Plan, topology: &Topology) -> Result<Self, TopologyError> {
        Self::on_ranks(plan, topology, &(0..topology.ranks()).collect::<Vec<_>>())
    }

    /// The cost of `plan` on some of the topology's ranks. The plan's rank `r` runs on the
    /// topology's rank `placement[r]`.
    ///
    /// ```
    /// use ruccl_plan::{Collective, Cost, Topology, algorithms};
    ///
    /// let cluster: Topology = "cluster:4x8".parse()?;
    /// let plan = algorithms::ring(Collective::AllReduce, 4)?;
    /// let inside = Cost::on_ranks(&plan, &cluster, &[0, 1, 2, 3])?;
    /// let across = Cost::on_ranks(&plan, &cluster, &[0, 8, 16, 24])?;
    /// assert!(across.time(64 << 20) > 11 * inside.time(64 << 20));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn on_ranks(
        plan: &Plan,
        topology: &Topology,
        placement: &[usize],
    ) -> Result<Self, TopologyError> {
        let (name, ranks) = (&plan.spec().name, plan.spec().ranks);
        if placement.len() != ranks {
            return Err(TopologyError::Invalid(format!(
                "plan {} has {ranks} ranks, but is given {} of topology {}",
                Quoted(name),
                placement.len(),
                Quoted(topology.name())
            )));
        }
        check_ranks(topology, placement)?;
        let layout = plan.layout();
        let chunks = layout.len(Area::Input).max(layout.len(Area::Output));
        let (mut cost, mut router) = (Self::default(), Router::new(topology));
        for step in &plan.schedule().steps {
            let mut latency = Duration::ZERO;
            for transfer in step {
                latency = latency.max(send(&mut router, transfer, placement)?);
            }
            cost.add_step(&mut router, latency, chunks as f64 * topology.unit_bandwidth());
        }
        Ok(cost)
    }

    /// The cost of one message between two ranks of the topology.
    pub fn of_message(topology: &Topology, from: usize, to: usize) -> Result<Self, TopologyError> {
        Self::of_steps(topology, [[(from, to, 1.0)]])
    }

    /// The cost of `steps` of messages. Each has its sender, its receiver and its share of the message size.
    #[doc(hidden)]
    pub fn of_steps(
        topology: &Topology,
        steps: impl IntoIterator<Item: IntoIterator<Item = (usize, usize, f64)>>,
    ) -> Result<Self, TopologyError> {
        let (mut cost, mut router) = (Self::default(), Router::new(topology));
        for step in steps {
            let mut latency = Duration::ZERO;
            for (from, to, share) in step {
                check_ranks(topology, &[from, to])?;
                latency = latency.max(router.send(from, to, share)?);
            }
            cost.add_step(&mut router, latency, topology.unit_bandwidth());
        }
        Ok(cost)
    }

    /// `speed` is the message size, in bytes, at which a round takes a second.
    fn add_step(&mut self, router: &mut Router<'_>, latency: Duration, speed: f64) {
        if let Some(rounds) = router.finish_step() {
            self.steps += 1;
            self.latency += latency;
            self.seconds_per_byte += rounds / speed;
        }
    }

    /// The predicted time when a rank's larger buffer, input or output, has `bytes` bytes.
    pub fn time(&self, bytes: u64) -> Duration {
        Duration::try_from_secs_f64(self.seconds(bytes)).unwrap_or(Duration::MAX)
    }

    fn seconds(&self, bytes: u64) -> f64 {
        self.latency.as_secs_f64() + self.seconds_per_byte * bytes as f64
    }

    /// The number of steps that move data between ranks.
    pub fn steps(&self) -> usize {
        self.steps
    }

    /// The part of the time that does not depend on the size.
    pub fn latency(&self) -> Duration {
        self.latency
    }

    /// What each byte of the message adds to the time.
    pub fn seconds_per_byte(&self) -> f64 {
        self.seconds_per_byte
    }

    /// The smallest message size at which `other` is faster than `self`.
    ///
    /// Returns `None` if `other` has the lower latency, or if it never becomes faster.
    pub fn crossover(&self, other: &Self) -> Option<u64> {
        let lead = other.latency.checked_sub(self.latency)?.as_secs_f64();
        let gain = self.seconds_per_byte - other.seconds_per_byte;
        // Sums of the same terms in another order differ in their last bits.
        (gain > self.seconds_per_byte * 1e-9).then(|| ((lead / gain) as u64).saturating_add(1))
    }

    /// Splits all message sizes into ranges, and returns each range with the index of its fastest
    /// cost. Ties go to the lower index.
    pub fn fastest(costs: &[Self]) -> Vec<(RangeInclusive<u64>, usize)> {
        let mut ranges = Vec::new();
        let mut next = (0..costs.len()).min_by_key(|&index| costs[index].latency).map(|at| (1, at));
        while let Some((start, best)) = next {
            let overtakes = |index| Some((costs[best].crossover(&costs[index])?.max(start), index));
            next = (0..costs.len()).filter_map(overtakes).min();
            let end = next.map_or(u64::MAX, |(size, _)| size - 1);
            if start <= end {
                ranges.push((if ranges.is_empty() { 0 } else { start }..=end, best));
            }
        }
        ranges
    }
}

fn check_ranks(topology: &Topology, ranks: &[usize]) -> Result<(), TopologyError> {
    match ranks.iter().find(|&&rank| rank >= topology.ranks()) {
        Some(rank) => Err(TopologyError::Invalid(format!(
            "topology {} has {} ranks, and so no rank {rank}",
            Quoted(topology.name()),
            topology.ranks()
        ))),
        None => Ok(()),
    }
}

/// Routes a transfer's messages. Its deliveries wait for what it collects.
fn send(
    router: &mut Router<'_>,
    transfer: &Transfer,
    placement: &[usize],
) -> Result<Duration, TopologyError> {
    let (mut collecting, mut delivering) = (Duration::ZERO, Duration::ZERO);
    for (from, to) in transfer.crossings() {
        let slowest = if to == transfer.rank { &mut collecting } else { &mut delivering };
        let latency = router.send(placement[from], placement[to], transfer.count as f64)?;
        *slowest = latency.max(*slowest);
    }
    Ok(collecting + delivering)
}
