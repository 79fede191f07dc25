//! Poisson's equation on a rectangle, solved by conjugate gradients. Each rank of a 2-D grid holds one
//! block of the unknowns, and exchanges its edges with up to four neighbours.

use std::ops::Range;

use ndarray::{Array2, ArrayView2, Axis, Zip, s};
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

    /// All blocks as one array.
    fn assemble(&self, block: Array2<f64>) -> Result<Array2<f64>> {
        AXES.iter().enumerate().try_fold(block, |part, (axis, name)| {
            let mut shape = part.raw_dim();
            shape[axis] = SIZE[axis];
            let mut joined = Array2::zeros(shape);
            self.grid.axis(name)?.all_gather_along(&part, &mut joined, Axis(axis))?;
            Ok(joined)
        })
    }
}

/// Returns the whole solution, and the number of iterations.
fn solve(comm: Comm, blocks: [usize; 2]) -> Result<(Array2<f64>, usize)> {
    let grid = Grid::new(&comm, &[(AXES[0], blocks[0]), (AXES[1], blocks[1])])?;
    let (height, width, place) = (SIZE[0] / blocks[0], SIZE[1] / blocks[1], grid.coordinates());
    let domain = Domain { comm, grid };

    let mut solution = Array2::zeros((height, width));
    let mut residual = Array2::from_shape_fn((height, width), |(y, x)| {
        source(place[0] * height + y, place[1] * width + x)
    });
    let mut direction = residual.clone();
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
    Ok((domain.assemble(solution)?, iterations))
}

fn run(blocks: [usize; 2]) -> Result<(Array2<f64>, usize)> {
    let world = World::cpu(blocks[0] * blocks[1]).with_strict_checks();
    Ok(world.run(|comm| solve(comm, blocks))?.swap_remove(0))
}

fn main() -> Result<()> {
    let (expected, iterations) = run([1, 1])?;
    println!("1 x 1 ranks: {iterations} iterations, {:.6} in the patch", expected[[9, 9]]);
    let around = expected[[8, 9]] + expected[[10, 9]] + expected[[9, 8]] + expected[[9, 10]];
    assert!((4.0 * expected[[9, 9]] - around - source(9, 9)).abs() < 1e-8);

    for blocks @ [rows, columns] in [[2, 3], [4, 1], [3, 3]] {
        let (solution, iterations) = run(blocks)?;
        // Sums are taken in another order, so the last bits differ.
        let error = (solution - &expected).pow2().sum().sqrt();
        println!("{rows} x {columns} ranks: {iterations} iterations, {error:.1e} from one rank's");
        assert!(error < 1e-8);
    }
    Ok(())
}
