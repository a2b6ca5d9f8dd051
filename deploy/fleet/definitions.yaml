# The custom resources that device-agent mirrors a node to. `make generate` fills in each $message from the schemas.
# Only the kinds with columns and requests of their own are here. It adds the definition of every other mirrored kind.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpus.device.nvidia.com
spec:
  group: device.nvidia.com
  scope: Cluster
  names: {kind: Gpu, plural: gpus, singular: gpu}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Node, type: string, jsonPath: .spec.nodeName}
        - {name: Index, type: integer, jsonPath: .status.summary.index}
        - {name: Product, type: string, jsonPath: .status.hardware.productName}
        - {name: Ready, type: string, jsonPath: .status.summary.ready}
        - {name: Reason, type: string, jsonPath: .status.summary.reason}
        - {name: Action, type: string, jsonPath: .status.summary.action}
        - {name: Holders, type: string, jsonPath: .status.summary.holders}
        - {name: Health, type: string, jsonPath: .status.summary.health, priority: 1}
        - {name: Repair, type: string, jsonPath: .status.summary.repair, priority: 1}
        - {name: Driver, type: string, jsonPath: .status.hardware.driverVersion, priority: 1}
        - {name: Serial, type: string, jsonPath: .status.hardware.serial, priority: 1}
      selectableFields:
        - jsonPath: .spec.nodeName
        - jsonPath: .spec.uuid
        - jsonPath: .status.summary.ready
        - jsonPath: .status.summary.health
        - jsonPath: .status.summary.repair
        - jsonPath: .status.hardware.productName
        - jsonPath: .status.hardware.driverVersion
      schema:
        openAPIV3Schema:
          type: object
          description: One GPU of one node, as that node last reported it.
          required: [spec]
          # So a right to an object's name is a right to one node's GPUs, and neither field can change.
          x-kubernetes-validations:
            - rule: self.metadata.name == self.spec.nodeName + '.' + self.spec.uuid.lowerAscii()
              message: the name must be the node's, a dot, and the UUID in lower case
          properties:
            spec:
              type: object
              required: [nodeName, uuid]
              properties:
                nodeName: {type: string, maxLength: 253}
                uuid:
                  type: string
                  maxLength: 128
                  pattern: ^[A-Za-z0-9-]+$
                  x-kubernetes-validations: [{rule: self == oldSelf, message: it cannot change}]
                requests:
                  type: array
                  description: Changes for the node to carry out, in order. Each is taken out once status.requests has its outcome.
                  default: []
                  maxItems: 32
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [id]
                  items:
                    $message: nvidia.nvsentinel.v1alpha1.GpuRequest
                    required: [id]
                    oneOf: [{required: [setCondition]}, {required: [removeCondition]}, {required: [clear]}]
                    properties:
                      id: {pattern: "^[A-Za-z0-9_.-]{1,64}$"}
                      writer: {maxLength: 512}
                      setCondition:
                        required: [type, status]
                        properties:
                          status: {enum: ["True", "False", Unknown]}
                          message: {maxLength: 16384}
            status:
              $message: nvidia.nvsentinel.v1alpha1.GpuStatus
              properties:
                summary:
                  type: object
                  description: For columns and selectors.
                  properties:
                    index: {type: integer}
                    ready: {type: string}
                    health: {type: string}
                    reason: {type: string}
                    action: {type: string}
                    holders: {type: string}
                    repair: {type: string}
                    leaseNamespace: {type: string, description: Where the Lease is that says whether all this is current.}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpunodes.device.nvidia.com
spec:
  group: device.nvidia.com
  scope: Cluster
  names: {kind: GpuNode, plural: gpunodes, singular: gpunode}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Ready, type: string, jsonPath: .status.summary.ready}
        - {name: Health, type: string, jsonPath: .status.summary.health}
        - {name: Gpus, type: integer, jsonPath: .status.summary.gpus}
        - {name: Offered, type: integer, jsonPath: .status.summary.offered}
        - {name: Failing, type: string, jsonPath: .status.summary.reason}
      selectableFields:
        - jsonPath: .status.summary.ready
        - jsonPath: .status.summary.health
      schema:
        openAPIV3Schema:
          type: object
          description: The checks of one node's server, as that node last reported them.
          properties:
            spec:
              type: object
              default: {}
              properties:
                requests:
                  type: array
                  description: Changes for the node to carry out, in order. Each is taken out once status.requests has its outcome.
                  default: []
                  maxItems: 32
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [id]
                  items:
                    $message: nvidia.nvsentinel.v1alpha1.GpuRequest
                    required: [id]
                    oneOf: [{required: [setCondition]}, {required: [removeCondition]}]
                    properties:
                      id: {pattern: "^[A-Za-z0-9_.-]{1,64}$"}
                      writer: {maxLength: 512}
                      setCondition:
                        required: [type, status]
                        properties:
                          status: {enum: ["True", "False", Unknown]}
                          message: {maxLength: 16384}
            status:
              $message: nvidia.nvsentinel.v1alpha1.GpuNodeStatus
              properties:
                summary:
                  type: object
                  description: For columns and selectors.
                  properties:
                    ready: {type: string}
                    health: {type: string}
                    reason: {type: string}
                    gpus: {type: integer}
                    offered: {type: integer}
                    leaseNamespace: {type: string, description: Where the Lease is that says whether all this is current.}
