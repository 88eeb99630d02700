# Generated from src/api by `UPDATE_CRDS=1 cargo test --lib crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodeclaims.karpenter.sh
spec:
  group: karpenter.sh
  names:
    categories:
    - karpenter
    kind: NodeClaim
    plural: nodeclaims
    singular: nodeclaim
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .metadata.labels.node\.kubernetes\.io/instance-type
      name: Type
      type: string
    - jsonPath: .metadata.labels.karpenter\.sh/capacity-type
      name: Capacity
      type: string
    - jsonPath: .metadata.labels.topology\.kubernetes\.io/zone
      name: Zone
      type: string
    - jsonPath: .status.nodeName
      name: Node
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.imageID
      name: ImageID
      priority: 1
      type: string
    - jsonPath: .status.providerID
      name: ID
      priority: 1
      type: string
    - jsonPath: .metadata.labels.karpenter\.sh/nodepool
      name: NodePool
      priority: 1
      type: string
    - jsonPath: .spec.nodeClassRef.name
      name: NodeClass
      priority: 1
      type: string
    - jsonPath: .status.conditions[?(@.type=="Drifted")].status
      name: Drifted
      priority: 1
      type: string
    name: v1
    schema:
      openAPIV3Schema:
        description: One node, from its launch to its termination.
        properties:
          spec:
            description: What the node must be. It cannot be changed.
            properties:
              expireAfter:
                default: 720h
                description: The age at which the node is removed, or Never.
                pattern: ^(([0-9]+[smh])+|Never)$
                type: string
              nodeClassRef:
                description: The node class that says how the machine is set up.
                properties:
                  group:
                    description: karpenter.k8s.aws or eks.amazonaws.com.
                    minLength: 1
                    pattern: ^[^/]*$
                    type: string
                  kind:
                    description: EC2NodeClass or NodeClass.
                    minLength: 1
                    type: string
                  name:
                    minLength: 1
                    type: string
                required:
                - group
                - kind
                - name
                type: object
                x-kubernetes-preserve-unknown-fields: true
              requirements:
                description: Constraints on the node's labels, and so on its type, zone and capacity type.
                items:
                  description: A constraint on one label of the nodes.
                  properties:
                    key:
                      description: The label's key.
                      maxLength: 316
                      pattern: >-
                        ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]$
                      type: string
                      x-kubernetes-validations:
                      - message: the label kubernetes.io/hostname is reserved
                        rule: self != 'kubernetes.io/hostname'
                      - message: labels under karpenter.sh are reserved, apart from karpenter.sh/capacity-type
                        rule: >-
                          self in ['karpenter.sh/capacity-type', 'karpenter.sh/nodepool'] ||
                          !self.find('^[^/]+').endsWith('karpenter.sh')
                      - message: labels under karpenter.k8s.aws are reserved, apart from the well-known ones
                        rule: >-
                          self in
                          ["karpenter.k8s.aws/instance-category","karpenter.k8s.aws/instance-family","karpenter.k8s.aws/instance-generation","karpenter.k8s.aws/instance-size","karpenter.k8s.aws/instance-cpu","karpenter.k8s.aws/instance-cpu-manufacturer","karpenter.k8s.aws/instance-cpu-sustained-clock-speed-mhz","karpenter.k8s.aws/instance-memory","karpenter.k8s.aws/instance-hypervisor","karpenter.k8s.aws/instance-encryption-in-transit-supported","karpenter.k8s.aws/instance-local-nvme","karpenter.k8s.aws/instance-ebs-bandwidth","karpenter.k8s.aws/instance-network-bandwidth","karpenter.k8s.aws/instance-gpu-name","karpenter.k8s.aws/instance-gpu-manufacturer","karpenter.k8s.aws/instance-gpu-count","karpenter.k8s.aws/instance-gpu-memory","karpenter.k8s.aws/capacity-reservation-id","karpenter.k8s.aws/capacity-reservation-type","karpenter.k8s.aws/capacity-reservation-interruptible","karpenter.k8s.aws/instance-capability-flex","karpenter.k8s.aws/instance-accelerator-name","karpenter.k8s.aws/instance-accelerator-manufacturer","karpenter.k8s.aws/instance-accelerator-count","karpenter.k8s.aws/placement-group-id","karpenter.k8s.aws/instance-tenancy","karpenter.k8s.aws/placement-group-partition","karpenter.k8s.aws/ec2nodeclass"] || !self.find('^[^/]+').endsWith('karpenter.k8s.aws')
                    minValues:
                      description: How many different values a launch must leave open to EC2.
                      format: int32
                      maximum: 50.0
                      minimum: 1.0
                      type: integer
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
                      description: The values for In and NotIn, or one integer for a comparison.
                      items:
                        type: string
                      type: array
                  required:
                  - key
                  - operator
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                maxItems: 100
                type: array
                x-kubernetes-validations:
                - message: operator In needs a value
                  rule: self.all(r, r.operator != 'In' || has(r.values) && r.values.size() > 0)
                - message: >-
                    operators Gt, Lt, Gte and Lte need exactly one value, an integer that is not
                    negative
                  rule: >-
                    self.all(r, !(r.operator in ['Gt', 'Lt', 'Gte', 'Lte']) || has(r.values) &&
                    r.values.size() == 1 && int(r.values[0]) >= 0)
                - message: minValues cannot exceed the number of values
                  rule: >-
                    self.all(r, r.operator != 'In' || !has(r.minValues) || has(r.values) &&
                    r.values.size() >= r.minValues)
              resources:
                description: The room that the node must have.
                properties:
                  requests:
                    additionalProperties:
                      pattern: >-
                        ^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+))?$
                      x-kubernetes-int-or-string: true
                    description: The requests of its pods and DaemonSets together.
                    type: object
                type: object
                x-kubernetes-preserve-unknown-fields: true
              startupTaints:
                description: >-
                  Taints that something else removes once the node is set up. Pods need not
                  tolerate them.
                items:
                  properties:
                    effect:
                      enum:
                      - NoSchedule
                      - PreferNoSchedule
                      - NoExecute
                      type: string
                    key:
                      minLength: 1
                      pattern: >-
                        ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]$
                      type: string
                    timeAdded:
                      format: date-time
                      type: string
                    value:
                      pattern: >-
                        ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]$
                      type: string
                  required:
                  - effect
                  - key
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              taints:
                description: Taints that the node keeps.
                items:
                  properties:
                    effect:
                      enum:
                      - NoSchedule
                      - PreferNoSchedule
                      - NoExecute
                      type: string
                    key:
                      minLength: 1
                      pattern: >-
                        ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]$
                      type: string
                    timeAdded:
                      format: date-time
                      type: string
                    value:
                      pattern: >-
                        ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]$
                      type: string
                  required:
                  - effect
                  - key
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              terminationGracePeriod:
                description: >-
                  The longest that a drain may take before the remaining pods are deleted.
                  Without it there is no limit.
                pattern: ^([0-9]+[smh])+$
                type: string
            required:
            - nodeClassRef
            - requirements
            type: object
            x-kubernetes-preserve-unknown-fields: true
            x-kubernetes-validations:
            - message: a NodeClaim's spec cannot be changed
              rule: self == oldSelf
          status:
            description: What was launched, and how far it has come.
            properties:
              allocatable:
                additionalProperties:
                  pattern: >-
                    ^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+))?$
                  x-kubernetes-int-or-string: true
                description: The part of it that pods may use.
                type: object
              capacity:
                additionalProperties:
                  pattern: >-
                    ^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+))?$
                  x-kubernetes-int-or-string: true
                description: The node's predicted capacity.
                type: object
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
              imageID:
                type: string
              lastPodEventTime:
                description: When a pod last came or went. consolidateAfter counts from here.
                format: date-time
                type: string
              nodeName:
                type: string
              providerID:
                description: aws:///ZONE/INSTANCE-ID
                type: string
            type: object
            x-kubernetes-preserve-unknown-fields: true
        required:
        - spec
        title: NodeClaim
        type: object
        x-kubernetes-preserve-unknown-fields: true
    served: true
    storage: true
    subresources:
      status: {}
