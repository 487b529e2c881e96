groups:
  - name: trainmaster
    rules:
      - alert: TrainmasterOperatorDown
        expr: absent(trainmaster_operator_active == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No operator is active. Running jobs go on, but none starts or is retried.
      - alert: TrainmasterReconcileErrors
        expr: sum(rate(trainmaster_reconcile_errors_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The operator's reconciles keep failing. Its log has the cause.
      - alert: TrainingJobFailed
        expr: max by (namespace, name) (trainmaster_job_phase{phase="Failed"})
        labels: {severity: warning}
        annotations:
          summary: The job has failed. Its status.message says what to change.
      - alert: TrainingJobNotStarting
        expr: max by (namespace, name) (trainmaster_job_phase{phase=~"Pending|Starting|Restarting"})
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The job's pods have not started. Its status.message says what they wait for.
      - alert: TrainingJobQueuedLong
        expr: max by (namespace, name) (trainmaster_job_phase{phase="Queued"})
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: The job has been in its queue for six hours. Its status.message has Kueue's reason.
      - alert: TrainingJobIdleGpus
        expr: >-
          max by (namespace, name) (changes(trainmaster_job_step[10m])) == 0
          and max by (namespace, name) (trainmaster_job_gpus) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The job holds GPUs, and finishes no step.
      - alert: TrainingJobRestarting
        expr: max by (namespace, name) (delta(trainmaster_job_restarts[1h])) > 5
        labels: {severity: warning}
        annotations:
          summary: The job has restarted more than five times in an hour. Its status.attempts has the causes.
      - alert: TrainingJobCheckpointOld
        expr: max by (namespace, name) (trainmaster_job_checkpoint_age_seconds) > 2 * 3600
        labels: {severity: warning}
        annotations:
          summary: A fault would cost this job over two hours. Set checkpoints.interval.
