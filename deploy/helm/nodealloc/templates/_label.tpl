{{/*
The API version of MutatingAdmissionPolicy, or nothing where the label is not to be installed. Below 1.36 only the
cluster can tell, so `helm template` needs --api-versions. With `--reuse-values`, an upgrade has no `controller` key.
*/}}
{{- define "nodealloc.labelApi" -}}
{{- if and (eq .Values.mode "manage") (not .Values.cleanup.enabled) (dig "enabled" true (.Values.controller | default dict)) -}}
{{- $has := .Capabilities.APIVersions -}}
{{- if or ($has.Has "admissionregistration.k8s.io/v1/MutatingAdmissionPolicy") (semverCompare ">=1.36.0-0" .Capabilities.KubeVersion.Version) -}}
admissionregistration.k8s.io/v1
{{- else if $has.Has "admissionregistration.k8s.io/v1beta1/MutatingAdmissionPolicy" -}}
admissionregistration.k8s.io/v1beta1
{{- end -}}
{{- end -}}
{{- end }}

{{/* Takes the operations. The selector is matched first, so no expression runs for any other pod. */}}
{{- define "nodealloc.labelledPods" -}}
objectSelector:
  matchExpressions:
    - {key: nodealloc.dev/guarantee, operator: Exists}
    - {key: nodealloc.dev/guarantee, operator: NotIn, values: ["false"]}
resourceRules:
  - apiGroups: [""]
    apiVersions: [v1]
    operations: [{{ . }}]
    resources: [pods]
{{- end }}

{{/* Takes an expression for a quantity. Its value as a double, since `asInteger` fails on one such as 1.5Gi. */}}
{{- define "nodealloc.celAmount" -}}
quantity(string({{ . }})).asApproximateFloat()
{{- end }}

{{/*
What a labelled pod asks for, for all three policies. No variable may fail, whatever the pod holds: what is wrong is
left out here, and refused once every sidecar has been injected. src/controller/template-name.ts reads `template` back.
*/}}
{{- define "nodealloc.labelVariables" -}}
- name: spec
  expression: dyn(object.spec)
- name: annotations
  expression: dyn(object.metadata).?annotations.orValue({})
- name: claims
  expression: variables.spec.?resourceClaims.orValue([])
- name: hasClaim
  expression: >-
    variables.claims.exists(claim,
      claim.name == 'nodealloc' && claim.?resourceClaimTemplateName.orValue('').startsWith('nodealloc-guarantee.'))
- name: isStatic
  expression: "'kubernetes.io/config.mirror' in variables.annotations"
- name: isSet
  expression: >-
    'nodealloc.dev/set' in variables.annotations && variables.claims.exists(claim, claim.name.endsWith('-grant'))
- name: containers
  expression: >-
    {{- range $index, $list := list "containers" "initContainers" }}
    {{ if $index }}+ {{ end }}variables.spec.?{{ $list }}.orValue([]).transformList(index, container, {
      'name': dyn(container.?name.orValue('')),
      'path': dyn('/spec/{{ $list }}/' + string(index)),
      'role': dyn({{ if $index }}container.?restartPolicy.orValue('') == 'Always' ? 'sidecar' : 'init'{{ else }}'app'{{ end }}),
      'requests': dyn(container.?resources.?requests.orValue({})),
      'limits': dyn(container.?resources.?limits.orValue({})),
      'claims': dyn(container.?resources.?claims.orValue([]))})
    {{- end }}
- name: pod
  expression: >-
    {'name': dyn(''), 'path': dyn('/spec'), 'role': dyn('pod'),
      'requests': dyn(variables.spec.?resources.?requests.orValue({})),
      'limits': dyn(variables.spec.?resources.?limits.orValue({}))}
- name: named
  expression: string(variables.annotations[?'nodealloc.dev/containers'].orValue('')).findAll(r'[^,\s]+')
{{- /* A second invocation, or a copy of the pod, keeps the first choice. */}}
- name: referring
  expression: >-
    variables.containers.filter(container,
      variables.hasClaim && container.claims.exists(claim, claim.name == 'nodealloc'))
{{- /* As `kubectl exec` picks it, but for a container that admission put first: managedFields lists only the author's. */}}
- name: usual
  expression: >-
    variables.containers.filter(container, container.role != 'init'
      && container.name == variables.annotations[?'kubectl.kubernetes.io/default-container'].orValue(''))
    + variables.containers.filter(container, container.role == 'app'
      && dyn(object.metadata).?managedFields.orValue([]).exists(entry,
        entry.?fieldsV1[?'f:spec'][?'f:containers'][?('k:{"name":"' + string(container.name) + '"}')].hasValue()))
    + variables.containers
