# What device-agent may do, and roles for people. The chart and device-deploy fill in ${NAME} and ${NAMESPACE}.
# `make generate` repeats each $mirrored for the plural of every mirrored kind.
# The policies come first, so that the rights which they confine are never there without them.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: "${NAME}-agent"}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [device.nvidia.com], apiVersions: ["*"], operations: ["*"], resources: [$mirrored, $mirrored/status]}
      - {apiGroups: [coordination.k8s.io], apiVersions: ["*"], operations: ["*"], resources: [leases]}
      - {apiGroups: [""], apiVersions: ["*"], operations: ["*"], resources: [nodes, nodes/status, events]}
  matchConditions:
    - name: the-agent
      expression: request.userInfo.username == "system:serviceaccount:${NAMESPACE}:${NAME}"
  variables:
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][0].orValue("")
    - name: name
      expression: "(object == null ? oldObject : object).metadata.name"
    # Not those that steer the GPU Operator or choose a config.
    - name: featureLabel
      expression: >-
        "^nvidia[.]com/((cuda|vgpu)[.](driver|runtime|present|host-driver).*|(mig|mps)[.]capable|mig[.]strategy|gpu[.](machine|mode|clique)|" +
        ".+[.](product|count|replicas|sharing-strategy|memory|family|multiprocessors|(compute|slices|engines)[.][a-z]+))$"
    - name: monitorLabels # The GPU Operator's monitors. Not its driver, its toolkit or its device plugin.
      expression: >-
        ["dcgm", "dcgm-dra", "dcgm-exporter", "dcgm-exporter-dra", "gpu-feature-discovery", "nvsm"].map(
        name, "nvidia.com/gpu.deploy." + name)
    - name: mayPauseMonitors
      expression: authorizer.group("").resource("nodes").check("pause-gpu-monitors").allowed()
    - name: mayLabelGpus
      expression: authorizer.group("").resource("nodes").check("label-gpus").allowed()
    - name: isOfTheFleet
      expression: request.resource.resource == "leases" && variables.name.matches("^gpu-(repair|burn-in)(-[0-9]+)?$")
    # A mirror's definition ties its spec.nodeName to its name, which cannot change.
    - name: owner
      expression: >-
        variables.isOfTheFleet ? object.?spec.?holderIdentity.orValue(oldObject == null ? variables.node :
          oldObject.?spec.?holderIdentity.orValue(variables.node)) :
        request.resource.resource == "gpunodes" ? variables.name :
        request.resource.group == "device.nvidia.com" ? (object == null ? oldObject : object).spec.nodeName :
        request.resource.resource == "leases" ? (variables.name.startsWith("gpus.") ? variables.name.substring(5) : "") :
        request.resource.resource == "events" ? object.?source.?host.orValue("") : variables.name
  validations:
    - expression: variables.node != "" && variables.owner == variables.node
      reason: Forbidden
      messageExpression: >-
        "device-agent may write only its own node's objects, and this token is " +
        (variables.node == "" ? "bound to no node" : "that of " + variables.node)
    - expression: >-
        request.resource.resource != "nodes" || request.?subResource.orValue("") == "" || (
        [object, oldObject].all(node, node.metadata.?annotations.orValue({}).all(key,
        object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key] ||
        key == "device.nvidia.com/last-health" &&
        object.metadata.?annotations[?key].orValue("degraded") in ["degraded", "unhealthy"])) &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        object.status.all(key, key in oldObject.status || key == "conditions") &&
        oldObject.status.all(key, key == "conditions" || object.status[?key] == oldObject.status[?key]) &&
        object.status.?conditions.orValue([]).filter(each, each.type != "device.nvidia.com/GpusReady") ==
        oldObject.status.?conditions.orValue([]).filter(each, each.type != "device.nvidia.com/GpusReady"))
      reason: Forbidden
      message: of its Node, device-agent may change only the condition device.nvidia.com/GpusReady
    # It may always end its own pause of the monitors. It may begin one only while repair is on.
    - expression: >-
        request.resource.resource != "nodes" || request.?subResource.orValue("") == "" ||
        object.metadata.?labels == oldObject.metadata.?labels ||
        [object, oldObject].all(node, node.metadata.?labels.orValue({}).all(key,
        object.metadata.?labels[?key] == oldObject.metadata.?labels[?key] ||
        key == "device.nvidia.com/health" &&
        object.metadata.?labels[?key].orValue("") in ["healthy", "degraded", "unhealthy", "unknown"] ||
        key == "device.nvidia.com/paused-for-gpu-reset" &&
        (!object.metadata.?labels[?key].hasValue() || variables.mayPauseMonitors) ||
        key in variables.monitorLabels &&
        [[oldObject, object].map(each, each.metadata.?labels[?key].orValue(""))].all(change,
        change == ["paused-for-gpu-reset", "true"] ||
        change == ["true", "paused-for-gpu-reset"] && variables.mayPauseMonitors)))
      reason: Forbidden
      message: >-
        of its Node's status, device-agent may change only the condition, the label device.nvidia.com/health,
        and the labels that pause monitors for a repair
    # Only the effect NoSchedule is the agent's. NoExecute would evict the node's pods.
    - expression: >-
        request.resource.resource != "nodes" || request.?subResource.orValue("") != "" || (
        [object, oldObject].all(node, node.spec.all(key, key == "taints" || object.spec[?key] == oldObject.spec[?key])) &&
        object.spec.?taints.orValue([]).filter(each, each.key != "device.nvidia.com/unhealthy" || each.effect != "NoSchedule") ==
        oldObject.spec.?taints.orValue([]).filter(each, each.key != "device.nvidia.com/unhealthy" || each.effect != "NoSchedule"))
      reason: Forbidden
      message: of its Node's spec, device-agent may change only the taint device.nvidia.com/unhealthy:NoSchedule
    - expression: >-
        request.resource.resource != "nodes" || request.?subResource.orValue("") != "" || (
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        [object, oldObject].all(node,
        node.metadata.?annotations.orValue({}).all(key,
        object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key] ||
        key == "device.nvidia.com/labels" && variables.mayLabelGpus) &&
        node.metadata.?labels.orValue({}).all(key, object.metadata.?labels[?key] == oldObject.metadata.?labels[?key] ||
        key.matches(variables.featureLabel) && variables.mayLabelGpus)))
      reason: Forbidden
      message: of its Node, device-agent may change only the labels that describe its GPUs, and only with --labels
    - expression: >-
        !variables.isOfTheFleet || oldObject == null || (
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        ["device.nvidia.com/paused", "device.nvidia.com/tripped"].all(key,
        !oldObject.metadata.?annotations[?key].hasValue() || object.metadata.?annotations[?key].hasValue()))
      reason: Forbidden
      message: only a person may resume repair
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: "${NAME}-agent"}
spec: {policyName: "${NAME}-agent", validationActions: [Deny]}
---
# RBAC cannot tell one patch of a Gpu or a GpuNode from another. So the right to patch allows only cordons, and this
# policy asks for a verb of our own, edit-health, for the rest: any other request can end a job, or return a bad GPU to service.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: "${NAME}-requests"}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [device.nvidia.com], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [gpus, gpunodes]}
  variables:
    - name: user
      expression: request.userInfo.username
    - name: after
      expression: object.?spec.?requests.orValue([])
    - name: before
      expression: "oldObject == null ? [] : oldObject.?spec.?requests.orValue([])"
    - name: added # A request that is changed counts as a new one.
      expression: variables.after.filter(each, !(each in variables.before))
    # The server's cordon named database stands in for faults that it has lost, so lifting it is a clear.
    - name: cordons
      expression: >-
        (variables.before + variables.added).filter(each,
        [each.?setCondition.?type.or(each.?removeCondition).orValue("")].all(name,
        name.matches("(^|[.])OperatorReady$") && name != "database.OperatorReady") &&
        each.?setCondition.?status.orValue("False") == "False" &&
        each.?setCondition.?recommendedAction.orValue("") in ["", "NONE"])
    - name: replaceable # The SDK takes out a waiting request when it makes a new one for the same condition.
      expression: >-
        variables.cordons.filter(each, variables.added.exists(other,
        other.?setCondition.?type.or(other.?removeCondition) == each.?setCondition.?type.or(each.?removeCondition)))
    - name: mayEditHealth
      expression: authorizer.requestResource.check("edit-health").allowed()
  validations:
    - expression: variables.added.all(each, each in variables.cordons) || variables.mayEditHealth
      reason: Forbidden
      message: >-
        you may only set a cordon, with no action, or lift one. Any other request needs the verb edit-health on gpus or gpunodes,
        which the role ${NAME}-edit has
    # Whoever may delete the object, as the agent and the garbage collector may, gains nothing by these changes.
    - expression: >-
        oldObject == null || (
        variables.after == variables.before.filter(each, each in variables.after || !(each in variables.replaceable)) + variables.added &&
        ["labels", "annotations", "finalizers", "ownerReferences"].all(key, object.metadata[?key] == oldObject.metadata[?key])) ||
        authorizer.requestResource.check("delete").allowed() || variables.mayEditHealth
      reason: Forbidden
      message: >-
        changing a mirror's metadata or its waiting requests needs the verb edit-health on gpus or gpunodes,
        which the role ${NAME}-edit has
    - expression: variables.added.all(each, (each.?writer.orValue("") + " via ").startsWith(variables.user + " via "))
      reason: Forbidden
      messageExpression: >-
        'a request must name who asks: give it "writer": "' + variables.user + '", or upgrade device-ctl or the SDK'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: "${NAME}-requests"}
