#!/bin/sh
# Measures the disk beneath a directory with fio, and prints its entry for disk.devices. Run it on the node while the
# disk is otherwise idle. It writes only to one scratch file in that directory, which it removes.
#   measure-disk.sh DIRECTORY [SECONDS_FOR_EACH_OF_FOUR_LOADS] [SIZE_OF_THE_FILE]
set -eu
fail() { printf 'measure-disk.sh: %s\n' "$*" >&2; exit 1; }

[ $# -ge 1 ] && [ $# -le 3 ] || fail 'usage: measure-disk.sh DIRECTORY [SECONDS (30)] [SIZE (4G)]'
directory=$1 seconds=${2:-30} size=${3:-4G}
[ -d "$directory" ] || fail "$directory is not a directory; name one on the disk's file system"
case $seconds in 0* | *[!0-9]*) fail "$seconds is not a number of seconds, such as 30" ;; esac
case ${size%[MG]} in "$size" | '' | 0* | *[!0-9]*) fail "$size is not a size such as 512M or 4G" ;; esac
command -v fio >/dev/null || fail 'fio is not installed'
cd -- "$directory"

source=$(findmnt --noheadings --nofsroot --output SOURCE --target . | tail -n 1)
disk=$(lsblk --inverse --noheadings --raw --output KNAME,TYPE -- "$source" 2>/dev/null | sed -n 's/ disk$//p' | sort -u)
case $disk in
  '') fail "$directory is on $source, which is on no local disk" ;;
  *[![:alnum:]]*) fail "$directory lies on several disks ($(echo $disk)); measure one of them by itself" ;;
esac
if grep -qs "^$(cat "/sys/block/$disk/dev") enable=1" /sys/fs/cgroup/io.cost.qos; then
  fail "io.cost paces $disk, and would be measured in its place; end the claims on it first"
fi

scratch=$(mktemp nodealloc-scratch.XXXXXX)
trap 'rm -f "$scratch"' EXIT
trap 'exit 1' HUP INT TERM
run() { fio --name=measure --filename="$scratch" --size="$size" --direct=1 --ioengine=libaio --minimal "$@"; }
# Reading a block that was never written would not reach the disk.
run --rw=write --bs=1M --iodepth=8 >/dev/null

# Prints the lower of two loads. Each is its pattern, and the field of fio's output that has its result.
lower() {
  least='' loads=$1
  shift
  for load in $loads; do
    output=$(run --rw="${load%:*}" --time_based --ramp_time=1 --runtime="$seconds" --group_reporting "$@") || exit
    result=$(echo "$output" | tail -n 1 | cut -d';' -f"${load#*:}")
    [ -n "$least" ] && [ "$least" -le "$result" ] || least=$result
  done
  echo "$least"
}
iops=$(lower 'randread:8 randwrite:49' --bs=4k --iodepth=32 --numjobs=4 --thread)
kibibytes=$(lower 'read:7 write:48' --bs=1M --iodepth=8)
[ "$iops" -le $((kibibytes / 4)) ] || iops=$((kibibytes / 4))
echo "{name: $disk, iops: $iops, throughput: ${kibibytes}Ki}"
