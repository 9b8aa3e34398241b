{{- if and (eq .Values.mode "manage") .Values.admission.singleDeviceRequests }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodealloc-single-device-requests
  labels:
    {{- include "nodealloc.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      {{- /* The specs are immutable, and refusing an update would keep an old claim's finalizer on it. */}}
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [resourceclaims, resourceclaimtemplates]
  variables:
    - name: spec
      expression: "object.kind == 'ResourceClaimTemplate' ? dyn(object.spec).spec : dyn(object.spec)"
    - name: refused
      expression: >-
        variables.spec.?devices.?requests.orValue([]).filter(request,
          (has(request.exactly) ? [request.exactly] : request.?firstAvailable.orValue([])).exists(choice,
            choice.deviceClassName.endsWith('.nodealloc.dev')
            && (choice.?allocationMode.orValue('') == 'All' || choice.?count.orValue(1) > 1)))
  validations:
    - expression: size(variables.refused) == 0
      reason: Invalid
      messageExpression: >-
        'request "' + string(variables.refused[0].name) + '" asks for several nodealloc.dev devices (count above 1, or
        allocationMode All), which crashes kube-scheduler 1.34. Write one request for each device.'
---
{{ include "nodealloc.policyBinding" (list . "nodealloc-single-device-requests") }}
{{- end }}
