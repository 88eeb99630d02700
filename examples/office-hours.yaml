# No disruption by choice from 08:00 to 18:00 UTC on weekdays, except of empty nodes. Uses the class in default.yaml.
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: office-hours
spec:
  template:
    spec:
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
      requirements:
        - {key: karpenter.k8s.aws/instance-category, operator: In, values: [c, m, r]}
        - {key: karpenter.sh/capacity-type, operator: In, values: [on-demand]}
  disruption:
    consolidateAfter: 5m
    budgets:
      - nodes: 20%
      - {nodes: "0", schedule: 0 8 * * mon-fri, duration: 10h, reasons: [Underutilized, Drifted]}
