//! Poisson's equation on a rectangle, solved by conjugate gradients. Each rank of a 2-D grid holds one
//! block of the unknowns, and exchanges its edges with up to four neighbours.

use std::ops::Range;

use ndarray::{Array2, ArrayView2, Zip, s};
use ruccl_inprocess::Placement::Shard;
use ruccl_inprocess::testing::same_as_one_rank;
use ruccl_inprocess::{Comm, Communicator, Grid, ReduceOp, Result, World};

/// The unknowns along each axis.
const SIZE: [usize; 2] = [24, 36];
const AXES: [&str; 2] = ["y", "x"];
const TOLERANCE: f64 = 1e-10;

/// A patch that is heated, and a point that is cooled.
fn source(y: usize, x: usize) -> f64 {
    const PATCH: Range<usize> = 4..15;
    match (y, x) {
        (20, 30) => -25.0,
        _ if PATCH.contains(&y) && PATCH.contains(&x) => 1.0,
        _ => 0.0,
    }
}

struct Domain {
    comm: Comm,
    grid: Grid,
}

impl Domain {
    /// `block` inside a border of the neighbours' edges, which is zero on the boundary.
    fn with_halo(&self, block: ArrayView2<f64>) -> Result<Array2<f64>> {
        let (h, w) = block.dim();
        let mut padded = Array2::zeros((h + 2, w + 2));
        padded.slice_mut(s![1..=h, 1..=w]).assign(&block);
        let (top, bottom, left, right) =
            padded.multi_slice_mut((s![0, 1..=w], s![-1, 1..=w], s![1..=h, 0], s![1..=h, -1]));
        let mut sides = [
            ("y", -1, block.slice(s![0, ..]), top),
            ("y", 1, block.slice(s![-1, ..]), bottom),
            ("x", -1, block.slice(s![.., 0]), left),
            ("x", 1, block.slice(s![.., -1]), right),
        ];
        let mut batch = self.comm.batch();
        for (axis, step, edge, halo) in &mut sides {
            if let Some(peer) = self.grid.neighbor(axis, *step)? {
                batch = batch.send(edge, peer, 0).recv(halo, peer, 0);
            }
        }
        batch.run()?;
        Ok(padded)
    }

    /// The five-point stencil.
    fn apply(&self, block: &Array2<f64>) -> Result<Array2<f64>> {
        Ok(Zip::from(self.with_halo(block.view())?.windows((3, 3))).map_collect(|near| {
            4.0 * near[[1, 1]] - near[[0, 1]] - near[[2, 1]] - near[[1, 0]] - near[[1, 2]]
        }))
    }

    /// Every dot product comes from one line, so a label tells them apart.
    fn dot(&self, label: &str, a: &Array2<f64>, b: &Array2<f64>) -> Result<f64> {
        let mut sum = (a * b).sum();
        self.comm.with_label(label).all_reduce(&mut sum, ReduceOp::Sum)?;
        Ok(sum)
    }
}

fn solve(comm: Comm) -> Result<()> {
    let rows = comm.world_size().isqrt();
    let blocks = [rows, comm.world_size() / rows];
    let grid = Grid::new(&comm, &[(AXES[0], blocks[0]), (AXES[1], blocks[1])])?;
    let (height, width, place) = (SIZE[0] / blocks[0], SIZE[1] / blocks[1], grid.coordinates());
    let domain = Domain { comm, grid };

    let mut solution = Array2::zeros((height, width));
    let sources = Array2::from_shape_fn((height, width), |(y, x)| {
        source(place[0] * height + y, place[1] * width + x)
    });
    let (mut residual, mut direction) = (sources.clone(), sources.clone());
    let mut squared = domain.dot("residual", &residual, &residual)?;
    let mut iterations = 0;
    while squared.sqrt() > TOLERANCE {
        let applied = domain.apply(&direction)?;
        let step = squared / domain.dot("curvature", &direction, &applied)?;
        solution.scaled_add(step, &direction);
        residual.scaled_add(-step, &applied);
        let before = std::mem::replace(&mut squared, domain.dot("residual", &residual, &residual)?);
        direction = &residual + direction * (squared / before);
        iterations += 1;
    }
    // The solution must satisfy the equation, and be one rank's.
    let left = domain.apply(&solution)? - sources;
    assert!(domain.dot("check", &left, &left)?.sqrt() < 1e-8);
    domain.grid.observe("solution", &solution, [Shard(0), Shard(1)])?;
    if domain.comm.rank() == 0 {
        println!("{} x {} ranks: {iterations} iterations", blocks[0], blocks[1]);
    }
    Ok(())
}

fn main() -> Result<()> {
    let worlds = [4, 6, 9].map(|ranks| World::cpu(ranks).with_strict_checks());
    // Sums are taken in another order, so the last bits differ.
    println!("{}", same_as_one_rank(worlds, solve)?);
    Ok(())
}
