# Counts are in whole cards, and a MIG instance or a partition weighs as its part of one.
# A namespace is an account. AMD's own exporter has no label Hostname, so Hostname!="" leaves out its series.
groups:
  - name: sgpu
    rules:
      - record: cluster:gpu_count:total
        expr: sum(sgpu_gpus)
      - record: cluster:gpu_count:allocated
        expr: sum(sgpu_gpus_allocated)
      - record: cluster:gpu_util:avg
        expr: >-
          sum((DCGM_FI_DEV_GPU_UTIL or amd_gpu_gfx_activity) * sgpu_gpu_share)
          / sum(sgpu_gpu_share and (DCGM_FI_DEV_GPU_UTIL or amd_gpu_gfx_activity))
      - record: cluster:gpu_power_watts:sum
        expr: sum(DCGM_FI_DEV_POWER_USAGE or amd_gpu_power_usage{Hostname!=""})

      # The cards of which an account holds any part.
      - record: namespace:gpu_count:total
        expr: count by (namespace) (count by (namespace, UUID) (sgpu_gpu_share{namespace!=""}))
      - record: namespace:gpu_count:allocated
        expr: sum by (namespace) (sgpu_job_gpus)
      - record: namespace:gpu_util:avg
        expr: >-
          sum by (namespace) ((DCGM_FI_DEV_GPU_UTIL or amd_gpu_gfx_activity) * sgpu_gpu_share{namespace!=""})
          / sum by (namespace) (sgpu_gpu_share and (DCGM_FI_DEV_GPU_UTIL or amd_gpu_gfx_activity))
      - record: namespace:gpu_power_watts:sum
        expr: >-
          sum by (namespace) (DCGM_FI_DEV_POWER_USAGE{namespace!=""}
          or amd_gpu_power_usage{namespace!="", Hostname!=""})
