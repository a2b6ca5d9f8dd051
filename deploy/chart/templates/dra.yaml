{{- include "node-device-api.adoptValues" . }}
{{- if .Values.dra.enabled }}
{{- if semverCompare "<1.34-0" .Capabilities.KubeVersion.Version }}
{{- fail "dra.enabled needs Kubernetes 1.34 or later; for helm template, give --kube-version" }}
{{- end }}
{{- if .Values.mps.daemon }}{{ fail "mps.daemon is for the device plugin, and cannot go with dra.enabled" }}{{ end }}
{{- with include "node-device-api.mpsConfigs" . }}
{{- fail (printf "these configs use MPS, which cannot go with dra.enabled: %s; use sharing.timeSlicing" .) }}
{{- end }}
{{- include "node-device-api.fleetFile" (list . "dra") }}
{{- range .Values.dra.classes }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: {{ . }}.nvidia.com}
spec:
  selectors:
    - cel:
        expression: "device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == '{{ . }}'"
  {{- with get (dict "gpu" "nvidia.com/gpu" "shared-gpu" "nvidia.com/gpu.shared") . }}
  extendedResourceName: {{ . }}
  {{- end }}
{{- end }}
{{- end }}
