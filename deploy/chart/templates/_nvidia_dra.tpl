{{/*
Turns values that were written for NVIDIA's DRA chart, or the GPU Operator's GPUCluster given as values, into ours.
Helm has no step before its templates, so each of them includes this first. Only the first call does anything.
*/}}
{{- define "node-device-api.adoptValues" -}}
{{- if not (hasKey .Values "adopted") -}}
  {{- $_ := set .Values "adopted" true -}}
  {{- include "node-device-api.checkValues" . -}}
  {{- if or .Values.draDriver .Values.gpuCluster -}}
    {{- fail "these are values of the GPU Operator's chart; give what 'kubectl get gpucluster gpu-cluster -o yaml' prints instead" -}}
  {{- end -}}
  {{- if .Values.kind }}{{ include "node-device-api.adoptGpuCluster" .Values }}{{ end -}}
  {{- include "node-device-api.adoptDraChart" .Values -}}
  {{- if and .Values.dra.enabled (eq (get (.Values.nodeSelector | default dict) "nvidia.com/gpu.deploy.client") "true") -}}
    {{- /* That selector would remove a DRA driver before the GPU pods, which cannot end without it. */ -}}
    {{- $_ := set .Values "needsClientLabel" true -}}
    {{- $_ := set .Values "nodeSelector" (omit .Values.nodeSelector "nvidia.com/gpu.deploy.client") -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* Takes a list of our values, a section of NVIDIA's, and a dict from that section's keys to ours. */}}
{{- define "node-device-api.copyValues" -}}
{{- $v := index . 0 -}}
{{- $section := index . 1 | default dict -}}
{{- range $theirs, $ours := index . 2 }}{{ with get $section $theirs }}{{ $_ := set $v $ours . }}{{ end }}{{ end -}}
{{- end }}

{{- define "node-device-api.adoptDraChart" -}}
{{- $v := . -}}
{{- $resources := $v.resources | default dict -}}
{{- $gpus := $resources.gpus | default dict -}}
{{- if eq (toString $gpus.enabled) "false" -}}
  {{- fail "resources.gpus.enabled is false, so these values are for a release of NVIDIA's chart that keeps only its ComputeDomains; for this chart, write dra.enabled=true in their place" -}}
{{- end -}}
{{- if ($resources.computeDomains | default dict).enabled -}}
  {{- fail "this chart serves no ComputeDomains; keep NVIDIA's chart for them with resources.gpus.enabled=false, as docs/dra.md shows, and set resources.computeDomains.enabled=false here" -}}
{{- end -}}
{{- if or $gpus.enabled $v.gpuResourcesEnabledOverride (hasKey $resources "computeDomains") }}{{ $_ := set $v.dra "enabled" true }}{{ end -}}
{{- $_ := set $v "resources" (omit $resources "gpus" "computeDomains") -}}
{{- if and (or $v.kubeletPlugin $v.featureGates $v.nvidiaCDIHookPath) (not $v.dra.enabled) -}}
  {{- fail "kubeletPlugin, featureGates and nvidiaCDIHookPath are values of NVIDIA's DRA chart; set dra.enabled=true to take them" -}}
{{- end -}}
{{- include "node-device-api.checkFeatureGates" $v.featureGates -}}
{{- if not (has (toString ($v.consumableShares | default "")) (list "" "disabled")) -}}
  {{- fail "consumableShares is not supported; write sharing.timeSlicing into config.map, and claim the class shared-gpu.nvidia.com, as docs/dra.md shows" -}}
{{- end -}}
{{- with $v.nvidiaCDIHookPath }}{{ $_ := set $v.cdi "nvidiaHookPath" . }}{{ end -}}
{{- $plugin := $v.kubeletPlugin | default dict -}}
{{- $same := dict -}}
{{- range list "nodeSelector" "tolerations" "affinity" "priorityClassName" "updateStrategy" "podAnnotations" "podSecurityContext" -}}
  {{- $_ := set $same . . -}}
{{- end -}}
{{- include "node-device-api.copyValues" (list $v $plugin $same) -}}
{{- $container := dict "env" "extraEnv" "resources" "resources" "securityContext" "securityContext" -}}
{{- include "node-device-api.copyValues" (list $v ($plugin.containers | default dict).gpus $container) -}}
{{- with omit $v.resources "limits" "requests" "claims" | keys -}}
  {{- fail (printf "a container's resources has only limits and requests; remove %s" (join ", " .)) -}}
{{- end -}}
{{- with $plugin.kubeletRegistrarDirectoryPath -}}
  {{- if ne (base .) "plugins_registry" -}}
    {{- fail "kubeletPlugin.kubeletRegistrarDirectoryPath must end in plugins_registry; write the kubelet's --root-dir as kubelet.rootDir instead" -}}
  {{- end -}}
  {{- $_ := set $v.kubelet "rootDir" (dir (clean .)) -}}
{{- end -}}
{{- end }}

