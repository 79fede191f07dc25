# Sourced by the steps that build candle, burn or MPI's bindings, which then share what they build.
# Optimising it all would take longer than it saves, so only the two hot loops are.
export CARGO_TARGET_DIR=$PWD/target/unoptimized CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_PROFILE_DEV_DEBUG=0
fast_fold=(--config profile.dev.package.ruccl-core.opt-level=1)
fast_matmul=(--config profile.dev.package.gemm-f32.opt-level=2)
