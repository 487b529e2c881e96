# A claim for the tutorial's data and output, and a pod through which files are copied to and from it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: helpdesk
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 10Gi}
---
apiVersion: v1
kind: Pod
metadata:
  name: files
spec:
  securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
  terminationGracePeriodSeconds: 1
  volumes:
    - {name: helpdesk, persistentVolumeClaim: {claimName: helpdesk}}
  containers:
    - name: files
      image: busybox:1.37
      command: [sleep, "3600"]
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      volumeMounts:
        - {name: helpdesk, mountPath: /helpdesk}
