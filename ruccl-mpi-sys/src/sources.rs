//! The files that `ruccl mpi` writes out as a package named `mpi-sys`. Cargo patches a package only
//! with one of the same name, and ruccl cannot publish under that name.

macro_rules! sources {
    ($($path:literal)*) => {
        /// The path and the text of each file under `src`, apart from this one and the tests.
        pub const SOURCES: &[(&str, &str)] = &[$(($path, include_str!($path))),*];
    };
}

sources! {
    "argument.rs" "attribute.rs" "claims.rs" "collective/mod.rs" "collective/reduction.rs"
    "collective/route.rs" "collective/shares.rs" "communicator.rs" "datatype/basic.rs"
    "datatype/build.rs" "datatype/items.rs" "datatype/mod.rs" "entry.rs" "error.rs" "group.rs"
    "handler.rs" "handles.rs" "heading.rs" "lib.rs" "link.rs" "memory.rs" "message.rs" "operator.rs"
    "process.rs" "regroup.rs" "request.rs" "requests.rs" "stack.rs" "sys/collectives.rs"
    "sys/communicators.rs" "sys/constants.rs" "sys/datatypes.rs" "sys/environment.rs"
    "sys/errors.rs" "sys/groups.rs" "sys/info.rs" "sys/messages.rs" "sys/mod.rs" "sys/reductions.rs"
    "sys/requests.rs" "sys/topologies.rs" "sys/types.rs" "topology.rs" "wire/bytes.rs"
    "wire/encoding.rs" "wire/mod.rs"
}
