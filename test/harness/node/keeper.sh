#!/bin/sh
# Owns all that a test cluster takes from the host: the lock, a directory, cgroups and namespaces. It gives them back
# when its standard input closes, which happens however the process that started it ends.
#   keeper.sh TMP_DIR LOG_DIR
set -eu
tmp=$1 logs=$2 here=$(dirname "$0")

# Removes a run's directory and the cgroups that it lists. Processes take a moment to leave their cgroups.
remove_run() {
  [ ! -f "$1/cgroups" ] || while read -r cgroup; do
    for _ in $(seq 100); do
      [ -d "$cgroup" ] || break
      find "$cgroup" -depth -type d -exec rmdir {} + 2>/dev/null || sleep 0.1
    done
  done <"$1/cgroups"
  [ ! -f "$1/controllers" ] || while read -r controller; do
    echo "-$controller" >/sys/fs/cgroup/cgroup.subtree_control || true
  done <"$1/controllers"
  rm -rf --one-file-system "$1"
}

make_cgroup() {
  mkdir "$1"
  # Under cgroup v1 a new cpuset is empty, and takes no process.
  for file in cpuset.cpus cpuset.mems; do
    [ ! -f "$1/$file" ] || cat "$1/../$file" >"$1/$file"
  done
}

make_cgroup_v2() {
  for controller in cpu cpuset memory pids hugetlb; do
    grep -qw $controller /sys/fs/cgroup/cgroup.controllers || continue
    grep -qw $controller /sys/fs/cgroup/cgroup.subtree_control && continue
    echo $controller >>"$run/controllers"
    echo "+$controller" >/sys/fs/cgroup/cgroup.subtree_control
  done
  # Our own cgroup has processes, so it could not hand controllers down.
  echo "/sys/fs/cgroup/$name" >"$run/cgroups"
  mkdir "/sys/fs/cgroup/$name"
}

make_cgroups_v1() {
  while IFS=: read -r _ controllers path; do
    parent=/sys/fs/cgroup/${controllers#name=}$path
    [ -n "$controllers" ] && [ -d "$parent" ] || continue
    echo "$parent/$name" >>"$run/cgroups"
    make_cgroup "$parent/$name"
  done </proc/self/cgroup
}

finish() {
  set +e
  # The end of a PID namespace's first process is the end of all the others, and unshare waits for that.
  [ -z "$unshare" ] || { kill -KILL "${init:-$unshare}"; wait "$unshare"; } 2>/dev/null
  remove_run "$run"
}

lock=$tmp/nodealloc-cluster.lock
[ -e "$lock" ] || : >>"$lock"
exec 9<"$lock"
flock --nonblock 9 || { echo queued; flock 9; }
# Fails, and so ends this script, if the run was given up while it queued.
echo locked

# Only a keeper that was itself killed leaves one of these.
for stale in "$tmp"/nodealloc-cluster.??????; do
  if [ -d "$stale" ] && [ ! -L "$stale" ] && [ -O "$stale" ]; then remove_run "$stale"; fi
done

unshare='' init=''
run=$(mktemp -d "$tmp/nodealloc-cluster.XXXXXX")
name=$(basename "$run")
trap finish EXIT
trap 'exit 1' HUP INT PIPE TERM
if [ -f /sys/fs/cgroup/cgroup.controllers ]; then make_cgroup_v2; else make_cgroups_v1; fi
# By default the whole cluster would weigh as much as one busy thread beside it, and its tests would time out.
while read -r cgroup; do
  [ ! -f "$cgroup/cpu.shares" ] || echo 6144 >"$cgroup/cpu.shares"
  [ ! -f "$cgroup/cpu.weight" ] || echo 600 >"$cgroup/cpu.weight"
done <"$run/cgroups"

mkdir -p "$logs"
mkfifo "$run/started"
setpriv --pdeathsig KILL sh -ec '
  while read -r cgroup; do echo $$ >"$cgroup/cgroup.procs"; done <"$1/cgroups"
  exec unshare --net --mount --pid --uts --ipc --cgroup --kill-child sh "$0" "$@"
' "$here/init.sh" "$run" "$logs" >"$run/started" 9<&- &
unshare=$!
read -r init <"$run/started"
# As under systemd, the services weigh as one against the pods. In the node's root cgroup each of their threads would
# weigh that much, and under cgroup v2 a cgroup that hands controllers down may hold no process at all.
while read -r cgroup; do
  make_cgroup "$cgroup/services"
  # The first process may be forking its service manager just now.
  while read -r pid <"$cgroup/cgroup.procs"; do echo "$pid" >"$cgroup/services/cgroup.procs"; done
done <"$run/cgroups"
echo "started $init $run"
cat >/dev/null
