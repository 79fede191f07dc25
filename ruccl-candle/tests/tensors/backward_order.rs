//! A backward pass gives the right gradients, or names the forward calls that ranks disagree on.

use candle_core::{Device, Result, Tensor, Var};
use ruccl_candle::*;
use ruccl_inprocess::{Comm, Communicator, Error, ErrorKind, ReduceOp, World};

use crate::{assert_close, elements, on_ranks, random, sum};

const RANKS: usize = 2;
const VARIABLES: usize = 3;

fn total(comm: &Comm, tensor: &Tensor) -> Result<Tensor> {
    all_reduce(comm, tensor, ReduceOp::Sum, Loss::PerRank)
}

fn here(line: u32) -> String {
    format!("at {}:{line}", file!())
}

#[track_caller]
fn assert_names(error: &Error, parts: &[String]) {
    assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
    assert!(parts.iter().all(|part| error.to_string().contains(part)), "{error}");
}

#[test]
fn terms_in_another_order_are_a_mismatch_that_names_both_forward_calls() {
    on_ranks(2, |comm| {
        let [x, y] = [0, 1].map(|seed| Var::from_tensor(&random(2, seed)).unwrap());
        let (a, first) = (all_reduce(comm, &x, ReduceOp::Sum, Loss::PerRank)?, line!());
        let labelled = comm.with_label("y");
        let (b, second) = (all_reduce(comm, &y, ReduceOp::Sum, Loss::PerRank)?, line!());
        let (c, third) = (all_reduce(&labelled, &y, ReduceOp::Sum, Loss::PerRank)?, line!());
        for (b, name) in [(b, here(second)), (c, format!("labelled \"y\" {}", here(third)))] {
            let loss = if comm.rank() == 0 { &a + (b * 10.0)? } else { (b * 10.0)? + &a };
            assert_names(&to_ruccl_error(loss?.backward().unwrap_err()), &[here(first), name]);
        }
        Ok(())
    });
}

#[test]
fn a_backward_call_that_one_rank_skips_meets_no_other_call() {
    on_ranks(2, |comm| {
        let x = Var::from_tensor(&random(2, 0))?;
        for is_plain in [false, true] {
            let (all, line) = (all_reduce(comm, &x, ReduceOp::Sum, Loss::PerRank)?, line!());
            let next = |_| match is_plain {
                true => comm.all_gather(&[0u64; 2], &mut [0; 4]).map(drop).map_err(to_candle_error),
                false => total(comm, &x).map(drop),
            };
            let error = (all * comm.rank() as f64)?.backward().and_then(next).unwrap_err();
            assert_names(
                &to_ruccl_error(error),
                &[format!(
                    "rank 1: backward of all_reduce([2] x f32, sum, PerRank) {}",
                    here(line)
                )],
            );
        }
        Ok(())
    });
}

#[test]
fn a_stuck_call_is_reported_with_the_users_line_and_label() {
    let error = World::cpu(2).run(|comm| {
        let comm = comm.with_label("logits");
        let stuck = match comm.rank() {
            0 => all_gather(&comm, &random(2, 0), 0, Loss::PerRank),
            _ => recv(&comm, &Device::Cpu, 0, 0),
        };
        stuck.map_err(to_ruccl_error)
    });
    let report = error.unwrap_err().to_string();
    assert!(
        report.contains(&format!(
            "all_gather([2] x f32, dim 0, PerRank) labelled \"logits\" at {}",
            file!()
        )),
        "{report}"
    );
    assert!(!report.contains("ruccl-candle/src"), "{report}");
}

#[test]
fn strict_checks_see_the_users_lines_and_allow_a_root_or_a_label_its_own() {
    on_ranks(3, |comm| {
        let (x, is_odd) = (Var::from_tensor(&random(2, 0))?, comm.rank() == 1);
        let (result, line) = match is_odd {
            true => (fan_out(comm, &x), line!()),
            false => (fan_out(comm, &x), line!()),
        };
        assert_names(&to_ruccl_error(result.unwrap_err()), &[here(line)]);

        let labelled = comm.with_label("x");
        let (copy, shared) = match is_odd {
            true => (broadcast(comm, &x, 1)?, fan_out(&labelled, &x)?),
            false => (broadcast(comm, &x.zeros_like()?, 1)?, fan_out(&labelled, &x)?),
        };
        assert_eq!(elements(&copy), elements(&x));
        assert_eq!(elements(shared.backward()?.get(&x).unwrap()), [3.0; 2]);
        Ok(())
    });
}

/// A seeded choice below `bound`.
fn choose(seed: usize, bound: usize) -> usize {
    ((elements(&random(1, seed))[0] + 1.0) * 64.0) as usize % bound
}

