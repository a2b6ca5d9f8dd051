groups:
  - name: node-device-api
    rules:
      # Those about hardware are silent while 'device-ctl cordon --all' holds the node.
      - alert: GpuOutOfService
        expr: device_api_gpu_condition{type="Ready", status="False"} == 1 unless on (node) device_api_node_cordoned == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.uuid }} on {{ $labels.node }} is out of service: {{ $labels.reason }}"
          description: "device-ctl describe gpu {{ $labels.uuid }}, on the node or with --cluster, says why and what to do"
      - alert: GpuDegraded
        expr: device_api_gpu_condition{type="device.nvidia.com/Degraded", status="True"} == 1 unless on (node) device_api_node_cordoned == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.uuid }} on {{ $labels.node }} is in service, but degraded: {{ $labels.reason }}"
          description: "device-ctl describe gpu {{ $labels.uuid }}, on the node or with --cluster, says why and what to do"
      - alert: GpuSlow
        expr: device_api_gpu_condition{type="device.nvidia.com/BurnInSlow", status="True"} == 1 unless on (node) device_api_node_cordoned == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.uuid }} on {{ $labels.node }} is in service, but was slow in its last two tests"
          description: "device-ctl describe gpu {{ $labels.uuid }}, on the node or with --cluster, says why and what to do"
      - alert: GpuBurnInSuspected
        expr: device_api_gpu_condition{type="device.nvidia.com/BurnInSuspected", status="True"} == 1
        labels: {severity: warning}
        annotations:
          summary: "Tests have stopped on {{ $labels.node }}, since many GPUs fail alike; device-ctl --cluster doctor says how"
      - alert: GpuNeedsPerson
        expr: device_api_gpu_condition{type="device.nvidia.com/Repair", reason="NeedsPerson"} == 1 unless on (node) device_api_node_cordoned == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Repair can do no more for {{ $labels.uuid }} on {{ $labels.node }}; device-ctl --cluster repair status says why"
      - alert: GpuRepairBrakeTripped
        expr: max(device_api_repair_stopped{by="tripped"}) == 1
        labels: {severity: critical}
        annotations:
          summary: "All repair of GPUs has stopped itself; device-ctl --cluster repair status says why"
      - alert: GpuRepairLeftPaused
        expr: max(device_api_repair_stopped{by="paused"}) == 1
        for: 12h
        labels: {severity: warning}
        annotations:
          summary: "Repair of GPUs has been paused for 12 hours; device-ctl --cluster repair status says why"
      # Only the agents report the brake, and a node whose agent is down repairs nothing.
      - alert: GpuRepairAgentDown
        expr: up{container="device-agent", endpoint="repair-metrics"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The agent in {{ $labels.namespace }}/{{ $labels.pod }} does not answer"
          description: "See kubectl describe pod and kubectl logs --previous -n {{ $labels.namespace }} {{ $labels.pod }} -c device-agent"
      - alert: MigDeviceOutOfService
        expr: device_api_mig_device_healthy == 0 unless on (node) device_api_node_cordoned == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.mig_uuid }} on {{ $labels.node }} has a fault"
          description: "device-ctl describe gpu {{ $labels.uuid }}, on the node or with --cluster, says why and what to do"
      - alert: NicDegraded
        expr: device_api_nic_problem == 1 unless on (node) device_api_node_cordoned == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The network port {{ $labels.device }} on {{ $labels.node }} has a problem: {{ $labels.reason }}"
          description: "device-ctl get nics -o wide, on the node or with --cluster, says more"
      - alert: AuxiliaryDeviceMissing
        expr: device_api_auxiliary_device_ready{enabled="true"} == 0 unless on (node) device_api_node_cordoned == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} is enabled on {{ $labels.node }}, but its device nodes are missing"
          description: "device-ctl doctor, on the node or with --cluster, names them"
      - alert: DeviceApiCheckFailing
        expr: >-
          device_api_check_ok{check!~"holders|settings|fallback|nics"} == 0
          unless (device_api_check_ok{check=~"driver|count|nvswitch.*"} and on (node) device_api_node_cordoned == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.check }} check fails on {{ $labels.node }}; device-ctl doctor says why"
      # A server that does not run reports nothing, so none of the rules above can fire for it.
      - alert: DeviceApiServerDown
        expr: up{container="nvidia-device-plugin", endpoint="metrics"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The server in {{ $labels.namespace }}/{{ $labels.pod }} does not answer"
          description: "See kubectl describe pod and kubectl logs --previous -n {{ $labels.namespace }} {{ $labels.pod }} -c nvidia-device-plugin"
      # With no pod there is no `up` either. kube-state-metrics, while it runs, excuses a node that has left the cluster.
      - alert: DeviceApiServerGone
        expr: >-
          group by (node) (last_over_time(device_api_check_ok[1d]))
          unless group by (node) (device_api_check_ok)
          unless (
            (group by (node) (last_over_time(kube_node_info[2d])) unless group by (node) (kube_node_info))
            and on () group(kube_node_info)
          )
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} had a server within the last day, and has none now"
          description: "See kubectl describe node {{ $labels.node }} for a changed label or a new taint"
