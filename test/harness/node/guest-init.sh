#!/bin/sh
# The first process of node-b. RUN_DIR, ADDRESS and GATEWAY come from the kernel's command line.
set -eu
export PATH=/usr/local/bin:/usr/bin:/bin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t tmpfs run /run
mkdir -p /dev/pts /dev/shm /run/harness "$RUN_DIR"
mount -t devpts pts /dev/pts
share=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o "$share,ro" run "$RUN_DIR"
mount -t 9p -o "$share" logs /var/log
# The CNI library does not sync its cache, and an empty entry after a power cut keeps its sandbox from ever stopping.
mkdir -p /var/lib/cni
mount -t tmpfs cni /var/lib/cni
mount --make-rshared /
echo node-b >/proc/sys/kernel/hostname

ip -batch - <<LINKS
link set lo up
link set eth0 name uplink0 up
address add $ADDRESS/24 dev uplink0
route add default via $GATEWAY
LINKS

cp /harness/service.sh /run/harness/
mkfifo /run/harness/requests
# A shell for each connection; only the cluster's private network leads here.
busybox nc -ll -p 23 -e /usr/bin/sh &
exec sh /run/harness/service.sh serve
