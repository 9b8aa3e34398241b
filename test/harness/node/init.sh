#!/bin/sh
# The first process of node-a. It gives the node its own /run, /var/lib, /var/log, cgroups and network, prints its
# process ID on the host, and then runs services.
#   init.sh RUN_DIR LOG_DIR
set -eu
run=$1 logs=$2 here=$(dirname "$0")

read -r host_pid _ </proc/self/stat
mount -t proc proc /proc
echo node-a >/proc/sys/kernel/hostname

if [ -f /sys/fs/cgroup/cgroup.controllers ]; then
  mount -t sysfs sysfs /sys
  mount -t cgroup2 cgroup2 /sys/fs/cgroup
else
  mount -t sysfs sysfs /sys
  mount -t tmpfs cgroups /sys/fs/cgroup
  while IFS=: read -r _ controllers _; do
    [ -n "$controllers" ] || continue
    dir=/sys/fs/cgroup/${controllers#name=}
    grep -q "^$dir/" "$run/cgroups" || continue
    mkdir "$dir"
    case $controllers in name=*) controllers=none,$controllers ;; esac
    mount -t cgroup -o "$controllers" cgroup "$dir"
  done </proc/self/cgroup
fi

mkdir "$run/lib" "$run/tunables"
mount --bind "$logs" /var/log
mount --bind "$run/lib" /var/lib
mount -t tmpfs run /run
# The runtime syncs every layer that it unpacks, which only costs time here.
mkdir /var/lib/containerd /run/harness
mount -t tmpfs containerd /var/lib/containerd

# No namespace covers these, and kubelet sets them unless they already read as it wants.
while read -r tunable wanted; do
  [ -e "/proc/sys/$tunable" ] || continue
  stand_in=$run/tunables/$(basename "$tunable")
  echo "$wanted" >"$stand_in"
  mount --bind "$stand_in" "/proc/sys/$tunable"
done <<TUNABLES
kernel/keys/root_maxbytes 25000000
kernel/keys/root_maxkeys 1000000
kernel/panic 10
kernel/panic_on_oops 1
vm/overcommit_memory 1
vm/panic_on_oom 0
TUNABLES
mount --make-rshared /

cp "$here/service.sh" /run/harness/
mkfifo /run/harness/requests
echo "$host_pid"
exec sh /run/harness/service.sh serve >>/var/log/init.log 2>&1
