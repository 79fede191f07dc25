#!/bin/bash
# Runs four ranks as two hosts, which are network namespaces joined by one veth link, over TCP.
# It checks that they end with the weights of threads, and that the link's own counters agree with
# `inter_node_bytes`. It needs root, iproute2 and Open MPI. Nothing can leave the two namespaces.
#
#   cargo build -p ruccl-mpi --example train --example traffic
#   scripts/two_hosts.sh target/debug/examples
set -euo pipefail

examples=$(realpath "${1:?usage: scripts/two_hosts.sh FOLDER_OF_EXAMPLES}")
work=$(mktemp -d)
a=ruccl-$$-a b=ruccl-$$-b
made=()
clean_up() {
    for host in "${made[@]}"; do
        ip netns pids "$host" | xargs --no-run-if-empty kill || true
        ip netns delete "$host"
    done
    rm -rf "$work"
}
trap clean_up EXIT

for host in "$a" "$b"; do
    ip netns add "$host"
    made+=("$host")
done
ip -n "$a" link add wire type veth peer name wire netns "$b"
echo "127.0.0.1 localhost" >"$work/hosts"
for number in 1 2; do
    host=${made[number - 1]} address=192.0.2.$number
    echo "$address $host" >>"$work/hosts"
    ip -n "$host" address add "$address/24" dev wire
    ip -n "$host" link set wire up
    ip -n "$host" link set lo up
done

# on HOST COMMAND...: stands in for ssh. MPI tells machines apart by their names.
cat >"$work/on" <<'ON'
#!/bin/sh
host=$1
shift
exec ip netns exec "$host" unshare --uts sh -c \
    "hostname $host && mount --bind '$(dirname "$0")/hosts' /etc/hosts && $*"
ON
chmod +x "$work/on"

launch() {
    "$work/on" "$a" mpirun --allow-run-as-root --timeout 300 --bind-to none --host "$a:2,$b:2" -n 4 \
        --mca plm_rsh_agent "$work/on" --mca oob_tcp_if_include wire --mca rtc ^hwloc \
        --mca pml ob1 --mca btl self,vader,tcp --mca btl_tcp_if_include wire \
        --mca mpi_yield_when_idle 1 "$(printf '%q ' "$@")"
}

bytes_on_link() {
    ip netns exec "$a" cat /sys/class/net/wire/statistics/{rx,tx}_bytes | { read -r rx; read -r tx; echo $((rx + tx)); }
}

for strategy in direct hierarchical; do
    on_threads=$("$examples/train" threads 4 "$strategy" 2)
    on_hosts=$(launch "$examples/train" mpi "$strategy")
    diff <(echo "$on_threads") <(echo "$on_hosts")
    echo "$strategy: the weights of threads; $(grep -o "loss [^,]*" <<<"$on_hosts")"
done

declare -A counted
for strategy in direct hierarchical; do
    before=$(bytes_on_link)
    said=$(launch "$examples/traffic" "$strategy")
    counted[$strategy]=$(($(bytes_on_link) - before))
    read -r algorithm reported <<<"$said"
    echo "$algorithm all-reduce: $reported inter_node_bytes, ${counted[$strategy]} on the link"
    # The link also carries the launch, and the headers of MPI, TCP, IP and Ethernet.
    [ "$algorithm" = "$strategy" ]
    ((counted[$strategy] >= reported && counted[$strategy] <= reported * 105 / 100))
done
((counted[hierarchical] < counted[direct]))
