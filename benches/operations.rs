//! Each operation on four ranks with one caller: its overhead, in the caches, and in memory.

use criterion::{Criterion, Throughput};
use ruccl_inprocess::{Collective, PointToPointTransfer, Strategy};
use ruccl_tests::{Trial, cpu_group};

const RANKS: usize = 4;

/// The bytes in a rank's larger buffer.
const SIZES: [usize; 3] = [32, 64 << 10, 16 << 20];

pub(crate) fn collectives(criterion: &mut Criterion) {
    for &collective in Collective::ALL {
        let mut group = criterion.benchmark_group(collective.to_string());
        let shares = collective.input_shares(0, RANKS).max(collective.output_shares(0, RANKS));
        let strategies: &[Strategy] = match collective {
            Collective::Scan => &[Strategy::Direct],
            _ => &[Strategy::Direct, Strategy::Ring, Strategy::Hierarchical],
        };
        for bytes in SIZES {
            group.throughput(Throughput::Bytes(bytes as u64));
            // Out of place where it can be, so that the values stay as they are.
            let len = bytes / size_of::<f64>() / shares;
            let mut trial = None;
            for &strategy in strategies {
                let ranks = cpu_group(RANKS).with_strategy(strategy).with_ranks_per_node(2);
                group.bench_function(format!("{strategy}/{bytes}"), |bencher| {
                    let make = || Trial::forms(collective, RANKS, len).swap_remove(0);
                    let trial = trial.get_or_insert_with(make);
                    bencher.iter(|| trial.call(&ranks).unwrap());
                });
            }
        }
    }
}

pub(crate) fn send_recv(criterion: &mut Criterion) {
    let (mut group, ranks) = (criterion.benchmark_group("send_recv"), cpu_group(2));
    for bytes in SIZES {
        let mut buffers = [vec![1u8; bytes], vec![2; bytes]];
        let transfer = PointToPointTransfer::new(0, 0..bytes, 1, 0);
        group.throughput(Throughput::Bytes(bytes as u64));
        group.bench_function(bytes.to_string(), |bencher| {
            bencher.iter(|| ranks.send_recv_within(&mut buffers, &transfer).unwrap());
        });
    }
}
