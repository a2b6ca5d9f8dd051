# What device-agent may also do while it keeps the labels. The policy in rights.yaml confines it to those, on its own Node.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "${NAME}-labeller"}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [label-gpus]} # The policy in rights.yaml asks for this verb.
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "${NAME}-labeller"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "${NAME}-labeller"}
subjects: [{kind: ServiceAccount, name: "${NAME}", namespace: "${NAMESPACE}"}]
