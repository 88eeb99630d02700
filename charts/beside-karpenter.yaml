# Goes after a values file that was written for Karpenter's chart, and takes back what names Karpenter's own objects.
# Dovetail then has its own ServiceAccount and IAM role, which outlive Karpenter's release. See docs/karpenter.md.
shadow: true
nameOverride: ""
fullnameOverride: ""
serviceAccount:
  create: true
  name: dovetail
  annotations:
    eks.amazonaws.com/role-arn: null
controller:
  image:
    tag: ""
    digest: ""
