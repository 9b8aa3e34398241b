{{- if and (eq .Values.mode "manage") (dig "requestSizes" true .Values.admission) }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodealloc-request-sizes
  labels:
    {{- include "nodealloc.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [resourceclaims]
  variables:
    {{- /* By the capacity's name, since a class of any name can select nodealloc's devices. */}}
    - name: refused
      expression: >-
        dyn(object.spec).?devices.?requests.orValue([]).filter(request,
          (has(request.exactly) ? [request.exactly] : request.?firstAvailable.orValue([])).exists(choice,
            choice.?capacity.?requests.orValue({}).exists(name,
              name.matches('^(nodealloc[.]dev/)?(cpus|size|egress|ingress|iops)$')
              && quantity(string(choice.capacity.requests[name])).isGreaterThan(quantity('1Ei')))))
  validations:
    - expression: size(variables.refused) == 0
      reason: Invalid
      messageExpression: >-
        'request "' + string(variables.refused[0].name) + '" asks for more than 1Ei. No device has that much, and such
        an amount can overflow in kube-scheduler, which then binds pods that do not fit.'
---
{{ include "nodealloc.policyBinding" (list . "nodealloc-request-sizes") }}
{{- end }}
