#!/bin/sh
# The service manager of both nodes. A service is a script in /var/lib/harness, and logs to /var/log/NAME.log.
# Services descend from the node's first process, so they are in its cgroups whoever asked for them.
#   service.sh serve | start NAME | stop NAME SIGNAL | running NAME
set -u
pid_file=/run/harness/${2:-}.pid

running() {
  [ -s "$pid_file" ] && read -r pid <"$pid_file" && kill -0 "$pid" 2>/dev/null
}

case $1 in
serve)
  while read -r name; do
    setsid -f sh -c 'echo $$ >"/run/harness/$0.pid"; exec sh "/var/lib/harness/$0.sh"' "$name" \
      </dev/null >>"/var/log/$name.log" 2>&1
  done <>/run/harness/requests &
  # Waiting also reaps the orphans that the first process inherits.
  while :; do wait; sleep 1; done
  ;;
start)
  running && exit
  rm -f "$pid_file"
  echo "$2" >/run/harness/requests
  until [ -s "$pid_file" ]; do sleep 0.05; done
  ;;
stop)
  running && kill "-$3" "$pid"
  while running; do sleep 0.05; done
  rm -f "$pid_file"
  ;;
running) running ;;
esac