/// The values of a graph: the variables, and then collectives of earlier values.
struct Graph {
    seed: usize,
    nodes: usize,
}

impl Graph {
    fn variable(&self, rank: usize, index: usize) -> Var {
        Var::from_tensor(&random(2 * RANKS, 100 * self.seed + 10 * rank + index)).unwrap()
    }

    /// Which collective makes value `index`, and of which value.
    fn node(&self, index: usize) -> (usize, usize) {
        (choose(1000 * self.seed + index, 3), choose(2000 * self.seed + index, index))
    }

    /// A weighted sum of the values. In two graphs of three, ranks may differ in order and omit terms.
    fn loss(&self, rank: usize, values: &[Tensor]) -> Result<Tensor> {
        let own = |index| 3000 * self.seed + 50 * (rank * (self.seed % 3)) + index;
        let mut terms = Vec::from_iter(0..values.len());
        terms.sort_by_key(|&index| choose(own(index), 128));
        let weight =
            |index| if index < VARIABLES { 1 } else { choose(own(index + 25), 8) * (rank + 1) };
        let weighted =
            terms.iter().map(|&index| (values[index].sqr()? * weight(index) as f64)?.sum_all());
        Ok(sum(weighted.collect::<Result<Vec<_>>>()?))
    }

    /// Every rank's gradients, from one graph with no collectives.
    fn on_one_rank(&self) -> Result<Vec<Vec<Tensor>>> {
        let variables =
            |rank| Vec::from_iter((0..VARIABLES).map(|it| self.variable(rank, it).into_inner()));
        let mut values = Vec::from_iter((0..RANKS).map(variables));
        for index in VARIABLES..VARIABLES + self.nodes {
            let (kind, from) = self.node(index);
            let inputs = Vec::from_iter(values.iter().map(|own| own[from].clone()));
            for (rank, own) in values.iter_mut().enumerate() {
                let shares = inputs.iter().map(|input| input.narrow(0, 2 * rank, 2));
                own.push(match kind {
                    0 => sum(inputs.clone()),
                    1 => (sum(inputs.clone()) / RANKS as f64)?,
                    _ => Tensor::cat(&shares.collect::<Result<Vec<_>>>()?, 0)?,
                });
            }
        }
        let losses = values.iter().enumerate().map(|(rank, own)| self.loss(rank, own));
        let gradients = sum(losses.collect::<Result<Vec<_>>>()?).backward()?;
        let of = |own: &Vec<Tensor>| {
            own[..VARIABLES].iter().map(|it| gradients.get(it).unwrap().clone()).collect()
        };
        Ok(values.iter().map(of).collect())
    }

    fn on_own_rank(&self, comm: &Comm) -> Result<Vec<Tensor>> {
        let mut values =
            Vec::from_iter((0..VARIABLES).map(|it| self.variable(comm.rank(), it).into_inner()));
        for index in VARIABLES..VARIABLES + self.nodes {
            let (kind, from) = self.node(index);
            values.push(match kind {
                0 => total(comm, &values[from])?,
                1 => all_reduce(comm, &values[from], ReduceOp::Mean, Loss::PerRank)?,
                _ => all_to_all(comm, &values[from], 0, 0)?,
            });
        }
        let gradients = self.loss(comm.rank(), &values)?.backward()?;
        comm.barrier().map_err(to_candle_error)?;
        Ok(values[..VARIABLES].iter().map(|it| gradients.get(it).unwrap().clone()).collect())
    }
}

#[test]
fn random_graphs_give_one_ranks_gradients_or_name_a_forward_call() {
    let (mut right, mut refused) = ([0; 3], [0; 3]);
    for seed in 1..=150 {
        let graph = Graph { seed, nodes: 1 + choose(seed, 4) };
        match World::cpu(RANKS)
            .with_strict_checks()
            .run(|comm| graph.on_own_rank(&comm).map_err(to_ruccl_error))
        {
            Ok(gradients) => {
                let expected = graph.on_one_rank().unwrap().concat();
                gradients
                    .concat()
                    .iter()
                    .zip(&expected)
                    .for_each(|(own, due)| assert_close(own, due));
                right[seed % 3] += 1;
            }
            Err(error) => {
                assert_names(&error, &["backward".into(), file!().into()]);
                refused[seed % 3] += 1;
            }
        }
    }
    assert_eq!(refused[0], 0, "ranks that write the same loss agree");
    assert!(right[1] + right[2] >= 10 && refused[1] + refused[2] >= 10, "{right:?} {refused:?}");
}
