#!/bin/bash
# Runs a command on each of two machines, `one` and `two`, which are network namespaces joined by a cable.
# Start it in namespaces of its own: unshare -Urnmpf --mount-proc --kill-child two_machines.sh FOLDER COMMAND...
# FOLDER gets each machine's output, and its exit status if it ends within five seconds of the other.
set -e
folder=$1
shift
printf '127.0.0.1 localhost\n10.0.0.1 one\n10.0.0.2 two\n' > "$folder/hosts"
rm -f "$folder"/{one,two}.status
mount --bind "$folder/hosts" /etc/hosts
mount -t tmpfs tmpfs /run
ip netns add one
ip netns add two
ip link add eth0 netns one type veth peer name eth0 netns two

machine() {
    name=$1
    ip -n "$name" address add "$2/24" dev eth0
    ip -n "$name" link set eth0 up
    ip -n "$name" link set lo up
    shift 2
    status=0
    nsenter --net="/run/netns/$name" unshare --uts bash -c 'hostname "$0" && exec "$@"' "$name" "$@" \
        > "$folder/$name.log" 2>&1 || status=$?
    echo "$status" > "$folder/$name.status"
}
machine one 10.0.0.1 "$@" &
machine two 10.0.0.2 "$@" &
wait -n
for _ in {1..50}; do
    [[ -e $folder/one.status && -e $folder/two.status ]] || sleep 0.1
done
