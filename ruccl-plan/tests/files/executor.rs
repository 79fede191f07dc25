//! A model of MSCCL++'s loader and kernel, for the operations that ruccl writes. It shares no code with
//! the library, and sees what the reader does not: the threads of a block, where packets lie in
//! scratch, and calls that follow each other while some ranks lag.

use std::collections::{HashMap, VecDeque};

use ruccl_plan::{Area, Chunk, Plan};
use serde_json::Value;

use crate::oracle::Memory;

/// The words in a chunk, call by call. The size changes, and with it the layout of scratch.
const CHUNK_WORDS: [usize; 4] = [2, 3, 2, 3];

/// The threads of a block. The first also signals and waits.
const THREADS: usize = 2;

/// Where the second half of a double scratch starts.
const HALF: usize = 1 << 40;

/// One end of a channel: its type, its rank, its peer, and how many like it the rank lists before.
type Channel = (bool, usize, usize, usize);

/// An operation whose ids have been looked up.
struct Op {
    name: String,
    is_port: bool,
    size: usize,
    sources: Vec<Chunk>,
    destination: Option<Chunk>,
    channels: Vec<Channel>,
    semaphores: Vec<usize>,
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn number(value: &Value) -> usize {
    value.as_u64().unwrap() as usize
}

/// The lists called `key` of those `entries` whose `type_key` is `kind`, joined.
fn of_type(entries: &Value, type_key: &str, kind: &Value, key: &str) -> Vec<usize> {
    let entries = entries.as_array().unwrap().iter().filter(|entry| entry[type_key] == *kind);
    entries.flat_map(|entry| list(&entry[key])).map(number).collect()
}

fn load(gpu: &Value, block: &Value, op: &Value, node_size: usize) -> Op {
    let (rank, kind) = (number(&gpu["id"]), &op["channel_type"]);
    let is_port = kind == "port";
    let check_peer = |peer: usize| assert_eq!(is_port, peer / node_size != rank / node_size);
    let operand = |operand: &Value| {
        let (owner, buffer) = match operand.get("buffer_id") {
            None => (rank, &operand["type"]),
            Some(id) => {
                let refs = &block["remote_buffer_refs"];
                let ids = of_type(refs, "access_channel_type", kind, "remote_buffer_ids");
                let remote = &gpu["remote_buffers"][ids[number(id)]];
                assert!(ids.len() <= 16 && list(&remote["access_channel_types"]).contains(kind));
                check_peer(number(&remote["rank"]));
                (number(&remote["rank"]), &remote["type"])
            }
        };
        let area = [Area::Input, Area::Output, Area::Scratch]
            ["ios".find(buffer.as_str().unwrap()).unwrap()];
        assert!(area == Area::Scratch || (owner == rank && !is_port), "this needs a base address");
        Chunk::new(owner, area, number(&operand["index"]))
    };
    let channel = |id: &Value| {
        let ids = of_type(&block["channels"], "channel_type", kind, "channel_ids");
        let peers = of_type(&gpu["channels"], "channel_type", kind, "connected_to");
        let (before, peer) = (&peers[..ids[number(id)]], peers[ids[number(id)]]);
        assert!(ids.len() <= 16);
        check_peer(peer);
        (is_port, rank, peer, before.iter().filter(|&&it| it == peer).count())
    };
    assert!(list(&op["src_buff"]).len() <= 10 && list(&op["dst_buff"]).len() <= 1);
    assert!(
        list(&op["semaphore_ids"])
            .iter()
            .all(|id| gpu["semaphores"][number(id)]["init_value"] == 0)
    );
    Op {
        name: op["name"].as_str().unwrap().to_owned(),
        is_port,
        size: op["src_buff"][0]["size"].as_u64().unwrap_or(0) as usize,
        sources: list(&op["src_buff"]).iter().map(operand).collect(),
        destination: list(&op["dst_buff"]).first().map(operand),
        channels: list(&op["channel_ids"]).iter().map(channel).collect(),
        semaphores: list(&op["semaphore_ids"]).iter().map(number).collect(),
    }
}

struct Block {
    rank: usize,
    ops: Vec<Op>,
    /// For each thread, the operations that it has done in this call.
    done: [usize; THREADS],
    /// Whether the first thread has handed its operation to the port, and waits for a flush.
    is_flushing: bool,
}

/// What a rank's proxy has been asked to do: a block, an operation of it, and a call.
type Request = (usize, usize, usize);

struct Machine<'a> {
    is_double: bool,
    /// The call that each rank is in.
    calls: Vec<usize>,
    /// For each call and each word of a chunk, the callers' buffers.
    buffers: Vec<Vec<Memory<'a>>>,
    scratch: HashMap<(usize, usize), u64>,
    signals: HashMap<Channel, usize>,
    semaphores: HashMap<(usize, usize), usize>,
    proxies: Vec<VecDeque<Request>>,
}

