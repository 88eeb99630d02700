# Generated from src/api by `UPDATE_CRDS=1 cargo test --lib crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: capacitybuffers.autoscaling.x-k8s.io
spec:
  group: autoscaling.x-k8s.io
  names:
    categories:
    - autoscaling
    kind: CapacityBuffer
    plural: capacitybuffers
    shortNames:
    - cb
    singular: capacitybuffer
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.provisioningStrategy
      name: Strategy
      type: string
    - jsonPath: .status.podTemplateRef.name
      name: PodTemplate
      type: string
    - jsonPath: .status.replicas
      name: Replicas
      type: integer
    - jsonPath: .status.conditions[*].type
      name: ConditionsType
      type: string
    - jsonPath: .status.conditions[*].status
      name: ConditionsStatus
      type: string
    - jsonPath: .status.conditions[*].reason
      name: ConditionsReason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1beta1
    schema:
      openAPIV3Schema:
        description: >-
          Keeps room free for a number of pods, so that they start without waiting for a
          node.
        properties:
          spec:
            properties:
              limits:
                additionalProperties:
                  pattern: >-
                    ^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+))?$
                  x-kubernetes-int-or-string: true
                description: The most that the buffer's pods may request together.
                type: object
              percentage:
                description: The same as a share of the workload's replicas. The larger of the two applies.
                format: int32
                minimum: 0.0
                type: integer
              podTemplateRef:
                description: The PodTemplate that gives the pods' shape.
                properties:
                  name:
                    minLength: 1
                    type: string
                required:
                - name
                type: object
                x-kubernetes-preserve-unknown-fields: true
              provisioningStrategy:
                default: buffer.x-k8s.io/active-capacity
                type: string
              replicas:
                description: How many pods to keep room for.
                format: int32
                minimum: 0.0
                type: integer
              scalableRef:
                description: The Deployment, StatefulSet or ReplicaSet that gives the pods' shape.
                properties:
                  apiGroup:
                    type: string
                  kind:
                    minLength: 1
                    type: string
                  name:
                    minLength: 1
                    type: string
                required:
                - kind
                - name
                type: object
                x-kubernetes-preserve-unknown-fields: true
            type: object
            x-kubernetes-preserve-unknown-fields: true
            x-kubernetes-validations:
            - message: set podTemplateRef or scalableRef, not both
              rule: "!has(self.podTemplateRef) || !has(self.scalableRef)"
            - message: podTemplateRef needs replicas or limits
              rule: "!has(self.podTemplateRef) || has(self.replicas) || has(self.limits)"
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
              podTemplateGeneration:
                format: int64
                type: integer
              podTemplateRef:
                properties:
                  name:
                    minLength: 1
                    type: string
                required:
                - name
                type: object
                x-kubernetes-preserve-unknown-fields: true
              provisioningStrategy:
                type: string
              replicas:
                format: int32
                type: integer
            type: object
            x-kubernetes-preserve-unknown-fields: true
        required:
        - spec
        title: CapacityBuffer
        type: object
        x-kubernetes-preserve-unknown-fields: true
    served: true
    storage: true
    subresources:
      status: {}
