# Every guarantee is on by default. These Helm values are what only an operator can know; each is optional.
# Adjust them to your nodes, and use `overrides` where those differ.
config:
  bandwidth:
    # Most cloud NICs report no speed, and are not offered without one. State what the wire really carries.
    interfaces:
      - {name: eth0, speed: 10G}
  # No disk is offered until its capacity is stated. deploy/measure-disk.sh prints the entry; see docs/disks.md.
  # disk:
  #   devices:
  #     - {name: nvme0n1, iops: 200000, throughput: 2G}
  memory:
    # Only pods with a grant there may use this NUMA node, so nothing else can ever fill it. The others must then fit
    # on the remaining NUMA nodes. See docs/memory.md.
    dedicatedNumaNodes: [1]
