//! How time and memory grow with ranks, messages and groups. Each case has a process of its own.

use std::pin::Pin;
use std::process::Command;
use std::task::{Context, Waker};

use ruccl_inprocess::ReduceOp::Sum;
use ruccl_inprocess::{Collective, Comm, Communicator, Mesh, Result, Strategy, World};

use crate::cell::{Cell, Work};
use crate::interfaces::{Buffers, call_on_thread};
use crate::three_digits;

const RANKS: usize = 2048;
const MANY: usize = 100_000;

type Program = Box<dyn Fn(&Comm) -> Result<()> + Sync>;

struct Case {
    name: String,
    /// The row of the table. It shows the worst of the cases that share it.
    row: &'static str,
    /// How many times it is run, so that the clock's ticks are small beside its time.
    repeats: u32,
    run: Box<dyn Fn(u32) -> Result<()>>,
}

fn case(row: &'static str, name: &str, run: impl Fn(u32) -> Result<()> + 'static) -> Case {
    Case { name: name.to_owned(), row, repeats: 1, run: Box::new(run) }
}

/// Runs `program` once on each rank of `world`.
fn on(world: World, program: impl Fn(&Comm) -> Result<()> + Sync) -> impl Fn(u32) -> Result<()> {
    move |_| world.run(|comm| program(&comm)).map(drop)
}

/// Makes one call with shares of one byte.
fn call(comm: &Comm, collective: Collective) -> Result<()> {
    let (rank, ranks) = (comm.rank(), comm.world_size());
    let input = vec![1u8; collective.input_shares(rank, ranks)];
    let mut output = vec![1; collective.output_shares(rank, ranks)];
    call_on_thread(comm, collective, &input, &mut output).map(drop)
}

fn all_reduces(comm: &Comm, count: usize) -> Result<()> {
    (0..count).try_for_each(|_| comm.all_reduce(&mut [1.5f32; 2], Sum).map(drop))
}

fn uneven_all_to_all(comm: &Comm) -> Result<()> {
    let counts = Cell { work: Work::AllToAllV, ranks: RANKS, bytes: 2 * RANKS };
    let counts = counts.uneven_counts::<u8>(comm.rank());
    comm.all_to_all_v(&[1u8; 2 * RANKS], &mut [0; 2 * RANKS], &counts, &counts).map(drop)
}

/// Two ranks post their sends, one after the other, each with a tag of its own. The third takes them
/// in the order that `pick` gives, and from any sender if it `is_open`.
fn messages(comm: &Comm, pick: fn(usize) -> usize, is_open: bool) -> Result<()> {
    let (calls, mut sends) = (comm.nonblocking(), Vec::new());
    for sender in 1..=2 {
        let tags = (sender - 1) * MANY / 2..sender * MANY / 2;
        if comm.rank() == sender {
            sends.extend(tags.map(|tag| calls.send([1u8], 0, tag as u32)));
        }
        comm.barrier()?;
    }
    for tag in (0..if comm.rank() == 0 { MANY } else { 0 }).map(pick) {
        let sender = (!is_open).then_some(1 + 2 * tag / MANY);
        comm.recv_up_to(&mut [0u8], sender, Some(tag as u32))?;
    }
    sends.into_iter().try_for_each(|send| send.finish().map(drop))
}

fn chain(comm: &Comm) -> Result<()> {
    let rank = comm.rank();
    if rank > 0 {
        comm.recv(&mut [0u8], rank - 1, 0)?;
    }
    if rank + 1 < comm.world_size() {
        comm.send(&[0u8], rank + 1, 0)?;
    }
    Ok(())
}

/// Rank 0 drops the futures of all its all-reduces before rank 1 makes any.
fn dropped_futures(comm: &Comm, count: usize) -> Result<()> {
    let (sums, peer) = (comm.with_label("sum"), 1 - comm.rank());
    if comm.rank() == 0 {
        (0..count)
            .for_each(|_| drop(sums.nonblocking().all_reduce([1.5f32; 2], Sum).into_future()));
        return comm.send(&[0u8], peer, 0).map(drop);
    }
    comm.recv(&mut [0u8], peer, 0)?;
    all_reduces(&sums, count)
}

/// Rank 0 has a task waiting for each message before rank 1 sends any.
fn awaited_receives(comm: &Comm, count: usize) -> Result<()> {
    let own = 0..if comm.rank() == 0 { count } else { 0 };
    let mut futures =
        Vec::from_iter(own.map(|_| comm.nonblocking().recv([0u8], 1, 0).into_future()));
    let mut context = Context::from_waker(Waker::noop());
    let mut poll_all = || futures.retain_mut(|it| Pin::new(it).poll(&mut context).is_pending());
    poll_all();
    comm.barrier()?;
    (0..comm.rank() * count).try_for_each(|_| comm.send(&[0u8], 0, 0).map(drop))?;
    comm.barrier()?;
    poll_all();
    Ok(())
}

