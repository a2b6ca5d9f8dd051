# What device-controller may do: turn things Unknown, and hold its own Lease. The chart and device-deploy fill in
# ${NAME} and ${NAMESPACE}. The policies come first, so that the rights which they confine are never there without them.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: "${NAME}-controller-mirrors"}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [device.nvidia.com], apiVersions: ["*"], operations: [UPDATE], resources: [$mirrored/status]}
  matchConditions:
    - name: the-controller
      expression: request.userInfo.username == "system:serviceaccount:${NAMESPACE}:${NAME}-controller"
  variables:
    - {name: before, expression: "oldObject.?status.orValue({})"}
    - {name: after, expression: "object.?status.orValue({})"}
    - {name: conditionsBefore, expression: "variables.before.?conditions.orValue([])"}
    - {name: conditionsAfter, expression: "variables.after.?conditions.orValue([])"}
    - {name: hardware, expression: "[variables.before, variables.after].map(status, status.?hardware.orValue({}))"}
    - {name: migs, expression: "variables.hardware.map(hardware, hardware.?migDevices.orValue([]))"}
  validations:
    - expression: '[variables.before, variables.after].all(status, status.?summary.?leaseNamespace.orValue("") == "${NAMESPACE}")'
      reason: Forbidden
      message: device-controller may mark only the mirrors of its own namespace's agents
    - expression: >-
        variables.after.?summary.?ready.orValue("") == "Unknown" &&
        variables.after.?summary.?health.orValue("unknown") == "unknown" &&
        variables.after.?health.orValue("unknown") == "unknown" &&
        !variables.after.?allocationsKnown.orValue(false) && !has(variables.after.vitals) &&
        variables.migs[1].all(mig, !mig.?healthy.orValue(false)) &&
        variables.conditionsAfter.all(each, each.?status.orValue("") == "Unknown" && each.?reason.orValue("") == "NodeSilent" ||
        each.type != "Ready" && each in variables.conditionsBefore) &&
        (size(variables.conditionsBefore) == 0 || variables.conditionsAfter.exists(each, each.type == "Ready"))
      reason: Forbidden
      message: device-controller may only turn a mirror Unknown
    # A condition keeps its recommended action, by which other controllers may evict pods.
    - expression: >-
        [variables.before, variables.after].all(status, status.all(key,
        key in ["summary", "conditions", "health", "allocationsKnown", "vitals", "hardware"] ||
        variables.after[?key] == variables.before[?key])) &&
        variables.hardware.all(hardware, hardware.all(key,
        key == "migDevices" || variables.hardware[0][?key] == variables.hardware[1][?key])) &&
        variables.migs[0].map(mig, mig.?uuid.orValue("")) == variables.migs[1].map(mig, mig.?uuid.orValue("")) &&
        variables.conditionsBefore.filter(each, each.type != "Ready").map(each, [each.type, each.?recommendedAction.orValue("")]) ==
        variables.conditionsAfter.filter(each, each.type != "Ready").map(each, [each.type, each.?recommendedAction.orValue("")])
      reason: Forbidden
      message: device-controller must leave the rest of a mirror as its node last reported it
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: "${NAME}-controller-mirrors"}
spec: {policyName: "${NAME}-controller-mirrors", validationActions: [Deny]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: "${NAME}-controller-nodes"}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], operations: [UPDATE], resources: [nodes/status]}
  matchConditions:
    - name: the-controller
      expression: request.userInfo.username == "system:serviceaccount:${NAMESPACE}:${NAME}-controller"
  variables:
    - {name: labels, expression: "[oldObject, object].map(node, node.metadata.?labels.orValue({}))"}
    - {name: conditions, expression: "[oldObject, object].map(node, node.status.?conditions.orValue([]))"}
    - name: own
      expression: variables.conditions.map(list, list.filter(each, each.type == "device.nvidia.com/GpusReady"))
    - name: others
      expression: variables.conditions.map(list, list.filter(each, each.type != "device.nvidia.com/GpusReady"))
  validations:
    - expression: >-
        ["annotations", "finalizers", "ownerReferences"].all(key, object.metadata[?key] == oldObject.metadata[?key]) &&
        [object, oldObject].all(node, node.status.all(key, key == "conditions" || object.status[?key] == oldObject.status[?key])) &&
        variables.labels.all(labels, labels.all(key, variables.labels[0][?key] == variables.labels[1][?key] ||
        key == "device.nvidia.com/health" && key in variables.labels[0] && variables.labels[1][?key].orValue("") == "unknown")) &&
        variables.others[0] == variables.others[1] && size(variables.own[0]) == size(variables.own[1]) &&
        variables.own[1].all(each, each in variables.own[0] || each.status == "Unknown" && each.?reason.orValue("") == "NodeSilent")
      reason: Forbidden
      message: >-
        of a Node, device-controller may only turn the label device.nvidia.com/health and
        the condition device.nvidia.com/GpusReady Unknown, where they exist
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: "${NAME}-controller-nodes"}
spec: {policyName: "${NAME}-controller-nodes", validationActions: [Deny]}
---
# RBAC cannot limit a creation by name, and a Lease gpus.NODE would make a dead node look alive.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: "${NAME}-controller-leases"}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [coordination.k8s.io], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [leases]}
  matchConditions:
    - name: the-controller
      expression: request.userInfo.username == "system:serviceaccount:${NAMESPACE}:${NAME}-controller"
  validations:
    # Agents' Leases, repair's slots and budgets are found by their labels.
    - expression: >-
        object.metadata.name == "device-controller.${NAME}" &&
        (oldObject == null ? !has(object.metadata.labels) : object.metadata.?labels == oldObject.metadata.?labels)
      reason: Forbidden
      message: device-controller may write only the Lease of its own election, and give it no label
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: "${NAME}-controller-leases"}
spec: {policyName: "${NAME}-controller-leases", validationActions: [Deny]}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: "${NAME}-controller", namespace: "${NAMESPACE}"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "${NAME}-controller"}
rules:
  - {apiGroups: [device.nvidia.com], resources: [$mirrored], verbs: [list]}
  - {apiGroups: [device.nvidia.com], resources: [gpunodes], verbs: [get, watch]}
  - {apiGroups: [device.nvidia.com], resources: [$mirrored/status], verbs: [patch]}
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  # The SDK tells which GpuNodes are silent from the Leases of every release's agents.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch]}
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "${NAME}-controller"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "${NAME}-controller"}
subjects: [{kind: ServiceAccount, name: "${NAME}-controller", namespace: "${NAMESPACE}"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: "${NAME}-controller", namespace: "${NAMESPACE}"}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: ["device-controller.${NAME}"], verbs: [patch]}
  # The image has no user of its own, so the pod names one. OpenShift allows that only under this SCC.
  - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [nonroot-v2], verbs: [use]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: "${NAME}-controller", namespace: "${NAMESPACE}"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "${NAME}-controller"}
subjects: [{kind: ServiceAccount, name: "${NAME}-controller", namespace: "${NAMESPACE}"}]
