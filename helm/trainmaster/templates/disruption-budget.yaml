{{- /* With one replica, a budget would either block drains or promise nothing. */ -}}
{{- if and .Values.podDisruptionBudget (gt (int .Values.replicas) 1) }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "trainmaster.metadata" . | nindent 2 }}
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "trainmaster.selector" . | nindent 6 }}
{{- end }}
