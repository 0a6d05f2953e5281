# Cases for `promtool test rules`. Samples are a minute apart, from time 0.
rule_files: [../../deploy/prometheus/alerts.yaml]
tests:
  - name: a job stalls only when it is far past its own step time
    interval: 1m
    input_series:
      - { series: 'dsv_job_progress_timestamp_seconds{job_id="stuck"}', values: 0x30 }
      - { series: 'dsv_job_step_seconds{job_id="stuck"}', values: 2x30 }
      - { series: 'dsv_job_progress_timestamp_seconds{job_id="never-stepped"}', values: 0x30 }
      - { series: 'dsv_job_progress_timestamp_seconds{job_id="long-steps"}', values: 0x30 }
      - { series: 'dsv_job_step_seconds{job_id="long-steps"}', values: 300x30 }
      - { series: 'dsv_job_progress_timestamp_seconds{job_id="healthy"}', values: 0+60x30 }
    alert_rule_test:
      - { eval_time: 10m, alertname: DsvJobStalled }
      - eval_time: 15m
        alertname: DsvJobStalled
        exp_alerts:
          - exp_labels: { severity: critical, job_id: stuck }
            exp_annotations: { summary: Job stuck has taken no step for 15m 0s. }
          - exp_labels: { severity: critical, job_id: never-stepped }
            exp_annotations: { summary: Job never-stepped has taken no step for 15m 0s. }

  - name: a worker that comes back at once is not reported
    interval: 1m
    input_series:
      - { series: 'dsv_workers{state="lost"}', values: 0 1 0 0 2 2 2 2 0 }
      - { series: 'dsv_workers{state="ready"}', values: 4x8 }
    alert_rule_test:
      - { eval_time: 1m, alertname: DsvWorkerLost }
      - eval_time: 7m
        alertname: DsvWorkerLost
        exp_alerts:
          - exp_labels: { severity: warning, state: lost }
            exp_annotations: { summary: The coordinator has lost 2 of its workers. }
      - { eval_time: 8m, alertname: DsvWorkerLost }

  - name: imbalance must outlast the planner's response
    interval: 1m
    input_series:
      - { series: 'dsv_job_imbalance_ratio{job_id="uneven"}', values: 1.5x9 1 1.5x19 }
      - { series: 'dsv_job_imbalance_ratio{job_id="rebalanced"}', values: 1.8x5 1.02x24 }
    alert_rule_test:
      - eval_time: 20m
        alertname: DsvRanksImbalanced
        exp_alerts:
          - exp_labels: { severity: warning, job_id: uneven }
            exp_annotations:
              summary: The slowest rank of job uneven computes attention for 1.50 times the mean.

  - name: kept mass may fall with density, but not alone
    interval: 1m
    input_series:
      - { series: 'dsv_job_kept_mass_ratio{job_id="falling"}', values: 0.8x60 0.6x30 }
      - { series: 'dsv_job_density_ratio{job_id="falling"}', values: 0.125x91 }
      - { series: 'dsv_job_kept_mass_ratio{job_id="ramping"}', values: 1x60 0.6x30 }
      - { series: 'dsv_job_density_ratio{job_id="ramping"}', values: 1x60 0.125x30 }
      - { series: 'dsv_job_kept_mass_ratio{job_id="steady"}', values: 0.5x91 }
      - { series: 'dsv_job_density_ratio{job_id="steady"}', values: 0.125x91 }
    alert_rule_test:
      - eval_time: 80m
        alertname: DsvKeptMassFalling
        exp_alerts:
          - exp_labels: { severity: warning, job_id: falling }
            exp_annotations:
              summary: Job falling keeps only 60% of its attention mass, well below an hour ago.

  - name: workers do not stand in for a silent coordinator
    interval: 1m
    input_series:
      - { series: 'dsv_build_info{program="dsv-coordinator"}', values: 1x5 stale }
      - { series: 'dsv_build_info{program="dsv-worker"}', values: 1x15 }
    alert_rule_test:
      - { eval_time: 5m, alertname: DsvCoordinatorDown }
      - eval_time: 10m
        alertname: DsvCoordinatorDown
        exp_alerts:
          - exp_labels: { severity: critical, program: dsv-coordinator }
            exp_annotations: { summary: No DSV coordinator is being scraped. }
