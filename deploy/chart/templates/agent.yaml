{{- include "node-device-api.adoptValues" . }}
{{- if include "node-device-api.hasAgent" . }}
{{- $v := .Values }}
{{- $name := include "node-device-api.fullname" . }}
{{- $namespace := include "node-device-api.namespace" . }}
{{- if semverCompare "<1.31-0" .Capabilities.KubeVersion.Version }}
{{- fail "the agent needs Kubernetes 1.31 or later; for helm template, give --kube-version" }}
{{- end }}
{{- /* Not in crds/, which helm upgrade would pass over. */}}
{{- if $v.agent.definitions }}
{{ .Files.Get "fleet/definitions.yaml" }}
{{- end }}
{{- include "node-device-api.fleetFile" (list . "rights") }}
{{- if $v.labels.enabled }}
{{- include "node-device-api.fleetFile" (list . "labels-rights") }}
{{- end }}
{{- if eq (include "node-device-api.repairMode" .) "on" }}
{{- include "node-device-api.fleetFile" (list . "repair-rights") }}
{{- end }}
{{- if $v.burnIn.enabled }}
{{- include "node-device-api.fleetFile" (list . "burn-in-rights") }}
{{- end }}
{{- /* Helm deletes rights without waiting for pods. This hook stops the agents first, so that they can say so. */}}
{{- $hook := printf "%s-uninstall" ($name | trunc 52 | trimSuffix "-") }}
{{- $annotations := dict "helm.sh/hook" "pre-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- $metadata := dict "name" $hook "namespace" $namespace "annotations" $annotations }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{ toJson $metadata }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{ toJson $metadata }}
rules:
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ quote $name }}], verbs: [get, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{ toJson $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote $hook }}}
subjects: [{kind: ServiceAccount, name: {{ quote $hook }}, namespace: {{ quote $namespace }}}]
{{- /*
The hook also removes the agents' taint, label and condition, and resumes the monitors that a dead agent has left paused.
This policy lets it do no more to a Node.
These rights belong to the release, so that a hook which fails cannot leave them behind without their policy.
*/}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: {{ quote $hook }}}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], operations: [UPDATE], resources: [nodes, nodes/status]}
  matchConditions:
    - name: the-hook
      expression: request.userInfo.username == "system:serviceaccount:{{ $namespace }}:{{ $hook }}"
  validations:
    - expression: >-
        [object, oldObject].all(node,
        node.spec.all(key, key == "taints" || object.spec[?key] == oldObject.spec[?key]) &&
        node.status.all(key, key == "conditions" || object.status[?key] == oldObject.status[?key])) &&
        (object.spec.?taints == oldObject.spec.?taints ||
        object.spec.?taints.orValue([]) == oldObject.spec.?taints.orValue([]).filter(each,
        each.key != "device.nvidia.com/unhealthy" || each.effect != "NoSchedule")) &&
        (object.status.?conditions == oldObject.status.?conditions ||
        object.status.?conditions.orValue([]) == oldObject.status.?conditions.orValue([]).filter(each,
        each.type != "device.nvidia.com/GpusReady")) &&
        ["finalizers", "ownerReferences"].all(key, object.metadata[?key] == oldObject.metadata[?key]) &&
        [object, oldObject].all(node, node.metadata.?annotations.orValue({}).all(key,
        object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key] ||
        key == "device.nvidia.com/last-health" && !object.metadata.?annotations[?key].hasValue())) &&
        [object, oldObject].all(node, node.metadata.?labels.orValue({}).all(key,
        object.metadata.?labels[?key] == oldObject.metadata.?labels[?key] ||
        key in ["device.nvidia.com/health", "device.nvidia.com/paused-for-gpu-reset"] && !object.metadata.?labels[?key].hasValue() ||
        [oldObject, object].map(each, each.metadata.?labels[?key].orValue("")) == ["paused-for-gpu-reset", "true"]))
      reason: Forbidden
      message: the uninstall hook may only remove the agent's taint, label and condition, and resume the monitors that repair has paused
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: {{ quote $hook }}}
spec: {policyName: {{ quote $hook }}, validationActions: [Deny]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ quote $hook }}}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ quote $hook }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $hook }}}
subjects: [{kind: ServiceAccount, name: {{ quote $hook }}, namespace: {{ quote $namespace }}}]
---
apiVersion: batch/v1
kind: Job
metadata: {{ merge (dict "annotations" (dict "helm.sh/hook-weight" "1")) $metadata | toJson }}
spec:
  backoffLimit: 1
  template:
    spec:
      serviceAccountName: {{ quote $hook }}
      restartPolicy: Never
      imagePullSecrets: {{ toJson $v.imagePullSecrets }}
      tolerations: {{ include "node-device-api.tolerations" . }}
      containers:
        - name: stop-the-agents
          {{- include "node-device-api.image" . | nindent 10 }}
          command: [python, -m, deviceapi_agent._uninstall, {{ quote $namespace }}, {{ quote $name }}]
          env:
            {{- include "node-device-api.noGpus" . | nindent 12 }}
          resources: {{ include "node-device-api.resources" (list $v.agent.resources "10m" "64Mi") }}
          {{- /* It names no user: this account has only OpenShift's restricted SCC, which chooses one. */}}
          securityContext: {{ omit (include "node-device-api.confined" . | fromYaml) "runAsUser" | toJson }}
{{- end }}
