{{- include "node-device-api.adoptValues" . }}
{{- if and .Values.dra.enabled (ne (toString .Values.dra.validateClaims) "false") }}
{{- /*
Refuses a claim, a template or a class whose config the server would refuse. The server sees a claim only after its pod
is bound, and that pod would never start. The same rules are in server/deviceapi_server/dra/configs.py.
*/}}
{{- $name := printf "%s-dra-claims" (include "node-device-api.fullname" .) }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: {{ toJson $name }}}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      # A claim's spec and a template's cannot change, and those that exist must stay free to end.
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE], resources: [resourceclaims, resourceclaimtemplates]}
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [deviceclasses]}
  variables:
    - name: spec
      expression: dyn(object.spec)
    - name: devices
      expression: >-
        request.resource.resource == "deviceclasses" ? variables.spec :
        (request.resource.resource == "resourceclaims" ? variables.spec : variables.spec.spec).?devices.orValue({})
    - name: configs
      expression: variables.devices.?config.orValue([]).filter(each, each.?opaque.?driver.orValue("") == "gpu.nvidia.com")
    - name: parameters
      expression: variables.configs.map(each, each.opaque.parameters)
    - name: sharings
      expression: variables.parameters.filter(each, each.?sharing.orValue(null) != null).map(each, each.sharing)
    - name: timings
      expression: >-
        variables.sharings.filter(each, each.?timeSlicingConfig.orValue(null) != null).map(each, each.timeSlicingConfig)
    - name: requests
      expression: variables.devices.?requests.orValue([])
    - name: kindOfClass
      expression: >-
        {"gpu.nvidia.com": "GpuConfig", "shared-gpu.nvidia.com": "GpuConfig",
        "mig.nvidia.com": "MigDeviceConfig", "shared-mig.nvidia.com": "MigDeviceConfig",
        "gds.nvidia.com": "", "gdrcopy.nvidia.com": "", "mofed.nvidia.com": ""}
  validations:
    - expression: >-
        variables.parameters.all(each, type(each) == map) && variables.sharings.all(each, type(each) == map) &&
        variables.timings.all(each, type(each) == map)
      message: "write a config's sharing as {strategy: TimeSlicing, timeSlicingConfig: {interval: Long}}"
    - expression: >-
        variables.parameters.all(each, each.?apiVersion.orValue("") == "resource.nvidia.com/v1beta1" &&
        each.?kind.orValue("") in ["GpuConfig", "MigDeviceConfig", "VfioDeviceConfig"])
      message: a config for gpu.nvidia.com must be a GpuConfig or a MigDeviceConfig of resource.nvidia.com/v1beta1
    - expression: >-
        variables.parameters.all(each, each.?kind.orValue("") == "VfioDeviceConfig" ||
        each.all(key, key in ["apiVersion", "kind", "sharing"])) &&
        variables.sharings.all(each, each.all(key, key in ["strategy", "timeSlicingConfig", "mpsConfig"])) &&
        variables.timings.all(each, each.all(key, key == "interval"))
      message: >-
        a config for gpu.nvidia.com has an unknown field; there are sharing.strategy and sharing.timeSlicingConfig.interval
    - expression: variables.sharings.all(each, each.?strategy.orValue("") == "TimeSlicing")
      message: >-
        gpu.nvidia.com needs sharing.strategy to be TimeSlicing here, and not MPS or empty;
        to share a GPU with other claims, ask for the class shared-gpu.nvidia.com
    - expression: >-
        variables.timings.all(each,
        each.?interval.orValue(null) == null || each.interval in ["Default", "Short", "Medium", "Long"])
      message: sharing.timeSlicingConfig.interval must be Default, Short, Medium or Long
    - expression: >-
        variables.parameters.all(each,
        each.?kind.orValue("") != "MigDeviceConfig" || each.?sharing.orValue(null) == null ||
        each.sharing.?timeSlicingConfig.orValue(null) == null)
      message: a MigDeviceConfig has no timeSlicingConfig, since only a whole GPU has an interval
    - expression: >-
        variables.configs.all(config, variables.requests.all(main,
        (has(main.exactly) ? [main.exactly] : main.?firstAvailable.orValue([])).all(choice,
        !(choice.deviceClassName in variables.kindOfClass) ||
        variables.kindOfClass[choice.deviceClassName] == config.opaque.parameters.?kind.orValue("") ||
        config.?requests.orValue([]).all(name, name != main.name && name != main.name + "/" + choice.?name.orValue("")))))
      message: >-
        a config for gpu.nvidia.com names a request that it cannot apply to;
        a GpuConfig is for GPUs, a MigDeviceConfig for MIG devices, and a VfioDeviceConfig for neither
    {{- if include "node-device-api.allowsOneShare" . }}
    - expression: >-
        variables.requests.all(main, (has(main.exactly) ? [main.exactly] : main.?firstAvailable.orValue([])).all(choice,
        !(choice.deviceClassName in ["shared-gpu.nvidia.com", "shared-mig.nvidia.com"]) || choice.?adminAccess.orValue(false) ||
        (choice.?allocationMode.orValue("") != "All" && choice.?count.orValue(1) == 1)))
      message: a request may have only one share, since failRequestsGreaterThanOne is set; more give no more of the GPU
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: {{ toJson $name }}}
spec: {policyName: {{ toJson $name }}, validationActions: [Deny]}
{{- end }}