fn splits_with_threads(comm: &Comm, count: usize) -> Result<()> {
    (0..count).try_for_each(|_| comm.split(0, 0)?.spawn(|group| all_reduces(&group, 1)).join())
}

/// Each send has ended before the next starts.
fn sends_in_a_scope(comm: &Comm, count: usize) -> Result<()> {
    let mut output = vec![0u8; 100_000];
    comm.scope(|scope| {
        (0..count).try_for_each(|_| {
            scope.send(vec![1u8; output.len()], 0, 0);
            comm.recv(&mut output, 0, 0).map(drop)
        })
    })
}

/// Work that must grow linearly, each at two sizes of which the second is ten times the first.
fn linear_cases() -> impl Iterator<Item = Case> {
    type Repeated = fn(&Comm, usize) -> Result<()>;
    let strict = || World::cpu(2).with_strict_checks();
    let splits: Repeated =
        |comm, count| (0..count).try_for_each(|_| all_reduces(&comm.split(0, 0)?, 1));
    let works: [([&str; 2], usize, World, Repeated); 5] = [
        (
            ["2,000 dropped futures of collectives", "20,000 of those"],
            2000,
            World::cpu(2),
            dropped_futures,
        ),
        (["40,000 awaited receives", "400,000 of those"], 40_000, World::cpu(2), awaited_receives),
        (["10,000 splits under strict checks", "100,000 of those"], 10_000, strict(), splits),
        (
            ["4,000 splits with a thread each", "40,000 of those"],
            4000,
            strict(),
            splits_with_threads,
        ),
        (
            ["2,000 sends of 100 KB in one scope", "20,000 of those"],
            2000,
            World::cpu(1),
            sends_in_a_scope,
        ),
    ];
    works.into_iter().flat_map(|([small, large], count, world, work)| {
        [(small, count), (large, 10 * count)].map(|(row, count)| {
            case(row, &format!("{count} of {small}"), on(world.clone(), move |it| work(it, count)))
        })
    })
}

fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    let large = |row, name: &str, program: Program| case(row, name, on(World::cpu(RANKS), program));
    let direct = "a direct operation on 2,048 ranks";
    for &collective in Collective::ALL {
        let program = Box::new(move |comm: &Comm| call(comm, collective));
        cases.push(large(direct, &collective.to_string(), program));
    }
    let ring = |ranks| World::cpu(ranks).with_strategy(Strategy::Ring);
    let hierarchical = World::cpu(512).with_strategy(Strategy::Hierarchical).with_ranks_per_node(8);
    let once = |collective| move |comm: &Comm| call(comm, collective);
    let in_new_groups =
        |comm: &Comm| (0..20).try_for_each(|_| call(&comm.split(0, 0)?, Collective::AllReduce));
    let matching = |name, pick, is_open| {
        let run = on(World::cpu(3), move |comm| messages(comm, pick, is_open));
        case("100,000 waiting messages, in any order", name, run)
    };
    let forks = |comm: &Comm| {
        let forks = Vec::from_iter((0..MANY).map(|_| comm.fork()));
        forks.iter().try_for_each(|fork| fork.barrier().map(drop))
    };
    let scope = |comm: &Comm| comm.scope(|it| (0..MANY).try_for_each(|_| it.barrier().finish()));
    let seeded = |row, name, ranks, repeats| {
        let world = World::cpu(ranks);
        let run =
            move |seed| on(world.clone().with_seed(u64::from(seed)), |it| all_reduces(it, 20))(0);
        Case { repeats, ..case(row, name, run) }
    };
    cases.extend([
        large(direct, "all-to-all-v", Box::new(uneven_all_to_all)),
        large("a mesh of 2,048 ranks", "mesh", Box::new(|it| Mesh::new(it, 16, 16, 8).map(drop))),
        large("a `shrink` of 2,048 ranks", "shrink", Box::new(|comm| comm.shrink().map(drop))),
        case(
            "100 all-reduces on 1,024 ranks",
            "scale",
            on(World::cpu(1024), |it| all_reduces(it, 100)),
        ),
        case("ring all-reduce on 512 ranks", "ring", on(ring(512), once(Collective::AllReduce))),
        case(
            "the same on 2,048, which runs direct",
            "no-ring",
            on(ring(RANKS), once(Collective::AllReduce)),
        ),
        case("the same on 20 new groups of 256", "groups", on(ring(256), in_new_groups)),
        case(
            "ring all-to-all on 250 ranks",
            "ring-all-to-all",
            on(ring(250), once(Collective::AllToAll)),
        ),
        case(
            "the same on 2,048, which runs direct",
            "no-ring-all-to-all",
            on(ring(RANKS), once(Collective::AllToAll)),
        ),
        case(
            "hierarchical all-reduce on 64 nodes of 8",
            "hierarchical",
            on(hierarchical, once(Collective::AllReduce)),
        ),
        matching("in order", |index| index, false),
        matching("reversed", |index| MANY - 1 - index, false),
        matching("scattered", |index| index * 7919 % MANY, false),
        matching("scattered, from any", |index| index * 7919 % MANY, true),
        case("100,000 forks held", "forks", on(World::cpu(1).with_relaxed_checks(), forks)),
        case("100,000 requests in one scope", "scope", on(World::cpu(1), scope)),
        seeded("a seeded run of 20 all-reduces on 4 ranks", "seeded-4", 4, 500),
        seeded("the same on 64 ranks", "seeded-64", 64, 25),
        case(
            "a seeded chain of sends through 512 ranks",
            "chain",
            on(World::cpu(512).with_seed(1), chain),
        ),
    ]);
    cases.extend(linear_cases());
    cases
}

