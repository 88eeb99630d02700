{{- $name := include "dovetail.fullname" . }}
{{- $account := include "dovetail.serviceAccountName" . }}
{{- $writes := not .Values.shadow }}
{{- if .Values.serviceAccount.create }}
{{- $live := lookup "v1" "ServiceAccount" .Release.Namespace $account }}
{{- $owner := dig "metadata" "annotations" "meta.helm.sh/release-name" .Release.Name $live }}
{{- if ne $owner .Release.Name }}
{{- fail (printf "The ServiceAccount %s belongs to the release %s, and would go when that is uninstalled. Add `-f charts/beside-karpenter.yaml` after your own values, as docs/karpenter.md shows." $account $owner) }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "dovetail.metadata" (dict "root" . "name" $account "annotations" .Values.serviceAccount.annotations) | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
automountServiceAccountToken: false
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "dovetail.metadata" (dict "root" . "name" $name) | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [pods, nodes, namespaces, persistentvolumes, persistentvolumeclaims, podtemplates]
    verbs: [get, list, watch]
  - apiGroups: [apps]
    resources: [daemonsets, deployments, replicasets, statefulsets]
    verbs: [get, list, watch]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list, watch]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses, csinodes, volumeattachments]
    verbs: [get, list, watch]
  # To stand by while a Karpenter leads in another namespace.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list]
  # To drain nothing while one of them is being deleted.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames:
      - nodepools.karpenter.sh
      - nodeclaims.karpenter.sh
      - nodeoverlays.karpenter.sh
      - ec2nodeclasses.karpenter.k8s.aws
      - nodeclasses.eks.amazonaws.com
      - capacitybuffers.autoscaling.x-k8s.io
    verbs: [get]
  - apiGroups: [karpenter.sh]
    resources: [nodepools, nodeclaims, nodeoverlays]
    verbs: [get, list, watch]
  - apiGroups: [karpenter.k8s.aws]
    resources: [ec2nodeclasses]
    verbs: [get, list, watch]
  - apiGroups: [eks.amazonaws.com]
    resources: [nodeclasses]
    verbs: [get, list, watch]
  - apiGroups: [autoscaling.x-k8s.io]
    resources: [capacitybuffers]
    verbs: [get, list, watch]
  {{- if $writes }}
  - apiGroups: [karpenter.sh]
    resources: [nodeclaims]
    verbs: [create, delete]
  - apiGroups: [karpenter.sh]
    resources: [nodepools, nodepools/status, nodeclaims, nodeclaims/status, nodeoverlays/status]
    verbs: [update, patch]
  # Some clusters ask for this before an owner reference may block its owner's deletion.
  - apiGroups: [karpenter.sh]
    resources: [nodepools/finalizers, nodeclaims/finalizers]
    verbs: [update]
  - apiGroups: [karpenter.k8s.aws]
    resources: [ec2nodeclasses, ec2nodeclasses/status]
    verbs: [update, patch]
  - apiGroups: [eks.amazonaws.com]
    resources: [nodeclasses, nodeclasses/status]
    verbs: [update, patch]
  - apiGroups: [autoscaling.x-k8s.io]
    resources: [capacitybuffers/status]
    verbs: [update, patch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [update, patch, delete]
  # A drain sets a node's allocatable pods to 0, which keeps off even pods that tolerate every taint.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [delete{{ if .Values.surge }}, patch{{ end }}]
  - apiGroups: [""]
    resources: [pods/eviction, pods/binding]
    verbs: [create]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  {{- with .Values.additionalClusterRoleRules }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- $aggregate := dict "rbac.authorization.k8s.io/aggregate-to-admin" "true" }}
  {{- include "dovetail.metadata" (dict "root" . "name" (print $name "-admin") "labels" $aggregate) | nindent 2 }}
rules:
  - apiGroups: [karpenter.sh]
    resources: [nodepools, nodepools/status, nodeclaims, nodeclaims/status]
    verbs: [get, list, watch, create, delete, patch]
  - apiGroups: [karpenter.k8s.aws]
    resources: [ec2nodeclasses]
    verbs: [get, list, watch, create, delete, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "dovetail.metadata" (dict "root" . "name" $name) | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
rules:
  {{- $verbs := ternary "[get, update, patch]" "[get]" $writes }}
  {{- if $writes }}
  # RBAC cannot limit creation to a name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create]
  {{- end }}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ include "dovetail.leaseName" . | quote }}{{ if .Values.nodeGroups.args }}, cluster-autoscaler{{ end }}]
    verbs: {{ $verbs }}
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [dovetail-node-sizes]
    verbs: {{ $verbs }}
  {{- if .Values.nodeGroups.args }}
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [cluster-autoscaler-status]
    verbs: {{ $verbs }}
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [cluster-autoscaler-priority-expander]
    verbs: [get]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "dovetail.metadata" (dict "root" . "name" (print $name "-dns")) | nindent 2 }}
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [services]
    resourceNames: [kube-dns]
    verbs: [get]
  # `dovetail doctor` looks for the node role in it.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [aws-auth]
    verbs: [get]
{{- range list (list "ClusterRole" $name "") (list "Role" $name .Release.Namespace) (list "Role" (print $name "-dns") "kube-system") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ index . 0 }}Binding
metadata:
  {{- include "dovetail.metadata" (dict "root" $ "name" (index . 1)) | nindent 2 }}
  {{- with index . 2 }}
  namespace: {{ quote . }}
  {{- end }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ index . 0 }}
  name: {{ index . 1 | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ quote $account }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
