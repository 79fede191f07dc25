//! Random datatypes, against the type maps that the standard defines them by.

use std::sync::Arc;

use fastrand::Rng;

use super::{Datatype, Piece, basic};

/// Each basic element's name, offset and size.
type TypeMap = Vec<(&'static str, isize, isize)>;

fn of(name: &str) -> Arc<Datatype> {
    Arc::new(Datatype::of(basic::named(name)))
}

fn repeat(map: &TypeMap, extent: isize, count: usize, offset: isize) -> TypeMap {
    let item =
        |item| map.iter().map(move |&(name, at, size)| (name, offset + item * extent + at, size));
    (0..count as isize).flat_map(item).collect()
}

fn random(rng: &mut Rng, depth: usize) -> (Arc<Datatype>, TypeMap) {
    if depth == 0 {
        let name = ["MPI_INT", "MPI_INT", "MPI_FLOAT", "MPI_DOUBLE"][rng.usize(..4)];
        return (of(name), vec![(name, 0, of(name).extent)]);
    }
    let (mut pieces, mut map) = (Vec::new(), Vec::new());
    for _ in 0..rng.usize(..4) {
        let (inner, count, offset) = (rng.usize(..depth), rng.usize(..4), rng.isize(-8..24) * 4);
        let (datatype, old) = random(rng, inner);
        map.extend(repeat(&old, datatype.extent, count, offset));
        pieces.push(Ok(Piece { offset: offset as i128, count, datatype }));
    }
    (Arc::new(Datatype::build(pieces.len(), pieces.into_iter()).unwrap()), map)
}

#[test]
fn blocks_and_bounds_are_those_of_the_type_map() {
    for seed in 0..500 {
        let (datatype, map) = random(&mut Rng::with_seed(seed), 3);
        let all = repeat(&map, datatype.extent, 3, 0);
        let bytes = Vec::from_iter(all.iter().flat_map(|&(_, at, size)| at..at + size));
        assert_eq!(Vec::from_iter(datatype.blocks(3).flatten()), bytes, "seed {seed}");

        let mut own = bytes[..datatype.size].to_vec();
        own.sort_unstable();
        let bounds = own.first().zip(own.last()).map_or(0..0, |(first, last)| *first..last + 1);
        assert_eq!(datatype.true_bounds, bounds, "seed {seed}");
        assert_eq!(datatype.overlaps, own.windows(2).any(|it| it[0] == it[1]), "seed {seed}");
    }
}

#[test]
fn a_signature_lists_the_basic_types_of_the_type_map() {
    for seed in 0..500 {
        let (datatype, map) = random(&mut Rng::with_seed(seed), 3);
        let bytes = |(number, len)| std::iter::repeat_n(number, len);
        let due = map
            .iter()
            .flat_map(|&(name, _, size)| bytes((basic::named(name).number, size as usize)));
        assert!(datatype.signature().runs.into_iter().flat_map(bytes).eq(due), "seed {seed}");
    }
}

#[test]
fn a_subarray_covers_its_block_and_extends_over_the_whole_array() {
    let block = of("MPI_INT").subarray(&[[5, 2, 1], [4, 2, 2]]).unwrap();
    assert_eq!((block.blocks, block.lower_bound, block.extent), (vec![44..52, 64..72], 0, 80));
}

#[test]
fn a_struct_is_padded_unless_it_is_resized() {
    let pair = Datatype::pair("MPI_DOUBLE_INT", "MPI_DOUBLE");
    assert_eq!((pair.size, pair.extent as usize), (12, size_of::<(f64, i32)>()));
    let piece = Piece { offset: 0, count: 2, datatype: Arc::new(pair.resized(-2, 15)) };
    assert!(!pair.resized(0, 12).overlaps(3) && pair.resized(0, 8).overlaps(2));
    let two = Datatype::build(1, [Ok(piece)].into_iter()).unwrap();
    assert_eq!((two.lower_bound, two.extent, two.true_bounds), (-2, 30, 0..27));
}

#[test]
fn huge_datatypes_are_cheap_if_dense_and_otherwise_refused() {
    let many = |datatype| {
        Datatype::build(
            1,
            [Ok(Piece { offset: 0, count: i32::MAX as usize, datatype })].into_iter(),
        )
    };
    let dense = Arc::new(many(of("MPI_DOUBLE")).unwrap());
    assert_eq!(dense.blocks.len(), 1);
    assert!(many(dense).unwrap_err().text.contains("beyond any address"));
    assert!(many(Arc::new(of("MPI_INT").resized(0, 8))).unwrap_err().text.contains("the limit"));
}
