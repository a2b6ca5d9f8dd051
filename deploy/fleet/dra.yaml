# What the server may do as a DRA driver. The chart fills in ${NAME} and ${NAMESPACE}.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: "${NAME}-dra"}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], operations: ["*"], resources: [resourceslices]}
  matchConditions:
    - name: the-server
      expression: request.userInfo.username == "system:serviceaccount:${NAMESPACE}:${NAME}"
  variables:
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][0].orValue("")
    - name: slice # Its driver and node cannot change.
      expression: "(object == null ? oldObject : object).spec"
  validations:
    - expression: variables.node != "" && variables.slice.driver == "gpu.nvidia.com" && variables.slice.?nodeName.orValue("") == variables.node
      reason: Forbidden
      message: the server may write only the ResourceSlices of gpu.nvidia.com for the node that its token is bound to
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: "${NAME}-dra"}
spec: {policyName: "${NAME}-dra", validationActions: [Deny]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "${NAME}-dra"}
rules:
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "${NAME}-dra"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "${NAME}-dra"}
subjects: [{kind: ServiceAccount, name: "${NAME}", namespace: "${NAMESPACE}"}]
