{{- /* Takes an expression for a user's text. A message that has a line break, or is very long, is not shown. */}}
{{- define "nodealloc.celQuoted" -}}
strings.quote(string({{ . }}).find('(?s)^.{0,80}'))
{{- end }}

{{- if include "nodealloc.labelApi" . }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodealloc-guarantee
  labels:
    {{- include "nodealloc.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    {{- include "nodealloc.labelledPods" "CREATE" | nindent 4 }}
  matchConditions:
    {{- /* Kubelet runs a static pod anyway, and a refusal would only hide it. */}}
    - name: not-static
      expression: "!object.metadata.?annotations[?'kubernetes.io/config.mirror'].hasValue()"
  variables:
    {{- include "nodealloc.labelVariables" . | nindent 4 }}
    - name: value
      expression: string(object.metadata.labels['nodealloc.dev/guarantee'])
    - name: keys
      expression: "['egress', 'ingress', 'egress-limit', 'iops', 'containers'].map(key, 'nodealloc.dev/' + key)"
    - name: misplaced
      expression: variables.keys.filter(key, key in object.metadata.labels && !(key in variables.annotations))
    - name: unknownKeys
      expression: >-
        variables.annotations.filter(key, key.matches('(?i)^node-?al+oc[^/]*/') && !(key in variables.keys)
          && !key.matches('^nodealloc[.]dev/(guarantee|set|template-uid)$')).map(key, string(key))
    - name: badRates
      expression: variables.rates.filter(rate, !(rate in variables.usableRates))
    - name: unknownContainers
      expression: variables.named.filter(name, !variables.containers.exists(container, container.name == name))
    - name: borrowers
      expression: variables.amounts.filter(each, each.container.role == 'init')
    - name: oversized
      expression: >-
        variables.chosen.filter(container, [container.requests, container.limits].exists(amounts, amounts.exists(key,
          key.matches('^(memory|hugepages-.*)$') && {{ include "nodealloc.celAmount" "amounts[key]" }} > 1e18)))
    - name: empty
      expression: variables.holders.filter(holder, size(holder.words) == 0).map(holder, holder.container)
  validations:
    - expression: variables.value == 'true'
      messageExpression: >-
        'the label nodealloc.dev/guarantee is "' + variables.value + '", and must be "true" or "false"; did you mean "'
        + string(!variables.value.matches('(?i)^(f|n|of|0|dis)')) + '"?'
    - expression: size(variables.misplaced) == 0
      messageExpression: variables.misplaced[0] + ' is a label here; make it an annotation'
    - expression: size(variables.disk) > 0 || !('nodealloc.dev/iops' in variables.annotations)
      messageExpression: >-
        'the annotation nodealloc.dev/iops is ' + {{ include "nodealloc.celQuoted" "variables.iops" }}
        + '; write a whole number of operations a second from 1 to 100M, such as 3000 or 3k, or remove the annotation'
    - expression: size(variables.unknownKeys) == 0
      messageExpression: >-
        'the annotation ' + variables.unknownKeys[0] + ' is unknown; ' + [variables.unknownKeys[0].lowerAscii()].map(key,
          key.matches('/.*(cpu|core|mem|huge)') ? "state CPUs, memory and huge pages in the container's resources"
          : key.matches('/.*lim') ? 'did you mean nodealloc.dev/egress-limit?'
          : key.matches('/con') ? 'did you mean nodealloc.dev/containers?'
          : key.matches('/(io|disk)') ? 'did you mean nodealloc.dev/iops?'
          : key.matches('/i.*g') ? 'did you mean nodealloc.dev/ingress?'
          : key.matches('/(e|band)') ? 'did you mean nodealloc.dev/egress?'
          : 'a pod may have ' + variables.keys.join(', '))[0]
    - expression: size(variables.badRates) == 0
      messageExpression: >-
        'the annotation nodealloc.dev/' + variables.badRates[0][0] + ' is '
        + {{ include "nodealloc.celQuoted" "variables.badRates[0][1]" }} + '; ' + [variables.badRates[0][1]].map(text,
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
      messageExpression: >-
        'a pod with hostNetwork has no link of its own to limit; remove the annotation nodealloc.dev/' + variables.rates[0][0]
    - expression: >-
        size(variables.unknownContainers) == 0
        && (size(variables.named) > 0 || !('nodealloc.dev/containers' in variables.annotations))
      messageExpression: >-
        'the annotation nodealloc.dev/containers names '
        + (size(variables.named) == 0 ? 'no container' : {{ include "nodealloc.celQuoted" "variables.unknownContainers[0]" }})
        + "; name one or more of the pod's containers, with commas between: "
        + variables.containers.map(container, string(container.name)).join(', ')
    - expression: size(variables.borrowers) == 0 || variables.chosen.exists(container, container.role == 'app')
      messageExpression: >-
        'the init container ' + string(variables.borrowers[0].container.name) + ' ends before the others start, so it can '
        + 'only use the grant of one of them; add ' + string(variables.containers[0].name) + ' to nodealloc.dev/containers'
    - expression: >-
        size(variables.holders) == 0 || variables.borrowers.all(borrower,
          (variables.amounts[0].mebibytes == 0 || borrower.mebibytes <= variables.amounts[0].mebibytes)
          && borrower.pages.all(pages, variables.amounts[0].pages.all(lent,
            lent.resource != pages.resource || lent.kibibytes >= pages.kibibytes)))
      messageExpression: >-
        'an init container in nodealloc.dev/containers uses the grant of ' + string(variables.chosen[0].name)
        + ', which is below its own memory or huge pages; take it out of the annotation, or give it no more than that'
    - expression: size(variables.oversized) == 0
      message: the pod asks for more than 1E of memory or huge pages, which no node has; write an amount such as 4Gi
    - expression: variables.isSet || size(variables.empty) == 0
      messageExpression: >-
        (variables.empty[0].role == 'pod' ? 'the pod' : 'container ' + string(variables.empty[0].name))
        + ' has nothing to guarantee; give it a memory request such as 1Gi, a whole number of CPUs such as 1, or huge pages'
        + (size(variables.named) > 1 ? ', or take it out of nodealloc.dev/containers'
          : ', add the annotation nodealloc.dev/egress, or name another container in nodealloc.dev/containers')
    - expression: "!variables.isNameTaken"
      message: the pod already has a claim named nodealloc, which is the name that the label needs; rename that claim
    - expression: >-
        size(variables.template) <= 253 && variables.holders.map(holder, size(holder.requests)).sum() <= 32
      message: one claim cannot hold the grants of so many containers; name fewer in nodealloc.dev/containers
    - expression: variables.isSet || variables.spec.?nodeName.orValue('') == ''
      messageExpression: >-
        'spec.nodeName bypasses the scheduler, which allocates the claim; remove it, and use the nodeSelector '
        + 'kubernetes.io/hostname: ' + string(variables.spec.nodeName)
    - expression: >-
        variables.isSet || variables.claims.exists(claim,
          claim.name == 'nodealloc' && claim.?resourceClaimTemplateName.orValue('') == variables.template)
      message: >-
        the pod lacks the claim that its resources call for. Try again if nodealloc has just been installed. Otherwise
        the API server's feature gate MutatingAdmissionPolicy is off, or a webhook changed the pod after the policy
        nodealloc-guarantee last saw it
---
{{ include "nodealloc.policyBinding" (list . "nodealloc-guarantee") }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodealloc-guarantee-advice
  labels:
    {{- include "nodealloc.labels" . | nindent 4 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    {{- include "nodealloc.labelledPods" "CREATE, UPDATE" | nindent 4 }}
  variables:
    {{- include "nodealloc.labelVariables" . | nindent 4 }}
    - name: granted
      expression: >-
        oldObject == null && variables.isGrantable ? variables.amounts.filter(each, each.container.role != 'init') : []
    - name: fractional
      expression: >-
        variables.granted.map(each, each.cpus == 0
          && {{ include "nodealloc.celAmount" "each.container.requests[?'cpu'].orValue('0')" }} > 0.0, each.container)
    - name: bursting
      expression: >-
        variables.granted.filter(each, each.cpus > 0
          && {{ include "nodealloc.celAmount" "each.container.limits[?'cpu'].orValue('0')" }} > double(each.cpus) + 0.0005)
    - name: unlimited
      expression: variables.granted.filter(each, each.mebibytes > 0 && !('memory' in each.container.limits))
  validations:
    - expression: size(variables.fractional) == 0
      messageExpression: >-
        'a CPU request of ' + string(variables.fractional[0].requests.cpu) + ' gets no cores of its own; for those, '
        + 'request a whole number, such as '
        + string(int({{ include "nodealloc.celAmount" "variables.fractional[0].requests.cpu" }}) + 1)
    - expression: size(variables.bursting) == 0
      messageExpression: >-
        'a container with cores of its own runs only on those, so it can use its CPU request of '
        + string(variables.bursting[0].cpus) + ' and not its limit of ' + string(variables.bursting[0].container.limits.cpu)
    - expression: size(variables.unlimited) == 0
      messageExpression: >-
        'with no memory limit, the grant of ' + string(variables.unlimited[0].mebibytes) + 'Mi is the limit too; '
        + 'set resources.limits.memory to the most that is needed'
    - expression: oldObject != null || !variables.isStatic
      message: a static pod can have no claim, so the label nodealloc.dev/guarantee does nothing
    - expression: oldObject != null || !variables.isSet
      message: >-
        the pod keeps the claim that `kubectl nodealloc set` gave it, and the label adds nothing until `set --remove`
    - expression: >-
        oldObject == null || oldObject.metadata.?labels[?'nodealloc.dev/guarantee'] == object.metadata.?labels[?'nodealloc.dev/guarantee']
          && ['egress', 'ingress', 'iops', 'containers'].all(key,
            oldObject.metadata.?annotations[?('nodealloc.dev/' + key)] == object.metadata.?annotations[?('nodealloc.dev/' + key)])
      message: >-
        a pod gets its claim when it is made, so this changes no guarantee; put it in the pod's template, and replace the pod
---
{{ include "nodealloc.policyBinding" (list . "nodealloc-guarantee-advice") | replace "[Deny]" "[Warn]" }}
{{- end }}
