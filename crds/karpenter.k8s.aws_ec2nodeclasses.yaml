# Generated from src/api by `UPDATE_CRDS=1 cargo test --lib crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: ec2nodeclasses.karpenter.k8s.aws
spec:
  group: karpenter.k8s.aws
  names:
    categories:
    - karpenter
    kind: EC2NodeClass
    plural: ec2nodeclasses
    shortNames:
    - ec2nc
    - ec2ncs
    singular: ec2nodeclass
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .spec.role
      name: Role
      priority: 1
      type: string
    name: v1
    schema:
      openAPIV3Schema:
        description: The image, network, disks and role of EC2 nodes.
        properties:
          spec:
            properties:
              amiFamily:
                description: >-
                  The images' operating system, which decides the form of the user data and the
                  default disks.
                enum:
                - AL2
                - AL2023
                - Bottlerocket
                - Custom
                - Windows2019
                - Windows2022
                - Windows2025
                type: string
              amiSelectorTerms:
                description: The images. Each instance type gets the newest that suits it.
                items:
                  properties:
                    alias:
                      description: "An EKS-optimized image, as family@version: al2023@latest, bottlerocket@v1.40.0."
                      maxLength: 30
                      type: string
                      x-kubernetes-validations:
                      - message: >-
                          an alias is family@version, with the family al2, al2023, bottlerocket,
                          windows2019, windows2022 or windows2025
                        rule: >-
                          self.matches('^(al2|al2023|bottlerocket|windows2019|windows2022|windows2025)@.+$')
                      - message: a Windows alias takes only the version latest
                        rule: "!self.startsWith('windows') || self.endsWith('@latest')"
                    id:
                      pattern: ami-[0-9a-z]+
                      type: string
                    name:
                      description: >-
                        The image's name. Without an owner, the account's own images and Amazon's are
                        searched.
                      type: string
                    owner:
                      description: An account id, self, amazon or aws-marketplace.
                      type: string
                    ssmParameter:
                      description: The name or ARN of a parameter that holds an image id.
                      type: string
                    tags:
                      additionalProperties:
                        type: string
                      description: Tags that must all match. The value * stands for any value.
                      maxProperties: 20
                      type: object
                      x-kubernetes-validations:
                      - message: a tag needs a key and a value
                        rule: self.all(key, key != '' && self[key] != '')
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                maxItems: 30
                minItems: 1
                type: array
                x-kubernetes-validations:
                - message: each term needs one of alias, id, name, tags, ssmParameter
                  rule: >-
                    self.all(t, has(t.alias) || has(t.id) || has(t.name) || has(t.tags) ||
                    has(t.ssmParameter))
                - message: a term with id cannot have alias or name or owner or tags
                  rule: "!self.exists(t, has(t.id) && (has(t.alias) || has(t.name) || has(t.owner) || has(t.tags)))"
                - message: a term with alias cannot have id or name or owner or tags
                  rule: "!self.exists(t, has(t.alias) && (has(t.id) || has(t.name) || has(t.owner) || has(t.tags)))"
                - message: an alias must be the only term
                  rule: self.size() == 1 || !self.exists(t, has(t.alias))
              associatePublicIPAddress:
                description: Whether nodes get a public IPv4 address. Without it the subnet decides.
                type: boolean
              blockDeviceMappings:
                description: The disks. Any entry replaces all of the family's defaults.
                items:
                  properties:
                    deviceName:
                      description: Such as /dev/xvda.
                      type: string
                    ebs:
                      description: The volume, in EC2's terms.
                      properties:
                        deleteOnTermination:
                          type: boolean
                        encrypted:
                          type: boolean
                        iops:
                          format: int64
                          type: integer
                        kmsKeyID:
                          description: >-
                            A key id, an alias or the ARN of either. The controller's role must be allowed
                            to use the key.
                          type: string
                        snapshotID:
                          type: string
                        throughput:
                          description: In MiB/s.
                          format: int64
                          type: integer
                        volumeInitializationRate:
                          description: How fast the snapshot is loaded, in MiB/s.
                          format: int32
                          maximum: 300.0
                          minimum: 100.0
                          type: integer
                        volumeSize:
                          description: A whole number of Gi, G, Ti or T.
                          pattern: >-
                            ^(([1-9][0-9]{0,3}|[1-4][0-9]{4}|5[0-8][0-9]{3}|59000)Gi|([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-3][0-9]{3}|64000)G|([1-9]|[1-4][0-7]|5[0-8])Ti|([1-9]|[1-5][0-9]|6[0-4])T)$
                          type: string
                        volumeType:
                          enum:
                          - standard
                          - io1
                          - io2
                          - gp2
                          - sc1
                          - st1
                          - gp3
                          type: string
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      x-kubernetes-validations:
                      - message: a volume needs volumeSize or snapshotID
                        rule: has(self.volumeSize) || has(self.snapshotID)
                      - message: volumeInitializationRate needs snapshotID
                        rule: "!has(self.volumeInitializationRate) || has(self.snapshotID) && self.snapshotID != ''"
                    rootVolume:
                      description: >-
                        Marks the disk that holds the kubelet's directory, and so the pods' ephemeral
                        storage.
                      type: boolean
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                maxItems: 50
                type: array
                x-kubernetes-validations:
                - message: only one disk can be the rootVolume
                  rule: self.filter(m, has(m.rootVolume) && m.rootVolume).size() <= 1
              capacityReservationSelectorTerms:
                description: Capacity reservations that pools may use under the capacity type `reserved`.
                items:
                  properties:
                    id:
                      pattern: ^cr-[0-9a-z]+$
                      type: string
                    instanceMatchCriteria:
                      enum:
                      - open
                      - targeted
                      type: string
                    ownerID:
                      description: The account that owns the reservation.
                      pattern: ^[0-9]{12}$
                      type: string
                    tags:
                      additionalProperties:
                        type: string
                      description: Tags that must all match. The value * stands for any value.
                      maxProperties: 20
                      type: object
                      x-kubernetes-validations:
                      - message: a tag needs a key and a value
                        rule: self.all(key, key != '' && self[key] != '')
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                maxItems: 30
                type: array
                x-kubernetes-validations:
                - message: each term needs one of id, tags, instanceMatchCriteria
                  rule: self.all(t, has(t.id) || has(t.tags) || has(t.instanceMatchCriteria))
                - message: a term with id cannot have tags or ownerID or instanceMatchCriteria
                  rule: "!self.all(t, has(t.id) && (has(t.tags) || has(t.ownerID) || has(t.instanceMatchCriteria)))"
              connectionTracking:
                description: >-
                  For how many seconds security groups remember an idle connection. Only Nitro
                  types support it.
                properties:
                  tcpEstablishedTimeout:
                    format: int32
                    maximum: 432000.0
                    minimum: 60.0
                    type: integer
                  udpStreamTimeout:
                    format: int32
                    maximum: 180.0
                    minimum: 60.0
                    type: integer
                  udpTimeout:
                    format: int32
                    maximum: 60.0
                    minimum: 30.0
                    type: integer
                type: object
                x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-validations:
                - message: set at least one timeout
                  rule: >-
                    has(self.tcpEstablishedTimeout) || has(self.udpStreamTimeout) ||
                    has(self.udpTimeout)
              context:
                description: Passed to CreateFleet as its Context.
                type: string
              cpuOptions:
                properties:
                  nestedVirtualization:
                    description: Enabling it leaves only the types that support it.
                    enum:
                    - enabled
                    - disabled
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
              detailedMonitoring:
                description: Whether CloudWatch gets the instances' metrics every minute.
                type: boolean
              instanceProfile:
                description: An existing instance profile, in place of role.
                minLength: 1
                type: string
              instanceStorePolicy:
                description: RAID0 joins a type's local disks and uses them for the pods' ephemeral storage.
                enum:
                - RAID0
                type: string
              ipPrefixCount:
                description: How many address prefixes the primary interface gets at launch.
                format: int32
                minimum: 0.0
                type: integer
              kubelet:
                description: >-
                  Settings for the kubelet, under its own names. Plans take them into account,
                  unlike any made in userData.
                properties:
                  clusterDNS:
                    description: Without it, the address of the Service kube-system/kube-dns.
                    items:
                      type: string
                    type: array
                  cpuCFSQuota:
                    type: boolean
                  evictionHard:
                    additionalProperties:
                      pattern: >-
                        ^(\d{1,2}(\.\d{1,2})?|100(\.0{1,2})?)%$|^$|^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+))?$
                      type: string
                    type: object
                    x-kubernetes-validations:
                    - message: >-
                        the keys are memory.available, pid.available, nodefs.available,
                        nodefs.inodesFree, imagefs.available, imagefs.inodesFree
                      rule: >-
                        self.all(key, key in
                        ["memory.available","pid.available","nodefs.available","nodefs.inodesFree","imagefs.available","imagefs.inodesFree"])
                  evictionMaxPodGracePeriod:
                    format: int32
                    type: integer
                  evictionSoft:
                    additionalProperties:
                      pattern: >-
                        ^(\d{1,2}(\.\d{1,2})?|100(\.0{1,2})?)%$|^$|^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+))?$
                      type: string
                    type: object
                    x-kubernetes-validations:
                    - message: >-
                        the keys are memory.available, pid.available, nodefs.available,
                        nodefs.inodesFree, imagefs.available, imagefs.inodesFree
                      rule: >-
                        self.all(key, key in
                        ["memory.available","pid.available","nodefs.available","nodefs.inodesFree","imagefs.available","imagefs.inodesFree"])
                  evictionSoftGracePeriod:
                    additionalProperties:
                      type: string
                    type: object
                    x-kubernetes-validations:
                    - message: >-
                        the keys are memory.available, pid.available, nodefs.available,
                        nodefs.inodesFree, imagefs.available, imagefs.inodesFree
                      rule: >-
                        self.all(key, key in
                        ["memory.available","pid.available","nodefs.available","nodefs.inodesFree","imagefs.available","imagefs.inodesFree"])
                  imageGCHighThresholdPercent:
                    format: int32
                    maximum: 100.0
                    minimum: 0.0
                    type: integer
                  imageGCLowThresholdPercent:
                    format: int32
                    maximum: 100.0
                    minimum: 0.0
                    type: integer
                  kubeReserved:
                    additionalProperties:
                      pattern: >-
                        ^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+))?$
                      type: string
                    type: object
                    x-kubernetes-validations:
                    - message: the keys are cpu, memory, ephemeral-storage, pid
                      rule: self.all(key, key in ["cpu","memory","ephemeral-storage","pid"])
                    - message: a reserved amount cannot be negative
                      rule: self.all(key, !self[key].startsWith('-'))
                  maxPods:
                    description: Without it, as many as the type's network interfaces have addresses for.
                    format: int32
                    minimum: 0.0
                    type: integer
                  podsPerCore:
                    format: int32
                    minimum: 0.0
                    type: integer
                  systemReserved:
                    additionalProperties:
                      pattern: >-
                        ^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+))?$
                      type: string
                    type: object
                    x-kubernetes-validations:
                    - message: the keys are cpu, memory, ephemeral-storage, pid
                      rule: self.all(key, key in ["cpu","memory","ephemeral-storage","pid"])
                    - message: a reserved amount cannot be negative
                      rule: self.all(key, !self[key].startsWith('-'))
                type: object
                x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-validations:
                - message: imageGCHighThresholdPercent must exceed imageGCLowThresholdPercent
                  rule: "!has(self.imageGCHighThresholdPercent) || !has(self.imageGCLowThresholdPercent) || self.imageGCHighThresholdPercent > self.imageGCLowThresholdPercent"
                - message: each signal in evictionSoft needs an entry in evictionSoftGracePeriod
                  rule: "!has(self.evictionSoft) || self.evictionSoft.all(s, has(self.evictionSoftGracePeriod) && s in self.evictionSoftGracePeriod)"
                - message: each signal in evictionSoftGracePeriod needs an entry in evictionSoft
                  rule: "!has(self.evictionSoftGracePeriod) || self.evictionSoftGracePeriod.all(s, has(self.evictionSoft) && s in self.evictionSoft)"
              metadataOptions:
                default:
                  httpEndpoint: enabled
                  httpProtocolIPv6: disabled
                  httpPutResponseHopLimit: 1
                  httpTokens: required
                description: >-
                  Who can reach the instance metadata service. By default the node can, with a
                  token, and its pods cannot.
                properties:
                  httpEndpoint:
                    default: enabled
                    enum:
                    - enabled
                    - disabled
                    type: string
                  httpProtocolIPv6:
                    default: disabled
                    enum:
                    - enabled
                    - disabled
                    type: string
                  httpPutResponseHopLimit:
                    default: 1
                    description: 2 lets pods through.
                    format: int64
                    maximum: 64.0
                    minimum: 1.0
                    type: integer
                  httpTokens:
                    default: required
                    enum:
                    - required
                    - optional
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
              networkInterfaces:
                description: The interfaces to attach at launch.
                items:
                  properties:
                    deviceIndex:
                      format: int32
                      minimum: 0.0
                      type: integer
                    interfaceType:
                      enum:
                      - interface
                      - efa-only
                      type: string
                    networkCardIndex:
                      format: int32
                      minimum: 0.0
                      type: integer
                  required:
                  - deviceIndex
                  - interfaceType
                  - networkCardIndex
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                maxItems: 150
                type: array
                x-kubernetes-validations:
                - message: device 0 of card 0 must be listed, with the type interface
                  rule: >-
                    self.size() == 0 || self.exists(n, n.networkCardIndex == 0 && n.deviceIndex ==
                    0 && n.interfaceType == 'interface')
                - message: two interfaces have the same networkCardIndex and deviceIndex
                  rule: >-
                    self.all(a, self.exists_one(b, a.networkCardIndex == b.networkCardIndex &&
                    a.deviceIndex == b.deviceIndex))
                - message: a card can have only one efa-only interface
                  rule: >-
                    self.all(a, a.interfaceType != 'efa-only' || self.exists_one(b,
                    a.networkCardIndex == b.networkCardIndex && b.interfaceType == 'efa-only'))
              placementGroupSelector:
                description: An existing placement group that the nodes join.
                properties:
                  id:
                    pattern: ^pg-[0-9a-z]+$
                    type: string
                  name:
                    minLength: 1
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-validations:
                - message: set exactly one of name and id
                  rule: has(self.name) != has(self.id)
              role:
                description: The nodes' IAM role. An instance profile is made for it.
                minLength: 1
                type: string
              securityGroupSelectorTerms:
                description: The security groups that every node gets.
                items:
                  properties:
                    id:
                      pattern: sg-[0-9a-z]+
                      type: string
                    name:
                      description: The group's name, which is not its Name tag.
                      type: string
                    tags:
                      additionalProperties:
                        type: string
                      description: Tags that must all match. The value * stands for any value.
                      maxProperties: 20
                      type: object
                      x-kubernetes-validations:
                      - message: a tag needs a key and a value
                        rule: self.all(key, key != '' && self[key] != '')
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                maxItems: 30
                minItems: 1
                type: array
                x-kubernetes-validations:
                - message: each term needs one of id, name, tags
                  rule: self.all(t, has(t.id) || has(t.name) || has(t.tags))
                - message: a term with id cannot have name or tags
                  rule: "!self.all(t, has(t.id) && (has(t.name) || has(t.tags)))"
                - message: a term with name cannot have id or tags
                  rule: "!self.all(t, has(t.name) && (has(t.id) || has(t.tags)))"
              subnetSelectorTerms:
                description: The subnets that nodes may use. A subnet is chosen if any term matches it.
                items:
                  properties:
                    id:
                      pattern: subnet-[0-9a-z]+
                      type: string
                    tags:
                      additionalProperties:
                        type: string
                      description: Tags that must all match. The value * stands for any value.
                      maxProperties: 20
                      type: object
                      x-kubernetes-validations:
                      - message: a tag needs a key and a value
                        rule: self.all(key, key != '' && self[key] != '')
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                maxItems: 30
                minItems: 1
                type: array
                x-kubernetes-validations:
                - message: each term needs one of id, tags
                  rule: self.all(t, has(t.id) || has(t.tags))
                - message: a term with id cannot have tags
                  rule: "!self.all(t, has(t.id) && (has(t.tags)))"
              tags:
                additionalProperties:
                  type: string
                description: Tags for instances, volumes, interfaces and launch templates.
                type: object
                x-kubernetes-validations:
                - message: >-
                    a tag's key cannot be empty, start with kubernetes.io/cluster, or be
                    eks:eks-cluster-name, karpenter.sh/nodepool, karpenter.sh/nodeclaim or
                    karpenter.k8s.aws/ec2nodeclass
                  rule: >-
                    self.all(key, key != '' && !key.startsWith('kubernetes.io/cluster') && !(key in
                    ['eks:eks-cluster-name', 'karpenter.sh/nodepool', 'karpenter.sh/nodeclaim',
                    'karpenter.k8s.aws/ec2nodeclass']))
              userData:
                description: >-
                  Merged with the settings that join the node to the cluster. For the family
                  Custom, passed on as it is.
                type: string
            required:
            - amiSelectorTerms
            - securityGroupSelectorTerms
            - subnetSelectorTerms
            type: object
            x-kubernetes-preserve-unknown-fields: true
            x-kubernetes-validations:
            - message: set exactly one of role and instanceProfile
              rule: has(self.role) != has(self.instanceProfile)
            - message: amiFamily is needed when amiSelectorTerms has no alias
              rule: has(self.amiFamily) || self.amiSelectorTerms.exists(t, has(t.alias))
            - message: amiFamily must be the alias's family, or Custom
              rule: "!has(self.amiFamily) || self.amiFamily == 'Custom' || self.amiSelectorTerms.all(t, !has(t.alias) || t.alias.find('^[^@]+') == {'AL2': 'al2', 'AL2023': 'al2023', 'Bottlerocket': 'bottlerocket', 'Windows2019': 'windows2019', 'Windows2022': 'windows2022', 'Windows2025': 'windows2025'}[self.amiFamily])"
          status:
            description: What the selectors found. Launches and drift go by these lists.
            properties:
              amis:
                description: The newest come first.
                items:
                  properties:
                    deprecated:
                      type: boolean
                    id:
                      type: string
                    name:
                      type: string
                    requirements:
                      description: The instance types that the image suits.
                      items:
                        properties:
                          key:
                            type: string
                          operator:
                            description: How the label's value is tested. The four comparisons read it as an integer.
                            enum:
                            - In
                            - NotIn
                            - Exists
                            - DoesNotExist
                            - Gt
                            - Lt
                            - Gte
                            - Lte
                            type: string
                          values:
                            items:
                              type: string
                            type: array
                        required:
                        - key
                        - operator
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      type: array
                  required:
                  - id
                  - requirements
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              capacityReservations:
                items:
                  properties:
                    availabilityZone:
                      type: string
                    endTime:
                      format: date-time
                      type: string
                    id:
                      type: string
                    instanceMatchCriteria:
                      type: string
                    instanceType:
                      type: string
                    interruptible:
                      type: boolean
                    ownerID:
                      type: string
                    reservationType:
                      default: default
                      enum:
                      - default
                      - capacity-block
                      type: string
                    state:
                      default: active
                      description: >-
                        A capacity block is expiring for its last 40 minutes, in which its nodes are
                        drained.
                      enum:
                      - active
                      - expiring
                      type: string
                  required:
                  - availabilityZone
                  - id
                  - instanceMatchCriteria
                  - instanceType
                  - ownerID
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              conditions:
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      maxLength: 32768
                      type: string
                    observedGeneration:
                      format: int64
                      minimum: 0.0
                      type: integer
                    reason:
                      maxLength: 1024
                      type: string
                    status:
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      maxLength: 316
                      type: string
                  required:
                  - lastTransitionTime
                  - status
                  - type
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              instanceProfile:
                type: string
              securityGroups:
                items:
                  properties:
                    id:
                      type: string
                    name:
                      type: string
                  required:
                  - id
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              subnets:
                description: Those with the most free addresses come first.
                items:
                  properties:
                    id:
                      type: string
                    zone:
                      type: string
                    zoneID:
                      type: string
                  required:
                  - id
                  - zone
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
            type: object
            x-kubernetes-preserve-unknown-fields: true
        required:
        - spec
        title: Ec2NodeClass
        type: object
        x-kubernetes-preserve-unknown-fields: true
    served: true
    storage: true
    subresources:
      status: {}
