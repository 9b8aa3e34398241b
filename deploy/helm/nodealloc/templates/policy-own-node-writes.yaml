{{- if .Values.admission.ownNodeWrites }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodealloc-own-node-writes
  labels:
    {{- include "nodealloc.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        operations: [CREATE, UPDATE, DELETE]
        resources: [resourceslices, resourceclaims/status]
      - apiGroups: [nodealloc.dev]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [nodeallocations, nodeallocations/status]
  matchConditions:
    - name: agent
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:nodealloc"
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
      expression: "[variables.before, variables.after].filter(version, version != null)"
  validations:
    - expression: variables.node != ''
      reason: Forbidden
      message: the agent's token must be bound to a pod on a node
    - expression: >-
        variables.resource != 'nodeallocations'
        || variables.versions.all(version, version.metadata.name == variables.node)
      reason: Forbidden
      messageExpression: "'the agent on ' + variables.node + ' may write only the NodeAllocation of that node'"
    - expression: >-
        variables.resource != 'resourceslices'
        || variables.versions.all(version,
          version.spec.driver == 'nodealloc.dev'
          && version.spec.?nodeName.orValue('') == variables.node
          && version.spec.pool.name == variables.node)
      reason: Forbidden
      messageExpression: "'the agent on ' + variables.node + ' may write only the nodealloc.dev slices of that node'"
    - expression: >-
        variables.resource != 'resourceclaims'
        || variables.before.?status.?allocation.?devices.?results.orValue([]).exists(result,
          result.driver == 'nodealloc.dev' && result.pool == variables.node)
      reason: Forbidden
      messageExpression: "'the agent on ' + variables.node + ' may write only to claims that hold its devices'"
    - expression: >-
        variables.resource != 'resourceclaims'
        || (variables.before.?status.?allocation == variables.after.?status.?allocation
          && variables.before.?status.?reservedFor == variables.after.?status.?reservedFor
          && variables.before.?status.?devices.orValue([]).filter(device, device.driver != 'nodealloc.dev')
            == variables.after.?status.?devices.orValue([]).filter(device, device.driver != 'nodealloc.dev'))
      reason: Forbidden
      message: the agent may change only the nodealloc.dev entries of a claim's status.devices
---
{{ include "nodealloc.policyBinding" (list . "nodealloc-own-node-writes") }}
{{- end }}
