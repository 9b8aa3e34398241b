# Generated from the Helm chart by `npm run manifests`. Change it with a Kustomize overlay.
apiVersion: v1
kind: Namespace
metadata:
  name: nodealloc
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nodealloc-agent
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
rules:
  - apiGroups:
      - ''
    resources:
      - nodes
      - pods
    verbs:
      - get
      - list
      - watch
  - apiGroups:
      - resource.k8s.io
    resources:
      - resourceclaims
      - resourceslices
    verbs:
      - get
      - list
      - watch
  - apiGroups:
      - ''
    resources:
      - events
    verbs:
      - create
      - patch
  - apiGroups:
      - nodealloc.dev
    resources:
      - nodeallocations
    verbs:
      - get
      - list
      - watch
      - create
      - update
      - patch
  - apiGroups:
      - nodealloc.dev
    resources:
      - nodeallocations/status
    verbs:
      - update
      - patch
  - apiGroups:
      - resource.k8s.io
    resources:
      - resourceslices
    verbs:
      - create
      - update
      - delete
  - apiGroups:
      - resource.k8s.io
    resources:
      - resourceclaims/status
    verbs:
      - update
      - patch
  - apiGroups:
      - resource.k8s.io
    resources:
      - resourceclaims/driver
    resourceNames:
      - nodealloc.dev
    verbs:
      - associated-node:update
      - associated-node:patch
  - apiGroups:
      - admissionregistration.k8s.io
    resources:
      - validatingadmissionpolicies
      - validatingadmissionpolicybindings
    resourceNames:
      - nodealloc-single-device-requests
    verbs:
      - get
      - list
      - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nodealloc-reader
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
rules:
  - apiGroups:
      - nodealloc.dev
    resources:
      - nodeallocations
    verbs:
      - get
      - list
      - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: nodealloc-agent
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: nodealloc-agent
subjects:
  - kind: ServiceAccount
    name: nodealloc
    namespace: nodealloc
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodeallocations.nodealloc.dev
spec:
  group: nodealloc.dev
  scope: Cluster
  names:
    kind: NodeAllocation
    listKind: NodeAllocationList
    plural: nodeallocations
    singular: nodeallocation
    shortNames:
      - nalloc
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - name: Ready
          type: string
          jsonPath: .status.conditions[?(@.type=="Ready")].status
          description: Whether the agent is at work.
        - name: Claims
          type: integer
          jsonPath: .status.summary.claims
          description: Claims of all drivers.
        - name: Pods
          type: integer
          jsonPath: .status.summary.pods
          description: Pods that hold a claim.
        - name: CPUs
          type: string
          jsonPath: .status.summary.cpus
          description: Exclusive logical CPUs, as granted/allocatable, rounded down.
        - name: Memory
          type: string
          jsonPath: .status.summary.memory
          description: Memory of nodealloc's devices, or else of kubelet's Static policy, as granted/allocatable, rounded down.
        - name: HugePages
          type: string
          jsonPath: .status.summary.hugePages
          description: Huge pages of all sizes, as granted/allocatable, rounded down.
        - name: Bandwidth
          type: string
          jsonPath: .status.summary.bandwidth
          description: Bit/s over all NICs, in the direction that is fuller, as granted/allocatable, rounded down.
        - name: IOPS
          type: string
          jsonPath: .status.summary.iops
          description: Operations a second over all disks, as granted/allocatable, rounded down.
        - name: Devices
          type: string
          jsonPath: .status.summary.devices
          description: The devices of other DRA drivers, as held/published.
        - name: Problems
          type: integer
          jsonPath: .status.summary.problems
          description: Claims and devices with a problem, and False conditions that are about neither.
        - name: Age
          type: date
          jsonPath: .metadata.creationTimestamp
          description: The object's age.
        - name: Mode
          type: string
          jsonPath: .status.mode
          description: The agent's mode.
          priority: 1
        - name: Egress
          type: string
          jsonPath: .status.summary.egress
          description: Outgoing bit/s over all NICs, as granted/allocatable, rounded down.
          priority: 1
        - name: Ingress
          type: string
          jsonPath: .status.summary.ingress
          description: Incoming bit/s over all NICs, as granted/allocatable, rounded down.
          priority: 1
        - name: Drivers
          type: string
          jsonPath: .status.summary.drivers
          description: The DRA drivers that have devices here, separated by commas.
          priority: 1
      schema:
        openAPIV3Schema:
          type: object
          description: 'NodeAllocation shows one node''s devices and claims, for every DRA driver and for kubelet''s own managers. It is named after its Node and owned by it. It is a report: editing it changes nothing on the node.'
          properties:
            apiVersion:
              type: string
            kind:
              type: string
            metadata:
              type: object
            status:
              type: object
              properties:
                mode:
                  type: string
                  enum:
                    - manage
                    - observe
                  description: The agent's mode.
                summary:
                  type: object
                  properties:
                    claims:
                      type: integer
                      minimum: 0
                      description: Claims of all drivers.
                      format: int32
                    pods:
                      type: integer
                      minimum: 0
                      description: Pods that hold a claim.
                      format: int32
                    problems:
                      type: integer
                      minimum: 0
                      description: Claims and devices with a problem, and False conditions that are about neither.
                      format: int32
                    cpus:
                      type: string
                      description: Exclusive logical CPUs, as granted/allocatable, rounded down.
                    memory:
                      type: string
                      description: Memory of nodealloc's devices, or else of kubelet's Static policy, as granted/allocatable, rounded down.
                    hugePages:
                      type: string
                      description: Huge pages of all sizes, as granted/allocatable, rounded down.
                    bandwidth:
                      type: string
                      description: Bit/s over all NICs, in the direction that is fuller, as granted/allocatable, rounded down.
                    egress:
                      type: string
                      description: Outgoing bit/s over all NICs, as granted/allocatable, rounded down.
                    ingress:
                      type: string
                      description: Incoming bit/s over all NICs, as granted/allocatable, rounded down.
                    iops:
                      type: string
                      description: Operations a second over all disks, as granted/allocatable, rounded down.
                    devices:
                      type: string
                      description: The devices of other DRA drivers, as held/published.
                    drivers:
                      type: string
                      description: The DRA drivers that have devices here, separated by commas.
                  required:
                    - claims
                    - pods
                    - problems
                  description: Totals for the printer columns. They include what was omitted for size.
                conditions:
                  type: array
                  items:
                    type: object
                    properties:
                      type:
                        type: string
                        description: What the condition is about.
                      status:
                        type: string
                        enum:
                          - 'True'
                          - 'False'
                          - Unknown
                        description: True is good, for every type.
                      reason:
                        type: string
                        description: Why, in UpperCamelCase.
                      message:
                        type: string
                        description: The details.
                      lastTransitionTime:
                        type: string
                        description: When status last changed.
                        format: date-time
                    required:
                      - type
                      - status
                      - reason
                      - message
                      - lastTransitionTime
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys:
                    - type
                  description: The health of the agent and of what it reads. Ready comes first.
                findings:
                  description: Why something is not published, or is overcommitted.
                  type: array
                  items:
                    type: object
                    properties:
                      reason:
                        type: string
                        description: The kind of problem, in UpperCamelCase.
                      message:
                        type: string
                        description: What happened, and what to do.
                    required:
                      - reason
                      - message
                offers:
                  description: What a new grant of each amount would be. Absent in observe mode.
                  type: array
                  items:
                    type: object
                    properties:
                      name:
                        type: string
                        description: 'The amount, as `kubectl nodealloc set` names it: cpus, memory, hugepages, egress, ingress, iops.'
                      state:
                        type: string
                        enum:
                          - Guaranteed
                          - Capped
                          - NotOffered
                        description: 'Guaranteed: no other pod can take a grant. Capped: a grant only limits its pod. NotOffered: no device.'
                      devices:
                        description: The devices that this is true of.
                        type: array
                        items:
                          type: string
                          description: A device's name.
                      reason:
                        type: string
                        description: Why it is not guaranteed, in UpperCamelCase.
                      message:
                        type: string
                        description: Why it is not guaranteed, and what would change that.
                    required:
                      - name
                      - state
                devices:
                  type: array
                  items:
                    type: object
                    properties:
                      driver:
                        type: string
                        description: The DRA driver that publishes the device.
                      pool:
                        type: string
                        description: The device's pool.
                      name:
                        type: string
                        description: The device's name in its pool.
                      state:
                        type: string
                        enum:
                          - Free
                          - PartlyAllocated
                          - Allocated
                          - Unavailable
                          - Unknown
                        description: 'Free: no claim holds it. PartlyAllocated: it can take more claims. Allocated: it is full, or held whole. Unavailable: it is faulty or tainted. Unknown: its use cannot be told now.'
                      claims:
                        type: integer
                        minimum: 0
                        description: How many claims hold it, without those that have admin access.
                        format: int32
                      shared:
                        description: Whether several claims may hold it. Absent when no slice describes it.
                        type: boolean
                      type:
                        type: string
                        description: 'For devices of nodealloc.dev: one of cpu, memory, hugepages, nic, disk.'
                      numaNode:
                        type: integer
                        minimum: 0
                        description: The NUMA node that it belongs to, where its driver says.
                        format: int32
                      capacity:
                        description: Its capacities, by name.
                        type: object
                        additionalProperties:
                          type: object
                          properties:
                            total:
                              type: string
                              pattern: ^[0-9]+([KMGTPE]i|[kMGTPE])?$
                              description: What the hardware has.
                            systemReserved:
                              type: string
                              pattern: ^[0-9]+([KMGTPE]i|[kMGTPE])?$
                              description: What is kept for the system.
                            allocatable:
                              type: string
                              pattern: ^[0-9]+([KMGTPE]i|[kMGTPE])?$
                              description: What may be granted in all.
                            allocated:
                              type: string
                              pattern: ^[0-9]+([KMGTPE]i|[kMGTPE])?$
                              description: What claims hold, also those that are not prepared yet. Above allocatable only when the device is overcommitted.
                            free:
                              type: string
                              pattern: ^[0-9]+([KMGTPE]i|[kMGTPE])?$
                              description: What is left to grant. Never negative.
                            guaranteed:
                              type: boolean
                              description: True when a grant holds whatever other pods do, and is more than a limit.
                          required:
                            - total
                            - systemReserved
                            - allocatable
                            - allocated
                            - free
                          description: The figures of one capacity, as Kubernetes quantities.
                      problems:
                        description: What is wrong with it.
                        type: array
                        items:
                          type: object
                          properties:
                            reason:
                              type: string
                              description: The kind of problem, in UpperCamelCase.
                            message:
                              type: string
                              description: What happened, and what to do.
                          required:
                            - reason
                            - message
                    required:
                      - driver
                      - pool
                      - name
                      - state
                      - claims
                  description: The devices of all DRA drivers, in order of driver, pool and name.
                claims:
                  type: array
                  items:
                    type: object
                    properties:
                      uid:
                        type: string
                        description: The ResourceClaim's UID.
                      namespace:
                        type: string
                        description: The namespace of the ResourceClaim and of its pods.
                      name:
                        type: string
                        description: The ResourceClaim's name.
                      state:
                        type: string
                        enum:
                          - Pending
                          - Reserved
                          - Preparing
                          - Prepared
                          - Enforced
                          - Refused
                          - Stale
                          - Orphaned
                          - Unknown
                        description: 'Pending: allocated, and kubelet has not begun on it. Reserved: nodealloc admitted it before kubelet''s call. Preparing: kubelet has begun, and a driver has yet to answer. Prepared: every driver has answered. Enforced: the kernel confirms nodealloc''s limits. Refused: nodealloc failed its last prepare. Stale: its allocation has gone or changed since it was prepared. Orphaned: nothing uses it, and it will be released. Unknown: its record is damaged, lost or unreadable.'
                      pods:
                        type: array
                        items:
                          type: object
                          properties:
                            uid:
                              type: string
                              description: The pod's UID.
                            name:
                              type: string
                              description: The pod's name, if it is still known.
                          required:
                            - uid
                        description: The pods of this node that hold it.
                      devices:
                        type: array
                        items:
                          type: object
                          properties:
                            driver:
                              type: string
                              description: The DRA driver that publishes the device.
                            pool:
                              type: string
                              description: The device's pool.
                            name:
                              type: string
                              description: The device's name in its pool.
                            request:
                              type: string
                              description: The claim's request that it was allocated for.
                            shareID:
                              type: string
                              description: Tells this share of a shared device from the others.
                            adminAccess:
                              description: True for admin access, which is not charged.
                              type: boolean
                            consumed:
                              description: What the claim takes, by capacity name. Absent when it holds the device whole.
                              type: object
                              additionalProperties:
                                type: string
                                pattern: ^[0-9]+([KMGTPE]i|[kMGTPE])?$
                                description: The amount.
                            guarantee:
                              description: The grant's Guaranteed condition. Only for devices of nodealloc.dev, once the claim is prepared.
                              type: object
                              properties:
                                guaranteed:
                                  type: boolean
                                  description: True when no other pod can take the grant.
                                lost:
                                  description: True when a guarantee was promised, and does not hold.
                                  type: boolean
                                reason:
                                  type: string
                                  description: Why, in UpperCamelCase.
                                message:
                                  type: string
                                  description: 'If it is not guaranteed: what the pod has instead, why, and what to change.'
                              required:
                                - guaranteed
                                - reason
                          required:
                            - driver
                            - pool
                            - name
                        description: Its devices, of all drivers.
                      enforcement:
                        description: 'Whether the kernel enforces nodealloc''s grants. Absent until a pod runs, and under enforcement: none.'
                        type: object
                        properties:
                          enforced:
                            type: boolean
                            description: Whether the kernel confirms the limits.
                          reason:
                            type: string
                            description: Why, in UpperCamelCase.
                          message:
                            type: string
                            description: What was read back from the kernel.
                        required:
                          - enforced
                          - reason
                          - message
                      problems:
                        description: What is wrong with it.
                        type: array
                        items:
                          type: object
                          properties:
                            reason:
                              type: string
                              description: The kind of problem, in UpperCamelCase.
                            message:
                              type: string
                              description: What happened, and what to do.
                          required:
                            - reason
                            - message
                    required:
                      - uid
                      - namespace
                      - name
                      - state
                      - pods
                      - devices
                  description: The claims of all DRA drivers, in order of namespace, name and UID.
                kubelet:
                  type: object
                  properties:
                    dra:
                      type: object
                      properties:
                        health:
                          type: string
                          enum:
                            - Healthy
                            - Missing
                            - Unreadable
                            - Damaged
                            - Unsupported
                          description: 'Healthy: it was read. Missing: it does not exist. Unreadable: reading it failed. Damaged: it fails its checks. Unsupported: its format is unknown. For the last three, what is shown from it is the last good reading, if there was one.'
                        message:
                          type: string
                          description: Why it is not healthy, or what else to know of it.
                        format:
                          type: string
                          description: The generation of the file's format.
                        lastChangeTime:
                          type: string
                          description: When kubelet wrote the content that is shown.
                          format: date-time
                      required:
                        - health
                      description: dra_manager_state. Its entries are in claims.
                    memory:
                      type: object
                      properties:
                        health:
                          type: string
                          enum:
                            - Healthy
                            - Missing
                            - Unreadable
                            - Damaged
                            - Unsupported
                          description: 'Healthy: it was read. Missing: it does not exist. Unreadable: reading it failed. Damaged: it fails its checks. Unsupported: its format is unknown. For the last three, what is shown from it is the last good reading, if there was one.'
                        message:
                          type: string
                          description: Why it is not healthy, or what else to know of it.
                        format:
                          type: string
                          description: The generation of the file's format.
                        lastChangeTime:
                          type: string
                          description: When kubelet wrote the content that is shown.
                          format: date-time
                        policy:
                          type: string
                          description: None or Static.
                        numaNodes:
                          description: Kubelet's tables. Stale assignments count in them until kubelet drops those.
                          type: array
                          items:
                            type: object
                            properties:
                              id:
                                type: integer
                                minimum: 0
                                description: The NUMA node's number.
                                format: int32
                              capacity:
                                type: object
                                additionalProperties:
                                  type: object
                                  properties:
                                    total:
                                      type: string
                                      pattern: ^[0-9]+([KMGTPE]i|[kMGTPE])?$
                                      description: What the hardware has.
                                    systemReserved:
                                      type: string
                                      pattern: ^[0-9]+([KMGTPE]i|[kMGTPE])?$
                                      description: What is kept for the system.
                                    allocatable:
                                      type: string
                                      pattern: ^[0-9]+([KMGTPE]i|[kMGTPE])?$
                                      description: What may be granted in all.
                                    allocated:
                                      type: string
                                      pattern: ^[0-9]+([KMGTPE]i|[kMGTPE])?$
                                      description: What claims hold, also those that are not prepared yet. Above allocatable only when the device is overcommitted.
                                    free:
                                      type: string
                                      pattern: ^[0-9]+([KMGTPE]i|[kMGTPE])?$
                                      description: What is left to grant. Never negative.
                                    guaranteed:
                                      type: boolean
                                      description: True when a grant holds whatever other pods do, and is more than a limit.
                                  required:
                                    - total
                                    - systemReserved
                                    - allocatable
                                    - allocated
                                    - free
                                  description: The figures of one capacity, as Kubernetes quantities.
                                description: 'Kubelet''s table, by resource: memory or hugepages-<size>.'
                            required:
                              - id
                              - capacity
                        assignments:
                          description: Memory that kubelet has pinned.
                          type: array
                          items:
                            type: object
                            properties:
                              podUID:
                                type: string
                                description: The UID under which kubelet knows the pod.
                              namespace:
                                type: string
                                description: The pod's namespace, if the pod is known.
                              pod:
                                type: string
                                description: The pod's name, if the pod is known.
                              container:
                                type: string
                                description: The container. Absent for an assignment to the whole pod.
                              resource:
                                type: string
                                description: memory or hugepages-<size>.
                              size:
                                type: string
                                pattern: ^[0-9]+([KMGTPE]i|[kMGTPE])?$
                                description: The amount.
                              numaNodes:
                                type: array
                                items:
                                  type: integer
                                  minimum: 0
                                  description: A NUMA node's number.
                                  format: int32
                                description: The NUMA nodes that it is pinned to.
                              stale:
                                description: True when the pod has ended. Kubelet drops such entries lazily.
                                type: boolean
                            required:
                              - resource
                              - size
                              - numaNodes
                      required:
                        - health
                      description: memory_manager_state.
                    cpu:
                      type: object
                      properties:
                        health:
                          type: string
                          enum:
                            - Healthy
                            - Missing
                            - Unreadable
                            - Damaged
                            - Unsupported
                          description: 'Healthy: it was read. Missing: it does not exist. Unreadable: reading it failed. Damaged: it fails its checks. Unsupported: its format is unknown. For the last three, what is shown from it is the last good reading, if there was one.'
                        message:
                          type: string
                          description: Why it is not healthy, or what else to know of it.
                        format:
                          type: string
                          description: The generation of the file's format.
                        lastChangeTime:
                          type: string
                          description: When kubelet wrote the content that is shown.
                          format: date-time
                        policy:
                          type: string
                          description: none or static.
                        sharedCPUs:
                          type: string
                          description: The CPUs that all other containers share, as a list such as 0-3,8.
                        assignments:
                          description: CPUs that kubelet has given out exclusively.
                          type: array
                          items:
                            type: object
                            properties:
                              podUID:
                                type: string
                                description: The UID under which kubelet knows the pod.
                              namespace:
                                type: string
                                description: The pod's namespace, if the pod is known.
                              pod:
                                type: string
                                description: The pod's name, if the pod is known.
                              container:
                                type: string
                                description: The container. Absent for an assignment to the whole pod.
                              cpus:
                                type: string
                                description: The CPUs, as a list such as 4-7.
                              stale:
                                description: True when the pod has ended. Kubelet drops such entries lazily.
                                type: boolean
                            required:
                              - cpus
                      required:
                        - health
                      description: cpu_manager_state.
                    devicePlugins:
                      type: object
                      properties:
                        health:
                          type: string
                          enum:
                            - Healthy
                            - Missing
                            - Unreadable
                            - Damaged
                            - Unsupported
                          description: 'Healthy: it was read. Missing: it does not exist. Unreadable: reading it failed. Damaged: it fails its checks. Unsupported: its format is unknown. For the last three, what is shown from it is the last good reading, if there was one.'
                        message:
                          type: string
                          description: Why it is not healthy, or what else to know of it.
                        resources:
                          description: What device plugins publish.
                          type: array
                          items:
                            type: object
                            properties:
                              name:
                                type: string
                                description: The extended resource's name.
                              allocatable:
                                type: integer
                                minimum: 0
                                description: Its healthy devices.
                                format: int32
                              allocated:
                                type: integer
                                minimum: 0
                                description: Devices that containers hold.
                                format: int32
                              free:
                                type: integer
                                minimum: 0
                                description: Healthy devices that no container holds.
                                format: int32
                            required:
                              - name
                              - allocatable
                              - allocated
                              - free
                        assignments:
                          description: Devices that containers hold.
                          type: array
                          items:
                            type: object
                            properties:
                              podUID:
                                type: string
                                description: The UID under which kubelet knows the pod.
                              namespace:
                                type: string
                                description: The pod's namespace, if the pod is known.
                              pod:
                                type: string
                                description: The pod's name, if the pod is known.
                              container:
                                type: string
                                description: The container. Absent for an assignment to the whole pod.
                              resource:
                                type: string
                                description: The extended resource's name.
                              deviceIDs:
                                type: array
                                items:
                                  type: string
                                  description: The plugin's ID of a device.
                                description: The devices held.
                            required:
                              - resource
                              - deviceIDs
                      required:
                        - health
                      description: The pod-resources socket.
                  required:
                    - dra
                    - memory
                    - cpu
                    - devicePlugins
                  description: What kubelet itself has given out, and the health of each source.
                omitted:
                  description: Present when entries were left out to bound the object's size. Those with problems go last.
                  type: object
                  properties:
                    claims:
                      type: integer
                      minimum: 0
                      description: Entries left out of claims.
                      format: int32
                    devices:
                      type: integer
                      minimum: 0
                      description: Entries left out of devices.
                      format: int32
                    assignments:
                      type: integer
                      minimum: 0
                      description: Entries left out of kubelet's assignments.
                      format: int32
                  required:
                    - claims
                    - devices
                    - assignments
              required:
                - mode
                - summary
                - conditions
                - devices
                - claims
                - kubelet
              description: What is free on the node and who holds the rest. Written by the node's agent, and only on change.
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nodealloc
  namespace: nodealloc
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: nodealloc
      app.kubernetes.io/component: agent
  minReadySeconds: 5
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 10%
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/component: agent
        app.kubernetes.io/name: nodealloc
        nodealloc.dev/mode: manage
      annotations:
        kubectl.kubernetes.io/default-container: agent
        nodealloc.dev/config: |
          mode: manage
    spec:
      serviceAccountName: nodealloc
      hostNetwork: true
      hostPID: true
      enableServiceLinks: false
      securityContext:
        runAsUser: 0
        runAsGroup: 0
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      initContainers:
        - name: preflight
          image: nodealloc:0.2.0
          imagePullPolicy: IfNotPresent
          command:
            - sh
            - '-c'
            - ':'
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile:
              type: RuntimeDefault
            capabilities:
              drop:
                - ALL
          resources:
            requests:
              cpu: 100m
              memory: 128Mi
          volumeMounts:
            - name: state
              mountPath: /state
              readOnly: true
            - name: masked-directory-0
              mountPath: /masked/directory-0
              readOnly: true
              mountPropagation: HostToContainer
            - name: masked-directory-1
              mountPath: /masked/directory-1
              readOnly: true
              mountPropagation: HostToContainer
            - name: masked-directory-2
              mountPath: /masked/directory-2
              readOnly: true
              mountPropagation: HostToContainer
            - name: masked-directory-3
              mountPath: /masked/directory-3
              readOnly: true
              mountPropagation: HostToContainer
            - name: masked-file-0
              mountPath: /masked/file-0
              readOnly: true
            - name: masked-file-1
              mountPath: /masked/file-1
              readOnly: true
      containers:
        - name: agent
          image: nodealloc:0.2.0
          imagePullPolicy: IfNotPresent
          command:
            - nodealloc
            - agent
          args:
            - '--config=/etc/nodealloc/config.yaml'
            - '--log-level=info'
            - '--listen=127.0.0.1:9477'
            - '--ready-file=/run/probe/ready'
            - '--usage-listen=[$(HOST_IP)]:9478'
            - '--kubelet-dir=/var/lib/kubelet'
            - '--sysfs-dir=/sys'
            - '--state-dir=/var/lib/nodealloc'
            - '--cdi-dir=/var/run/cdi'
            - '--nri-socket=/var/run/nri/nri.sock'
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: HOST_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
          startupProbe:
            exec:
              command:
                - test
                - '-e'
                - /run/probe/ready
            periodSeconds: 1
            timeoutSeconds: 10
            failureThreshold: 600
          readinessProbe:
            exec:
              command:
                - test
                - '-e'
                - /run/probe/ready
            periodSeconds: 15
            timeoutSeconds: 10
          livenessProbe:
            httpGet:
              host: 127.0.0.1
              port: 9477
              path: /healthz
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          resources:
            requests:
              cpu: 100m
              memory: 128Mi
          volumeMounts:
            - name: config
              mountPath: /etc/nodealloc
              readOnly: true
            - name: kubelet
              mountPath: /var/lib/kubelet
              readOnly: true
              recursiveReadOnly: IfPossible
            - name: empty-directory
              mountPath: /var/lib/kubelet/pods
              readOnly: true
            - name: empty-directory
              mountPath: /var/lib/kubelet/pki
              readOnly: true
            - name: empty-directory
              mountPath: /var/lib/kubelet/device-plugins
              readOnly: true
            - name: empty-directory
              mountPath: /var/lib/kubelet/checkpoints
              readOnly: true
            - name: empty-file
              mountPath: /var/lib/kubelet/kubeconfig
              readOnly: true
            - name: empty-file
              mountPath: /var/lib/kubelet/bootstrap-kubeconfig
              readOnly: true
            - name: state
              mountPath: /var/lib/nodealloc
              mountPropagation: Bidirectional
            - name: probe
              mountPath: /run/probe
            - name: other-plugins
              mountPath: /var/lib/kubelet/plugins
            - name: plugin
              mountPath: /var/lib/kubelet/plugins/nodealloc.dev
            - name: registration
              mountPath: /var/lib/kubelet/plugins_registry
            - name: cdi
              mountPath: /var/run/cdi
            - name: nri
              mountPath: /var/run/nri
              readOnly: true
            - name: netns
              mountPath: /var/run/netns
              readOnly: true
              mountPropagation: HostToContainer
            - name: cgroups
              mountPath: /sys/fs/cgroup
      volumes:
        - name: config
          downwardAPI:
            items:
              - path: config.yaml
                fieldRef:
                  fieldPath: metadata.annotations['nodealloc.dev/config']
        - name: kubelet
          hostPath:
            path: /var/lib/kubelet
            type: Directory
        - name: empty-directory
          emptyDir: {}
        - name: empty-file
          hostPath:
            path: /dev/null
            type: CharDevice
        - name: masked-directory-0
          hostPath:
            path: /var/lib/kubelet/pods
            type: DirectoryOrCreate
        - name: masked-directory-1
          hostPath:
            path: /var/lib/kubelet/pki
            type: DirectoryOrCreate
        - name: masked-directory-2
          hostPath:
            path: /var/lib/kubelet/device-plugins
            type: DirectoryOrCreate
        - name: masked-directory-3
          hostPath:
            path: /var/lib/kubelet/checkpoints
            type: DirectoryOrCreate
        - name: masked-file-0
          hostPath:
            path: /var/lib/kubelet/kubeconfig
            type: FileOrCreate
        - name: masked-file-1
          hostPath:
            path: /var/lib/kubelet/bootstrap-kubeconfig
            type: FileOrCreate
        - name: state
          hostPath:
            path: /var/lib/nodealloc
            type: DirectoryOrCreate
        - name: probe
          emptyDir: {}
        - name: other-plugins
          emptyDir: {}
        - name: plugin
          hostPath:
            path: /var/lib/kubelet/plugins/nodealloc.dev
            type: DirectoryOrCreate
        - name: registration
          hostPath:
            path: /var/lib/kubelet/plugins_registry/nodealloc.dev
            type: DirectoryOrCreate
        - name: cdi
          hostPath:
            path: /var/run/cdi
            type: DirectoryOrCreate
        - name: nri
          hostPath:
            path: /var/run/nri
            type: DirectoryOrCreate
        - name: netns
          hostPath:
            path: /var/run/netns
            type: DirectoryOrCreate
        - name: cgroups
          hostPath:
            path: /sys/fs/cgroup
            type: Directory
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: bandwidth.nodealloc.dev
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
spec:
  selectors:
    - cel:
        expression: device.driver == "nodealloc.dev" && device.attributes["nodealloc.dev"].type == "nic"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: cpu.nodealloc.dev
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
spec:
  selectors:
    - cel:
        expression: device.driver == "nodealloc.dev" && device.attributes["nodealloc.dev"].type == "cpu"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: disk.nodealloc.dev
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
spec:
  selectors:
    - cel:
        expression: device.driver == "nodealloc.dev" && device.attributes["nodealloc.dev"].type == "disk"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: hugepages-1gi.nodealloc.dev
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
spec:
  selectors:
    - cel:
        expression: device.driver == "nodealloc.dev" && device.attributes["nodealloc.dev"].type == "hugepages" && device.attributes["nodealloc.dev"].pageSize == "1Gi"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: hugepages-2mi.nodealloc.dev
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
spec:
  selectors:
    - cel:
        expression: device.driver == "nodealloc.dev" && device.attributes["nodealloc.dev"].type == "hugepages" && device.attributes["nodealloc.dev"].pageSize == "2Mi"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: memory.nodealloc.dev
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
spec:
  selectors:
    - cel:
        expression: device.driver == "nodealloc.dev" && device.attributes["nodealloc.dev"].type == "memory"
