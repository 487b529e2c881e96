{{- /* A template, because Helm never upgrades what is in a chart's crds/ folder. */ -}}
{{- if .Values.crd.install }}
{{- $name := "trainingjobs.trainmaster.dev" }}
{{- $text := .Files.Get "files/trainingjobs.yaml" }}
{{- $digest := sha256sum $text }}
{{- /* The CRD outlives its release, and Helm refuses to manage what another release has made. */}}
{{- $found := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" $name | dig "metadata" "annotations" dict }}
{{- $owner := list (get $found "meta.helm.sh/release-namespace") (get $found "meta.helm.sh/release-name") | join "/" }}
{{- if has $owner (list "/" (printf "%s/%s" .Release.Namespace .Release.Name)) }}
{{ $text | replace "helm.sh/resource-policy: keep" (printf "helm.sh/resource-policy: keep\n    trainmaster.dev/digest: %q" $digest) }}
{{- else if ne (get $found "trainmaster.dev/digest") $digest }}
{{- fail (printf "The CRD is of another version, and belongs to release %s. Hand it to this release, and run Helm again:\n  kubectl annotate crd %s --overwrite meta.helm.sh/release-name=%s meta.helm.sh/release-namespace=%s" $owner $name .Release.Name .Release.Namespace) }}
{{- end }}
{{- end }}
