{{- define "trainmaster.name" -}}
{{- ternary .Release.Name (printf "%s-trainmaster" .Release.Name) (contains "trainmaster" .Release.Name) | trunc 50 | trimSuffix "-" -}}
{{- end -}}

{{- define "trainmaster.selector" -}}
app.kubernetes.io/name: trainmaster
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "trainmaster.labels" -}}
{{ include "trainmaster.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "trainmaster.metadata" -}}
name: {{ include "trainmaster.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "trainmaster.labels" . | nindent 2 }}
{{- end -}}

{{/* Takes a list: the root context, and an image's values. */}}
{{- define "trainmaster.image" -}}
{{- $root := index . 0 -}}
{{- $image := index . 1 -}}
{{- with $root.Values.image.registry }}{{ trimSuffix "/" . }}/{{ end }}{{ $image.repository }}:{{ $image.tag | default $root.Chart.AppVersion }}
{{- end -}}

{{- define "trainmaster.jobValues" -}}
{{ dict "jobs" (.Values.jobs | default dict) "namespaceJobs" (.Values.namespaceJobs | default dict) | toJson }}
{{- end -}}
