{{- /* Kubernetes gives lease requests a priority of their own only for the ServiceAccounts of kube-system. */}}
{{- if and (ne .Release.Namespace "kube-system") (not .Values.shadow) }}
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  {{- include "dovetail.metadata" (dict "root" . "name" (print (include "dovetail.fullname" .) "-leader-election")) | nindent 2 }}
spec:
  matchingPrecedence: 200
  priorityLevelConfiguration: {name: leader-election}
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount:
            name: {{ include "dovetail.serviceAccountName" . | quote }}
            namespace: {{ .Release.Namespace | quote }}
      resourceRules:
        - apiGroups: [coordination.k8s.io]
          resources: [leases]
          namespaces: [{{ .Release.Namespace | quote }}]
          verbs: [get, create, update]
{{- end }}
