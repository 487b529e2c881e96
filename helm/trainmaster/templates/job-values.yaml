apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "trainmaster.metadata" . | nindent 2 }}
data:
  values.json: {{ include "trainmaster.jobValues" . | toJson }}
