# A values file written for Karpenter's chart works here, followed by ../beside-karpenter.yaml.

# Decide and report, but change nothing. The release is then granted no right to write.
shadow: false

crds:
  # auto: install those that the cluster lacks, and upgrade those that this release installed.
  # always: also render them under `helm template`, which cannot see who installed them.
  # never: leave them to something else.
  # In no mode is one ever deleted, or a field removed from a stored object.
  install: auto
  # Also install EKS Auto Mode's NodeClass, where EKS has not.
  autoModeNodeClass: true

# Auto Scaling groups and managed node groups; see docs/node-groups.md.
nodeGroups:
  # Cluster Autoscaler's arguments, such as --node-group-auto-discovery=asg:tag=... Without settings.clusterName,
  # Dovetail scales only these groups.
  args: []

# Grants the right to patch pods, so that a Deployment annotated dovetail.sh/surge gets its successor before its only
# pod is evicted (docs/disruption.md), and so that pods can be bound to a node that had a NoExecute startup taint
# (docs/placement.md).
surge: false

# Each is the variable of the same name in docs/settings.md. Empty means the controller's default. Text may hold templates.
settings:
  # Required for NodePools.
  clusterName: ""
  # The SQS queue that warns of spot interruptions and maintenance. Without it, nodes end undrained.
  interruptionQueue: ""
  clusterEndpoint: ""
  clusterCABundle: ""
  isolatedVPC: false
  eksControlPlane: false
  vmMemoryOverheadPercent: 0.075
  enableZonalShift: false
  reservedENIs: "0"
  disableDryRun: false
  amiRefreshInterval: 1m
  subnetRefreshInterval: 1m
  batchMaxDuration: 10s
  batchIdleDuration: 1s
  preferencePolicy: Respect
  minValuesPolicy: Strict
  ignoreDRARequests: true
  disableClusterStateObservability: false
  # Leave every binding to kube-scheduler. docs/placement.md says what that costs.
  disablePlacement: false
  featureGates:
    reservedCapacity: true
    spotToSpotConsolidation: false
    nodeRepair: false
    nodeOverlay: false
    staticCapacity: false
    capacityBuffer: false

controller:
  image:
    # Required: no image is published. docs/install.md shows how to build and push one.
    repository: ""
    # The chart's version if empty.
    tag: ""
    digest: ""
  containerName: controller
  # These win over `settings`.
  env: []
  envFrom: []
  resources:
    requests:
      cpu: 250m
      memory: 256Mi
  # Only appArmorProfile, seLinuxOptions and seccompProfile.
  securityContext: {}
  extraVolumeMounts: []
  sidecarContainer: []
  sidecarVolumeMounts: []
  metrics:
    port: 8080
  healthProbe:
    port: 8081

logLevel: info
logOutputPaths: [stdout]
logErrorOutputPaths: [stderr]

serviceAccount:
  create: true
  # The release's full name if empty. The IAM role trusts this name.
  name: ""
  # For IRSA: eks.amazonaws.com/role-arn. Pod Identity needs none.
  annotations: {}
additionalClusterRoleRules: []

service:
  annotations: {}
serviceMonitor:
  enabled: false
  additionalLabels: {}
  relabelings: []
  metricRelabelings: []
  endpointConfig: {}
  sampleLimit: null

replicas: 2
revisionHistoryLimit: 10
strategy:
  rollingUpdate:
    maxUnavailable: 1
podDisruptionBudget:
  # The release's full name if empty.
  name: ""
  maxUnavailable: 1

nameOverride: ""
fullnameOverride: ""
additionalLabels: {}
additionalAnnotations: {}
podLabels: {}
podAnnotations: {}
imagePullPolicy: IfNotPresent
imagePullSecrets: []
priorityClassName: system-cluster-critical
schedulerName: default-scheduler
# Set Default if CoreDNS runs on nodes that Dovetail launches.
dnsPolicy: ClusterFirst
dnsConfig: {}
hostNetwork: false
terminationGracePeriodSeconds: null
initContainers: []
extraVolumes: []
podSecurityContext:
  fsGroup: 65532
  seccompProfile:
    type: RuntimeDefault

nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - key: CriticalAddonsOnly
    operator: Exists
# A term or constraint without a labelSelector selects this release's pods.
affinity:
  # Dovetail must not run on a node that it could remove.
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - key: karpenter.sh/nodepool
              operator: DoesNotExist
  podAntiAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      - topologyKey: kubernetes.io/hostname
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: topology.kubernetes.io/zone
    whenUnsatisfiable: DoNotSchedule
