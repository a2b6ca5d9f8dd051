# What device-agent may also do while repair is on, and a role for people who steer it.
# An eviction names no node, so no policy can confine it: any node's agent can evict any pod, within its disruption budget.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "${NAME}-repairer"}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "${NAME}-repairer"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "${NAME}-repairer"}
subjects: [{kind: ServiceAccount, name: "${NAME}", namespace: "${NAMESPACE}"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: "${NAME}-repairer", namespace: "${NAMESPACE}"}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: "${NAME}-repairer", namespace: "${NAMESPACE}"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "${NAME}-repairer"}
subjects: [{kind: ServiceAccount, name: "${NAME}", namespace: "${NAMESPACE}"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "${NAME}-repair"}
rules:
  - {apiGroups: [device.nvidia.com], resources: [$mirrored], verbs: [get, list, watch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
  - {apiGroups: [device.nvidia.com], resources: [gpus], verbs: [patch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [gpu-repair], verbs: [patch]}
