//! Clauses and counting constraints, in a solver that can be stopped.

use std::time::Instant;

use batsat::{Callbacks, ClauseKind, Lit, Solver, SolverInterface, SolverOpts, lbool};

/// The most clauses in a formula, which keeps it to a few hundred megabytes.
const MAX_CLAUSES: usize = 1 << 22;

/// Why a formula got no answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::synthesis) enum Stopped {
    /// More conflicts or more time might settle it.
    Early,
    TooLarge,
}

struct SolverBudget {
    conflicts: u64,
    deadline: Instant,
}

impl Callbacks for SolverBudget {
    fn on_new_clause(&mut self, _: &[Lit], kind: ClauseKind) {
        if kind == ClauseKind::Learnt {
            self.conflicts = self.conflicts.saturating_sub(1);
        }
    }

    fn stop(&self) -> bool {
        self.conflicts == 0 || Instant::now() >= self.deadline
    }
}

pub(super) struct Formula {
    solver: Solver<SolverBudget>,
    truth: Lit,
    clause: Vec<Lit>,
    clauses: usize,
}

impl Formula {
    pub(super) fn new(conflicts: u64, deadline: Instant) -> Self {
        let mut solver = Solver::new(SolverOpts::default(), SolverBudget { conflicts, deadline });
        let truth = Lit::new(solver.new_var_default(), true);
        solver.add_clause_reuse(&mut vec![truth]);
        Self { solver, truth, clause: Vec::new(), clauses: 0 }
    }

    pub(super) fn constant(&self, value: bool) -> Lit {
        if value { self.truth } else { !self.truth }
    }

    pub(super) fn variable(&mut self) -> Lit {
        Lit::new(self.solver.new_var_default(), true)
    }

    /// Requires one of `literals` to be true.
    pub(super) fn any(&mut self, literals: impl IntoIterator<Item = Lit>) -> Result<(), Stopped> {
        self.clauses += 1;
        if self.clauses > MAX_CLAUSES {
            return Err(Stopped::TooLarge);
        }
        if self.clauses.is_multiple_of(1024) && self.solver.cb().stop() {
            return Err(Stopped::Early);
        }
        self.clause.clear();
        self.clause.extend(literals);
        self.solver.add_clause_reuse(&mut self.clause);
        Ok(())
    }

    /// Requires from `least` to `most` of `literals` to be true. One that repeats counts each time.
    pub(super) fn count(
        &mut self,
        literals: &[Lit],
        least: usize,
        most: usize,
    ) -> Result<(), Stopped> {
        if least == 0 && most >= literals.len() {
            return Ok(());
        }
        if least == 0 && most == 1 && literals.len() <= 6 {
            let mut pairs = (0..literals.len()).flat_map(|a| (0..a).map(move |b| (a, b)));
            return pairs.try_for_each(|(a, b)| self.any([!literals[a], !literals[b]]));
        }
        let width = if most < literals.len() { most + 1 } else { least };
        let sum = self.unary_sum(literals, width)?;
        self.any([self.at_least(&sum, least)])?;
        self.any([!self.at_least(&sum, most.saturating_add(1))])
    }

    /// Where the two first differ, requires the literal of `greater` to be the true one.
    pub(super) fn order(&mut self, greater: &[Lit], less: &[Lit]) -> Result<(), Stopped> {
        let mut tied = self.truth;
        for (&a, &b) in greater.iter().zip(less) {
            let still_tied = self.variable();
            self.any([!tied, a, !b])?;
            self.any([!tied, a, still_tied])?;
            self.any([!tied, !b, still_tied])?;
            tied = still_tied;
        }
        Ok(())
    }

    fn at_least(&self, sum: &[Lit], count: usize) -> Lit {
        count
            .checked_sub(1)
            .map_or(self.truth, |digit| sum.get(digit).map_or(!self.truth, |&it| it))
    }

    /// A totalizer: digit `i` is true exactly when more than `i` literals are, for `width` digits.
    fn unary_sum(&mut self, literals: &[Lit], width: usize) -> Result<Vec<Lit>, Stopped> {
        if literals.len() <= 1 {
            return Ok(literals.to_vec());
        }
        let (left, right) = literals.split_at(literals.len() / 2);
        let (left, right) = (self.unary_sum(left, width)?, self.unary_sum(right, width)?);
        let sum: Vec<Lit> = (0..literals.len().min(width)).map(|_| self.variable()).collect();
        for a in 0..=left.len() {
            for b in 0..=right.len().min(sum.len() - a) {
                let digits = |more| [(&left, a + more), (&right, b + more), (&sum, a + b + more)];
                let [[x, y, z], [next_x, next_y, next_z]] = [0, 1]
                    .map(|more| digits(more).map(|(digits, count)| self.at_least(digits, count)));
                self.any([!x, !y, z])?;
                if a + b < sum.len() {
                    self.any([next_x, next_y, !next_z])?;
                }
            }
        }
        Ok(sum)
    }

    /// Whether the formula can be satisfied.
    pub(super) fn solve(&mut self) -> Result<bool, Stopped> {
        match self.solver.solve_limited(&[]) {
            answer if answer == lbool::UNDEF => Err(Stopped::Early),
            answer => Ok(answer == lbool::TRUE),
        }
    }

    pub(super) fn is_true(&self, literal: Lit) -> bool {
        self.solver.value_lit(literal) == lbool::TRUE
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_count_admits_exactly_the_assignments_in_its_range() {
        for (len, bits) in (0..8).flat_map(|len| (0..1u32 << len).map(move |bits| (len, bits))) {
            for (least, most) in [(0, 0), (0, 1), (1, 1), (0, 3), (2, 4), (3, 9), (8, 9)] {
                let mut formula = Formula::new(1000, Instant::now() + Duration::from_secs(3600));
                let literals: Vec<Lit> = (0..len).map(|_| formula.variable()).collect();
                formula.count(&literals, least, most).unwrap();
                for (place, &literal) in literals.iter().enumerate() {
                    formula.any([if bits >> place & 1 == 1 { literal } else { !literal }]).unwrap();
                }
                let expected = (least..=most).contains(&(bits.count_ones() as usize));
                assert_eq!(formula.solve(), Ok(expected), "{bits:b} of {len} in {least}..={most}");
            }
        }
    }
}
