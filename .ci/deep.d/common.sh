# Sourced by the slow checks. None of their builds is repeated or debugged, and optimising them
# would take longer than it saves.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
export CARGO_INCREMENTAL=0 CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_PROFILE_DEV_DEBUG=0

# install_packages PACKAGE...: installs those of Debian's packages that are missing.
install_packages() {
    dpkg -s "$@" >/dev/null 2>&1 && return
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@" >/dev/null
}

# use_rust VERSION [PACKAGE...]: puts conda-forge's Rust on the path, with these packages of it.
use_rust() {
    local version=$1 prefix=$PWD/target/deep/rust-$1
    shift
    if [ ! -e "$prefix/installed" ]; then
        rm -rf "$prefix"
        # Its only other dependency is a C compiler, and the system's will do.
        micromamba create --quiet --yes --no-deps --prefix "$prefix" --channel conda-forge \
            "rust=$version" "rust-std-x86_64-unknown-linux-gnu=$version" "${@/%/=$version}" >/dev/null
        touch "$prefix/installed"
    fi
    export PATH=$prefix/bin:$PATH CARGO_TARGET_DIR=$PWD/target/deep/build-$version
    export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=cc
    rustc --version | grep -F "rustc $version"
}

# One toolchain for the other targets and the sanitizers, with the same settings, so that those
# checks share their build scripts and macros. RUSTC_BOOTSTRAP unlocks the sanitizers.
use_cross_rust() {
    export RUSTC_BOOTSTRAP=1
    use_rust 1.94.0 rust-src rust-std-aarch64-unknown-linux-gnu rust-std-aarch64-apple-darwin \
        rust-std-x86_64-pc-windows-msvc
}

# The random programs of tests/, without the rest of the suite.
random_programs=(--package ruccl-random-programs --test random_programs --target x86_64-unknown-linux-gnu)

# `cargo test`, which fails if its filters have stopped matching any test.
run_tests() {
    local log
    log=$(mktemp)
    cargo test --quiet --locked "$@" | tee "$log"
    grep -q "^test result: ok. [1-9]" "$log"
    rm "$log"
}
