# Two pods under one cap: together they send at most 100 Mbit/s. Both run on the claim's node.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: shared
spec:
  devices:
    requests:
      - name: nic
        exactly:
          deviceClassName: bandwidth.nodealloc.dev
          capacity:
            requests:
              egress: 100M
---
apiVersion: v1
kind: Pod
metadata:
  name: shared-a
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - name: network
      resourceClaimName: shared
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "env | grep ^NODEALLOC_; exec sleep 86400"]
      resources:
        claims:
          - name: network
---
apiVersion: v1
kind: Pod
metadata:
  name: shared-b
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - name: network
      resourceClaimName: shared
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "env | grep ^NODEALLOC_; exec sleep 86400"]
      resources:
        claims:
          - name: network
