image:
  # Put before both repositories, as in registry.example.com/team.
  registry: ""
  repository: trainmaster-operator
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent

# The image of jobs that name none.
trainerImage:
  repository: trainmaster-trainer
  tag: ""
  # Names of Secrets, which must exist in each job's namespace.
  pullSecrets: []

# The operator's own, as [{name: ...}].
imagePullSecrets: []

# The namespaces whose jobs are run. Empty means all.
namespaces: []

# What a job may name. A * stands for any text.
allow:
  images: ["*"]
  serviceAccounts: [default]
  # Users' own Python functions, by location, as in pvc://reviewed/*. An empty list forbids them.
  functions: ["*"]
  # Those that the restricted Pod Security level allows.
  volumeKinds: [configMap, csi, downwardAPI, emptyDir, ephemeral, persistentVolumeClaim, projected, secret]

# Defaults and limits for every job. docs/clusters.md has examples.
jobs: {}
  # launcher: job                   # for jobs whose runPolicy.launcher is auto
  # queue: research                 # Kueue's LocalQueue, for jobs that name none
  # gpuLabel: nvidia.com/gpu.product  # or cloud.google.com/gke-accelerator, karpenter.k8s.aws/instance-gpu-name
  # cards: {}                       # name: {memory, resource, nodeLabels}
  # tolerations: []                 # of every GPU pod
  # podTemplate: {}                 # merged in before the job's own
  # preparation: {cpu: 4}           # defaults for spec.preparation
  # gangScheduler: volcano          # or coscheduling
  # labels: [team, project]         # those of a TrainingJob that reach its pods and metrics
  # modelCache: hub-models          # a ReadWriteMany claim of this name, in each namespace that has one
  # requireQueue: true
  # maxGpus: 64                     # of one job
  # activeDeadline: 7d              # for jobs without runPolicy.activeDeadline
  # prices: {h100-sxm: 3.5}         # of one GPU for an hour, by type or profile; for status.cost
  # currency: USD

# The same for single namespaces, as {NAMESPACE: {...}}. Each setting replaces the one in jobs; cards and prices add up.
namespaceJobs: {}

userRoles:
  # Let those who have the built-in view, edit or admin role use TrainingJobs too.
  aggregate: true

networkPolicy:
  enabled: false
  # NetworkPolicy peers that may scrape the operator. Empty means any.
  metricsFrom: []
  # Where training pods accept only each other and the operator. Default: namespaces.
  trainingNamespaces: []

monitoring:
  # These two need the Prometheus operator's CRDs.
  serviceMonitor: false
  alerts: false
  # For both, as your Prometheus selects them.
  labels: {}
  # A ConfigMap that Grafana's sidecar loads.
  dashboard: false

# More than one shortens the gap when the operator's node is lost.
replicas: 1

# With more than one replica, a drain leaves one running.
podDisruptionBudget: true

crd:
  # Turn off if the CRD is applied from crds/ by other means.
  install: true

# Time between readings of each trainer's progress.
pollSeconds: 5

resources:
  requests: {cpu: 50m, memory: 128Mi}
  limits: {memory: 512Mi}

podAnnotations: {}
nodeSelector: {}
tolerations: []
# Default: replicas prefer different nodes.
affinity: {}
# Give it one above the jobs', so that none of them preempts their own operator.
priorityClassName: ""
# Default: user 1000, or on OpenShift the user that it assigns.
podSecurityContext: {}
extraVolumes: []
extraVolumeMounts: []
