{{- define "nodealloc.confined" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
seccompProfile:
  type: RuntimeDefault
capabilities:
  drop: [ALL]
{{- end }}

{{- define "nodealloc.securityContext" -}}
{{- if eq .Values.mode "observe" -}}
{{ include "nodealloc.confined" . }}
{{- else if .Values.hugePageSizes -}}
{{- /* Kubernetes lets only a privileged container's mounts, here hugetlbfs, reach the node. */ -}}
privileged: true
readOnlyRootFilesystem: true
{{- else -}}
readOnlyRootFilesystem: true
seccompProfile:
  type: RuntimeDefault
{{- /* The default profile hides the namespaces of unconfined processes, PID 1's among them. */}}
appArmorProfile:
  type: Unconfined
capabilities:
  drop: [ALL]
  add: [NET_ADMIN, SYS_ADMIN, SYS_PTRACE]
{{- end -}}
{{- end }}
