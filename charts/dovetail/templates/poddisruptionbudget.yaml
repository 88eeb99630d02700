apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- $name := .Values.podDisruptionBudget.name }}
  {{- /* Karpenter's values name its own budget, which still exists while the two run side by side. */}}
  {{- if or (not $name) (eq $name "karpenter") }}{{ $name = include "dovetail.fullname" . }}{{ end }}
  {{- include "dovetail.metadata" (dict "root" . "name" $name) | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  maxUnavailable: {{ .Values.podDisruptionBudget.maxUnavailable }}
  selector:
    matchLabels: {{- include "dovetail.selector" . | nindent 6 }}
