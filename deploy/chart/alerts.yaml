groups:
  - name: node-device-api
    rules:
      - alert: GpuOutOfService
        expr: device_api_gpu_condition{type="Ready", status="False"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.uuid }} on {{ $labels.node }} is out of service: {{ $labels.reason }}"
      - alert: MigDeviceOutOfService
        expr: device_api_mig_device_healthy == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.mig_uuid }} on {{ $labels.node }} has a fault"
      - alert: AuxiliaryDeviceMissing
        expr: device_api_auxiliary_device_ready{enabled="true"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} is enabled on {{ $labels.node }}, but its device nodes are missing"
      - alert: DeviceApiCheckFailing
        expr: device_api_check_ok == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.check }} check fails on {{ $labels.node }}; /readyz says why"
