{{- /* Renders nothing: refuses what the values schema cannot see. */}}

{{- $socket := printf "%s/plugins_registry/nodealloc.dev/nodealloc.dev-reg.sock" (clean .Values.kubeletDir) }}
{{- if and (eq .Values.mode "manage") (gt (len $socket) 107) }}
{{- fail (printf "kubeletDir is too long: the socket %s would have %d bytes, and Linux allows 107" $socket (len $socket)) }}
{{- end }}

{{- /* `lookup` finds nothing under `helm template`. There, and in a rollback, the preflight container is the guard. */}}
{{- if eq .Values.mode "observe" }}
{{- $installed := lookup "apps/v1" "DaemonSet" .Release.Namespace "nodealloc" }}
{{- if eq (dig "spec" "template" "metadata" "labels" "nodealloc.dev/mode" "" $installed) "manage" }}
{{- $live := list }}
{{- range $claim := (lookup "resource.k8s.io/v1" "ResourceClaim" "" "").items }}
{{- range dig "status" "allocation" "devices" "results" list $claim }}
{{- if eq .driver "nodealloc.dev" }}
{{- $live = append $live (printf "%s/%s" $claim.metadata.namespace $claim.metadata.name) }}
{{- end }}
{{- end }}
{{- end }}
{{- with uniq $live }}
{{- fail (printf "mode=observe cannot release nodealloc claims, and %d are still allocated (the first is %s). Keep mode=manage, set config.cordoned=true, and switch once their pods have ended." (len .) (first .)) }}
{{- end }}
{{- end }}
{{- end }}