- name: chosen
  expression: >-
    size(variables.named) > 0 ? variables.containers.filter(container, container.name in variables.named)
    : size(variables.referring) > 0 ? variables.referring
    : size(variables.usual) == 0 ? []
    : size(variables.pod.requests) > 0 && !['cpu', 'memory'].exists(key, key in variables.usual[0].requests) ? [variables.pod]
    : [variables.usual[0]]
- name: rates
  expression: >-
    ['egress', 'ingress'].map(direction, 'nodealloc.dev/' + direction in variables.annotations,
      [direction, string(variables.annotations['nodealloc.dev/' + direction]).trim()])
- name: usableRates
  expression: >-
    variables.rates.filter(rate,
      rate[1].matches(r'^\+?(\d{1,16}(\.\d{0,9})?|\.\d{1,9})([kMGTP]|[KMGTP]i|[eE]\+?\d{1,2})?$')
      && !quantity(rate[1]).isLessThan(quantity('10k')) && !quantity(rate[1]).isGreaterThan(quantity('1P')))
- name: network
  expression: >-
    variables.usableRates.map(rate, rate[0] + '-' + [int({{ include "nodealloc.celAmount" "rate[1]" }} + 0.5)].map(bits,
      bits % 1000000000 == 0 ? string(bits / 1000000000) + 'g'
      : bits % 1000000 == 0 ? string(bits / 1000000) + 'm' : string(bits))[0])
- name: iops
  expression: string(variables.annotations[?'nodealloc.dev/iops'].orValue('')).trim()
- name: disk
  expression: >-
    variables.iops.matches(r'^\+?\d{1,9}(\.\d{1,6})?([kM]|[eE]\+?0?\d)?$')
      ? [{{ include "nodealloc.celAmount" "variables.iops" }}].map(iops,
        iops > 0.5 && iops <= 1e8 && int(iops * 1000.0 + 0.5) % 1000 == 0, 'iops-' + string(int(iops + 0.5)))
      : []
{{- /* Memory is rounded up to whole Mi and to the least grant, as the scheduler will. Huge pages are in Ki. */}}
- name: amounts
  expression: >-
    variables.chosen.map(container, {
      'container': dyn(container),
      'cpus': dyn([{{ include "nodealloc.celAmount" "container.requests[?'cpu'].orValue('0')" }}].map(cpus,
        cpus >= 1.0 && cpus <= 8192.0 && int(cpus * 1000.0 + 0.5) % 1000 == 0 ? int(cpus + 0.5) : 0)[0]),
      'mebibytes': dyn([{{ include "nodealloc.celAmount" "container.limits[?'memory'].orValue('0')" }},
          {{ include "nodealloc.celAmount" "container.requests[?'memory'].orValue('0')" }}]
        .map(amount, amount > 1e18 ? 0.0 : amount / 1048576.0)
        .map(amount, amount <= 0.0 ? 0 : [16, int(amount) + (double(int(amount)) < amount ? 1 : 0)].max()).max()),
      'pages': dyn(['64Ki', '1Mi', '2Mi', '16Mi', '32Mi', '512Mi', '1Gi', '2Gi', '16Gi'].map(page,
        'hugepages-' + page in container.limits, {
          'resource': dyn('hugepages-' + page.lowerAscii()),
          'kibibytes': dyn([{{ include "nodealloc.celAmount" "container.limits['hugepages-' + page]" }}].map(amount,
            amount <= 0.0 || amount > 1e18 ? 0 : int(amount / 1024.0 + 0.5))[0])
        }).filter(pages, pages.kibibytes > 0))})
{{- /* An init container that ends would hold a grant of its own for nothing, so it uses the first holder's. */}}
- name: holders
  expression: >-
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
  expression: >-
    'nodealloc-guarantee.' + variables.holders.map(holder, holder.words.map(word, string(word)).join('-')).join('.')
- name: isNameTaken
  expression: "!variables.hasClaim && variables.claims.exists(claim, claim.name == 'nodealloc')"
- name: isGrantable
  expression: >-
    !variables.isStatic && !variables.isSet && !variables.isNameTaken
    && size(variables.holders) > 0 && variables.holders.all(holder, size(holder.words) > 0)
    && size(variables.template) <= 253
{{- end }}
