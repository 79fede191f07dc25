use std::time::Duration;

use ruccl_plan::{Link, Switch, Topology};

use crate::topology;

fn receivers(text: &str, from: usize) -> Vec<(usize, u32)> {
    let topology = topology(text);
    let links = topology.links().filter(|link| link.from == from);
    links.map(|link| (link.to, link.bandwidth)).collect()
}

#[test]
fn each_shape_has_its_links() {
    assert_eq!(receivers("ring:5", 0), [(1, 1), (4, 1)]);
    assert_eq!(receivers("ring:2", 0), [(1, 1)]);
    assert_eq!(receivers("ring:1", 0), []);
    assert_eq!(receivers("line:5", 0), [(1, 1)]);
    assert_eq!(receivers("star:4", 0), [(1, 1), (2, 1), (3, 1)]);
    assert_eq!(receivers("star:4", 2), [(0, 1)]);
    assert_eq!(receivers("full:3", 1), [(0, 1), (2, 1)]);
    assert_eq!(receivers("torus:3x4", 3), [(0, 1), (2, 1), (7, 1), (11, 1)]);
    assert_eq!(receivers("cluster:2x2", 1), [(0, 12), (2, 1), (3, 1)]);
    for rank in 0..8 {
        let mut bandwidths: Vec<u32> = receivers("dgx1", rank).iter().map(|link| link.1).collect();
        bandwidths.sort_unstable();
        assert_eq!(bandwidths, [1, 1, 2, 2]);
    }
}

#[test]
fn bad_names_are_refused_with_the_choices() {
    for text in ["", "ring", "ring:", "ring:-1", "ring:2x2", "torus:4", "dgx1:8", "mesh:4"] {
        let message = text.parse::<Topology>().unwrap_err().to_string();
        assert!(message.contains("choose from ring:N"), "{text}: {message}");
    }
    for text in ["ring:0", "full:2049", "torus:0x3", "cluster:4x0", "torus:4294967296x4294967296"] {
        let message = text.parse::<Topology>().unwrap_err().to_string();
        assert!(message.contains("1 to 2048 ranks"), "{text}: {message}");
    }
}

#[test]
fn bad_parts_are_refused_and_change_nothing() {
    let mut line = topology("line:4");
    let refusals = [
        line.add_link(Link::new(0, 4, 1)),
        line.add_link(Link::new(2, 2, 1)),
        line.add_link(Link::new(0, 1, 0)),
        line.set_latency(Duration::from_secs(2)),
        line.add_switch(Switch::new("far", [0], [9], 1)),
        line.add_switch(Switch::new("shut", [0], [1], 0)),
        line.set_unit_bandwidth(f64::NAN),
        line.set_ranks_per_node(0),
        line.set_ranks_per_node(3),
    ];
    assert!(refusals.iter().all(Result::is_err), "{refusals:?}");
    assert_eq!(line, topology("line:4"));
}
