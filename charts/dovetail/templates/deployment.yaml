{{- $controller := .Values.controller }}
{{- $settings := .Values.settings }}
{{- $affinity := deepCopy (.Values.affinity | default dict) }}
{{- range $kind := list "podAffinity" "podAntiAffinity" }}
{{- range get $affinity $kind | default dict }}
{{- include "dovetail.selectOwnPods" (dict "root" $ "terms" .) }}
{{- end }}
{{- end }}
{{- $spread := deepCopy (.Values.topologySpreadConstraints | default list) }}
{{- include "dovetail.selectOwnPods" (dict "root" $ "terms" $spread) }}
{{- $given := dict }}
{{- range $controller.env }}{{ $_ := set $given .name true }}{{ end }}
{{- if not (or $settings.clusterName (hasKey $given "CLUSTER_NAME") $controller.envFrom .Values.nodeGroups.args) }}
{{- fail "Set settings.clusterName to the name of the EKS cluster." }}
{{- end }}
{{- $gates := list }}
{{- range $gate, $on := $settings.featureGates }}
{{- $gates = append $gates (printf "%s=%v" (title $gate) $on) }}
{{- end }}
{{- $variables := dict
  "SYSTEM_NAMESPACE" .Release.Namespace
  "METRICS_PORT" $controller.metrics.port
  "HEALTH_PROBE_PORT" $controller.healthProbe.port
  "LOG_LEVEL" .Values.logLevel
  "LOG_OUTPUT_PATHS" (join "," .Values.logOutputPaths)
  "LOG_ERROR_OUTPUT_PATHS" (join "," .Values.logErrorOutputPaths)
  "FEATURE_GATES" (join "," $gates)
  "CLUSTER_NAME" $settings.clusterName
  "CLUSTER_ENDPOINT" $settings.clusterEndpoint
  "CLUSTER_CA_BUNDLE" $settings.clusterCABundle
  "ISOLATED_VPC" $settings.isolatedVPC
  "EKS_CONTROL_PLANE" $settings.eksControlPlane
  "VM_MEMORY_OVERHEAD_PERCENT" $settings.vmMemoryOverheadPercent
  "INTERRUPTION_QUEUE" $settings.interruptionQueue
  "ENABLE_ZONAL_SHIFT" $settings.enableZonalShift
  "RESERVED_ENIS" $settings.reservedENIs
  "DISABLE_DRY_RUN" $settings.disableDryRun
  "AMI_REFRESH_INTERVAL" $settings.amiRefreshInterval
  "SUBNET_REFRESH_INTERVAL" $settings.subnetRefreshInterval
  "BATCH_MAX_DURATION" $settings.batchMaxDuration
  "BATCH_IDLE_DURATION" $settings.batchIdleDuration
  "PREFERENCE_POLICY" $settings.preferencePolicy
  "MIN_VALUES_POLICY" $settings.minValuesPolicy
  "IGNORE_DRA_REQUESTS" $settings.ignoreDRARequests
  "DISABLE_CLUSTER_STATE_OBSERVABILITY" $settings.disableClusterStateObservability
  "SURGE" .Values.surge
  "DISABLE_PLACEMENT" $settings.disablePlacement }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "dovetail.metadata" (dict "root" . "name" (include "dovetail.fullname" .)) | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  replicas: {{ .Values.replicas }}
  revisionHistoryLimit: {{ .Values.revisionHistoryLimit }}
  {{- with .Values.strategy }}
  strategy: {{- toYaml . | nindent 4 }}
  {{- end }}
  selector:
    matchLabels: {{- include "dovetail.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "dovetail.selector" . | fromYaml) (dict "dovetail.sh/controller" "true") (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "dovetail.serviceAccountName" . | quote }}
      automountServiceAccountToken: true
      {{- $pod := pick .Values "priorityClassName" "schedulerName" "dnsPolicy" "dnsConfig" "hostNetwork" "imagePullSecrets"
        "initContainers" "nodeSelector" "tolerations" "terminationGracePeriodSeconds" }}
      {{- $pod = merge $pod (dict "securityContext" .Values.podSecurityContext "volumes" .Values.extraVolumes
        "affinity" $affinity "topologySpreadConstraints" $spread) }}
      {{- range $field, $value := $pod }}
      {{- if or $value (kindIs "float64" $value) (kindIs "int64" $value) }}
      {{- dict $field $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: {{ $controller.containerName | quote }}
          image: {{ include "dovetail.image" . | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args: {{ concat (list "run") (ternary (list "--shadow") list .Values.shadow) .Values.nodeGroups.args | toJson }}
          env:
            {{- range $name, $value := $variables }}
            {{- if not (or (kindIs "invalid" $value) (eq (toString $value) "") (hasKey $given $name)) }}
            - name: {{ $name }}
              value: {{ tpl (toString $value) $ | quote }}
            {{- end }}
            {{- end }}
            {{- with $controller.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with $controller.envFrom }}
          envFrom: {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: http-metrics, containerPort: {{ $controller.metrics.port }}, protocol: TCP}
            - {name: http, containerPort: {{ $controller.healthProbe.port }}, protocol: TCP}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            initialDelaySeconds: 30
            timeoutSeconds: 30
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 30
          securityContext:
            runAsUser: 65532
            runAsGroup: 65532
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            {{- range $field, $value := pick ($controller.securityContext | default dict) "appArmorProfile" "seLinuxOptions" "seccompProfile" }}
            {{- if $value }}
            {{- dict $field $value | toYaml | nindent 12 }}
            {{- end }}
            {{- end }}
          {{- with $controller.resources }}
          resources: {{- toYaml . | nindent 12 }}
          {{- end }}
          {{- with $controller.extraVolumeMounts }}
          volumeMounts: {{- toYaml . | nindent 12 }}
          {{- end }}
        {{- range $controller.sidecarContainer }}
        {{- $sidecar := deepCopy . }}
        {{- with concat (.volumeMounts | default list) ($controller.extraVolumeMounts | default list) ($controller.sidecarVolumeMounts | default list) }}
        {{- $_ := set $sidecar "volumeMounts" . }}
        {{- end }}
        {{- list $sidecar | toYaml | nindent 8 }}
        {{- end }}
