# Checks one GPU node with the trainer's image. Then: kubectl logs -f job/trainmaster-doctor
apiVersion: batch/v1
kind: Job
metadata:
  name: trainmaster-doctor
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: doctor
          image: trainmaster-trainer:0.1.0
          command: [trainmaster, doctor, --output, json]
          env:
            - {name: HOME, value: /scratch}
            - {name: TMPDIR, value: /scratch}
            - {name: USER, value: trainer}
          resources:
            requests: {cpu: 6, memory: 32Gi, ephemeral-storage: 8Gi}
            limits: {nvidia.com/gpu: 2}  # with one, NCCL and the trials on several GPUs are left out
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: scratch, mountPath: /scratch}
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
        - {name: scratch, emptyDir: {}}
