#!/bin/bash
# Runs what scripts/pack_cuda.sh has packed, where it is named `run`. Stops at the first failure.
set -euo pipefail
cd "$(dirname "$0")"

./ruccl devices
./hardware --ignored

# Eight ranks on one GPU, and then on all of them.
bench=(./ruccl bench all-reduce --device cuda --ranks 8 --min-bytes 1K --max-bytes 64M)
visible=${CUDA_VISIBLE_DEVICES:-0}
CUDA_VISIBLE_DEVICES=${visible%%,*} "${bench[@]}"
"${bench[@]}"

# This comes last, since many hosts do not let compute-sanitizer attach. Some driver calls fail by
# design, such as enabling peer access a second time, and the two largest tests would take too long.
sanitizer=$(find sanitizer -type f -name compute-sanitizer | head -n 1)
for tool in memcheck initcheck; do
    "$sanitizer" --tool "$tool" --error-exitcode 1 --report-api-errors no \
        ./hardware --ignored --test-threads 1 --skip gibibytes --skip whole_conformance_grid
done
