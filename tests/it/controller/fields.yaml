# Between them, these classes set every field of their schemas, each to a value that can be told from the others.
apiVersion: karpenter.k8s.aws/v1
kind: EC2NodeClass
metadata: {name: tuned}
spec:
  role: KarpenterNodeRole-sandbox
  amiSelectorTerms: [{alias: al2023@v20260901}]
  subnetSelectorTerms: [{id: subnet-00000000000000001}, {tags: {for: some-subnets}}]
  securityGroupSelectorTerms: [{id: sg-00000000000000001}, {name: a-group}, {tags: {for: some-groups}}]
  capacityReservationSelectorTerms:
    - id: cr-0123456789abcdef0
    - {tags: {for: some-reservations}, ownerID: "210987654321", instanceMatchCriteria: targeted}
  placementGroupSelector: {name: near}
  userData: echo own-script
  tags: {team: a-team}
  kubelet:
    clusterDNS: [10.9.8.7]
    maxPods: 77
    podsPerCore: 61
    systemReserved: {cpu: 111m}
    kubeReserved: {cpu: 112m}
    evictionHard: {memory.available: 113Mi}
    evictionSoft: {memory.available: 114Mi}
    evictionSoftGracePeriod: {memory.available: 115s}
    evictionMaxPodGracePeriod: 116
    imageGCHighThresholdPercent: 87
    imageGCLowThresholdPercent: 67
    cpuCFSQuota: false
  blockDeviceMappings:
    - deviceName: /dev/xvda
      rootVolume: true
      ebs:
        deleteOnTermination: false
        encrypted: true
        iops: 3456
        kmsKeyID: alias/a-key
        snapshotID: snap-0123456789abcdef0
        throughput: 234
        volumeInitializationRate: 123
        volumeSize: 43Gi
        volumeType: gp3
  instanceStorePolicy: RAID0
  networkInterfaces: [{networkCardIndex: 0, deviceIndex: 0, interfaceType: interface}]
  metadataOptions: {httpEndpoint: disabled, httpProtocolIPv6: enabled, httpPutResponseHopLimit: 7, httpTokens: optional}
  connectionTracking: {tcpEstablishedTimeout: 4321, udpStreamTimeout: 171, udpTimeout: 41}
  associatePublicIPAddress: true
  detailedMonitoring: true
  ipPrefixCount: 3
  context: a-context
---
apiVersion: karpenter.k8s.aws/v1
kind: EC2NodeClass
metadata: {name: own-image}
spec:
  instanceProfile: KarpenterNodeInstanceProfile-sandbox
  amiFamily: AL2
  amiSelectorTerms:
    - id: ami-0123456789abcdef0
    - {name: an-image, owner: "109876543210"}
    - tags: {for: some-images}
    - ssmParameter: /a/parameter
  subnetSelectorTerms: [{id: subnet-00000000000000001}]
  securityGroupSelectorTerms: [{id: sg-00000000000000001}]
  placementGroupSelector: {id: pg-0123456789abcdef0}
  cpuOptions: {nestedVirtualization: disabled}
---
apiVersion: eks.amazonaws.com/v1
kind: NodeClass
metadata: {name: auto-tuned}
spec:
  role: KarpenterNodeRole-sandbox
  subnetSelectorTerms: [{id: subnet-00000000000000002}, {tags: {for: auto-subnets}}]
  securityGroupSelectorTerms: [{id: sg-00000000000000001}, {name: auto-group}, {tags: {for: auto-groups}}]
  capacityReservationSelectorTerms:
    - id: cr-0123456789abcdef1
    - {tags: {for: auto-reservations}, owner: "321098765432"}
  placementGroupSelector: {name: near}
  tags: {team: auto-team}
  ephemeralStorage: {size: 93Gi, iops: 4567, throughput: 345, kmsKeyID: alias/auto-key}
  advancedNetworking:
    associatePublicIPAddress: false
    httpsProxy: http://proxy:3128
    noProxy: [unproxied]
    ipv4PrefixSize: "32"
    networkInterfaces: [{networkCardIndex: 0, deviceIndex: 0, interfaceType: interface, secondaryIPv4PrefixCount: 2}]
  certificateBundles: [{name: a-bundle, data: YS1idW5kbGU=}]
  advancedSecurity: {fips: true}
  advancedCompute:
    kubelet:
      maxPods: 23
      eviction:
        hard: {memory.available: 213Mi}
        soft: {memory.available: 214Mi}
        softGracePeriod: {memory.available: 215s}
        maxPodGracePeriod: 216
      podPidsLimit: 21700
      idsPerPod: 131072
      singleProcessOOMKill: true
      allowedUnsafeSysctls: [net.unsafe]
      logging: {containerLogMaxSize: 218Mi, containerLogMaxFiles: 9}
    kernel: {sysctl: {net.core.somaxconn: 21900}}
    hugepages: {pages: [{size: 2Mi, count: 22}]}
  snatPolicy: Disabled
  networkPolicyEventLogs: Enabled
---
apiVersion: eks.amazonaws.com/v1
kind: NodeClass
metadata: {name: auto-blocked}
spec:
  instanceProfile: KarpenterNodeInstanceProfile-sandbox
  subnetSelectorTerms: [{id: subnet-00000000000000002}]
  securityGroupSelectorTerms: [{id: sg-00000000000000001}]
  placementGroupSelector: {id: pg-0123456789abcdef0}
  networkPolicy: DefaultDeny
  podSubnetSelectorTerms: [{id: subnet-00000000000000003}, {tags: {for: pods}}]
  podSecurityGroupSelectorTerms: [{id: sg-00000000000000002}, {name: pods}, {tags: {for: pods}}]
  advancedNetworking:
    enableV4Egress: false
    networkInterfaces: [{networkCardIndex: 0, deviceIndex: 0, interfaceType: interface, secondaryIPv4Count: 5}]
