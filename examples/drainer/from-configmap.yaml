# A kustomize patch for manifest.yaml. It runs drainer.py from the ConfigMap gpu-drainer on the project's own image, so
# that there is no image to build. docs/guides/write-a-controller.md has the kustomization.
apiVersion: apps/v1
kind: Deployment
metadata: {name: gpu-drainer, namespace: gpu-drainer}
spec:
  template:
    spec:
      securityContext: {runAsUser: 65532, runAsGroup: 65532}
      containers:
        - name: drainer
          image: node-device-api:0.3.0
          command: [python, /app/drainer.py]
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: void} # The image would ask NVIDIA's runtime for every GPU.
          volumeMounts:
            - {name: code, mountPath: /app}
      volumes:
        - {name: code, configMap: {name: gpu-drainer}}