/// A packet is a word of payload and then this.
fn flag(call: usize) -> u64 {
    call as u64 + 1
}

impl Machine<'_> {
    fn half(&self, call: usize) -> usize {
        if self.is_double && call % 2 == 1 { HALF } else { 0 }
    }

    fn read(&self, call: usize, first: Chunk, word: usize) -> u64 {
        let (words, at) = (CHUNK_WORDS[call], first.index * CHUNK_WORDS[call] + word);
        match first.area {
            Area::Scratch => {
                self.scratch.get(&(first.rank, self.half(call) + at)).map_or(0, |it| *it)
            }
            _ => self.buffers[call][at % words].get(Chunk { index: at / words, ..first }),
        }
    }

    fn write(&mut self, call: usize, first: Chunk, word: usize, value: u64) {
        let (words, at) = (CHUNK_WORDS[call], first.index * CHUNK_WORDS[call] + word);
        match first.area {
            Area::Scratch => _ = self.scratch.insert((first.rank, self.half(call) + at), value),
            _ => self.buffers[call][at % words].set(Chunk { index: at / words, ..first }, value),
        }
    }

    /// Moves these words of `op`, unless a packet that it needs has not come.
    fn move_words(&mut self, call: usize, op: &Op, words: impl Iterator<Item = usize>) -> bool {
        let packets = |first: Chunk| Chunk { index: 2 * first.index, ..first };
        let (first_packet, makes_packets) = match &*op.name {
            "copy" | "re" | "put" | "pwsf" => (usize::MAX, false),
            "cpkt" | "ppkt" => (usize::MAX, true),
            "upkt" => (0, false),
            "rppkt" => (0, true),
            "repkt" => (1, false),
            name => panic!("{name} is not modelled"),
        };
        let mut sums = Vec::new();
        for word in words {
            let mut sum = 0u64;
            for (nth, &source) in op.sources.iter().enumerate() {
                sum = sum.wrapping_add(match nth >= first_packet {
                    true if self.read(call, packets(source), 2 * word + 1) != flag(call) => {
                        return false;
                    }
                    true => self.read(call, packets(source), 2 * word),
                    false => self.read(call, source, word),
                });
            }
            sums.push((word, sum));
        }
        let to = op.destination.unwrap();
        // The kernel forgets the half when it sends plain data.
        assert!(!self.is_double || makes_packets || to.rank == op.sources[0].rank);
        for (word, sum) in sums {
            if makes_packets {
                self.write(call, packets(to), 2 * word, sum);
                self.write(call, packets(to), 2 * word + 1, flag(call));
            } else {
                self.write(call, to, word, sum);
            }
        }
        true
    }

    fn has_packets(&self, call: usize, op: &Op) -> bool {
        let first = Chunk { index: 2 * op.sources[0].index, ..op.sources[0] };
        (0..op.size * CHUNK_WORDS[call])
            .all(|word| self.read(call, first, 2 * word + 1) == flag(call))
    }

    fn signal(&mut self, op: &Op) {
        for &(is_port, from, to, nth) in &op.channels {
            *self.signals.entry((is_port, to, from, nth)).or_default() += 1;
        }
    }

    /// Lets a thread do its next operation, if it can.
    fn step(&mut self, blocks: &mut [Block], index: usize, thread: usize) -> bool {
        let Block { rank, ops, done, is_flushing } = &mut blocks[index];
        let (rank, at, call) = (*rank, done[thread], self.calls[*rank]);
        let Some(op) = ops.get(at).filter(|_| call < CHUNK_WORDS.len()) else { return false };
        let all_are_here = done.iter().all(|&other| other >= at);
        let is_done = match &*op.name {
            "nop" => all_are_here,
            "rppkt" if op.is_port && !(all_are_here && self.has_packets(call, op)) => false,
            _ if thread > 0 && (op.is_port || op.sources.is_empty()) => true,
            "wait" => take(&mut self.signals, op.channels.iter().copied()),
            "sem_acquire" => take(&mut self.semaphores, op.semaphores.iter().map(|&id| (rank, id))),
            "sem_release" => {
                op.semaphores
                    .iter()
                    .for_each(|&id| *self.semaphores.entry((rank, id)).or_default() += 1);
                true
            }
            "pwsf" if *is_flushing => {
                *is_flushing = self.proxies[rank].contains(&(index, at, call));
                !*is_flushing
            }
            "pwsf" | "rppkt" | "signal" if op.is_port => {
                self.proxies[rank].push_back((index, at, call));
                *is_flushing = op.name == "pwsf";
                done[thread] += usize::from(!*is_flushing);
                return true;
            }
            "signal" => {
                self.signal(op);
                true
            }
            _ => {
                assert!(!op.is_port, "{} is not for ports", op.name);
                // No word stays with the same thread from one operation to the next.
                let words = 0..op.size * CHUNK_WORDS[call];
                self.move_words(call, op, words.filter(|word| (word + at) % THREADS == thread))
            }
        };
        done[thread] += usize::from(is_done);
        is_done
    }

    fn step_proxy(&mut self, blocks: &[Block], rank: usize) -> bool {
        let Some((block, at, call)) = self.proxies[rank].pop_front() else { return false };
        let op = &blocks[block].ops[at];
        if let Some(to) = op.destination {
            assert_eq!(to.rank, op.channels[0].2);
            assert!(self.move_words(call, op, 0..op.size * CHUNK_WORDS[call]), "packets were lost");
        }
        if op.name != "rppkt" {
            self.signal(op);
        }
        true
    }

    /// Starts a rank's next call, if it has ended this one.
    fn step_stream(&mut self, blocks: &mut [Block], rank: usize) -> bool {
        let mut own = blocks.iter().filter(|block| block.rank == rank);
        let has_ended = self.calls[rank] < CHUNK_WORDS.len()
            && own.all(|block| block.done == [block.ops.len(); THREADS]);
        if has_ended {
            self.calls[rank] += 1;
            blocks.iter_mut().filter(|it| it.rank == rank).for_each(|it| it.done = [0; THREADS]);
        }
        has_ended
    }
}

