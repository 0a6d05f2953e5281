# Alerts on the coordinator's metrics. docs/dashboard.md says what to do about each.
groups:
  - name: dsv
    rules:
      - alert: DsvJobStalled
        # A large job's steps are long, so the limit grows with them.
        expr: >-
          time() - dsv_job_progress_timestamp_seconds > 600
          unless time() - dsv_job_progress_timestamp_seconds < 10 * dsv_job_step_seconds
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: Job {{ $labels.job_id }} has taken no step for {{ $value | humanizeDuration }}.

      - alert: DsvJobFailed
        expr: increase(dsv_jobs_failed_total[15m]) > 0
        labels:
          severity: critical
        annotations:
          summary: A job has failed in the last 15 minutes.

      - alert: DsvJobRestarting
        expr: increase(dsv_job_restarts_total[30m]) > 2.5
        labels:
          severity: warning
        annotations:
          summary: Job {{ $labels.job_id }} has restarted three times or more in half an hour.

      - alert: DsvJobQueuedLong
        expr: dsv_queue_longest_wait_seconds > 6 * 3600
        labels:
          severity: info
        annotations:
          summary: A job has been queued for {{ $value | humanizeDuration }}.

      - alert: DsvWaitingForStorage
        # Such a job is tried again every so often, and does not count as waiting meanwhile.
        expr: quantile_over_time(0.5, dsv_jobs_waiting_for_storage[5m]) > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Jobs are waiting for storage that is missing, full or frozen.

      - alert: DsvWorkerSetAside
        expr: dsv_workers{state="set_aside"} > 0
        labels:
          severity: warning
        annotations:
          summary: The coordinator has set {{ $value }} of its workers aside as faulty.

      - alert: DsvWorkerLost
        expr: dsv_workers{state="lost"} > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: The coordinator has lost {{ $value }} of its workers.

      - alert: DsvRanksImbalanced
        expr: quantile_over_time(0.5, dsv_job_imbalance_ratio[10m]) > 1.25
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            The slowest rank of job {{ $labels.job_id }} computes attention for
            {{ $value | printf "%.2f" }} times the mean.

      - alert: DsvAttentionErrorHigh
        # One check is one clip's, so the median of an hour's counts.
        expr: >-
          quantile_over_time(0.5, dsv_job_attention_error_ratio[1h]) > 0.2
          and dsv_job_attention_error_ratio
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            Sparse attention in job {{ $labels.job_id }} is {{ $value | humanizePercentage }} away
            from exact attention.

      - alert: DsvGradientCosineLow
        # Single checks are expected to miss the target now and then, so the hour's median counts.
        expr: quantile_over_time(0.5, dsv_job_gradient_cosine[1h]) < dsv_job_target_gradient_cosine
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: >-
            The sparse gradient of job {{ $labels.job_id }} has a cosine of
            {{ $value | printf "%.3f" }} with the dense one, which is under its target.

      - alert: DsvKeptMassFalling
        # Kept mass is meant to fall while density is ramped down, so density must have held.
        expr: >-
          dsv_job_kept_mass_ratio < 0.85 * dsv_job_kept_mass_ratio offset 1h
          and avg_over_time(dsv_job_density_ratio[10m]) > 0.9 * dsv_job_density_ratio offset 1h
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            Job {{ $labels.job_id }} keeps only {{ $value | humanizePercentage }} of its attention
            mass, well below an hour ago.

      - alert: DsvNoLeader
        expr: max(dsv_leader) == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: Every DSV coordinator is standing by, so their database may be down.

      - alert: DsvCoordinatorDown
        # Every other alert goes quiet when the coordinator does.
        expr: absent(dsv_build_info{program="dsv-coordinator"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No DSV coordinator is being scraped.
