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

  - name: attention's error must stay high to count
    interval: 1m
    input_series:
      - { series: 'dsv_job_attention_error_ratio{job_id="coarse"}', values: 0.3x60 }
      - { series: 'dsv_job_attention_error_ratio{job_id="one_hard_clip"}', values: 0.1x40 0.3x20 }
    alert_rule_test:
      - eval_time: 60m
        alertname: DsvAttentionErrorHigh
        exp_alerts:
          - exp_labels: { severity: warning, job_id: coarse }
            exp_annotations:
              summary: Sparse attention in job coarse is 30% away from exact attention.

  - name: the gradient's cosine must stay under its target to count
    interval: 1m
    input_series:
      - { series: 'dsv_job_gradient_cosine{job_id="low"}', values: 0.9x90 }
      - { series: 'dsv_job_target_gradient_cosine{job_id="low"}', values: 0.98x90 }
      - { series: 'dsv_job_gradient_cosine{job_id="one_miss"}', values: 0.99x65 0.9x25 }
      - { series: 'dsv_job_target_gradient_cosine{job_id="one_miss"}', values: 0.98x90 }
      - { series: 'dsv_job_gradient_cosine{job_id="no_target"}', values: 0.9x90 }
    alert_rule_test:
      - { eval_time: 20m, alertname: DsvGradientCosineLow, exp_alerts: [] }
      - eval_time: 90m
        alertname: DsvGradientCosineLow
        exp_alerts:
          - exp_labels: { severity: warning, job_id: low }
            exp_annotations:
              summary: >-
                The sparse gradient of job low has a cosine of 0.900 with the dense one, which is
                under its target.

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

  - name: a failure is reported for a while, and a coordinator's restart is none
    interval: 1m
    input_series:
      - { series: dsv_jobs_failed_total, values: 0x9 1x29 0x20 }
    alert_rule_test:
      - { eval_time: 9m, alertname: DsvJobFailed }
      - eval_time: 12m
        alertname: DsvJobFailed
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: A job has failed in the last 15 minutes. }
      - { eval_time: 45m, alertname: DsvJobFailed }

  - name: one restart is no news, but one every five minutes is
    interval: 1m
    input_series:
      - { series: 'dsv_job_restarts_total{job_id="once"}', values: 0x9 1x20 }
      - { series: 'dsv_job_restarts_total{job_id="hanging"}', values: 0x4 1x4 2x4 3x4 4x4 }
    alert_rule_test:
      - eval_time: 20m
        alertname: DsvJobRestarting
        exp_alerts:
          - exp_labels: { severity: warning, job_id: hanging }
            exp_annotations:
              summary: Job hanging has restarted three times or more in half an hour.

  - name: a long queue, storage that stays away, a faulty worker and a database that is down
    interval: 1m
    input_series:
      - { series: dsv_queue_longest_wait_seconds, values: 21000+60x20 }
      - { series: dsv_jobs_waiting_for_storage, values: 0 1 0 0 0 0 0 0 1 1 1 0 1 1 1 0 1 1 1 1 1 }
      - { series: 'dsv_workers{state="set_aside"}', values: 0x9 1x10 }
      - { series: 'dsv_leader{instance="a"}', values: 1x9 0x10 }
      - { series: 'dsv_leader{instance="b"}', values: 0x20 }
    alert_rule_test:
      - { eval_time: 5m, alertname: DsvJobQueuedLong }
      - { eval_time: 5m, alertname: DsvWaitingForStorage }
      - { eval_time: 5m, alertname: DsvWorkerSetAside }
      - { eval_time: 5m, alertname: DsvNoLeader }
      - eval_time: 15m
        alertname: DsvJobQueuedLong
        exp_alerts:
          - exp_labels: { severity: info }
            exp_annotations: { summary: A job has been queued for 6h 5m 0s. }
      - eval_time: 15m
        alertname: DsvWaitingForStorage
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: Jobs are waiting for storage that is missing, full or frozen.
      - eval_time: 15m
        alertname: DsvWorkerSetAside
        exp_alerts:
          - exp_labels: { severity: warning, state: set_aside }
            exp_annotations: { summary: The coordinator has set 1 of its workers aside as faulty. }
      - eval_time: 15m
        alertname: DsvNoLeader
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: Every DSV coordinator is standing by, so their database may be down.
