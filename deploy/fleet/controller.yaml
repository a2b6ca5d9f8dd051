# The Deployment of device-controller. The chart and device-deploy fill in ${NAME} and ${NAMESPACE}. They add the image,
# and the agents' priority class and tolerations, so that it also runs in a cluster that has only GPU nodes.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: "${NAME}-controller"
  namespace: "${NAMESPACE}"
  labels: {app.kubernetes.io/name: device-controller, app.kubernetes.io/instance: "${NAME}"}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: device-controller, app.kubernetes.io/instance: "${NAME}"}
  template:
    metadata:
      labels: {app.kubernetes.io/name: device-controller, app.kubernetes.io/instance: "${NAME}"}
    spec:
      serviceAccountName: "${NAME}-controller"
      nodeSelector: {kubernetes.io/os: linux}
      # It should not die with a node that it must mark. These are only preferences, so that one node is enough.
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              preference:
                matchExpressions:
                  - {key: nvidia.com/gpu.present, operator: NotIn, values: ["true"]}
                  - {key: device.nvidia.com/health, operator: DoesNotExist}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app.kubernetes.io/name: device-controller, app.kubernetes.io/instance: "${NAME}"}
                matchLabelKeys: [pod-template-hash]
      tolerations:
        # A replica leaves a dead node before that node's Lease expires, and not after the usual five minutes.
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        - {key: device.nvidia.com/unhealthy, operator: Exists, effect: NoSchedule}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: device-controller
          command: [device-controller]
          args: ["--namespace=${NAMESPACE}", "--leader-lease=device-controller.${NAME}", "--metrics-bind-address=:9422"]
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          ports: [{name: metrics, containerPort: 9422}]
          startupProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 2, failureThreshold: 150}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 6, periodSeconds: 30}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, timeoutSeconds: 6, periodSeconds: 5}
          resources: {requests: {cpu: 20m, memory: 160Mi}}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
