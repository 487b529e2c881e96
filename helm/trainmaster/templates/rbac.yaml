{{- define "trainmaster.jobRules" }}
  - {apiGroups: [trainmaster.dev], resources: [trainingjobs], verbs: [get, list, watch]}
  - {apiGroups: [trainmaster.dev], resources: [trainingjobs/status], verbs: [update]}
  - {apiGroups: [batch], resources: [jobs], verbs: [list, watch, create, delete]}
  - {apiGroups: [kubeflow.org], resources: [pytorchjobs], verbs: [list, watch, create, delete]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [list, watch, create, delete]}
  - {apiGroups: [apps], resources: [controllerrevisions], verbs: [get, create, delete]}
  - {apiGroups: [""], resources: [services], verbs: [create, delete]}
  # It patches an annotation, which tells a job's pods how many of them Kueue has admitted.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [events], verbs: [list, create]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get]}
  - {apiGroups: [""], resources: [limitranges, resourcequotas], verbs: [list]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims, resourceclaimtemplates], verbs: [get]}
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [list]}
  - {apiGroups: [kueue.x-k8s.io], resources: [localqueues], verbs: [get]}
  - {apiGroups: [scheduling.volcano.sh, scheduling.x-k8s.io], resources: [podgroups], verbs: [create, delete]}
{{- end }}

{{- /* Takes a list: the root context, the role's name, and its namespace or "". The role's rules must follow. */}}
{{- define "trainmaster.grant" }}
{{- $root := index . 0 }}
{{- $kind := ternary "ClusterRole" "Role" (empty (index . 2)) }}
{{- $metadata := dict "name" (index . 1) "labels" (include "trainmaster.labels" $root | fromYaml) }}
{{- with index . 2 }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ toJson $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ index . 1 }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "trainmaster.name" $root }}, namespace: {{ $root.Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{ toJson $metadata }}
rules:
{{- end }}

{{- $name := include "trainmaster.name" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "trainmaster.metadata" . | nindent 2 }}

{{- include "trainmaster.grant" (list . $name "") }}
  # To notice when a kind of child is installed, and whether a namespace assigns UIDs.
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [list, watch]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
  - {apiGroups: [kueue.x-k8s.io], resources: [workloadpriorityclasses, clusterqueues, resourceflavors], verbs: [get]}
{{- if not .Values.namespaces }}
{{- include "trainmaster.jobRules" . }}
{{- end }}

{{- range .Values.namespaces }}
{{- include "trainmaster.grant" (list $ $name .) }}
{{- include "trainmaster.jobRules" $ }}
{{- end }}

{{- include "trainmaster.grant" (list . (printf "%s-lease" $name) .Release.Namespace) }}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, update], resourceNames: [{{ $name }}]}
  # To see whether the lease's holder lives.
  - {apiGroups: [""], resources: [pods], verbs: [get]}
