{{- /* What the values say of each amount, a line each. The argument has `config` and `hugePageSizes`. */ -}}
{{- define "nodealloc.offers" -}}
{{- $cpu := .config.cpu | default dict }}
{{- $memory := .config.memory | default dict }}
{{- $bandwidth := .config.bandwidth | default dict }}
{{- $noCpus := eq (toString $cpu.enabled) "false" }}
{{- $noMemory := eq (toString $memory.enabled) "false" }}
{{- $noBandwidth := eq (toString $bandwidth.enabled) "false" }}
{{- $unenforced := eq (toString .config.enforcement) "none" }}
{{- $idle := "only counted, neither guaranteed nor capped; set enforcement: required" }}
{{- $noRates := "not offered; set bandwidth.enabled: true" -}}

cpus       {{ if $noCpus }}not offered; set cpu.enabled: true
{{- else if $unenforced }}{{ $idle }}
{{- else }}guaranteed, on a node with more than one core and without kubelet's static policy
{{- end }}
memory     {{ if $noMemory }}not offered; set memory.enabled: true
{{- else if $unenforced }}{{ $idle }}
{{- /* Without huge pages the agent is not privileged, and gets the capabilities for this only if they are asked for. */}}
{{- else if or (eq (toString $memory.protect) "true") (and .hugePageSizes (ne (toString $memory.protect) "false")) -}}
guaranteed with cgroup v2, and capped with cgroup v1
{{- else }}capped; set memory.protect: true
{{- end }}
hugepages  {{ if $noMemory }}not offered; set memory.enabled: true
{{- else if not .hugePageSizes }}not offered; list a size in hugePageSizes
{{- else if $unenforced }}{{ $idle }}
{{- else }}guaranteed, with cgroup v2 and a pool of {{ join " or " .hugePageSizes }} pages. Pools on several NUMA nodes are capped,
           except on those in memory.dedicatedNumaNodes
{{- end }}
{{- if $noBandwidth }}
egress     {{ $noRates }}
{{- else if $unenforced }}
egress     {{ $idle }}
{{- else }}
{{- range $bandwidth.interfaces }}
egress     {{ if eq (toString .egressFloors) "false" }}capped on {{ .name }}; set its egressFloors: true
{{- else if .speed }}guaranteed on {{ .name }}, if it really carries {{ .speed }}
{{- else }}guaranteed on {{ .name }} if it reports its speed, and otherwise not offered; set its speed
{{- end }}
{{- else }}
egress     guaranteed on NICs that report their speed. Most cloud NICs do not, and are not offered until you set
           bandwidth.interfaces: [{name: eth0, speed: 10G}]
{{- end }}
{{- end }}
ingress    {{ if $noBandwidth }}{{ $noRates }}{{ else if $unenforced }}{{ $idle }}{{ else }}capped, on the same NICs; no value guarantees it{{ end }}
{{- range (.config.disk | default dict).devices }}
iops       {{ if $unenforced }}{{ $idle }}{{ else }}guaranteed on {{ .name }} with cgroup v2, if it really does {{ .iops | toJson | trimAll "\"" }} a second{{ end }}
{{- else }}
iops       not offered; set disk.devices: [{name: nvme0n1, iops: 200000, throughput: 2G}]
{{- end }}
{{- end }}

{{- define "nodealloc.guaranteeNotes" -}}
{{- $config := .Values.config | default dict }}
{{- $usual := include "nodealloc.offers" (dict "config" $config "hugePageSizes" .Values.hugePageSizes) }}

What a grant is, as far as these values say. The settings go under `config`, all but hugePageSizes.

{{ indent 2 $usual }}
{{- range $config.overrides }}
{{- $own := include "nodealloc.offers" (dict "config" (mergeOverwrite (deepCopy $config) (deepCopy .)) "hugePageSizes" $.Values.hugePageSizes) }}
{{- $lines := list }}
{{- range splitList "\n" $own }}
{{- if not (has . (splitList "\n" $usual)) }}{{ $lines = append $lines . }}{{ end }}
{{- end }}
{{- if $lines }}

On nodes with the labels {{ toJson .nodeSelector }}:

{{ indent 2 (join "\n" $lines) }}
{{- end }}
{{- end }}

`kubectl nodealloc doctor` says what holds on each node.
{{- end }}
