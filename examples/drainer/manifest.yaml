# Two replicas of drainer.py, with the rights that it needs. The nodes must run device-agent, with repair off.
apiVersion: v1
kind: Namespace
metadata: {name: gpu-drainer}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: gpu-drainer, namespace: gpu-drainer}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpu-drainer}
rules:
  - {apiGroups: [device.nvidia.com], resources: [gpus], verbs: [get, list, watch]}
  # The agents' Leases tell which nodes are silent.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  # A namespace can opt out of eviction.
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpu-drainer}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpu-drainer}
subjects:
  - {kind: ServiceAccount, name: gpu-drainer, namespace: gpu-drainer}
---
# The election and the budget are Leases of its own namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gpu-drainer, namespace: gpu-drainer}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: gpu-drainer, namespace: gpu-drainer}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpu-drainer}
subjects:
  - {kind: ServiceAccount, name: gpu-drainer, namespace: gpu-drainer}
---
# Kubernetes keeps the Events of Gpus in the default namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gpu-drainer, namespace: default}
rules:
  - {apiGroups: [""], resources: [events], verbs: [list, create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: gpu-drainer, namespace: default}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpu-drainer}
subjects:
  - {kind: ServiceAccount, name: gpu-drainer, namespace: gpu-drainer}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: gpu-drainer, namespace: gpu-drainer}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: gpu-drainer}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpu-drainer}
    spec:
      serviceAccountName: gpu-drainer
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: gpu-drainer}
      containers:
        - name: drainer
          image: gpu-drainer
          imagePullPolicy: IfNotPresent
          ports:
            - {name: metrics, containerPort: 9430}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            initialDelaySeconds: 30
            timeoutSeconds: 10
          resources:
            requests: {cpu: 50m, memory: 256Mi}
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
