apiVersion: v2
name: dovetail
description: A Kubernetes node autoscaler for AWS that reads Karpenter's manifests and plans by price
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
keywords: [autoscaler, aws, eks, karpenter]
