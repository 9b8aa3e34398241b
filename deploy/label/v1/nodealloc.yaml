# Generated from the Helm chart by `npm run manifests`. Change it with a Kustomize overlay.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nodealloc-controller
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
      - watch
  - apiGroups:
      - resource.k8s.io
    resources:
      - resourceslices
    verbs:
      - list
      - watch
  - apiGroups:
      - resource.k8s.io
    resources:
      - resourceclaimtemplates
    verbs:
      - get
      - list
      - watch
      - create
      - delete
  - apiGroups:
      - ''
    resources:
      - events
    verbs:
      - create
      - patch
  - apiGroups:
      - admissionregistration.k8s.io
    resources:
      - validatingadmissionpolicies
    resourceNames:
      - nodealloc-guarantee-templates
    verbs:
      - list
      - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: nodealloc-controller
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: nodealloc-controller
subjects:
  - kind: ServiceAccount
    name: nodealloc-controller
    namespace: nodealloc
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: nodealloc-controller
  namespace: nodealloc
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: nodealloc
      app.kubernetes.io/component: controller
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nodealloc
        app.kubernetes.io/component: controller
    spec:
      serviceAccountName: nodealloc-controller
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
      nodeSelector:
        kubernetes.io/os: linux
      containers:
        - name: controller
          image: nodealloc:0.2.0
          imagePullPolicy: IfNotPresent
          command:
            - nodealloc
            - controller
          args:
            - '--listen=:9479'
            - '--log-level=info'
            - '--no-wake-pods'
          ports:
            - name: metrics
              containerPort: 9479
          readinessProbe:
            httpGet:
              port: metrics
              path: /readyz
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet:
              port: metrics
              path: /healthz
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          terminationMessagePolicy: FallbackToLogsOnError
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
              cpu: 10m
              memory: 96Mi
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicy
metadata:
  name: nodealloc-guarantee
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
spec:
  failurePolicy: Fail
  reinvocationPolicy: IfNeeded
  matchConstraints:
    objectSelector:
      matchExpressions:
        - key: nodealloc.dev/guarantee
          operator: Exists
        - key: nodealloc.dev/guarantee
          operator: NotIn
          values:
            - 'false'
    resourceRules:
      - apiGroups:
          - ''
        apiVersions:
          - v1
        operations:
          - CREATE
        resources:
          - pods
  variables:
    - name: spec
      expression: dyn(object.spec)
    - name: annotations
      expression: dyn(object.metadata).?annotations.orValue({})
    - name: claims
      expression: variables.spec.?resourceClaims.orValue([])
    - name: hasClaim
      expression: |-
        variables.claims.exists(claim,
          claim.name == 'nodealloc' && claim.?resourceClaimTemplateName.orValue('').startsWith('nodealloc-guarantee.'))
    - name: isStatic
      expression: '''kubernetes.io/config.mirror'' in variables.annotations'
    - name: isSet
      expression: '''nodealloc.dev/set'' in variables.annotations && variables.claims.exists(claim, claim.name.endsWith(''-grant''))'
    - name: containers
      expression: |-
        variables.spec.?containers.orValue([]).transformList(index, container, {
          'name': dyn(container.?name.orValue('')),
          'path': dyn('/spec/containers/' + string(index)),
          'role': dyn('app'),
          'requests': dyn(container.?resources.?requests.orValue({})),
          'limits': dyn(container.?resources.?limits.orValue({})),
          'claims': dyn(container.?resources.?claims.orValue([]))})
        + variables.spec.?initContainers.orValue([]).transformList(index, container, {
          'name': dyn(container.?name.orValue('')),
          'path': dyn('/spec/initContainers/' + string(index)),
          'role': dyn(container.?restartPolicy.orValue('') == 'Always' ? 'sidecar' : 'init'),
          'requests': dyn(container.?resources.?requests.orValue({})),
          'limits': dyn(container.?resources.?limits.orValue({})),
          'claims': dyn(container.?resources.?claims.orValue([]))})
    - name: pod
      expression: |-
        {'name': dyn(''), 'path': dyn('/spec'), 'role': dyn('pod'),
          'requests': dyn(variables.spec.?resources.?requests.orValue({})),
          'limits': dyn(variables.spec.?resources.?limits.orValue({}))}
    - name: named
      expression: string(variables.annotations[?'nodealloc.dev/containers'].orValue('')).findAll(r'[^,\s]+')
    - name: referring
      expression: |-
        variables.containers.filter(container,
          variables.hasClaim && container.claims.exists(claim, claim.name == 'nodealloc'))
    - name: usual
      expression: |-
        variables.containers.filter(container, container.role != 'init'
          && container.name == variables.annotations[?'kubectl.kubernetes.io/default-container'].orValue(''))
        + variables.containers.filter(container, container.role == 'app'
          && dyn(object.metadata).?managedFields.orValue([]).exists(entry,
            entry.?fieldsV1[?'f:spec'][?'f:containers'][?('k:{"name":"' + string(container.name) + '"}')].hasValue()))
        + variables.containers
    - name: chosen
      expression: 'size(variables.named) > 0 ? variables.containers.filter(container, container.name in variables.named) : size(variables.referring) > 0 ? variables.referring : size(variables.usual) == 0 ? [] : size(variables.pod.requests) > 0 && ![''cpu'', ''memory''].exists(key, key in variables.usual[0].requests) ? [variables.pod] : [variables.usual[0]]'
    - name: rates
      expression: |-
        ['egress', 'ingress'].map(direction, 'nodealloc.dev/' + direction in variables.annotations,
          [direction, string(variables.annotations['nodealloc.dev/' + direction]).trim()])
    - name: usableRates
      expression: |-
        variables.rates.filter(rate,
          rate[1].matches(r'^\+?(\d{1,16}(\.\d{0,9})?|\.\d{1,9})([kMGTP]|[KMGTP]i|[eE]\+?\d{1,2})?$')
          && !quantity(rate[1]).isLessThan(quantity('10k')) && !quantity(rate[1]).isGreaterThan(quantity('1P')))
    - name: network
      expression: |-
        variables.usableRates.map(rate, rate[0] + '-' + [int(quantity(string(rate[1])).asApproximateFloat() + 0.5)].map(bits,
          bits % 1000000000 == 0 ? string(bits / 1000000000) + 'g'
          : bits % 1000000 == 0 ? string(bits / 1000000) + 'm' : string(bits))[0])
    - name: iops
      expression: string(variables.annotations[?'nodealloc.dev/iops'].orValue('')).trim()
    - name: disk
      expression: |-
        variables.iops.matches(r'^\+?\d{1,9}(\.\d{1,6})?([kM]|[eE]\+?0?\d)?$')
          ? [quantity(string(variables.iops)).asApproximateFloat()].map(iops,
            iops > 0.5 && iops <= 1e8 && int(iops * 1000.0 + 0.5) % 1000 == 0, 'iops-' + string(int(iops + 0.5)))
          : []
    - name: amounts
      expression: |-
        variables.chosen.map(container, {
          'container': dyn(container),
          'cpus': dyn([quantity(string(container.requests[?'cpu'].orValue('0'))).asApproximateFloat()].map(cpus,
            cpus >= 1.0 && cpus <= 8192.0 && int(cpus * 1000.0 + 0.5) % 1000 == 0 ? int(cpus + 0.5) : 0)[0]),
          'mebibytes': dyn([quantity(string(container.limits[?'memory'].orValue('0'))).asApproximateFloat(),
              quantity(string(container.requests[?'memory'].orValue('0'))).asApproximateFloat()]
            .map(amount, amount > 1e18 ? 0.0 : amount / 1048576.0)
            .map(amount, amount <= 0.0 ? 0 : [16, int(amount) + (double(int(amount)) < amount ? 1 : 0)].max()).max()),
          'pages': dyn(['64Ki', '1Mi', '2Mi', '16Mi', '32Mi', '512Mi', '1Gi', '2Gi', '16Gi'].map(page,
            'hugepages-' + page in container.limits, {
              'resource': dyn('hugepages-' + page.lowerAscii()),
              'kibibytes': dyn([quantity(string(container.limits['hugepages-' + page])).asApproximateFloat()].map(amount,
                amount <= 0.0 || amount > 1e18 ? 0 : int(amount / 1024.0 + 0.5))[0])
            }).filter(pages, pages.kibibytes > 0))})
    - name: holders
      expression: |-
        variables.amounts.filter(each, each.container.role != 'init').transformList(index, each, {
          'container': dyn(each.container),
          'mebibytes': dyn(each.mebibytes),
          'words': dyn((each.cpus > 0 ? ['cpus-' + string(each.cpus)] : [])
            + (each.mebibytes > 0 ? ['memory-' + string(each.mebibytes) + 'mi'] : [])
            + each.pages.map(pages, string(pages.resource) + '-'
              + (pages.kibibytes % 1024 == 0 ? string(pages.kibibytes / 1024) + 'mi' : string(pages.kibibytes) + 'ki'))
            + (index == 0 ? variables.network + variables.disk : [])),
          'requests': dyn(((each.cpus > 0 ? ['cpu'] : []) + (each.mebibytes > 0 ? ['memory'] : [])
            + each.pages.map(pages, string(pages.resource)) + (index == 0 && size(variables.network) > 0 ? ['nic'] : [])
            + (index == 0 && size(variables.disk) > 0 ? ['disk'] : []))
            .map(name, index == 0 ? name : name + '-' + string(index + 1)))})
    - name: template
      expression: '''nodealloc-guarantee.'' + variables.holders.map(holder, holder.words.map(word, string(word)).join(''-'')).join(''.'')'
    - name: isNameTaken
      expression: '!variables.hasClaim && variables.claims.exists(claim, claim.name == ''nodealloc'')'
    - name: isGrantable
      expression: '!variables.isStatic && !variables.isSet && !variables.isNameTaken && size(variables.holders) > 0 && variables.holders.all(holder, size(holder.words) > 0) && size(variables.template) <= 253'
    - name: claimPatches
      expression: |-
        [{'path': dyn('/spec/resourceClaims'), 'value': dyn(
          [dyn({'name': 'nodealloc', 'resourceClaimTemplateName': variables.template})]
          + variables.claims.filter(claim, claim.name != 'nodealloc'))}]
    - name: referencePatches
      expression: |-
        variables.containers.map(container, container in variables.chosen || container in variables.referring, {
          'path': dyn(string(container.path) + '/resources/claims'),
          'value': dyn((
            !(container in variables.chosen) ? []
            : size(variables.holders) == 1 ? [dyn({'name': 'nodealloc'})]
            : (variables.holders.filter(holder, holder.container == container) + variables.holders)[0]
              .requests.map(name, dyn({'name': 'nodealloc', 'request': string(name)}))
          ) + container.claims.filter(claim, claim.name != 'nodealloc'))})
    - name: containerMemory
      expression: |-
        variables.containers.map(container, {'container': dyn(container), 'bytes': dyn((
          variables.holders.map(holder, holder.container == container && holder.mebibytes > 0, int(holder.mebibytes) * 1048576)
          + [quantity(string(container.requests[?'memory'].orValue('0'))).asApproximateFloat()].map(amount,
            amount <= 0.0 || amount > 1e16 ? 0 : int(amount) + (double(int(amount)) < amount ? 1 : 0)))[0])})
    - name: podMemory
      expression: |-
        variables.containerMemory.map(each, each.container.role == 'sidecar', int(each.bytes)).sum() + ([variables.containerMemory.map(each, each.container.role == 'app', int(each.bytes)).sum()]
          + variables.containerMemory.map(each, each.container.role == 'init', int(each.bytes))).max()
    - name: leastMemory
      expression: |-
        variables.holders.map(holder, holder.mebibytes > 0,
          {'of': dyn(holder.container), 'mebibytes': dyn(holder.mebibytes)})
        + ('memory' in variables.pod.requests && !(variables.pod in variables.chosen)
          && quantity(string(variables.pod.requests.memory)).isLessThan(quantity(string(variables.podMemory)))
          ? [{'of': dyn(variables.pod), 'mebibytes': dyn((variables.podMemory + 1048575) / 1048576)}] : [])
    - name: memoryPatches
      expression: |-
        variables.leastMemory.map(least, 'memory' in least.of.requests
          && quantity(string(least.of.requests.memory)).isLessThan(quantity(string(least.mebibytes) + 'Mi')), {
          'path': dyn(string(least.of.path) + '/resources/requests/memory'),
          'value': dyn(string(least.mebibytes) + 'Mi')})
        + variables.leastMemory.map(least, 'memory' in least.of.limits
          && quantity(string(least.of.limits.memory)).isLessThan(quantity(string(least.mebibytes) + 'Mi')), {
          'path': dyn(string(least.of.path) + '/resources/limits/memory'),
          'value': dyn(string(least.mebibytes) + 'Mi')})
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: |-
          (variables.isGrantable ? variables.claimPatches + variables.referencePatches + variables.memoryPatches : [])
            .map(patch, JSONPatch{op: 'add', path: string(patch.path), value: patch.value})
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: nodealloc-guarantee
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
spec:
  policyName: nodealloc-guarantee
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nodealloc-controller
  namespace: nodealloc
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodealloc-guarantee
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
spec:
  failurePolicy: Fail
  matchConstraints:
    objectSelector:
      matchExpressions:
        - key: nodealloc.dev/guarantee
          operator: Exists
        - key: nodealloc.dev/guarantee
          operator: NotIn
          values:
            - 'false'
    resourceRules:
      - apiGroups:
          - ''
        apiVersions:
          - v1
        operations:
          - CREATE
        resources:
          - pods
  matchConditions:
    - name: not-static
      expression: '!object.metadata.?annotations[?''kubernetes.io/config.mirror''].hasValue()'
  variables:
    - name: spec
      expression: dyn(object.spec)
    - name: annotations
      expression: dyn(object.metadata).?annotations.orValue({})
    - name: claims
      expression: variables.spec.?resourceClaims.orValue([])
    - name: hasClaim
      expression: |-
        variables.claims.exists(claim,
          claim.name == 'nodealloc' && claim.?resourceClaimTemplateName.orValue('').startsWith('nodealloc-guarantee.'))
    - name: isStatic
      expression: '''kubernetes.io/config.mirror'' in variables.annotations'
    - name: isSet
      expression: '''nodealloc.dev/set'' in variables.annotations && variables.claims.exists(claim, claim.name.endsWith(''-grant''))'
    - name: containers
      expression: |-
        variables.spec.?containers.orValue([]).transformList(index, container, {
          'name': dyn(container.?name.orValue('')),
          'path': dyn('/spec/containers/' + string(index)),
          'role': dyn('app'),
          'requests': dyn(container.?resources.?requests.orValue({})),
          'limits': dyn(container.?resources.?limits.orValue({})),
          'claims': dyn(container.?resources.?claims.orValue([]))})
        + variables.spec.?initContainers.orValue([]).transformList(index, container, {
          'name': dyn(container.?name.orValue('')),
          'path': dyn('/spec/initContainers/' + string(index)),
          'role': dyn(container.?restartPolicy.orValue('') == 'Always' ? 'sidecar' : 'init'),
          'requests': dyn(container.?resources.?requests.orValue({})),
          'limits': dyn(container.?resources.?limits.orValue({})),
          'claims': dyn(container.?resources.?claims.orValue([]))})
    - name: pod
      expression: |-
        {'name': dyn(''), 'path': dyn('/spec'), 'role': dyn('pod'),
          'requests': dyn(variables.spec.?resources.?requests.orValue({})),
          'limits': dyn(variables.spec.?resources.?limits.orValue({}))}
    - name: named
      expression: string(variables.annotations[?'nodealloc.dev/containers'].orValue('')).findAll(r'[^,\s]+')
    - name: referring
      expression: |-
        variables.containers.filter(container,
          variables.hasClaim && container.claims.exists(claim, claim.name == 'nodealloc'))
    - name: usual
      expression: |-
        variables.containers.filter(container, container.role != 'init'
          && container.name == variables.annotations[?'kubectl.kubernetes.io/default-container'].orValue(''))
        + variables.containers.filter(container, container.role == 'app'
          && dyn(object.metadata).?managedFields.orValue([]).exists(entry,
            entry.?fieldsV1[?'f:spec'][?'f:containers'][?('k:{"name":"' + string(container.name) + '"}')].hasValue()))
        + variables.containers
    - name: chosen
      expression: 'size(variables.named) > 0 ? variables.containers.filter(container, container.name in variables.named) : size(variables.referring) > 0 ? variables.referring : size(variables.usual) == 0 ? [] : size(variables.pod.requests) > 0 && ![''cpu'', ''memory''].exists(key, key in variables.usual[0].requests) ? [variables.pod] : [variables.usual[0]]'
    - name: rates
      expression: |-
        ['egress', 'ingress'].map(direction, 'nodealloc.dev/' + direction in variables.annotations,
          [direction, string(variables.annotations['nodealloc.dev/' + direction]).trim()])
    - name: usableRates
      expression: |-
        variables.rates.filter(rate,
          rate[1].matches(r'^\+?(\d{1,16}(\.\d{0,9})?|\.\d{1,9})([kMGTP]|[KMGTP]i|[eE]\+?\d{1,2})?$')
          && !quantity(rate[1]).isLessThan(quantity('10k')) && !quantity(rate[1]).isGreaterThan(quantity('1P')))
    - name: network
      expression: |-
        variables.usableRates.map(rate, rate[0] + '-' + [int(quantity(string(rate[1])).asApproximateFloat() + 0.5)].map(bits,
          bits % 1000000000 == 0 ? string(bits / 1000000000) + 'g'
          : bits % 1000000 == 0 ? string(bits / 1000000) + 'm' : string(bits))[0])
    - name: iops
      expression: string(variables.annotations[?'nodealloc.dev/iops'].orValue('')).trim()
    - name: disk
      expression: |-
        variables.iops.matches(r'^\+?\d{1,9}(\.\d{1,6})?([kM]|[eE]\+?0?\d)?$')
          ? [quantity(string(variables.iops)).asApproximateFloat()].map(iops,
            iops > 0.5 && iops <= 1e8 && int(iops * 1000.0 + 0.5) % 1000 == 0, 'iops-' + string(int(iops + 0.5)))
          : []
    - name: amounts
      expression: |-
        variables.chosen.map(container, {
          'container': dyn(container),
          'cpus': dyn([quantity(string(container.requests[?'cpu'].orValue('0'))).asApproximateFloat()].map(cpus,
            cpus >= 1.0 && cpus <= 8192.0 && int(cpus * 1000.0 + 0.5) % 1000 == 0 ? int(cpus + 0.5) : 0)[0]),
          'mebibytes': dyn([quantity(string(container.limits[?'memory'].orValue('0'))).asApproximateFloat(),
              quantity(string(container.requests[?'memory'].orValue('0'))).asApproximateFloat()]
            .map(amount, amount > 1e18 ? 0.0 : amount / 1048576.0)
            .map(amount, amount <= 0.0 ? 0 : [16, int(amount) + (double(int(amount)) < amount ? 1 : 0)].max()).max()),
          'pages': dyn(['64Ki', '1Mi', '2Mi', '16Mi', '32Mi', '512Mi', '1Gi', '2Gi', '16Gi'].map(page,
            'hugepages-' + page in container.limits, {
              'resource': dyn('hugepages-' + page.lowerAscii()),
              'kibibytes': dyn([quantity(string(container.limits['hugepages-' + page])).asApproximateFloat()].map(amount,
                amount <= 0.0 || amount > 1e18 ? 0 : int(amount / 1024.0 + 0.5))[0])
            }).filter(pages, pages.kibibytes > 0))})
    - name: holders
      expression: |-
        variables.amounts.filter(each, each.container.role != 'init').transformList(index, each, {
          'container': dyn(each.container),
          'mebibytes': dyn(each.mebibytes),
          'words': dyn((each.cpus > 0 ? ['cpus-' + string(each.cpus)] : [])
            + (each.mebibytes > 0 ? ['memory-' + string(each.mebibytes) + 'mi'] : [])
            + each.pages.map(pages, string(pages.resource) + '-'
              + (pages.kibibytes % 1024 == 0 ? string(pages.kibibytes / 1024) + 'mi' : string(pages.kibibytes) + 'ki'))
            + (index == 0 ? variables.network + variables.disk : [])),
          'requests': dyn(((each.cpus > 0 ? ['cpu'] : []) + (each.mebibytes > 0 ? ['memory'] : [])
            + each.pages.map(pages, string(pages.resource)) + (index == 0 && size(variables.network) > 0 ? ['nic'] : [])
            + (index == 0 && size(variables.disk) > 0 ? ['disk'] : []))
            .map(name, index == 0 ? name : name + '-' + string(index + 1)))})
    - name: template
      expression: '''nodealloc-guarantee.'' + variables.holders.map(holder, holder.words.map(word, string(word)).join(''-'')).join(''.'')'
    - name: isNameTaken
      expression: '!variables.hasClaim && variables.claims.exists(claim, claim.name == ''nodealloc'')'
    - name: isGrantable
      expression: '!variables.isStatic && !variables.isSet && !variables.isNameTaken && size(variables.holders) > 0 && variables.holders.all(holder, size(holder.words) > 0) && size(variables.template) <= 253'
    - name: value
      expression: string(object.metadata.labels['nodealloc.dev/guarantee'])
    - name: keys
      expression: '[''egress'', ''ingress'', ''egress-limit'', ''iops'', ''containers''].map(key, ''nodealloc.dev/'' + key)'
    - name: misplaced
      expression: variables.keys.filter(key, key in object.metadata.labels && !(key in variables.annotations))
    - name: unknownKeys
      expression: |-
        variables.annotations.filter(key, key.matches('(?i)^node-?al+oc[^/]*/') && !(key in variables.keys)
          && !key.matches('^nodealloc[.]dev/(guarantee|set|template-uid)$')).map(key, string(key))
    - name: badRates
      expression: variables.rates.filter(rate, !(rate in variables.usableRates))
    - name: unknownContainers
      expression: variables.named.filter(name, !variables.containers.exists(container, container.name == name))
    - name: borrowers
      expression: variables.amounts.filter(each, each.container.role == 'init')
    - name: oversized
      expression: |-
        variables.chosen.filter(container, [container.requests, container.limits].exists(amounts, amounts.exists(key,
          key.matches('^(memory|hugepages-.*)$') && quantity(string(amounts[key])).asApproximateFloat() > 1e18)))
    - name: empty
      expression: variables.holders.filter(holder, size(holder.words) == 0).map(holder, holder.container)
  validations:
    - expression: variables.value == 'true'
      messageExpression: '''the label nodealloc.dev/guarantee is "'' + variables.value + ''", and must be "true" or "false"; did you mean "'' + string(!variables.value.matches(''(?i)^(f|n|of|0|dis)'')) + ''"?'''
    - expression: size(variables.misplaced) == 0
      messageExpression: variables.misplaced[0] + ' is a label here; make it an annotation'
    - expression: size(variables.disk) > 0 || !('nodealloc.dev/iops' in variables.annotations)
      messageExpression: '''the annotation nodealloc.dev/iops is '' + strings.quote(string(variables.iops).find(''(?s)^.{0,80}'')) + ''; write a whole number of operations a second from 1 to 100M, such as 3000 or 3k, or remove the annotation'''
    - expression: size(variables.unknownKeys) == 0
      messageExpression: |-
        'the annotation ' + variables.unknownKeys[0] + ' is unknown; ' + [variables.unknownKeys[0].lowerAscii()].map(key,
          key.matches('/.*(cpu|core|mem|huge)') ? "state CPUs, memory and huge pages in the container's resources"
          : key.matches('/.*lim') ? 'did you mean nodealloc.dev/egress-limit?'
          : key.matches('/con') ? 'did you mean nodealloc.dev/containers?'
          : key.matches('/(io|disk)') ? 'did you mean nodealloc.dev/iops?'
          : key.matches('/i.*g') ? 'did you mean nodealloc.dev/ingress?'
          : key.matches('/(e|band)') ? 'did you mean nodealloc.dev/egress?'
          : 'a pod may have ' + variables.keys.join(', '))[0]
    - expression: size(variables.badRates) == 0
      messageExpression: |-
        'the annotation nodealloc.dev/' + variables.badRates[0][0] + ' is ' + strings.quote(string(variables.badRates[0][1]).find('(?s)^.{0,80}')) + '; ' + [variables.badRates[0][1]].map(text,
          [[text.find(r'^\d{1,9}(\.\d{1,6})?'), text.find('(?i)[kmgt]i?').upperAscii().replace('I', 'i')]].map(parts,
            [parts[1] == 'K' ? 'k' : parts[1]].map(prefix,
              text.matches(r'^\d{1,9}(\.\d{1,6})? ?(?i:[kmgt]i?)(B|(?i:bytes?))(?i:ps|/s|/sec)?$')
                ? 'rates are in bits per second, with no unit: write ' + parts[0] + prefix + ' if you meant bits, or '
                  + string(double(parts[0]) * 8.0) + prefix + ' if you meant bytes'
              : text.matches(r'(?i)^\d{1,9}(\.\d{1,6})? ?[kmgt]i?(b|bits?)?(ps|/s|/sec|e)?$') && text != parts[0] + prefix
                ? 'rates are in bits per second, with no unit: did you mean ' + parts[0] + prefix + '?'
              : text.matches(r'^[1-9]\d{0,3}(\.\d{1,6})?$')
                ? 'rates are in bits per second: did you mean ' + text + 'M?'
              : 'write a rate in bits per second from 10k to 1P, such as 200M, or remove the annotation'
            )[0])[0])[0]
    - expression: size(variables.rates) == 0 || !variables.spec.?hostNetwork.orValue(false)
      messageExpression: '''a pod with hostNetwork has no link of its own to limit; remove the annotation nodealloc.dev/'' + variables.rates[0][0]'
    - expression: size(variables.unknownContainers) == 0 && (size(variables.named) > 0 || !('nodealloc.dev/containers' in variables.annotations))
      messageExpression: '''the annotation nodealloc.dev/containers names '' + (size(variables.named) == 0 ? ''no container'' : strings.quote(string(variables.unknownContainers[0]).find(''(?s)^.{0,80}''))) + "; name one or more of the pod''s containers, with commas between: " + variables.containers.map(container, string(container.name)).join('', '')'
    - expression: size(variables.borrowers) == 0 || variables.chosen.exists(container, container.role == 'app')
      messageExpression: '''the init container '' + string(variables.borrowers[0].container.name) + '' ends before the others start, so it can '' + ''only use the grant of one of them; add '' + string(variables.containers[0].name) + '' to nodealloc.dev/containers'''
    - expression: |-
        size(variables.holders) == 0 || variables.borrowers.all(borrower,
          (variables.amounts[0].mebibytes == 0 || borrower.mebibytes <= variables.amounts[0].mebibytes)
          && borrower.pages.all(pages, variables.amounts[0].pages.all(lent,
            lent.resource != pages.resource || lent.kibibytes >= pages.kibibytes)))
      messageExpression: '''an init container in nodealloc.dev/containers uses the grant of '' + string(variables.chosen[0].name) + '', which is below its own memory or huge pages; take it out of the annotation, or give it no more than that'''
    - expression: size(variables.oversized) == 0
      message: the pod asks for more than 1E of memory or huge pages, which no node has; write an amount such as 4Gi
    - expression: variables.isSet || size(variables.empty) == 0
      messageExpression: |-
        (variables.empty[0].role == 'pod' ? 'the pod' : 'container ' + string(variables.empty[0].name)) + ' has nothing to guarantee; give it a memory request such as 1Gi, a whole number of CPUs such as 1, or huge pages' + (size(variables.named) > 1 ? ', or take it out of nodealloc.dev/containers'
          : ', add the annotation nodealloc.dev/egress, or name another container in nodealloc.dev/containers')
    - expression: '!variables.isNameTaken'
      message: the pod already has a claim named nodealloc, which is the name that the label needs; rename that claim
    - expression: size(variables.template) <= 253 && variables.holders.map(holder, size(holder.requests)).sum() <= 32
      message: one claim cannot hold the grants of so many containers; name fewer in nodealloc.dev/containers
    - expression: variables.isSet || variables.spec.?nodeName.orValue('') == ''
      messageExpression: '''spec.nodeName bypasses the scheduler, which allocates the claim; remove it, and use the nodeSelector '' + ''kubernetes.io/hostname: '' + string(variables.spec.nodeName)'
    - expression: |-
        variables.isSet || variables.claims.exists(claim,
          claim.name == 'nodealloc' && claim.?resourceClaimTemplateName.orValue('') == variables.template)
      message: the pod lacks the claim that its resources call for. Try again if nodealloc has just been installed. Otherwise the API server's feature gate MutatingAdmissionPolicy is off, or a webhook changed the pod after the policy nodealloc-guarantee last saw it
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodealloc-guarantee-advice
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
spec:
  failurePolicy: Ignore
  matchConstraints:
    objectSelector:
      matchExpressions:
        - key: nodealloc.dev/guarantee
          operator: Exists
        - key: nodealloc.dev/guarantee
          operator: NotIn
          values:
            - 'false'
    resourceRules:
      - apiGroups:
          - ''
        apiVersions:
          - v1
        operations:
          - CREATE
          - UPDATE
        resources:
          - pods
  variables:
    - name: spec
      expression: dyn(object.spec)
    - name: annotations
      expression: dyn(object.metadata).?annotations.orValue({})
    - name: claims
      expression: variables.spec.?resourceClaims.orValue([])
    - name: hasClaim
      expression: |-
        variables.claims.exists(claim,
          claim.name == 'nodealloc' && claim.?resourceClaimTemplateName.orValue('').startsWith('nodealloc-guarantee.'))
    - name: isStatic
      expression: '''kubernetes.io/config.mirror'' in variables.annotations'
    - name: isSet
      expression: '''nodealloc.dev/set'' in variables.annotations && variables.claims.exists(claim, claim.name.endsWith(''-grant''))'
    - name: containers
      expression: |-
        variables.spec.?containers.orValue([]).transformList(index, container, {
          'name': dyn(container.?name.orValue('')),
          'path': dyn('/spec/containers/' + string(index)),
          'role': dyn('app'),
          'requests': dyn(container.?resources.?requests.orValue({})),
          'limits': dyn(container.?resources.?limits.orValue({})),
          'claims': dyn(container.?resources.?claims.orValue([]))})
        + variables.spec.?initContainers.orValue([]).transformList(index, container, {
          'name': dyn(container.?name.orValue('')),
          'path': dyn('/spec/initContainers/' + string(index)),
          'role': dyn(container.?restartPolicy.orValue('') == 'Always' ? 'sidecar' : 'init'),
          'requests': dyn(container.?resources.?requests.orValue({})),
          'limits': dyn(container.?resources.?limits.orValue({})),
          'claims': dyn(container.?resources.?claims.orValue([]))})
    - name: pod
      expression: |-
        {'name': dyn(''), 'path': dyn('/spec'), 'role': dyn('pod'),
          'requests': dyn(variables.spec.?resources.?requests.orValue({})),
          'limits': dyn(variables.spec.?resources.?limits.orValue({}))}
    - name: named
      expression: string(variables.annotations[?'nodealloc.dev/containers'].orValue('')).findAll(r'[^,\s]+')
    - name: referring
      expression: |-
        variables.containers.filter(container,
          variables.hasClaim && container.claims.exists(claim, claim.name == 'nodealloc'))
    - name: usual
      expression: |-
        variables.containers.filter(container, container.role != 'init'
          && container.name == variables.annotations[?'kubectl.kubernetes.io/default-container'].orValue(''))
        + variables.containers.filter(container, container.role == 'app'
          && dyn(object.metadata).?managedFields.orValue([]).exists(entry,
            entry.?fieldsV1[?'f:spec'][?'f:containers'][?('k:{"name":"' + string(container.name) + '"}')].hasValue()))
        + variables.containers
    - name: chosen
      expression: 'size(variables.named) > 0 ? variables.containers.filter(container, container.name in variables.named) : size(variables.referring) > 0 ? variables.referring : size(variables.usual) == 0 ? [] : size(variables.pod.requests) > 0 && ![''cpu'', ''memory''].exists(key, key in variables.usual[0].requests) ? [variables.pod] : [variables.usual[0]]'
    - name: rates
      expression: |-
        ['egress', 'ingress'].map(direction, 'nodealloc.dev/' + direction in variables.annotations,
          [direction, string(variables.annotations['nodealloc.dev/' + direction]).trim()])
    - name: usableRates
      expression: |-
        variables.rates.filter(rate,
          rate[1].matches(r'^\+?(\d{1,16}(\.\d{0,9})?|\.\d{1,9})([kMGTP]|[KMGTP]i|[eE]\+?\d{1,2})?$')
          && !quantity(rate[1]).isLessThan(quantity('10k')) && !quantity(rate[1]).isGreaterThan(quantity('1P')))
    - name: network
      expression: |-
        variables.usableRates.map(rate, rate[0] + '-' + [int(quantity(string(rate[1])).asApproximateFloat() + 0.5)].map(bits,
          bits % 1000000000 == 0 ? string(bits / 1000000000) + 'g'
          : bits % 1000000 == 0 ? string(bits / 1000000) + 'm' : string(bits))[0])
    - name: iops
      expression: string(variables.annotations[?'nodealloc.dev/iops'].orValue('')).trim()
    - name: disk
      expression: |-
        variables.iops.matches(r'^\+?\d{1,9}(\.\d{1,6})?([kM]|[eE]\+?0?\d)?$')
          ? [quantity(string(variables.iops)).asApproximateFloat()].map(iops,
            iops > 0.5 && iops <= 1e8 && int(iops * 1000.0 + 0.5) % 1000 == 0, 'iops-' + string(int(iops + 0.5)))
          : []
    - name: amounts
      expression: |-
        variables.chosen.map(container, {
          'container': dyn(container),
          'cpus': dyn([quantity(string(container.requests[?'cpu'].orValue('0'))).asApproximateFloat()].map(cpus,
            cpus >= 1.0 && cpus <= 8192.0 && int(cpus * 1000.0 + 0.5) % 1000 == 0 ? int(cpus + 0.5) : 0)[0]),
          'mebibytes': dyn([quantity(string(container.limits[?'memory'].orValue('0'))).asApproximateFloat(),
              quantity(string(container.requests[?'memory'].orValue('0'))).asApproximateFloat()]
            .map(amount, amount > 1e18 ? 0.0 : amount / 1048576.0)
            .map(amount, amount <= 0.0 ? 0 : [16, int(amount) + (double(int(amount)) < amount ? 1 : 0)].max()).max()),
          'pages': dyn(['64Ki', '1Mi', '2Mi', '16Mi', '32Mi', '512Mi', '1Gi', '2Gi', '16Gi'].map(page,
            'hugepages-' + page in container.limits, {
              'resource': dyn('hugepages-' + page.lowerAscii()),
              'kibibytes': dyn([quantity(string(container.limits['hugepages-' + page])).asApproximateFloat()].map(amount,
                amount <= 0.0 || amount > 1e18 ? 0 : int(amount / 1024.0 + 0.5))[0])
            }).filter(pages, pages.kibibytes > 0))})
    - name: holders
      expression: |-
        variables.amounts.filter(each, each.container.role != 'init').transformList(index, each, {
          'container': dyn(each.container),
          'mebibytes': dyn(each.mebibytes),
          'words': dyn((each.cpus > 0 ? ['cpus-' + string(each.cpus)] : [])
            + (each.mebibytes > 0 ? ['memory-' + string(each.mebibytes) + 'mi'] : [])
            + each.pages.map(pages, string(pages.resource) + '-'
              + (pages.kibibytes % 1024 == 0 ? string(pages.kibibytes / 1024) + 'mi' : string(pages.kibibytes) + 'ki'))
            + (index == 0 ? variables.network + variables.disk : [])),
          'requests': dyn(((each.cpus > 0 ? ['cpu'] : []) + (each.mebibytes > 0 ? ['memory'] : [])
            + each.pages.map(pages, string(pages.resource)) + (index == 0 && size(variables.network) > 0 ? ['nic'] : [])
            + (index == 0 && size(variables.disk) > 0 ? ['disk'] : []))
            .map(name, index == 0 ? name : name + '-' + string(index + 1)))})
    - name: template
      expression: '''nodealloc-guarantee.'' + variables.holders.map(holder, holder.words.map(word, string(word)).join(''-'')).join(''.'')'
    - name: isNameTaken
      expression: '!variables.hasClaim && variables.claims.exists(claim, claim.name == ''nodealloc'')'
    - name: isGrantable
      expression: '!variables.isStatic && !variables.isSet && !variables.isNameTaken && size(variables.holders) > 0 && variables.holders.all(holder, size(holder.words) > 0) && size(variables.template) <= 253'
    - name: granted
      expression: 'oldObject == null && variables.isGrantable ? variables.amounts.filter(each, each.container.role != ''init'') : []'
    - name: fractional
      expression: |-
        variables.granted.map(each, each.cpus == 0
          && quantity(string(each.container.requests[?'cpu'].orValue('0'))).asApproximateFloat() > 0.0, each.container)
    - name: bursting
      expression: |-
        variables.granted.filter(each, each.cpus > 0
          && quantity(string(each.container.limits[?'cpu'].orValue('0'))).asApproximateFloat() > double(each.cpus) + 0.0005)
    - name: unlimited
      expression: variables.granted.filter(each, each.mebibytes > 0 && !('memory' in each.container.limits))
  validations:
    - expression: size(variables.fractional) == 0
      messageExpression: '''a CPU request of '' + string(variables.fractional[0].requests.cpu) + '' gets no cores of its own; for those, '' + ''request a whole number, such as '' + string(int(quantity(string(variables.fractional[0].requests.cpu)).asApproximateFloat()) + 1)'
    - expression: size(variables.bursting) == 0
      messageExpression: '''a container with cores of its own runs only on those, so it can use its CPU request of '' + string(variables.bursting[0].cpus) + '' and not its limit of '' + string(variables.bursting[0].container.limits.cpu)'
    - expression: size(variables.unlimited) == 0
      messageExpression: '''with no memory limit, the grant of '' + string(variables.unlimited[0].mebibytes) + ''Mi is the limit too; '' + ''set resources.limits.memory to the most that is needed'''
    - expression: oldObject != null || !variables.isStatic
      message: a static pod can have no claim, so the label nodealloc.dev/guarantee does nothing
    - expression: oldObject != null || !variables.isSet
      message: the pod keeps the claim that `kubectl nodealloc set` gave it, and the label adds nothing until `set --remove`
    - expression: |-
        oldObject == null || oldObject.metadata.?labels[?'nodealloc.dev/guarantee'] == object.metadata.?labels[?'nodealloc.dev/guarantee']
          && ['egress', 'ingress', 'iops', 'containers'].all(key,
            oldObject.metadata.?annotations[?('nodealloc.dev/' + key)] == object.metadata.?annotations[?('nodealloc.dev/' + key)])
      message: a pod gets its claim when it is made, so this changes no guarantee; put it in the pod's template, and replace the pod
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodealloc-guarantee-templates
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
          - DELETE
        resources:
          - resourceclaimtemplates
  variables:
    - name: isReserved
      expression: '(object == null ? oldObject : object).metadata.name.startsWith(''nodealloc-guarantee.'')'
  validations:
    - expression: variables.isReserved || request.userInfo.username != "system:serviceaccount:nodealloc:nodealloc-controller"
      reason: Forbidden
      message: the controller may write only the templates of the label
    - expression: |-
        object == null || !variables.isReserved || object.metadata.?labels[?'app.kubernetes.io/managed-by'].orValue('') == 'nodealloc-controller'
          && authorizer.group('resource.k8s.io').resource('resourceclaimtemplates').check('create').allowed()
      reason: Forbidden
      message: only nodealloc's controller makes templates whose names begin with "nodealloc-guarantee."; choose another name
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nodealloc-guarantee
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
spec:
  policyName: nodealloc-guarantee
  validationActions:
    - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nodealloc-guarantee-advice
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
spec:
  policyName: nodealloc-guarantee-advice
  validationActions:
    - Warn
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nodealloc-guarantee-templates
  labels:
    app.kubernetes.io/name: nodealloc
    app.kubernetes.io/instance: nodealloc
    app.kubernetes.io/version: 0.2.0
spec:
  policyName: nodealloc-guarantee-templates
  validationActions:
    - Deny