spec: {policyName: "${NAME}-requests", validationActions: [Deny]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "${NAME}-agent"}
rules:
  - {apiGroups: [device.nvidia.com], resources: [$mirrored], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [device.nvidia.com], resources: [$mirrored/status], verbs: [patch]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [get, create]}
  - {apiGroups: [""], resources: [pods], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "${NAME}-agent"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "${NAME}-agent"}
subjects: [{kind: ServiceAccount, name: "${NAME}", namespace: "${NAMESPACE}"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: "${NAME}-agent", namespace: "${NAMESPACE}"}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: "${NAME}-agent", namespace: "${NAMESPACE}"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "${NAME}-agent"}
subjects: [{kind: ServiceAccount, name: "${NAME}", namespace: "${NAMESPACE}"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "${NAME}-edit"}
rules:
  - {apiGroups: [device.nvidia.com], resources: [$mirrored], verbs: [get, list, watch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
  - {apiGroups: [device.nvidia.com], resources: [gpus, gpunodes], verbs: [patch, edit-health]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "${NAME}-view"}
rules:
  - {apiGroups: [device.nvidia.com], resources: [$mirrored], verbs: [get, list, watch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "${NAME}-cordon"}
rules:
  - {apiGroups: [device.nvidia.com], resources: [$mirrored], verbs: [get, list, watch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
  - {apiGroups: [device.nvidia.com], resources: [gpus, gpunodes], verbs: [patch]}
---
# For record_event. Bind it with a RoleBinding in `default`, where Kubernetes keeps the Events of Gpus.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "${NAME}-events"}
rules:
  - {apiGroups: [""], resources: [events], verbs: [list, create, patch]}
