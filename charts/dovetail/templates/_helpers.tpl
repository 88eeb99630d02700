{{- define "dovetail.name" -}}
{{ .Values.nameOverride | default .Chart.Name | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "dovetail.fullname" -}}
{{- $name := include "dovetail.name" . -}}
{{- $joined := contains $name .Release.Name | ternary .Release.Name (print .Release.Name "-" $name) -}}
{{ .Values.fullnameOverride | default $joined | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "dovetail.serviceAccountName" -}}
{{- if .Values.serviceAccount.create -}}
{{ .Values.serviceAccount.name | default (include "dovetail.fullname" .) }}
{{- else -}}
{{ required "With serviceAccount.create false, serviceAccount.name must name an existing one." .Values.serviceAccount.name }}
{{- end -}}
{{- end }}

{{- define "dovetail.leaseName" -}}
{{- $name := "karpenter-leader-election" -}}
{{- range .Values.controller.env }}{{ if eq .name "LEADER_ELECTION_NAME" }}{{ $name = .value }}{{ end }}{{ end -}}
{{ $name }}
{{- end }}

{{- define "dovetail.selector" -}}
app.kubernetes.io/name: {{ include "dovetail.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* An object's name, labels and annotations. Takes a dict of root, name, and optionally labels and annotations. */}}
{{- define "dovetail.metadata" -}}
{{- $root := .root -}}
{{- $own := include "dovetail.selector" $root | fromYaml -}}
{{- $_ := set $own "app.kubernetes.io/version" $root.Chart.AppVersion -}}
{{- $_ := set $own "app.kubernetes.io/managed-by" $root.Release.Service -}}
name: {{ quote .name }}
labels: {{- merge $own (.labels | default dict) ($root.Values.additionalLabels | default dict) | toYaml | nindent 2 }}
{{- /* A later values file removes an annotation by setting it to null. */}}
{{- $annotations := merge dict (.annotations | default dict) ($root.Values.additionalAnnotations | default dict) }}
{{- range $key, $value := $annotations }}{{ if kindIs "invalid" $value }}{{ $_ := unset $annotations $key }}{{ end }}{{ end }}
{{- with $annotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "dovetail.image" -}}
{{- $image := .Values.controller.image -}}
{{- $repository := required "Set controller.image.repository to where you pushed Dovetail's image; docs/install.md shows how." $image.repository -}}
{{- if regexMatch "(^|/)karpenter(/(snapshot/)?controller)?$" $repository -}}
{{- fail (printf "controller.image.repository is %s, which is Karpenter's image. Set repository to Dovetail's, and remove Karpenter's tag and digest." $repository) -}}
{{- end -}}
{{ $repository }}:{{ $image.tag | default .Chart.AppVersion }}{{ with $image.digest }}@{{ . }}{{ end }}
{{- end }}

{{/* Pod affinity terms or spread constraints, with this release's pods as the selector where none is given. */}}
{{- define "dovetail.selectOwnPods" -}}
{{- $selector := dict "matchLabels" (include "dovetail.selector" .root | fromYaml) -}}
{{- range .terms -}}
{{- $term := .podAffinityTerm | default . -}}
{{- if not $term.labelSelector }}{{ $_ := set $term "labelSelector" $selector }}{{ end -}}
{{- end -}}
{{- end }}
