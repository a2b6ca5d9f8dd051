apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "api.metadata" (dict "root" .) | nindent 2 }}
{{- /* The server never calls the cluster. Only config-manager does, to read its node's label. */}}
{{- if include "api.configMap" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "api.metadata" (dict "root" . "isClusterWide" true) | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "api.metadata" (dict "root" . "isClusterWide" true) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ include "api.fullname" . | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "api.fullname" . | quote }}, namespace: {{ include "api.namespace" . | quote }}}
{{- end }}
