# Sourced by the steps that use `ruccl mpi`. It builds the program, and gives their projects one target folder.
cargo build --quiet --locked -p ruccl-cli
PATH=$(cargo metadata --no-deps --format-version 1 | python3 -c 'import json, sys; print(json.load(sys.stdin)["target_directory"])')/debug:$PATH
. .ci/unoptimized.sh
