{{- /*
Deleting a CRD deletes every pool and claim, so no tool may ever prune one. In the mode "auto" a CRD is rendered only
if the cluster lacks it, or if this release installed it and it is not from a later version of the chart. The mode
"always" also renders one whose owner cannot be looked up, as under `helm template`, except in shadow mode.
*/}}
{{- $versionKey := "dovetail.sh/chart-version" }}
{{- range $path, $_ := .Files.Glob "definitions/*.yaml" }}
{{- $crd := $.Files.Get $path | fromYaml }}
{{- $kind := printf "%s/%s/%s" $crd.spec.group (first $crd.spec.versions).name $crd.spec.names.kind }}
{{- $render := and (eq $.Values.crds.install "always") (not $.Values.shadow) }}
{{- if ne $.Values.crds.install "never" }}
{{- $live := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" $crd.metadata.name }}
{{- if $live }}
{{- $notes := $live.metadata.annotations | default dict }}
{{- $ours := and (hasKey $notes $versionKey) (eq (get $notes "meta.helm.sh/release-name") $.Release.Name) (eq (get $notes "meta.helm.sh/release-namespace") $.Release.Namespace) }}
{{- $newer := and (hasKey $notes $versionKey) (eq ((semver (get $notes $versionKey)).Compare (semver $.Chart.Version)) 1) }}
{{- $render = and $ours (not $newer) }}
{{- else if not ($.Capabilities.APIVersions.Has $kind) }}
{{- $render = true }}
{{- end }}
{{- end }}
{{- if and $render (or $.Values.crds.autoModeNodeClass (ne $crd.spec.group "eks.amazonaws.com")) }}
{{- $kept := dict $versionKey $.Chart.Version
  "helm.sh/resource-policy" "keep"
  "argocd.argoproj.io/sync-options" "Prune=false,Delete=false"
  "argocd.argoproj.io/compare-options" "IgnoreExtraneous"
  "kustomize.toolkit.fluxcd.io/prune" "disabled" }}
{{- $_ := set $crd.metadata "annotations" (merge $kept ($crd.metadata.annotations | default dict)) }}
---
{{ toYaml $crd }}
{{- end }}
{{- end }}
