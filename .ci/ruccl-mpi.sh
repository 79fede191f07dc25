# Sourced by the steps that use `ruccl mpi`. It builds the program, and gives their projects one target folder.
cargo build --quiet --locked -p ruccl-cli
PATH=$(cargo metadata --no-deps --format-version 1 | python3 -c 'import json, sys; print(json.load(sys.stdin)["target_directory"])')/debug:$PATH
. .ci/unoptimized.sh

# ends STATUS PATTERN COMMAND ARGUMENTS...: checks how `ruccl mpi COMMAND` ends, and leaves its text in $output.
ends() {
    local status=0
    output=$(ruccl mpi "$3" --quiet "${@:4}" 2>&1) || status=$?
    [[ $status = "$1" && $output == *$2* ]] && return
    printf 'ruccl mpi %s\nshould end with %s and "%s", but ended with %s and:\n%s\n' "${*:3}" "$1" "$2" $status "$output"
    exit 1
}

# eventually CONDITION: waits for it to hold, for up to a minute.
eventually() {
    for _ in {1..600}; do eval "$1" && return || sleep 0.1; done
    echo "this never held: $1" && exit 1
}
