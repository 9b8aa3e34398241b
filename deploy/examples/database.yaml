# A database with a whole core and memory on one NUMA node, egress and disk I/O. The selectors make it wait for a node
# that guarantees all four, which takes cgroup v2 and a disk under disk.devices in the agent's configuration.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: database
spec:
  spec:
    devices:
      requests:
        - name: cores
          exactly:
            deviceClassName: cpu.nodealloc.dev
            selectors:
              - cel:
                  expression: device.attributes["nodealloc.dev"].?guaranteed.orValue(false)
            capacity:
              requests:
                cpus: "2"
        - name: memory
          exactly:
            deviceClassName: memory.nodealloc.dev
            selectors:
              - cel:
                  expression: device.attributes["nodealloc.dev"].?guaranteed.orValue(false)
            capacity:
              requests:
                size: 1Gi
        - name: nic
          exactly:
            deviceClassName: bandwidth.nodealloc.dev
            selectors:
              - cel:
                  expression: device.attributes["nodealloc.dev"].?guaranteed.orValue(false)
            capacity:
              requests:
                egress: 100M
        - name: disk
          exactly:
            deviceClassName: disk.nodealloc.dev
            # Where a node offers several disks, select the one with the data too, by its id or serial.
            selectors:
              - cel:
                  expression: device.attributes["nodealloc.dev"].?guaranteed.orValue(false)
            capacity:
              requests:
                iops: "200"
      constraints:
        - matchAttribute: resource.kubernetes.io/numaNode
          # Add nic where NICs have a NUMA node, as on most bare metal.
          requests: [cores, memory]
---
apiVersion: v1
kind: Pod
metadata:
  name: database
spec:
  resourceClaims:
    - name: guaranteed
      resourceClaimTemplateName: database
  containers:
    - name: main
      image: valkey/valkey:8
      args: [--maxmemory, 768mb, --io-threads, "2"]
      resources:
        claims:
          - name: guaranteed
        # The same amounts again, or the agent refuses the pod. Quotas, the scheduler and eviction count these.
        requests:
          cpu: "2"
          memory: 1Gi
