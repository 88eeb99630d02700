# Generated from src/api by `UPDATE_CRDS=1 cargo test --lib crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodepools.karpenter.sh
spec:
  group: karpenter.sh
  names:
    categories:
    - karpenter
    kind: NodePool
    plural: nodepools
    singular: nodepool
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.template.spec.nodeClassRef.name
      name: NodeClass
      type: string
    - jsonPath: .status.nodes
      name: Nodes
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .spec.weight
      name: Weight
      priority: 1
      type: integer
    - jsonPath: .status.resources.cpu
      name: CPU
      priority: 1
      type: string
    - jsonPath: .status.resources.memory
      name: Memory
      priority: 1
      type: string
    name: v1
    schema:
      openAPIV3Schema:
        description: A kind of node that may be launched for pending pods.
        properties:
          spec:
            properties:
              disruption:
                default:
                  consolidateAfter: 0s
                description: When nodes may be removed or replaced by choice.
                properties:
                  budgets:
                    default:
                    - nodes: 10%
                    description: >-
                      Limits on how many nodes are disrupted at once. The smallest that is active
                      applies.
                    items:
                      properties:
                        duration:
                          description: How long it then stays active, in hours and minutes.
                          pattern: ^([0-9]+[hm]|[0-9]+h[0-9]+m)(0s)?$
                          type: string
                        nodes:
                          default: 10%
                          description: A number of nodes, or a percentage of the pool's.
                          pattern: ^((100|[0-9]{1,2})%|[0-9]+)$
                          type: string
                        reasons:
                          description: The reasons that the budget covers. Without the list it covers all.
                          items:
                            enum:
                            - Underutilized
                            - Empty
                            - Drifted
                            type: string
                          maxItems: 50
                          type: array
                          x-kubernetes-list-type: set
                        schedule:
                          description: "When the budget becomes active: five cron fields, in UTC."
                          pattern: ^@(annually|yearly|monthly|weekly|daily|midnight|hourly)|(.+\s){4}.+$
                          type: string
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    maxItems: 50
                    type: array
                    x-kubernetes-validations:
                    - message: schedule and duration go together
                      rule: self.all(b, has(b.schedule) == has(b.duration))
                  consolidateAfter:
                    description: >-
                      How long a node's pods must have been unchanged before it is consolidated, or
                      Never.
                    pattern: ^(([0-9]+[smh])+|Never)$
                    type: string
                  consolidationPolicy:
                    default: WhenEmptyOrUnderutilized
                    description: Which nodes consolidation considers.
                    enum:
                    - WhenEmpty
                    - WhenEmptyOrUnderutilized
                    - Balanced
                    type: string
                required:
                - consolidateAfter
                type: object
                x-kubernetes-preserve-unknown-fields: true
              limits:
                additionalProperties:
                  pattern: >-
                    ^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+))?$
                  x-kubernetes-int-or-string: true
                description: >-
                  The most capacity that the pool's nodes may have together. The key `nodes`
                  limits their number.
                type: object
              replicas:
                description: "Makes the pool static: it keeps this many nodes, whatever pods there are."
                format: int64
                minimum: 0.0
                type: integer
              template:
                description: What the pool's NodeClaims are made from.
                properties:
                  metadata:
                    description: Labels and annotations for the pool's claims and nodes.
                    properties:
                      annotations:
                        additionalProperties:
                          type: string
                        type: object
                      labels:
                        additionalProperties:
                          maxLength: 63
                          pattern: ^(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])?$
                          type: string
                        maxProperties: 100
                        type: object
                        x-kubernetes-validations:
                        - message: the label kubernetes.io/hostname is reserved
                          rule: self.all(key, key != 'kubernetes.io/hostname')
                        - message: labels under karpenter.sh are reserved, apart from karpenter.sh/capacity-type
                          rule: >-
                            self.all(key, key in ['karpenter.sh/capacity-type', 'karpenter.sh/nodepool'] ||
                            !key.find('^[^/]+').endsWith('karpenter.sh'))
                        - message: labels under karpenter.k8s.aws are reserved, apart from the well-known ones
                          rule: >-
                            self.all(key, key in
                            ["karpenter.k8s.aws/instance-category","karpenter.k8s.aws/instance-family","karpenter.k8s.aws/instance-generation","karpenter.k8s.aws/instance-size","karpenter.k8s.aws/instance-cpu","karpenter.k8s.aws/instance-cpu-manufacturer","karpenter.k8s.aws/instance-cpu-sustained-clock-speed-mhz","karpenter.k8s.aws/instance-memory","karpenter.k8s.aws/instance-hypervisor","karpenter.k8s.aws/instance-encryption-in-transit-supported","karpenter.k8s.aws/instance-local-nvme","karpenter.k8s.aws/instance-ebs-bandwidth","karpenter.k8s.aws/instance-network-bandwidth","karpenter.k8s.aws/instance-gpu-name","karpenter.k8s.aws/instance-gpu-manufacturer","karpenter.k8s.aws/instance-gpu-count","karpenter.k8s.aws/instance-gpu-memory","karpenter.k8s.aws/capacity-reservation-id","karpenter.k8s.aws/capacity-reservation-type","karpenter.k8s.aws/capacity-reservation-interruptible","karpenter.k8s.aws/instance-capability-flex","karpenter.k8s.aws/instance-accelerator-name","karpenter.k8s.aws/instance-accelerator-manufacturer","karpenter.k8s.aws/instance-accelerator-count","karpenter.k8s.aws/placement-group-id","karpenter.k8s.aws/instance-tenancy","karpenter.k8s.aws/placement-group-partition","karpenter.k8s.aws/ec2nodeclass"] || !key.find('^[^/]+').endsWith('karpenter.k8s.aws'))
                        - message: the label karpenter.sh/nodepool is reserved
                          rule: "!('karpenter.sh/nodepool' in self)"
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  spec:
                    properties:
                      expireAfter:
                        default: 720h
                        description: The age at which a node is removed, or Never.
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
                        x-kubernetes-validations:
                        - message: the group and kind of nodeClassRef cannot be changed
                          rule: self.group == oldSelf.group && self.kind == oldSelf.kind
                      requirements:
                        description: >-
                          Constraints on the nodes' labels, and so on their types, zones and capacity
                          types.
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
                        - message: the label karpenter.sh/nodepool is reserved
                          rule: self.all(r, r.key != 'karpenter.sh/nodepool')
                      startupTaints:
                        description: >-
                          Taints that something else removes once a node is set up. Pods need not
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
                        description: Taints that the nodes keep.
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
                required:
                - spec
                type: object
                x-kubernetes-preserve-unknown-fields: true
              weight:
                description: Pools with a higher weight are tried first.
                format: int32
                maximum: 100.0
                minimum: 1.0
                type: integer
            required:
            - template
            type: object
            x-kubernetes-preserve-unknown-fields: true
            x-kubernetes-validations:
            - message: replicas cannot be added to or removed from a pool
              rule: has(self.replicas) == has(oldSelf.replicas)
            - message: a pool with replicas cannot have a weight
              rule: "!has(self.replicas) || !has(self.weight)"
            - message: a pool with replicas can have no limit but limits.nodes
              rule: "!has(self.replicas) || !has(self.limits) || size(self.limits) == ('nodes' in self.limits ? 1 : 0)"
          status:
            properties:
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
              nodeClassObservedGeneration:
                format: int64
                type: integer
              nodes:
                default: 0
                format: int64
                type: integer
              resources:
                additionalProperties:
                  pattern: >-
                    ^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+))?$
                  x-kubernetes-int-or-string: true
                description: The capacity of the pool's nodes together.
                type: object
            type: object
            x-kubernetes-preserve-unknown-fields: true
        required:
        - spec
        title: NodePool
        type: object
        x-kubernetes-preserve-unknown-fields: true
    served: true
    storage: true
    subresources:
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.nodes
      status: {}
