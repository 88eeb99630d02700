# A pool and a class as written for EKS Auto Mode, on a cluster where Auto Mode is off.
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: auto-mode
spec:
  template:
    spec:
      nodeClassRef: {group: eks.amazonaws.com, kind: NodeClass, name: auto-mode}
      taints:
        - {key: batch, effect: NoSchedule}
      requirements:
        - {key: karpenter.sh/capacity-type, operator: In, values: [spot]}
        - {key: eks.amazonaws.com/instance-category, operator: In, values: [m, c]}
        - {key: eks.amazonaws.com/instance-generation, operator: Gt, values: ["4"]}
        - {key: eks.amazonaws.com/instance-cpu, operator: In, values: ["2", "4", "8"]}
---
apiVersion: eks.amazonaws.com/v1
kind: NodeClass
metadata:
  name: auto-mode
spec:
  role: KarpenterNodeRole-sandbox
  subnetSelectorTerms:
    - tags: {Name: "*private*"}
  securityGroupSelectorTerms:
    - tags: {Name: "eks-cluster-sg-*"}
  ephemeralStorage:
    size: 100Gi
    iops: 6000
    throughput: 250
    kmsKeyID: arn:aws:kms:us-east-1:123456789012:alias/nodes
