# Generated from src/api by `UPDATE_CRDS=1 cargo test --lib crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodeoverlays.karpenter.sh
spec:
  group: karpenter.sh
  names:
    categories:
    - karpenter
    kind: NodeOverlay
    plural: nodeoverlays
    shortNames:
    - overlays
    singular: nodeoverlay
  scope: Cluster
  versions:
  - additionalPrinterColumns:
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
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Changes the price or the extended resources that plans assume for some
          offerings.
        properties:
          spec:
            properties:
              capacity:
                additionalProperties:
                  pattern: >-
                    ^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+))?$
                  x-kubernetes-int-or-string: true
                description: Extended resources that the nodes will have.
                type: object
                x-kubernetes-validations:
                - message: capacity takes extended resources only
                  rule: self.all(name, !(name in ['cpu', 'memory', 'ephemeral-storage', 'pods']))
              price:
                description: The hourly price to assume.
                pattern: ^\d+(\.\d+)?$
                type: string
              priceAdjustment:
                description: "A change to the price: an amount such as +0.05, or a percentage such as -10%."
                pattern: ^([+-]\d*\.?\d+|\+\d*\.?\d+%|-\d{1,2}(\.\d+)?%|-100%)$
                type: string
              requirements:
                description: The offerings that it applies to.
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
                - message: an overlay's requirements take no minValues
                  rule: self.all(r, !has(r.minValues))
                - message: operator NotIn needs a value
                  rule: self.all(r, r.operator != 'NotIn' || has(r.values) && r.values.size() > 0)
              weight:
                description: Where overlays overlap, the heaviest wins.
                format: int32
                maximum: 10000.0
                minimum: 1.0
                type: integer
            required:
            - requirements
            type: object
            x-kubernetes-preserve-unknown-fields: true
            x-kubernetes-validations:
            - message: set price or priceAdjustment, not both
              rule: "!has(self.price) || !has(self.priceAdjustment)"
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
            type: object
            x-kubernetes-preserve-unknown-fields: true
        required:
        - spec
        title: NodeOverlay
        type: object
        x-kubernetes-preserve-unknown-fields: true
    served: true
    storage: true
    subresources:
      status: {}
