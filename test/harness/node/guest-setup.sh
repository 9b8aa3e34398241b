#!/bin/sh
# Connects node-b to the cluster, at each boot. RUN_DIR, ADDRESS and GATEWAY come from the kernel's command line.
set -eu
mkdir -p /run/harness "$RUN_DIR"
share=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o "$share,ro" run "$RUN_DIR"
mount -t 9p -o "$share" logs /var/log
# The CNI library does not sync its cache, and an empty entry after a power cut keeps its sandbox from ever stopping.
mkdir -p /var/lib/cni
mount -t tmpfs cni /var/lib/cni

ip -batch - <<LINKS
link set eth0 name uplink0 up
address add $ADDRESS/24 dev uplink0
route add default via $GATEWAY
LINKS

# The kernel patches its busiest code for the first and the last user of some features, by way of a breakpoint. QEMU
# may go on running that breakpoint, which ends in "Oops: int3". So these features have a user from boot to power-off.
touch /run/harness/first-user
unshare --net=/run/harness/first-user sh -e <<'FIRST'
tc qdisc add dev lo clsact
tc filter add dev lo ingress u32 match u32 0 0
for hook in prerouting input forward output postrouting; do
  echo "table inet first { chain $hook { type filter hook $hook priority 0; }; }"
done | nft -f -
FIRST

cp /harness/service.sh /run/harness/
