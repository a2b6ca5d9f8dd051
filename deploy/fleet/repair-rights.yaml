# What device-agent may also do while repair is on, and a role for people who steer it.
#
# Two policies confine an agent's evictions to its own node. An Eviction does not say where its pod runs, so the second
# takes the namespace's Pods as its params, and is run once for each. A match condition is also run once for each, but an
# object selector only once. So the second selects by a label, and the first makes the agent give that label.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: "${NAME}-eviction-label"}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], operations: [CREATE], resources: [pods/eviction]}
  matchConditions:
    - name: the-agent
      expression: request.userInfo.username == "system:serviceaccount:${NAMESPACE}:${NAME}"
  validations:
    - expression: object.metadata.?labels[?"device.nvidia.com/own-node"].hasValue()
      reason: Forbidden
      message: an eviction by device-agent must have the label device.nvidia.com/own-node; upgrade the agent
    - expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][0].orValue("") != ""
      reason: Forbidden
      message: device-agent may evict only its own node's pods, and this token is bound to no node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: "${NAME}-eviction-label"}
spec: {policyName: "${NAME}-eviction-label", validationActions: [Deny]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: "${NAME}-eviction-node"}
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: v1, kind: Pod}
  matchConstraints:
    objectSelector:
      matchExpressions: [{key: device.nvidia.com/own-node, operator: Exists}]
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], operations: [CREATE], resources: [pods/eviction]}
  matchConditions:
    - name: the-agent-and-the-pod
      expression: >-
        params.metadata.name == request.name &&
        request.userInfo.username == "system:serviceaccount:${NAMESPACE}:${NAME}"
  validations:
    - expression: params.spec.?nodeName.orValue("") in request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
      reason: Forbidden
      message: device-agent may evict only its own node's pods
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: "${NAME}-eviction-node"}
spec:
  policyName: "${NAME}-eviction-node"
  validationActions: [Deny]
  # With no namespace, the params are those of the eviction's. If that has no pods, the eviction itself finds none.
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "${NAME}-repairer"}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
  - {apiGroups: [""], resources: [nodes], verbs: [pause-gpu-monitors]} # The policy in rights.yaml asks for this verb.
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
  - {apiGroups: [device.nvidia.com], resources: [gpus, gpunodes], verbs: [patch, edit-health]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [gpu-repair, gpu-burn-in], verbs: [patch]}
