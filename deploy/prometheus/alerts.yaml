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

      - alert: DsvCoordinatorDown
        # Every other alert goes quiet when the coordinator does.
        expr: absent(dsv_build_info{program="dsv-coordinator"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No DSV coordinator is being scraped.
