//! Measuring the cells of the grid.

use ruccl_inprocess::World;

use crate::cell::{Cell, Work};
use crate::data::Row;
use crate::interfaces::Buffers;
use crate::peers::{Installed, MpiJob, Peer};
use crate::timing::time_interleaved;
use crate::{Options, Result, limit};

/// From this size on, a blocking collective is also measured against the machine's limit.
pub(crate) const LARGE_BYTES: usize = 64 << 10;

/// From this size on, it should reach that.
pub(crate) const MEMORY_BOUND: usize = 16 << 20;

/// Measures every cell that the options select, and shows each as it comes.
pub(crate) fn measure(options: &Options) -> Result<Vec<Row>> {
    let (folder, mut installed) = (options.peers_folder(), Vec::new());
    for peer in Peer::ALL {
        match Installed::find(peer, &folder)? {
            Some(found) => installed.push(found),
            None => eprintln!("{} is missing from {}", peer.name(), folder.display()),
        }
    }
    let largest = options.bytes.iter().copied().max().unwrap_or(0);
    let mut rows = Vec::new();
    eprintln!("{}", Row::header());
    for &ranks in &options.ranks {
        let mut jobs = Vec::new();
        for peer in &installed {
            jobs.extend(peer.start(ranks, (largest / size_of::<f32>()).max(ranks))?);
        }
        for &work in &options.work {
            let cells = options.bytes.iter().map(|&bytes| Cell { work, ranks, bytes });
            for cell in cells.filter(|cell| cell.is_possible()) {
                let row = measure_cell(cell, &jobs, options.rounds)?;
                rows.extend(row.inspect(|row| eprintln!("{row}")));
            }
        }
        // Some MPIs take a second to finish, which they may as well do together.
        std::thread::scope(|scope| jobs.into_iter().for_each(|job| _ = scope.spawn(|| drop(job))));
    }
    Ok(rows)
}

/// Measures a cell, unless no machine has anything to compare it with.
fn measure_cell(cell: Cell, jobs: &[MpiJob], rounds: usize) -> Result<Option<Row>> {
    let has_limit = cell.bytes >= LARGE_BYTES && matches!(cell.work, Work::Blocking(_));
    if cell.bytes < MEMORY_BOUND && !Work::WITH_PEERS.contains(&cell.work) {
        return Ok(None);
    }
    let buffers = Buffers::new(cell, 1.5f32);
    let (whose, configurations): (Vec<Peer>, _) = jobs
        .iter()
        .flat_map(|job| job.contenders(cell).into_iter().map(|it| (job.peer, it)))
        .unzip();
    let contenders = [
        vec![buffers.on_world(World::cpu(cell.ranks))],
        buffers.on_one_caller()?.into_iter().collect(),
        configurations,
        limit::contenders(&buffers).filter(|_| has_limit).collect(),
    ];
    let [world, one_caller, peers, limit] = time_interleaved(contenders, rounds)?;
    let best_of =
        |peer| peers.iter().zip(&whose).filter(|it| *it.1 == peer).map(|it| *it.0).reduce(f64::min);
    Ok(Some(Row {
        cell,
        world: world[0],
        one_caller: one_caller.first().copied(),
        limit: limit.into_iter().reduce(f64::min),
        peers: Peer::ALL.map(best_of),
    }))
}
