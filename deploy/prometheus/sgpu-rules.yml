# Counts are in whole cards, and a MIG instance weighs as its part of one. A namespace is an account.
groups:
  - name: sgpu
    rules:
      - record: cluster:gpu_count:total
        expr: sum(sgpu_gpus)
      - record: cluster:gpu_count:allocated
        expr: sum(sgpu_gpus_allocated)
      - record: cluster:gpu_util:avg
        expr: sum(DCGM_FI_DEV_GPU_UTIL * sgpu_gpu_share) / sum(sgpu_gpu_share and DCGM_FI_DEV_GPU_UTIL)
      - record: cluster:gpu_power_watts:sum
        expr: sum(DCGM_FI_DEV_POWER_USAGE)

      # The cards of which an account holds any part.
      - record: namespace:gpu_count:total
        expr: count by (namespace) (count by (namespace, UUID) (sgpu_gpu_share{namespace!=""}))
      - record: namespace:gpu_count:allocated
        expr: sum by (namespace) (sgpu_job_gpus)
      - record: namespace:gpu_util:avg
        expr: >-
          sum by (namespace) (DCGM_FI_DEV_GPU_UTIL{namespace!=""} * sgpu_gpu_share)
          / sum by (namespace) (sgpu_gpu_share and DCGM_FI_DEV_GPU_UTIL)
      - record: namespace:gpu_power_watts:sum
        expr: sum by (namespace) (DCGM_FI_DEV_POWER_USAGE{namespace!=""})
