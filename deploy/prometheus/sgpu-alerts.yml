groups:
  - name: sgpu-alerts
    rules:
      - alert: SgpuDown
        expr: up{job="sgpu"} == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The sgpu daemon at {{ $labels.instance }} does not answer."}
      - alert: SgpuPartDown
        expr: sgpu_part_up == 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "On {{ $labels.Hostname }}, {{ $labels.part }} fails: run `sgpu doctor` there."}
      - alert: GpuXid
        # After these XIDs the card needs a reset, or the node a reboot.
        expr: time() - sgpu_gpu_last_xid_timestamp_seconds{xid=~"48|62|64|79|95|119|120|140|143"} < 3600
        labels: {severity: critical}
        annotations: {summary: "GPU {{ $labels.gpu }} of {{ $labels.Hostname }} reported XID {{ $labels.xid }}."}
      - alert: GpuXidWarning
        # Every other XID, even an unknown one, except those that a program causes or that are harmless.
        expr: >-
          time() - sgpu_gpu_last_xid_timestamp_seconds{
            xid!~"48|62|64|79|95|119|120|140|143", xid!~"13|31|32|68", xid!~"43|45|63|92|121|137|154"
          } < 3600
        labels: {severity: warning}
        annotations: {summary: "GPU {{ $labels.gpu }} of {{ $labels.Hostname }} reported XID {{ $labels.xid }}."}
      - alert: GpuLost
        expr: sgpu_gpus - sgpu_gpus_read > 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "On {{ $labels.Hostname }}, {{ $value }} of the GPUs cannot be read."}
      - alert: GpuUncorrectedEcc
        expr: (DCGM_FI_DEV_ECC_DBE_VOL_TOTAL or amd_gpu_ecc_uncorrect_total{Hostname!=""}) > 0
        labels: {severity: critical}
        annotations: {summary: "GPU {{ $labels.gpu }} of {{ $labels.Hostname }} has had an uncorrected ECC error."}
      - alert: GpuNeedsResetOrReboot
        expr: sgpu_gpu_recovery_action == 1 or sgpu_gpu_recovery_action == 2
        labels: {severity: critical}
        annotations: {summary: "The driver asks for a reset of GPU {{ $labels.gpu }} of {{ $labels.Hostname }}, or for a reboot."}
      - alert: GpuNeedsDrain
        expr: sgpu_gpu_recovery_action > 2
        labels: {severity: warning}
        annotations: {summary: "The driver asks that work on GPU {{ $labels.gpu }} of {{ $labels.Hostname }} be brought to an end."}
      - alert: GpuRowRemapFailed
        expr: sgpu_gpu_row_remap_failed == 1
        labels: {severity: critical}
        annotations: {summary: "GPU {{ $labels.gpu }} of {{ $labels.Hostname }} could not replace a bad row of its memory."}
      - alert: GpuRowRemapPending
        expr: sgpu_gpu_row_remap_pending == 1
        labels: {severity: warning}
        annotations: {summary: "GPU {{ $labels.gpu }} of {{ $labels.Hostname }} needs a reset to replace a bad row of its memory."}
      - alert: GpuNvLinkDown
        expr: sgpu_gpu_nvlinks_down > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "GPU {{ $labels.gpu }} of {{ $labels.Hostname }} has lost {{ $value }} of its NVLinks."}
      - alert: InfinibandPortDown
        expr: sgpu_infiniband_port_down == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Port {{ $labels.port }} of {{ $labels.device }} on {{ $labels.Hostname }} is down."}
      - alert: InfinibandLinkFlapping
        expr: increase(sgpu_infiniband_link_downed_total[1h]) > 2.5
        labels: {severity: warning}
        annotations: {summary: "Port {{ $labels.port }} of {{ $labels.device }} on {{ $labels.Hostname }} keeps losing its link."}
      - alert: GpuSlowedByHeat
        expr: >-
          sum by (Hostname, gpu) (rate(DCGM_FI_DEV_THERMAL_VIOLATION[5m])) / 1e9 > 0.1
          or sum by (Hostname, gpu) (rate(sgpu_gpu_throttled_seconds_total{cause="heat"}[5m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "GPU {{ $labels.gpu }} of {{ $labels.Hostname }} is being slowed by heat."}
      - alert: GpuHeldIdle
        expr: sgpu_gpu_held_idle_seconds > 7200
        labels: {severity: info}
        annotations: {summary: "Job {{ $labels.hpc_job }} has held GPU {{ $labels.gpu }} of {{ $labels.Hostname }} at 0% for two hours."}
      - alert: GpuUsedOutsideSlurm
        expr: sgpu_gpu_used_outside_slurm == 1
        for: 30m
        labels: {severity: info}
        annotations: {summary: "GPU {{ $labels.gpu }} of {{ $labels.Hostname }} is in use, and no job holds it."}