/// Takes one from each of these counters, if all have one.
fn take<K: Eq + std::hash::Hash>(
    counters: &mut HashMap<K, usize>,
    keys: impl Iterator<Item = K> + Clone,
) -> bool {
    let is_ready = keys.clone().all(|key| counters.get(&key) > Some(&0));
    keys.filter(|_| is_ready).for_each(|key| *counters.get_mut(&key).unwrap() -= 1);
    is_ready
}

#[derive(Clone, Copy)]
enum Actor {
    Thread(usize, usize),
    Proxy(usize),
    Stream(usize),
}

/// Runs `json` for several calls in the order that `seed` picks, and panics unless each computes what
/// `plan` does.
pub(crate) fn check(json: &str, plan: &Plan, seed: u64) {
    let file: Value = serde_json::from_str(json).unwrap();
    let ranks = plan.spec().ranks;
    let mut blocks = Vec::new();
    for (rank, gpu) in list(&file["gpus"]).iter().enumerate() {
        for block in list(&gpu["threadblocks"]) {
            let node_size = plan.spec().ranks_per_node.unwrap_or(ranks);
            let ops: Vec<_> =
                list(&block["ops"]).iter().map(|it| load(gpu, block, it, node_size)).collect();
            assert!(ops.len() <= 64);
            blocks.push(Block { rank, ops, done: [0; THREADS], is_flushing: false });
        }
    }
    let buffers = |(call, &words): (u64, &usize)| {
        (0..words as u64).map(|word| Memory::new(plan, call << 8 | word)).collect()
    };
    let mut machine = Machine {
        is_double: file["use_double_scratch_buffer"] == true,
        calls: vec![0; ranks],
        buffers: (0..).zip(&CHUNK_WORDS).map(buffers).collect(),
        scratch: HashMap::new(),
        signals: HashMap::new(),
        semaphores: HashMap::new(),
        proxies: vec![VecDeque::new(); ranks],
    };

    let threads =
        (0..blocks.len()).flat_map(|it| (0..THREADS).map(move |id| Actor::Thread(it, id)));
    let others = (0..ranks).flat_map(|rank| [Actor::Proxy(rank), Actor::Stream(rank)]);
    let mut actors: Vec<_> = threads.chain(others).collect();
    fastrand::Rng::with_seed(seed).shuffle(&mut actors);
    let mut step = |actor: Actor| match actor {
        Actor::Thread(block, thread) => machine.step(&mut blocks, block, thread),
        Actor::Proxy(rank) => machine.step_proxy(&blocks, rank),
        Actor::Stream(rank) => machine.step_stream(&mut blocks, rank),
    };
    // A fixed priority lets some run far ahead of others, which is what shows a race.
    while actors.iter().any(|&actor| step(actor)) {}

    assert_eq!(machine.calls, vec![CHUNK_WORDS.len(); ranks], "deadlock");
    assert!(machine.signals.values().chain(machine.semaphores.values()).all(|&left| left == 0));
    machine.buffers.iter().flatten().for_each(Memory::assert_right);
}
