{{- include "node-device-api.adoptValues" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "node-device-api.metadata" (dict "root" .) | nindent 2 }}
{{- /* For config-manager, which reads its node's label. The agent's rights are in agent.yaml, and the server's in dra.yaml. */}}
{{- if include "node-device-api.configMap" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "node-device-api.metadata" (dict "root" . "isClusterWide" true) | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "node-device-api.metadata" (dict "root" . "isClusterWide" true) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ include "node-device-api.fullname" . | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "node-device-api.fullname" . | quote }}, namespace: {{ include "node-device-api.namespace" . | quote }}}
{{- end }}
