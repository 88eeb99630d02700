apiVersion: v1
kind: Service
metadata:
  {{- /* Karpenter's dashboards and alerts select job="karpenter". A shadow must not be mistaken for it. */}}
  {{- $job := dict "dovetail.sh/job" (ternary "dovetail-shadow" "karpenter" .Values.shadow) }}
  {{- include "dovetail.metadata" (dict "root" . "name" (include "dovetail.fullname" .) "labels" $job "annotations" .Values.service.annotations) | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  selector: {{- include "dovetail.selector" . | nindent 4 }}
  ports:
    - {name: http-metrics, port: {{ .Values.controller.metrics.port }}, targetPort: http-metrics, protocol: TCP}
