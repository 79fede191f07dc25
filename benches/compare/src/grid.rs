//! Measuring the cells of the grid.

use ruccl_inprocess::{Collective, World};

use crate::cell::{Cell, Contender, size_name, time_interleaved};
use crate::interfaces::Buffers;
use crate::open_mpi::{MpiJob, OpenMpi};
use crate::{Options, Result, limit};

/// From this size on, a cell is also measured against the machine's limit.
pub(crate) const MEMORY_BOUND: usize = 16 << 20;

/// Median seconds for one call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Row {
    pub(crate) cell: Cell,
    pub(crate) threads: f64,
    pub(crate) one_caller: Option<f64>,
    /// In its best configuration.
    pub(crate) open_mpi: Option<f64>,
    pub(crate) limit: Option<f64>,
}

impl Row {
    pub(crate) const HEADER: &str = "\
| Operation | Ranks | Size | `World` | One caller | Open MPI | Limit | Open MPI / `World` | `World` / limit |
|---|--:|--:|--:|--:|--:|--:|--:|--:|";

    pub(crate) fn speed_up(&self) -> Option<f64> {
        Some(self.open_mpi? / self.threads)
    }

    fn print(&self) {
        let micros = |time: Option<f64>| {
            time.map(|time| crate::three_digits(time * 1e6)).unwrap_or_default()
        };
        let ratio =
            |ratio: Option<f64>| ratio.map(|ratio| format!("{ratio:.2}")).unwrap_or_default();
        let Self { cell, threads, one_caller, open_mpi, limit } = *self;
        let times = [Some(threads), one_caller, open_mpi, limit].map(micros).join(" | ");
        let ratios = [self.speed_up(), limit.map(|limit| threads / limit)].map(ratio).join(" | ");
        println!(
            "| {} | {} | {} | {times} | {ratios} |",
            cell.name(),
            cell.ranks,
            size_name(cell.bytes)
        );
    }
}

/// Measures and prints every cell that the options select.
pub(crate) fn measure(options: &Options) -> Result<Vec<Row>> {
    let open_mpi = OpenMpi::build()?;
    let largest = options.bytes.iter().copied().max().unwrap_or(0);
    let mut rows = Vec::new();
    println!("{}", Row::HEADER);
    for &ranks in &options.ranks {
        let mut mpi_jobs = open_mpi.start(ranks, (largest / size_of::<f32>()).max(ranks))?;
        for cell in cells(options, ranks) {
            rows.extend(measure_cell(cell, &mut mpi_jobs, options.rounds)?.inspect(Row::print));
        }
    }
    Ok(rows)
}

fn cells(options: &Options, ranks: usize) -> impl Iterator<Item = Cell> {
    let variants = options.operations.iter().flat_map(|&collective| {
        let rewritten = (collective == Collective::AllReduce).then_some((collective, true));
        [(collective, false)].into_iter().chain(rewritten)
    });
    variants.flat_map(move |(collective, rewrite)| {
        options
            .bytes
            .iter()
            .map(move |&bytes| Cell { rewrite, ..Cell::new(collective, ranks, bytes) })
    })
}

/// Measures a cell, unless there is nothing to compare it with.
fn measure_cell(cell: Cell, mpi_jobs: &mut [MpiJob], rounds: usize) -> Result<Option<Row>> {
    let buffers = Buffers::new(cell, 1.5f32);
    let one_caller = (!cell.rewrite).then(|| buffers.on_one_caller()).transpose()?;
    let has_limit = cell.bytes >= MEMORY_BOUND && !cell.rewrite;
    let by_column: [Vec<Contender<'_>>; 4] = [
        vec![buffers.on_world(World::cpu(cell.ranks))],
        one_caller.into_iter().collect(),
        mpi_jobs.iter_mut().filter_map(|job| job.contender(cell)).collect(),
        limit::contenders(&buffers).filter(|_| has_limit).collect(),
    ];
    let sizes = by_column.each_ref().map(Vec::len);
    if sizes[2] + sizes[3] == 0 {
        return Ok(None);
    }
    let mut times =
        time_interleaved(&mut by_column.into_iter().flatten().collect::<Vec<_>>(), rounds)?
            .into_iter();
    let [threads, one_caller, open_mpi, limit] =
        sizes.map(|size| times.by_ref().take(size).reduce(f64::min));
    Ok(threads.map(|threads| Row { cell, threads, one_caller, open_mpi, limit }))
}
