{{- with .Values.serviceMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "dovetail.metadata" (dict "root" $ "name" (include "dovetail.fullname" $) "labels" .additionalLabels) | nindent 2 }}
  namespace: {{ $.Release.Namespace | quote }}
spec:
  jobLabel: dovetail.sh/job
  selector:
    matchLabels: {{- include "dovetail.selector" $ | nindent 6 }}
  {{- with .sampleLimit }}
  sampleLimit: {{ int . }}
  {{- end }}
  {{- $endpoint := merge (deepCopy (.endpointConfig | default dict)) (dict "port" "http-metrics" "path" "/metrics") }}
  {{- range $field, $rules := pick . "relabelings" "metricRelabelings" }}
  {{- if $rules }}{{ $_ := set $endpoint $field $rules }}{{ end }}
  {{- end }}
  endpoints: {{- list $endpoint | toYaml | nindent 4 }}
{{- end }}
{{- end }}
