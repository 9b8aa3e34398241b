{{/* The agent's volumes, and below them its mounts in the same order. */}}
{{- define "nodealloc.volumes" -}}
{{- $kubelet := clean .Values.kubeletDir -}}
- name: config
  downwardAPI:
    items:
      - path: config.yaml
        fieldRef:
          fieldPath: metadata.annotations['nodealloc.dev/config']
- name: kubelet
  hostPath: {path: {{ quote $kubelet }}, type: Directory}
- name: empty-directory
  emptyDir: {}
{{- if .Values.kubeletMount.maskedFiles }}
- name: empty-file
  hostPath: {path: /dev/null, type: CharDevice}
{{- end }}
{{- range $index, $name := .Values.kubeletMount.maskedDirectories }}
- name: masked-directory-{{ $index }}
  hostPath: {path: {{ printf "%s/%s" $kubelet $name | quote }}, type: DirectoryOrCreate}
{{- end }}
{{- range $index, $name := .Values.kubeletMount.maskedFiles }}
- name: masked-file-{{ $index }}
  hostPath: {path: {{ printf "%s/%s" $kubelet $name | quote }}, type: FileOrCreate}
{{- end }}
- name: state
  hostPath: {path: {{ quote .Values.stateDir }}, type: DirectoryOrCreate}
{{- if ne .Values.sysfsDir "/sys" }}
- name: sysfs
  hostPath: {path: {{ quote .Values.sysfsDir }}, type: Directory}
{{- end }}
{{- if eq .Values.mode "manage" }}
- name: probe
  emptyDir: {}
- name: other-plugins
  emptyDir: {}
- name: plugin
  hostPath: {path: {{ printf "%s/plugins/nodealloc.dev" $kubelet | quote }}, type: DirectoryOrCreate}
{{- /* Kubelet looks in subdirectories too, so the other plugins' sockets can stay out of reach. */}}
- name: registration
  hostPath: {path: {{ printf "%s/plugins_registry/nodealloc.dev" $kubelet | quote }}, type: DirectoryOrCreate}
- name: cdi
  hostPath: {path: {{ quote .Values.cdiDir }}, type: DirectoryOrCreate}
- name: nri
  hostPath: {path: {{ dir .Values.nriSocket | quote }}, type: DirectoryOrCreate}
- name: netns
  hostPath: {path: {{ quote .Values.netnsDir }}, type: DirectoryOrCreate}
- name: cgroups
  hostPath: {path: /sys/fs/cgroup, type: Directory}
{{- end }}
{{- end }}

{{- define "nodealloc.volumeMounts" -}}
{{- $kubelet := clean .Values.kubeletDir -}}
- {name: config, mountPath: /etc/nodealloc, readOnly: true}
- name: kubelet
  mountPath: {{ quote $kubelet }}
  readOnly: true
  {{- if .Values.kubeletMount.followUnmounts }}
  mountPropagation: HostToContainer
  {{- else }}
  recursiveReadOnly: IfPossible
  {{- end }}
{{- range .Values.kubeletMount.maskedDirectories }}
- {name: empty-directory, mountPath: {{ printf "%s/%s" $kubelet . | quote }}, readOnly: true}
{{- end }}
{{- range .Values.kubeletMount.maskedFiles }}
- {name: empty-file, mountPath: {{ printf "%s/%s" $kubelet . | quote }}, readOnly: true}
{{- end }}
{{- if ne .Values.sysfsDir "/sys" }}
- {name: sysfs, mountPath: {{ quote .Values.sysfsDir }}, readOnly: true}
{{- end }}
{{- if eq .Values.mode "manage" }}
- {name: state, mountPath: {{ quote .Values.stateDir }}, mountPropagation: {{ empty .Values.hugePageSizes | ternary "HostToContainer" "Bidirectional" }}}
- {name: probe, mountPath: /run/probe}
- {name: other-plugins, mountPath: {{ printf "%s/plugins" $kubelet | quote }}}
- {name: plugin, mountPath: {{ printf "%s/plugins/nodealloc.dev" $kubelet | quote }}}
- {name: registration, mountPath: {{ printf "%s/plugins_registry" $kubelet | quote }}}
- {name: cdi, mountPath: {{ quote .Values.cdiDir }}}
- {name: nri, mountPath: {{ dir .Values.nriSocket | quote }}, readOnly: true}
- {name: netns, mountPath: {{ quote .Values.netnsDir }}, readOnly: true, mountPropagation: HostToContainer}
- {name: cgroups, mountPath: /sys/fs/cgroup}
{{- else }}
- {name: empty-directory, mountPath: {{ printf "%s/plugins" $kubelet | quote }}, readOnly: true}
- {name: empty-directory, mountPath: {{ printf "%s/plugins_registry" $kubelet | quote }}, readOnly: true}
{{- end }}
{{- end }}
