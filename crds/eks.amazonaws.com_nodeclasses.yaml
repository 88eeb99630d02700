# Generated from src/api by `UPDATE_CRDS=1 cargo test --lib crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodeclasses.eks.amazonaws.com
spec:
  group: eks.amazonaws.com
  names:
    kind: NodeClass
    plural: nodeclasses
    singular: nodeclass
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.role
      name: Role
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1
    schema:
      openAPIV3Schema:
        description: >-
          The network, disk and role of Bottlerocket nodes, as EKS Auto Mode describes
          them.
        properties:
          spec:
            properties:
              advancedCompute:
                properties:
                  hugepages:
                    properties:
                      pages:
                        items:
                          properties:
                            count:
                              format: int32
                              minimum: 0.0
                              type: integer
                            size:
                              description: Such as 2Mi.
                              type: string
                          required:
                          - count
                          - size
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  kernel:
                    properties:
                      sysctl:
                        additionalProperties:
                          description: >-
                            IntOrString is a type that can hold an int32 or a string.  When used in JSON or
                            YAML marshalling and unmarshalling, it produces or consumes the inner type. 
                            This allows you to have, for example, a JSON field that can accept a name or number.
                          x-kubernetes-int-or-string: true
                        type: object
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  kubelet:
                    properties:
                      allowedUnsafeSysctls:
                        items:
                          type: string
                        type: array
                      eviction:
                        properties:
                          hard:
                            additionalProperties:
                              type: string
                            type: object
                          maxPodGracePeriod:
                            format: int32
                            type: integer
                          soft:
                            additionalProperties:
                              type: string
                            type: object
                          softGracePeriod:
                            additionalProperties:
                              type: string
                            type: object
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      idsPerPod:
                        format: int64
                        type: integer
                      logging:
                        properties:
                          containerLogMaxFiles:
                            format: int32
                            type: integer
                          containerLogMaxSize:
                            type: string
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      maxPods:
                        description: "A ceiling: a type with addresses for fewer pods gets fewer."
                        format: int32
                        maximum: 110.0
                        minimum: 1.0
                        type: integer
                      podPidsLimit:
                        format: int64
                        type: integer
                      singleProcessOOMKill:
                        type: boolean
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                x-kubernetes-preserve-unknown-fields: true
              advancedNetworking:
                properties:
                  associatePublicIPAddress:
                    type: boolean
                  enableV4Egress:
                    description: "Set this in the VPC CNI: Dovetail cannot."
                    type: boolean
                  httpsProxy:
                    maxLength: 255
                    type: string
                  ipv4PrefixSize:
                    description: "Set this in the VPC CNI: Dovetail cannot."
                    enum:
                    - Auto
                    - "32"
                    type: string
                  networkInterfaces:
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
                        secondaryIPv4Count:
                          format: int32
                          type: integer
                        secondaryIPv4PrefixCount:
                          format: int32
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
                  noProxy:
                    items:
                      type: string
                    maxItems: 50
                    type: array
                type: object
                x-kubernetes-preserve-unknown-fields: true
              advancedSecurity:
                properties:
                  fips:
                    description: Uses Bottlerocket's FIPS images.
                    type: boolean
                type: object
                x-kubernetes-preserve-unknown-fields: true
              capacityReservationSelectorTerms:
                items:
                  properties:
                    id:
                      type: string
                    owner:
                      description: The account that owns the reservation.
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
              certificateBundles:
                description: Certificate authorities that the node trusts.
                items:
                  properties:
                    data:
                      description: PEM certificates, in base64.
                      type: string
                    name:
                      type: string
                  required:
                  - data
                  - name
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              ephemeralStorage:
                description: The encrypted gp3 volume that holds images and the pods' ephemeral storage.
                properties:
                  iops:
                    format: int64
                    maximum: 16000.0
                    minimum: 3000.0
                    type: integer
                  kmsKeyID:
                    description: >-
                      A key id, an alias or the ARN of either. The controller's role must be allowed
                      to use the key.
                    type: string
                  size:
                    description: 80Gi if not set.
                    pattern: >-
                      ^(([1-9][0-9]{0,3}|[1-4][0-9]{4}|5[0-8][0-9]{3}|59000)Gi|([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-3][0-9]{3}|64000)G|([1-9]|[1-4][0-7]|5[0-8])Ti|([1-9]|[1-5][0-9]|6[0-4])T)$
                    type: string
                  throughput:
                    description: In MiB/s.
                    format: int64
                    maximum: 1000.0
                    minimum: 125.0
                    type: integer
                type: object
                x-kubernetes-preserve-unknown-fields: true
              instanceProfile:
                description: An existing instance profile, in place of role.
                minLength: 1
                type: string
              networkPolicy:
                description: "Set this in the VPC CNI: Dovetail cannot."
                enum:
                - DefaultAllow
                - DefaultDeny
                type: string
              networkPolicyEventLogs:
                description: "Set this in the VPC CNI: Dovetail cannot."
                enum:
                - Enabled
                - Disabled
                type: string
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
              podSecurityGroupSelectorTerms:
                description: "Set this in the VPC CNI: Dovetail cannot."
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
              podSubnetSelectorTerms:
                description: "Set this in the VPC CNI: Dovetail cannot."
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
              role:
                description: The nodes' IAM role. It needs an access entry of the type EC2_LINUX.
                maxLength: 64
                minLength: 1
                type: string
                x-kubernetes-validations:
                - message: role cannot be changed
                  rule: self == oldSelf
              securityGroupSelectorTerms:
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
              snatPolicy:
                description: "Set this in the VPC CNI: Dovetail cannot."
                enum:
                - Random
                - Disabled
                type: string
              subnetSelectorTerms:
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
                maxProperties: 50
                type: object
                x-kubernetes-validations:
                - message: >-
                    a tag's key cannot be empty, start with kubernetes.io/cluster, or be one that
                    the controller sets
                  rule: >-
                    self.all(key, key != '' && !key.startsWith('kubernetes.io/cluster') && !(key in
                    ['karpenter.sh/nodepool', 'karpenter.sh/nodeclaim', 'karpenter.sh/managed-by',
                    'karpenter.sh/provisioner-name', 'eks.amazonaws.com/nodeclass']))
            required:
            - securityGroupSelectorTerms
            - subnetSelectorTerms
            type: object
            x-kubernetes-preserve-unknown-fields: true
            x-kubernetes-validations:
            - message: set exactly one of role and instanceProfile
              rule: has(self.role) != has(self.instanceProfile)
            - message: podSubnetSelectorTerms and podSecurityGroupSelectorTerms go together
              rule: has(self.podSubnetSelectorTerms) == has(self.podSecurityGroupSelectorTerms)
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
        title: AutoNodeClass
        type: object
        x-kubernetes-preserve-unknown-fields: true
    served: true
    storage: true
    subresources:
      status: {}
