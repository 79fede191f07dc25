//! From speeds to the whole-number bandwidths of a topology.

use crate::Topology;

/// How far rounding may move a speed. A tenth of the slowest speed is always a fine enough unit.
const TOLERANCE: f64 = 0.05;

/// The speed that a bandwidth of 1 stands for, in GB/s.
#[derive(Clone, Copy)]
pub(super) struct Unit(f64);

impl Unit {
    /// The largest fraction of the slowest speed of which all are whole multiples, or else nearly
    /// so. Small bandwidths keep a search small.
    pub(super) fn of(speeds: impl Iterator<Item = f64> + Clone) -> Self {
        let Some(slowest) = speeds.clone().reduce(f64::min) else {
            return Self(Topology::DEFAULT_UNIT_BANDWIDTH / 1e9);
        };
        let fraction = |parts: u32| Self(slowest / f64::from(parts));
        let within = |tolerance: f64| {
            (1..=10).map(fraction).find(|unit| {
                let error =
                    |speed: f64| (f64::from(unit.count(speed)) * unit.0 / speed - 1.0).abs();
                speeds.clone().all(|speed| error(speed) <= tolerance)
            })
        };
        within(1e-9).or_else(|| within(TOLERANCE)).unwrap_or(fraction(10))
    }

    /// The bandwidth that stands for `speed`.
    pub(super) fn count(self, speed: f64) -> u32 {
        (speed / self.0).round() as u32
    }

    pub(super) fn bytes_per_second(self) -> f64 {
        (self.0 * 1e9).round()
    }
}
