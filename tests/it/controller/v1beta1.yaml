apiVersion: karpenter.k8s.aws/v1beta1
kind: EC2NodeClass
metadata: {name: old}
spec:
  role: KarpenterNodeRole-sandbox
  subnetSelectorTerms:
    - tags: {karpenter.sh/discovery: sandbox}
  securityGroupSelectorTerms:
    - tags: {karpenter.sh/discovery: sandbox}
  amiFamily: Bottlerocket
  amiSelectorTerms: [{id: ami-0123456789abcdef0}]
  blockDeviceMappings:
    - {deviceName: /dev/xvda, ebs: {volumeSize: 4Gi, volumeType: gp3, encrypted: true}}
    - {deviceName: /dev/xvdb, ebs: {volumeSize: 60Gi, volumeType: gp3, encrypted: true}}
  userData: |
    [settings.kernel]
    lockdown = "integrity"
    [settings.kernel.sysctl]
    "net.core.somaxconn" = "4096"
    [settings.host-containers.admin]
    enabled = false
---
apiVersion: karpenter.sh/v1beta1
kind: NodePool
metadata: {name: old}
spec:
  template:
    spec:
      nodeClassRef: {name: old}
      kubelet: {maxPods: 20}
      requirements:
        - {key: karpenter.k8s.aws/instance-cpu, operator: Gt, values: ["2"]}
        - {key: karpenter.k8s.aws/instance-cpu, operator: Lt, values: ["9"]}
  disruption: {consolidationPolicy: WhenUnderutilized, expireAfter: 10m}
---
apiVersion: karpenter.sh/v1beta1
kind: NodePool
metadata: {name: observability}
spec:
  template:
    metadata: {labels: {role: observability}}
    spec:
      nodeClassRef: {apiVersion: karpenter.k8s.aws/v1beta1, kind: EC2NodeClass, name: old}
      taints: [{key: role, value: observability, effect: NoSchedule}]
      requirements:
        - {key: karpenter.k8s.aws/instance-category, operator: In, values: [r]}
        - {key: karpenter.k8s.aws/instance-cpu, operator: In, values: ["4"]}
        - {key: kubernetes.io/arch, operator: In, values: [amd64, arm64]}
        - {key: karpenter.sh/capacity-type, operator: In, values: [on-demand]}
  disruption: {consolidationPolicy: WhenEmpty, consolidateAfter: 30s}
