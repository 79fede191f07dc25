#!/bin/bash
# Packs the CUDA tests, the ruccl program and compute-sanitizer for a GPU host that has no Rust.
# The host needs this machine's architecture, and a C library at least as new as this one's.
#
# Usage: scripts/pack_cuda.sh [ARCHIVE [CARGO_PROFILE]]
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
archive=$(realpath -m "${1:-$root/target/ruccl-gpu.tar.gz}")
profile=${2:-release}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
pack=$work/ruccl-gpu
mkdir -p "$pack" "$(dirname "$archive")"
cd "$root"

cargo build --locked --profile "$profile" --bin ruccl --test hardware \
    --message-format json-render-diagnostics >"$work/built"
for name in ruccl hardware; do
    cp "$(sed -n "s|.*\"executable\":\"\([^\"]*/$name\(-[0-9a-f]*\)\?\)\".*|\1|p" "$work/built")" \
        "$pack/$name"
done

python3 -m pip install --quiet --no-deps --target "$pack/sanitizer" \
    nvidia-cuda-sanitizer-api==13.0.85
cp scripts/run_on_gpu.sh "$pack/run"

tar -C "$work" -czf "$archive" ruccl-gpu
echo "On the GPU host: tar -xzf $(basename "$archive") && ruccl-gpu/run"