{{- define "node-device-api.adoptGpuCluster" -}}
{{- $v := . -}}
{{- $spec := $v.spec | default dict -}}
{{- $driver := $spec.draDriver | default dict -}}
{{- if ne (toString ($driver.computeDomains | default dict).enabled) "false" -}}
  {{- fail "the GPUCluster has ComputeDomains on, and the operator cannot serve them on a node whose GPUs are ours; keep them with NVIDIA's own chart, as docs/dra.md shows, or do without, and add --set spec.draDriver.computeDomains.enabled=false" -}}
{{- end -}}
{{- include "node-device-api.checkFeatureGates" $driver.featureGates -}}
{{- $_ := set $v.dra "enabled" true -}}
{{- /* The operator keeps these two classes. */ -}}
{{- $_ := set $v.dra "classes" (without $v.dra.classes "gpu" "mig") -}}
{{- include "node-device-api.copyValues" (list $v ($driver.gpus | default dict).kubeletPlugin (dict "env" "extraEnv" "resources" "resources")) -}}
{{- range $driver.imagePullSecrets }}{{ $_ := set $v "imagePullSecrets" (append $v.imagePullSecrets (dict "name" .)) }}{{ end -}}
{{- $pods := $spec.daemonsets | default dict -}}
{{- $keys := dict "labels" "podLabels" "annotations" "podAnnotations" "tolerations" "tolerations" "priorityClassName" "priorityClassName" "podSecurityContext" "podSecurityContext" -}}
{{- include "node-device-api.copyValues" (list $v $pods $keys) -}}
{{- $most := ($pods.rollingUpdate | default dict).maxUnavailable -}}
{{- if eq (toString $pods.updateStrategy) "OnDelete" -}}
  {{- $_ := set $v "updateStrategy" (dict "type" "OnDelete") -}}
{{- else if $most -}}
  {{- $most = ternary (toString $most) (int $most) (hasSuffix "%" (toString $most)) -}}
  {{- $_ := set $v "updateStrategy" (dict "type" "RollingUpdate" "rollingUpdate" (dict "maxUnavailable" $most)) -}}
{{- end -}}
{{- $paths := $spec.hostPaths | default dict -}}
{{- with $paths.kubeletRootDir }}{{ $_ := set $v.kubelet "rootDir" . }}{{ end -}}
{{- /* The usual folder is searched anyway, after the host's own driver, which the operator prefers too. */ -}}
{{- if not (has (toString ($paths.driverInstallDir | default "")) (list "" "/run/nvidia/driver")) -}}
  {{- $_ := set $v "nvidiaDriverRoot" $paths.driverInstallDir -}}
{{- end -}}
{{- end }}

{{/* NVIDIA's other gates turn on what is always on here, or concern only its ComputeDomains and its logs. */}}
{{- define "node-device-api.checkFeatureGates" -}}
{{- $advice := dict
  "MPSSupport" "use sharing.timeSlicing in config.map, or MPS with the device plugin"
  "DynamicMIG" "make the MIG devices beforehand, as with NVIDIA's MIG manager"
  "PassthroughSupport" "keep NVIDIA's chart on the nodes for VFIO, as docs/dra.md shows"
  "ConsumableShares" "write sharing.timeSlicing into config.map, and claim the class shared-gpu.nvidia.com"
-}}
{{- range $gate, $isOn := . -}}
  {{- if and (eq (toString $isOn) "true") (hasKey $advice $gate) -}}
    {{- fail (printf "the feature gate %s is not supported; remove it, and %s" $gate (get $advice $gate)) -}}
  {{- end -}}
{{- end -}}
{{- end }}
