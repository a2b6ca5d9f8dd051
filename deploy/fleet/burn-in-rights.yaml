# What burn-in adds to the agent's rights: it reads the Leases of its budget, and repair's brake.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: "${NAME}-tester", namespace: "${NAMESPACE}"}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: "${NAME}-tester", namespace: "${NAMESPACE}"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "${NAME}-tester"}
subjects: [{kind: ServiceAccount, name: "${NAME}", namespace: "${NAMESPACE}"}]
