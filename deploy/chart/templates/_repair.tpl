{{/* "on", "dry-run", or nothing if repair is off. */}}
{{- define "node-device-api.repairMode" -}}
{{- with .Values.repair }}{{ if .enabled }}{{ ternary "dry-run" "on" (not (empty .dryRun)) }}{{ end }}{{ end -}}
{{- end }}

{{- define "node-device-api.agentPort" -}}
{{- $port := .Values.repair.metricsPort | int -}}
{{- if eq $port (int .Values.metrics.port) }}{{ fail "repair.metricsPort must differ from metrics.port" }}{{ end -}}
{{ $port }}
{{- end }}

{{/* "true" if a driver's nvidia-smi resets. Pretend GPUs have none, unless its root is named. */}}
{{- define "node-device-api.repairUsesDriver" -}}
{{- if or .Values.nvidiaDriverRoot (not .Values.fake.enabled) }}true{{ end -}}
{{- end }}

{{/* The agent's arguments for repair, as JSON. */}}
{{- define "node-device-api.repairArgs" -}}
{{- $repair := deepCopy .Values.repair -}}
{{- $args := list "--repair" -}}
{{- if $repair.dryRun }}{{ $args = list "--repair-dry-run" }}{{ end -}}
{{- if not $repair.dryRun -}}
  {{- $args = concat $args (list "--host-proc=/host-proc" (printf "--reboot-sentinel=/reboot/%s" (base $repair.rebootSentinel))) -}}
  {{- if include "node-device-api.repairUsesDriver" . }}{{ $args = append $args "--host-root=/host" }}{{ end -}}
  {{- with .Values.nvidiaDriverRoot }}{{ $args = append $args (printf "--driver-root=%s" .) }}{{ end -}}
{{- end -}}
{{- if not (or $repair.resetCommand (include "node-device-api.repairUsesDriver" .)) -}}
  {{- $_ := set $repair "resetCommand" `device-fake-server inject --bind-address=unix:///var/run/nvidia-device-api/device-api.sock reset "$GPU_UUID"` -}}
{{- end -}}
{{- range $name, $value := omit $repair "enabled" "dryRun" "rebootSentinel" "metricsPort" -}}
  {{- /* The kubelet would expand $(NAME), and make one $ of two. */ -}}
  {{- if $value }}{{ $args = append $args (printf "--%s=%s" (kebabcase $name) (toString $value | replace "$" "$$")) }}{{ end -}}
{{- end -}}
{{ toJson $args }}
{{- end }}

{{- define "node-device-api.repairMounts" -}}
- {name: repair-jobs, mountPath: /tmp}
- {name: host-proc, mountPath: /host-proc, readOnly: true}
- {name: reboot, mountPath: /reboot}
{{- if include "node-device-api.repairUsesDriver" . }}
- {name: repair-host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
- {name: repair-root, mountPath: /driver-root}
- {name: host-sys, mountPath: /sys}
{{- end }}
{{- end }}

{{/* The jobs' files are on the host, so that the next pod learns how a reset went. */}}
{{- define "node-device-api.repairVolumes" -}}
- {name: repair-jobs, hostPath: {path: /var/run/nvidia-device-api-repair, type: DirectoryOrCreate}}
- {name: host-proc, hostPath: {path: /proc, type: Directory}}
- {name: reboot, hostPath: {path: {{ .Values.repair.rebootSentinel | dir | toJson }}, type: DirectoryOrCreate}}
{{- if include "node-device-api.repairUsesDriver" . }}
- {name: repair-host, hostPath: {path: /, type: Directory}}
{{- /* Each command mounts the driver's current root on this empty folder. */}}
- {name: repair-root, emptyDir: {}}
- {name: host-sys, hostPath: {path: /sys, type: Directory}}
{{- end }}
{{- end }}
