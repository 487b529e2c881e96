apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "trainmaster.metadata" . | nindent 2 }}
spec:
  # One acts, and any others wait for its lease.
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels:
      {{- include "trainmaster.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "trainmaster.labels" . | nindent 8 }}
      {{- $restart := dict "trainmaster.dev/values" (include "trainmaster.jobValues" . | sha256sum) }}
      annotations: {{ merge $restart (.Values.podAnnotations | default dict) | toJson }}
    spec:
      serviceAccountName: {{ include "trainmaster.name" . }}
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- if .Values.affinity }}
      affinity: {{ toJson .Values.affinity }}
      {{- else }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector: {matchLabels: {{ include "trainmaster.selector" . | fromYaml | toJson }}}
      {{- end }}
      {{- if .Values.podSecurityContext }}
      securityContext: {{ toJson .Values.podSecurityContext }}
      {{- else }}
      securityContext:
        runAsNonRoot: true
        {{- if not (.Capabilities.APIVersions.Has "security.openshift.io/v1") }}
        runAsUser: 1000
        runAsGroup: 1000
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      {{- end }}
      containers:
        - name: operator
          image: {{ include "trainmaster.image" (list . .Values.image) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [trainmaster, operator]
          args:
            - --address=
            - --values=/etc/trainmaster/values.json
            - --trainer-image={{ include "trainmaster.image" (list . .Values.trainerImage) }}
            - --poll-seconds={{ .Values.pollSeconds }}
            - --lease={{ .Release.Namespace }}/{{ include "trainmaster.name" . }}
            - {{ printf "--allow-images=%s" (join "," .Values.allow.images) | quote }}
            - {{ printf "--allow-service-accounts=%s" (join "," .Values.allow.serviceAccounts) | quote }}
            - {{ printf "--allow-volume-kinds=%s" (join "," .Values.allow.volumeKinds) | quote }}
            - {{ printf "--allow-functions=%s" (join "," .Values.allow.functions) | quote }}
            {{- range .Values.trainerImage.pullSecrets }}
            - --trainer-pull-secret={{ . }}
            {{- end }}
            {{- range .Values.namespaces }}
            - --namespace={{ . }}
            {{- end }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          ports:
            - {name: metrics, containerPort: 9090}
            - {name: health, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          {{- $mount := dict "name" "job-values" "mountPath" "/etc/trainmaster" "readOnly" true }}
          volumeMounts: {{ append (.Values.extraVolumeMounts | default list) $mount | toJson }}
      {{- $volume := dict "name" "job-values" "configMap" (dict "name" (include "trainmaster.name" .)) }}
      volumes: {{ append (.Values.extraVolumes | default list) $volume | toJson }}
