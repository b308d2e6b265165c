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
        # 13, 31, 43 and 45 usually come from a job's own program.
        expr: time() - sgpu_gpu_last_xid_timestamp_seconds{xid!~"13|31|43|45"} < 3600
        labels: {severity: critical}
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
