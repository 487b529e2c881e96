# For `promtool test rules`. One sample a minute.
rule_files: [../../helm/trainmaster/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'trainmaster_operator_active', values: 1x60 0x60}
      - {series: 'trainmaster_reconcile_errors_total', values: 0x60 1+1x60}
      - {series: 'trainmaster_job_phase{namespace="a", name="failed", phase="Failed"}', values: _x60 1x60}
      - {series: 'trainmaster_job_phase{namespace="a", name="waiting", phase="Starting"}', values: _x40 1x80}
      - {series: 'trainmaster_job_phase{namespace="a", name="queued", phase="Queued"}', values: 1x120}
      - {series: 'trainmaster_job_step{namespace="a", name="idle"}', values: 0+1x60 60x60}
      - {series: 'trainmaster_job_gpus{namespace="a", name="idle"}', values: 8x120}
      - {series: 'trainmaster_job_step{namespace="a", name="finished"}', values: 9x120}
      - {series: 'trainmaster_job_gpus{namespace="a", name="finished"}', values: 0x120}
      - {series: 'trainmaster_job_restarts{namespace="a", name="flapping"}', values: 2x60 2+1x60}
      - {series: 'trainmaster_job_checkpoint_age_seconds{namespace="a", name="unsaved"}', values: 3000+60x120}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 55m, exp_samples: []}
      - expr: 'count by (alertname, name) (ALERTS{alertstate="firing"})'
        eval_time: 115m
        exp_samples:
          - {labels: '{alertname="TrainmasterOperatorDown"}', value: 1}
          - {labels: '{alertname="TrainmasterReconcileErrors"}', value: 1}
          - {labels: '{alertname="TrainingJobFailed", name="failed"}', value: 1}
          - {labels: '{alertname="TrainingJobNotStarting", name="waiting"}', value: 1}
          - {labels: '{alertname="TrainingJobIdleGpus", name="idle"}', value: 1}
          - {labels: '{alertname="TrainingJobRestarting", name="flapping"}', value: 1}
          - {labels: '{alertname="TrainingJobCheckpointOld", name="unsaved"}', value: 1}
  - interval: 1m
    input_series:
      - {series: 'trainmaster_job_phase{namespace="a", name="queued", phase="Queued"}', values: 1x400}
    promql_expr_test:
      - {expr: 'count(ALERTS{alertstate="firing", name="queued"})', eval_time: 355m, exp_samples: []}
      - expr: 'count by (alertname) (ALERTS{alertstate="firing", name="queued"})'
        eval_time: 365m
        exp_samples: [{labels: '{alertname="TrainingJobQueuedLong"}', value: 1}]