---
apiVersion: v1
kind: ResourceQuota
metadata:
  name: nodealloc-priority
  namespace: nodealloc
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
spec:
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values:
          - system-node-critical
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: nodealloc-usage-reader
  namespace: nodealloc
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
rules:
  - apiGroups:
      - ''
    resources:
      - pods
    verbs:
      - list
  - apiGroups:
      - ''
    resources:
      - pods/proxy
    verbs:
      - get
  - apiGroups:
      - nodealloc.dev
    resources:
      - usage
    verbs:
      - get
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nodealloc
  namespace: nodealloc
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodealloc-own-node-writes
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups:
          - resource.k8s.io
        apiVersions:
          - v1
        operations:
          - CREATE
          - UPDATE
          - DELETE
        resources:
          - resourceslices
          - resourceclaims/status
      - apiGroups:
          - nodealloc.dev
        apiVersions:
          - '*'
        operations:
          - CREATE
          - UPDATE
          - DELETE
        resources:
          - nodeallocations
          - nodeallocations/status
  matchConditions:
    - name: agent
      expression: request.userInfo.username == "system:serviceaccount:nodealloc:nodealloc"
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    - name: resource
      expression: request.resource.resource
    - name: before
      expression: dyn(oldObject)
    - name: after
      expression: dyn(object)
    - name: versions
      expression: '[variables.before, variables.after].filter(version, version != null)'
  validations:
    - expression: variables.node != ''
      reason: Forbidden
      message: the agent's token must be bound to a pod on a node
    - expression: variables.resource != 'nodeallocations' || variables.versions.all(version, version.metadata.name == variables.node)
      reason: Forbidden
      messageExpression: '''the agent on '' + variables.node + '' may write only the NodeAllocation of that node'''
    - expression: |-
        variables.resource != 'resourceslices' || variables.versions.all(version,
          version.spec.driver == 'nodealloc.dev'
          && version.spec.?nodeName.orValue('') == variables.node
          && version.spec.pool.name == variables.node)
      reason: Forbidden
      messageExpression: '''the agent on '' + variables.node + '' may write only the nodealloc.dev slices of that node'''
    - expression: |-
        variables.resource != 'resourceclaims' || variables.before.?status.?allocation.?devices.?results.orValue([]).exists(result,
          result.driver == 'nodealloc.dev' && result.pool == variables.node)
      reason: Forbidden
      messageExpression: '''the agent on '' + variables.node + '' may write only to claims that hold its devices'''
    - expression: |-
        variables.resource != 'resourceclaims' || (variables.before.?status.?allocation == variables.after.?status.?allocation
          && variables.before.?status.?reservedFor == variables.after.?status.?reservedFor
          && variables.before.?status.?devices.orValue([]).filter(device, device.driver != 'nodealloc.dev')
            == variables.after.?status.?devices.orValue([]).filter(device, device.driver != 'nodealloc.dev'))
      reason: Forbidden
      message: the agent may change only the nodealloc.dev entries of a claim's status.devices
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodealloc-request-sizes
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups:
          - resource.k8s.io
        apiVersions:
          - v1
        operations:
          - CREATE
        resources:
          - resourceclaims
  variables:
    - name: refused
      expression: |-
        dyn(object.spec).?devices.?requests.orValue([]).filter(request,
          (has(request.exactly) ? [request.exactly] : request.?firstAvailable.orValue([])).exists(choice,
            choice.?capacity.?requests.orValue({}).exists(name,
              name.matches('^(nodealloc[.]dev/)?(cpus|size|egress|ingress|iops)$')
              && quantity(string(choice.capacity.requests[name])).isGreaterThan(quantity('1Ei')))))
  validations:
    - expression: size(variables.refused) == 0
      reason: Invalid
      messageExpression: '''request "'' + string(variables.refused[0].name) + ''" asks for more than 1Ei. No device has that much, and such an amount can overflow in kube-scheduler, which then binds pods that do not fit.'''
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodealloc-single-device-classes
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
spec:
  failurePolicy: Ignore
  paramKind:
    apiVersion: resource.k8s.io/v1
    kind: DeviceClass
  matchConstraints:
    resourceRules:
      - apiGroups:
          - ''
        apiVersions:
          - v1
        operations:
          - CREATE
        resources:
          - pods
      - apiGroups:
          - resource.k8s.io
        apiVersions:
          - v1
        operations:
          - CREATE
        resources:
          - resourceclaims
          - resourceclaimtemplates
  matchConditions:
    - name: class-of-nodealloc-devices
      expression: |-
        params.metadata.name.endsWith('.nodealloc.dev') || params.spec.?selectors.orValue([]).exists(selector,
          selector.cel.expression.matches(r"""(driver\s*==|attributes\[|capacity\[)\s*["']nodealloc\.dev["']"""))
  variables:
    - name: spec
      expression: 'object.kind == ''ResourceClaimTemplate'' ? dyn(object.spec).spec : dyn(object.spec)'
    - name: resources
      expression: |-
        (variables.spec.?initContainers.orValue([]) + variables.spec.?containers.orValue([]))
          .map(container, container.?resources.?requests.orValue({}))
    - name: refusedResources
      expression: |-
        ['deviceclass.resource.kubernetes.io/' + string(params.metadata.name),
          string(params.spec.?extendedResourceName.orValue(''))]
          .filter(name, variables.resources.exists(amounts,
            name in amounts && quantity(string(amounts[name])).isGreaterThan(quantity('1'))))
    - name: refusedRequests
      expression: |-
        variables.spec.?devices.?requests.orValue([]).filter(request,
          (has(request.exactly) ? [request.exactly] : request.?firstAvailable.orValue([])).exists(choice,
            choice.deviceClassName == params.metadata.name
            && (choice.?allocationMode.orValue('') == 'All' || choice.?count.orValue(1) > 1)))
  validations:
    - expression: size(variables.refusedResources) == 0
      reason: Invalid
      messageExpression: '''a container asks for more than 1 of '' + string(variables.refusedResources[0]) + '', which stands for several nodealloc.dev devices and crashes kube-scheduler 1.34. Ask for 1, or use a claim that states its size.'''
    - expression: size(variables.refusedRequests) == 0
      reason: Invalid
      messageExpression: '''request "'' + string(variables.refusedRequests[0].name) + ''" asks for several nodealloc.dev devices (count above 1, or allocationMode All), which crashes kube-scheduler 1.34. Write one request for each device.'''
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodealloc-single-device-requests
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups:
          - resource.k8s.io
        apiVersions:
          - v1
        operations:
          - CREATE
        resources:
          - resourceclaims
          - resourceclaimtemplates
  variables:
    - name: spec
      expression: 'object.kind == ''ResourceClaimTemplate'' ? dyn(object.spec).spec : dyn(object.spec)'
    - name: refused
      expression: |-
        variables.spec.?devices.?requests.orValue([]).filter(request,
          (has(request.exactly) ? [request.exactly] : request.?firstAvailable.orValue([])).exists(choice,
            choice.deviceClassName.endsWith('.nodealloc.dev')
            && (choice.?allocationMode.orValue('') == 'All' || choice.?count.orValue(1) > 1)))
  validations:
    - expression: size(variables.refused) == 0
      reason: Invalid
      messageExpression: '''request "'' + string(variables.refused[0].name) + ''" asks for several nodealloc.dev devices (count above 1, or allocationMode All), which crashes kube-scheduler 1.34. Write one request for each device.'''
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodealloc-usage-port
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups:
          - ''
        apiVersions:
          - v1
        operations:
          - CONNECT
        resources:
          - pods/proxy
  matchConditions:
    - name: agents-namespace
      expression: request.namespace == "nodealloc"
  validations:
    - expression: request.name.endsWith(':9478') || !authorizer.group('nodealloc.dev').resource('usage').namespace(request.namespace).check('get').allowed() || authorizer.group('').resource('pods').subresource('proxy').namespace(request.namespace).check('create').allowed()
      reason: Forbidden
      message: the role nodealloc-usage-reader reaches only port 9478 of the agents
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nodealloc-own-node-writes
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
spec:
  policyName: nodealloc-own-node-writes
  validationActions:
    - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nodealloc-request-sizes
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
spec:
  policyName: nodealloc-request-sizes
  validationActions:
    - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nodealloc-single-device-classes
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
spec:
  policyName: nodealloc-single-device-classes
  validationActions:
    - Deny
  paramRef:
    selector: {}
    parameterNotFoundAction: Allow
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nodealloc-single-device-requests
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
spec:
  policyName: nodealloc-single-device-requests
  validationActions:
    - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nodealloc-usage-port
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
spec:
  policyName: nodealloc-usage-port
  validationActions:
    - Deny
