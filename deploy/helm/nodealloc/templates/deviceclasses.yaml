{{- if eq .Values.mode "manage" }}
{{- $classes := dict "cpu.nodealloc.dev" (dict "type" "cpu") "memory.nodealloc.dev" (dict "type" "memory") "bandwidth.nodealloc.dev" (dict "type" "nic") "disk.nodealloc.dev" (dict "type" "disk") }}
{{- range .Values.hugePageSizes }}
{{- $_ := set $classes (include "nodealloc.hugePageClass" .) (dict "type" "hugepages" "pageSize" .) }}
{{- end }}
{{- range $name, $class := $classes }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ $name }}
  labels:
    {{- include "nodealloc.labels" $ | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: >-
          device.driver == "nodealloc.dev"
          && device.attributes["nodealloc.dev"].type == {{ quote $class.type }}
          {{- with $class.pageSize }}
          && device.attributes["nodealloc.dev"].pageSize == {{ quote . }}
          {{- end }}
  {{- if and (eq $class.type "nic") $.Values.maxEgressLimit }}
  config:
    - opaque:
        driver: nodealloc.dev
        parameters:
          maxEgressLimit: {{ toJson $.Values.maxEgressLimit }}
  {{- end }}
{{- end }}
{{- end }}