/// Not a row of its own: the memory of a large call, beyond its buffers.
const BEYOND_BUFFERS: &str = "beyond-buffers";

/// Runs a case, and prints its CPU seconds and its peak MB, without the program's code.
pub(crate) fn run_case(name: &str) -> crate::Result<()> {
    let (mut repeats, mut buffers_mb) = (1, 0.0);
    if name == BEYOND_BUFFERS {
        let buffers = Buffers::new(Cell::all_reduce(8, 64 << 20), 1.5f32);
        buffers_mb = resident_mb("RssAnon:")?;
        buffers.on_world(World::cpu(8))(2)?;
    } else {
        let case = cases().into_iter().find(|case| case.name == name).ok_or("no such case")?;
        (0..case.repeats).try_for_each(case.run)?;
        repeats = case.repeats;
    }
    let megabytes = resident_mb("VmHWM:")? - resident_mb("RssFile:")? - buffers_mb;
    let megabytes = megabytes.max(0.0);
    println!("{} {megabytes}", cpu_seconds()? / f64::from(repeats));
    Ok(())
}

fn measure(name: &str) -> crate::Result<[f64; 2]> {
    let output = Command::new(std::env::current_exe()?).args(["--case", name]).output()?;
    let text = String::from_utf8(output.stdout)?;
    let failure = || format!("{name} failed: {}", String::from_utf8_lossy(&output.stderr));
    let (seconds, megabytes) = text.trim().split_once(' ').ok_or_else(failure)?;
    Ok([seconds.parse()?, megabytes.parse()?])
}

/// Ends the table of single figures, and prints that of growth.
pub(crate) fn print_table() -> crate::Result<()> {
    let what = "all-reduce of 64 MiB on 8 ranks, MB beyond the buffers";
    crate::tables::print_figure(what, measure(BEYOND_BUFFERS)?[1], "");
    println!("\n| Work | CPU time | Peak MB |\n|---|--:|--:|");
    let time = |seconds: f64| format!("{} ms", three_digits(seconds * 1e3));
    for alike in cases().chunk_by(|a, b| a.row == b.row) {
        let mut worst = [0f64; 2];
        for case in alike {
            let [seconds, megabytes] = measure(&case.name)?;
            worst = [worst[0].max(seconds), worst[1].max(megabytes)];
        }
        println!("| {} | {} | {:.0} |", alike[0].row, time(worst[0]), worst[1]);
    }
    Ok(())
}

/// The user and system time of all of this process's threads.
fn cpu_seconds() -> crate::Result<f64> {
    const TICKS_A_SECOND: f64 = 100.0;
    let stat = std::fs::read_to_string("/proc/self/stat")?;
    let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    let ticks = fields.skip(11).take(2).map(str::parse::<f64>);
    Ok(ticks.sum::<std::result::Result<f64, _>>()? / TICKS_A_SECOND)
}

fn resident_mb(field: &str) -> crate::Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line =
        status.lines().find_map(|line| line.strip_prefix(field)).ok_or("no memory figures")?;
    Ok(line.trim().trim_end_matches(" kB").parse::<f64>()? * 1024.0 / 1e6)
}
