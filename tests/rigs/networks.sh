#!/bin/sh
# Run in new network and mount namespaces. Each host gets a network namespace on one IPv6 bridge.
# Arguments: the hosts' names. The first has the address fd00::1, the second fd00::2, and so on.
set -eu
mount -t tmpfs networks /run
ip link add switch type bridge
ip link set switch up
number=0
for host; do
    number=$((number + 1))
    ip netns add "$host"
    ip link add "port$number" master switch up type veth peer name eth0 netns "$host"
    ip -netns "$host" address add "fd00::$number/64" dev eth0 nodad
    ip -netns "$host" link set eth0 up
    ip -netns "$host" link set lo up
    echo "fd00::$number $host" >>/run/hosts
done
echo "127.0.0.1 localhost" >>/run/hosts
mount --bind /run/hosts /etc/hosts
echo ready
exec cat
