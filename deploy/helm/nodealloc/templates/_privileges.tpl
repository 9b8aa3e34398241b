{{- define "nodealloc.confined" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
seccompProfile:
  type: RuntimeDefault
capabilities:
  drop: [ALL]
{{- end }}

{{- define "nodealloc.securityContext" -}}
{{- if eq .Values.mode "manage" -}}
privileged: true
readOnlyRootFilesystem: true
{{- else -}}
{{ include "nodealloc.confined" . }}
{{- end -}}
{{- end }}
