AWSTemplateFormatVersion: "2010-09-09"
Description: What Dovetail needs in AWS for one EKS cluster - two roles, the interruption queue and its event rules.

Parameters:
  ClusterName:
    Type: String
    Description: The EKS cluster.
    AllowedPattern: "[0-9A-Za-z][A-Za-z0-9_-]{0,44}"
  Namespace:
    Type: String
    Default: kube-system
    Description: Where the chart is installed.
  ServiceAccount:
    Type: String
    Default: dovetail
    Description: The chart's ServiceAccount.
  OidcProvider:
    Type: String
    Default: ""
    Description: For IRSA, the cluster's OIDC issuer without https://. Leave it empty to use EKS Pod Identity.
  NodeRoleArns:
    Type: CommaDelimitedList
    Default: ""
    Description: Node roles that exist already, such as Karpenter's. Leave it empty to create one, with its access entry.
  QueueName:
    Type: String
    Default: ""
    Description: The name of the new interruption queue. Leave it empty for the cluster's name, unless Karpenter's queue has that.
  CreateAccessEntry:
    Type: String
    Default: "true"
    AllowedValues: ["true", "false"]
    Description: Set it to false if the cluster maps roles with the aws-auth ConfigMap alone.
  NodeGroups:
    Type: String
    Default: "false"
    AllowedValues: ["true", "false"]
    Description: Set it to true to scale the Auto Scaling groups that are tagged k8s.io/cluster-autoscaler/CLUSTER.

Conditions:
  ScalesGroups:
    Fn::Equals: [{Ref: NodeGroups}, "true"]
  PodIdentity:
    Fn::Equals: [{Ref: OidcProvider}, ""]
  CreatesNodeRole:
    Fn::Equals: [{Fn::Join: ["", {Ref: NodeRoleArns}]}, ""]
  AccessEntry:
    Fn::And: [{Condition: CreatesNodeRole}, {Fn::Equals: [{Ref: CreateAccessEntry}, "true"]}]
  DefaultQueueName:
    Fn::Equals: [{Ref: QueueName}, ""]

Resources:
  # Named as Karpenter's guides name it, so that published EC2NodeClass manifests work unchanged.
  NodeRole:
    Type: AWS::IAM::Role
    Condition: CreatesNodeRole
    Properties:
      RoleName: {Fn::Sub: "KarpenterNodeRole-${ClusterName}"}
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: sts:AssumeRole
            Principal:
              Service: {Fn::Sub: "ec2.${AWS::URLSuffix}"}
      ManagedPolicyArns:
        - Fn::Sub: arn:${AWS::Partition}:iam::aws:policy/AmazonEKSWorkerNodePolicy
        - Fn::Sub: arn:${AWS::Partition}:iam::aws:policy/AmazonEKS_CNI_Policy
        - Fn::Sub: arn:${AWS::Partition}:iam::aws:policy/AmazonEC2ContainerRegistryPullOnly
        - Fn::Sub: arn:${AWS::Partition}:iam::aws:policy/AmazonSSMManagedInstanceCore

  NodeAccess:
    Type: AWS::EKS::AccessEntry
    Condition: AccessEntry
    Properties:
      ClusterName: {Ref: ClusterName}
      PrincipalArn: {Fn::GetAtt: [NodeRole, Arn]}
      Type: EC2_LINUX

  # Policies with a parameter inside a condition's key can only be written as text.
  ControllerRole:
    Type: AWS::IAM::Role
    Properties:
      RoleName: {Fn::Sub: "DovetailController-${ClusterName}"}
      AssumeRolePolicyDocument:
        Fn::If:
          - PodIdentity
          - Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [sts:AssumeRole, sts:TagSession]
                Principal: {Service: pods.eks.amazonaws.com}
          - Fn::Sub: |
              {"Version": "2012-10-17", "Statement": [{
                "Effect": "Allow",
                "Action": "sts:AssumeRoleWithWebIdentity",
                "Principal": {"Federated": "arn:${AWS::Partition}:iam::${AWS::AccountId}:oidc-provider/${OidcProvider}"},
                "Condition": {"StringEquals": {
                  "${OidcProvider}:aud": "sts.amazonaws.com",
                  "${OidcProvider}:sub": "system:serviceaccount:${Namespace}:${ServiceAccount}"}}}]}

  ControllerIdentity:
    Type: AWS::EKS::PodIdentityAssociation
    Condition: PodIdentity
    Properties:
      ClusterName: {Ref: ClusterName}
      Namespace: {Ref: Namespace}
      ServiceAccount: {Ref: ServiceAccount}
      RoleArn: {Fn::GetAtt: [ControllerRole, Arn]}

  # The sandbox reads these policies from this file and enforces them. A managed policy takes its document as text, and
  # holds 6,144 characters.
  ReadPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Roles: [{Ref: ControllerRole}]
      PolicyDocument:
        Fn::Sub: |
          {"Version": "2012-10-17", "Statement": [
            {"Sid": "ReadThisRegion", "Effect": "Allow", "Resource": "*",
             "Action": ["ec2:DescribeCapacityReservations", "ec2:DescribeImages", "ec2:DescribeInstances",
                        "ec2:DescribeInstanceStatus", "ec2:DescribeInstanceTypeOfferings", "ec2:DescribeInstanceTypes",
                        "ec2:DescribeLaunchTemplates", "ec2:DescribePlacementGroups", "ec2:DescribeSecurityGroups",
                        "ec2:DescribeSpotPriceHistory", "ec2:DescribeSubnets"],
             "Condition": {"StringEquals": {"aws:RequestedRegion": "${AWS::Region}"}}},
            {"Sid": "ReadPricesAndProfiles", "Effect": "Allow", "Resource": "*",
             "Action": ["pricing:GetProducts", "iam:GetInstanceProfile", "iam:ListInstanceProfiles"]},
            {"Sid": "ReadPublicImageIds", "Effect": "Allow", "Action": "ssm:GetParameter",
             "Resource": "arn:${AWS::Partition}:ssm:${AWS::Region}::parameter/aws/service/*"},
            {"Sid": "ReadTheCluster", "Effect": "Allow", "Action": "eks:DescribeCluster",
             "Resource": "arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:cluster/${ClusterName}"},
            {"Sid": "ReadZonalShifts", "Effect": "Allow", "Action": "arc-zonal-shift:GetManagedResource", "Resource": "*",
             "Condition": {"StringEquals": {"arc-zonal-shift:ResourceIdentifier":
               "arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:cluster/${ClusterName}"}}},
            {"Sid": "ReadInterruptions", "Effect": "Allow", "Resource": "${Queue.Arn}",
             "Action": ["sqs:GetQueueUrl", "sqs:ReceiveMessage", "sqs:DeleteMessage", "sqs:GetQueueAttributes"]},
            {"Sid": "CheckTheAccount", "Effect": "Allow", "Resource": "*",
             "Action": ["events:DescribeRule", "events:ListRuleNamesByTarget", "iam:GetRole",
                        "servicequotas:GetServiceQuota"]},
            {"Sid": "CheckOwnPermissions", "Effect": "Allow", "Action": "iam:SimulatePrincipalPolicy",
             "Resource": "${ControllerRole.Arn}"},
            {"Sid": "CheckAccessEntries", "Effect": "Allow", "Action": "eks:DescribeAccessEntry",
             "Resource": "arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:access-entry/${ClusterName}/*"}]}

  LaunchPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Roles: [{Ref: ControllerRole}]
      PolicyDocument:
        Fn::Sub: |
          {"Version": "2012-10-17", "Statement": [
            {"Sid": "LaunchIntoWhatExists", "Effect": "Allow", "Action": ["ec2:CreateFleet", "ec2:RunInstances"],
             "Resource": ["arn:${AWS::Partition}:ec2:${AWS::Region}::image/*",
                          "arn:${AWS::Partition}:ec2:${AWS::Region}::snapshot/*",
                          "arn:${AWS::Partition}:ec2:${AWS::Region}:*:subnet/*",
                          "arn:${AWS::Partition}:ec2:${AWS::Region}:*:security-group/*",
                          "arn:${AWS::Partition}:ec2:${AWS::Region}:*:capacity-reservation/*",
                          "arn:${AWS::Partition}:ec2:${AWS::Region}:*:placement-group/*"]},
            {"Sid": "UseOwnTemplates", "Effect": "Allow",
             "Action": ["ec2:CreateFleet", "ec2:RunInstances", "ec2:DeleteLaunchTemplate"],
             "Resource": "arn:${AWS::Partition}:ec2:${AWS::Region}:*:launch-template/*",
             "Condition": {"StringEquals": {"aws:ResourceTag/kubernetes.io/cluster/${ClusterName}": "owned"},
                           "StringLike": {"aws:ResourceTag/karpenter.sh/nodepool": "*"}}},
            {"Sid": "CreateOnlyTagged", "Effect": "Allow",
             "Action": ["ec2:CreateFleet", "ec2:RunInstances", "ec2:CreateLaunchTemplate"],
             "Resource": ["arn:${AWS::Partition}:ec2:${AWS::Region}:*:fleet/*",
                          "arn:${AWS::Partition}:ec2:${AWS::Region}:*:instance/*",
                          "arn:${AWS::Partition}:ec2:${AWS::Region}:*:launch-template/*",
                          "arn:${AWS::Partition}:ec2:${AWS::Region}:*:network-interface/*",
                          "arn:${AWS::Partition}:ec2:${AWS::Region}:*:spot-instances-request/*",
                          "arn:${AWS::Partition}:ec2:${AWS::Region}:*:volume/*"],
             "Condition": {"StringEquals": {"aws:RequestTag/kubernetes.io/cluster/${ClusterName}": "owned",
                                            "aws:RequestTag/eks:eks-cluster-name": "${ClusterName}"},
                           "StringLike": {"aws:RequestTag/karpenter.sh/nodepool": "*"}}},
            {"Sid": "TagWhileCreating", "Effect": "Allow", "Action": "ec2:CreateTags",
             "Resource": ["arn:${AWS::Partition}:ec2:${AWS::Region}:*:fleet/*",
                          "arn:${AWS::Partition}:ec2:${AWS::Region}:*:instance/*",
                          "arn:${AWS::Partition}:ec2:${AWS::Region}:*:launch-template/*",
                          "arn:${AWS::Partition}:ec2:${AWS::Region}:*:network-interface/*",
                          "arn:${AWS::Partition}:ec2:${AWS::Region}:*:spot-instances-request/*",
                          "arn:${AWS::Partition}:ec2:${AWS::Region}:*:volume/*"],
             "Condition": {"StringEquals": {"aws:RequestTag/kubernetes.io/cluster/${ClusterName}": "owned",
                                            "aws:RequestTag/eks:eks-cluster-name": "${ClusterName}",
                                            "ec2:CreateAction": ["CreateFleet", "RunInstances", "CreateLaunchTemplate"]},
                           "StringLike": {"aws:RequestTag/karpenter.sh/nodepool": "*"}}},
            {"Sid": "NameOwnInstances", "Effect": "Allow", "Action": "ec2:CreateTags",
             "Resource": "arn:${AWS::Partition}:ec2:${AWS::Region}:*:instance/*",
             "Condition": {"StringEquals": {"aws:ResourceTag/kubernetes.io/cluster/${ClusterName}": "owned"},
                           "StringLike": {"aws:ResourceTag/karpenter.sh/nodepool": "*"},
                           "StringEqualsIfExists": {"aws:RequestTag/eks:eks-cluster-name": "${ClusterName}"},
                           "ForAllValues:StringEquals":
                             {"aws:TagKeys": ["Name", "karpenter.sh/nodeclaim", "eks:eks-cluster-name"]}}},
            {"Sid": "TerminateOwnInstances", "Effect": "Allow", "Action": "ec2:TerminateInstances",
             "Resource": "arn:${AWS::Partition}:ec2:${AWS::Region}:*:instance/*",
             "Condition": {"StringEquals": {"aws:ResourceTag/kubernetes.io/cluster/${ClusterName}": "owned"},
                           "StringLike": {"aws:ResourceTag/karpenter.sh/nodepool": "*"}}}]}

  InstanceProfilePolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Roles: [{Ref: ControllerRole}]
      PolicyDocument:
        Fn::Sub:
        - |
          {"Version": "2012-10-17", "Statement": [
            {"Sid": "PassNodeRoles", "Effect": "Allow", "Action": "iam:PassRole", "Resource": ["${NodeRoles}"],
             "Condition": {"StringEquals": {"iam:PassedToService": ["ec2.amazonaws.com", "ec2.amazonaws.com.cn"]}}},
            {"Sid": "CreateOnlyTaggedProfiles", "Effect": "Allow", "Action": "iam:CreateInstanceProfile",
             "Resource": "arn:${AWS::Partition}:iam::${AWS::AccountId}:instance-profile/*",
             "Condition": {"StringEquals": {"aws:RequestTag/kubernetes.io/cluster/${ClusterName}": "owned",
                                            "aws:RequestTag/eks:eks-cluster-name": "${ClusterName}",
                                            "aws:RequestTag/topology.kubernetes.io/region": "${AWS::Region}"},
                           "StringLike": {"aws:RequestTag/karpenter.k8s.aws/ec2nodeclass": "*"}}},
            {"Sid": "TagOwnProfiles", "Effect": "Allow", "Action": "iam:TagInstanceProfile",
             "Resource": "arn:${AWS::Partition}:iam::${AWS::AccountId}:instance-profile/*",
             "Condition": {"StringEquals": {"aws:ResourceTag/kubernetes.io/cluster/${ClusterName}": "owned",
                                            "aws:ResourceTag/topology.kubernetes.io/region": "${AWS::Region}",
                                            "aws:RequestTag/kubernetes.io/cluster/${ClusterName}": "owned",
                                            "aws:RequestTag/eks:eks-cluster-name": "${ClusterName}",
                                            "aws:RequestTag/topology.kubernetes.io/region": "${AWS::Region}"},
                           "StringLike": {"aws:ResourceTag/karpenter.k8s.aws/ec2nodeclass": "*",
                                          "aws:RequestTag/karpenter.k8s.aws/ec2nodeclass": "*"}}},
            {"Sid": "ChangeOwnProfiles", "Effect": "Allow",
             "Action": ["iam:AddRoleToInstanceProfile", "iam:RemoveRoleFromInstanceProfile", "iam:DeleteInstanceProfile"],
             "Resource": "arn:${AWS::Partition}:iam::${AWS::AccountId}:instance-profile/*",
             "Condition": {"StringEquals": {"aws:ResourceTag/kubernetes.io/cluster/${ClusterName}": "owned",
                                            "aws:ResourceTag/topology.kubernetes.io/region": "${AWS::Region}"},
                           "StringLike": {"aws:ResourceTag/karpenter.k8s.aws/ec2nodeclass": "*"}}}]}
        - NodeRoles:
            Fn::If: [CreatesNodeRole, {Fn::GetAtt: [NodeRole, Arn]}, {Fn::Join: ['", "', {Ref: NodeRoleArns}]}]

  GroupsPolicy:
    Type: AWS::IAM::ManagedPolicy
    Condition: ScalesGroups
    Properties:
      Roles: [{Ref: ControllerRole}]
      PolicyDocument:
        Fn::Sub: |
          {"Version": "2012-10-17", "Statement": [
            {"Sid": "ReadGroups", "Effect": "Allow", "Resource": "*",
             "Action": ["autoscaling:DescribeAutoScalingGroups", "autoscaling:DescribeLaunchConfigurations",
                        "autoscaling:DescribeScalingActivities", "ec2:DescribeLaunchTemplateVersions"]},
            {"Sid": "ReadManagedGroups", "Effect": "Allow", "Action": "eks:DescribeNodegroup",
             "Resource": "arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:nodegroup/${ClusterName}/*"},
            {"Sid": "ResizeOwnGroups", "Effect": "Allow", "Resource": "*",
             "Action": ["autoscaling:LaunchInstances", "autoscaling:SetDesiredCapacity",
                        "autoscaling:TerminateInstanceInAutoScalingGroup"],
             "Condition": {"StringLike": {"aws:ResourceTag/k8s.io/cluster-autoscaler/${ClusterName}": "*"}}}]}

  Queue:
    Type: AWS::SQS::Queue
    Properties:
      QueueName: {Fn::If: [DefaultQueueName, {Ref: ClusterName}, {Ref: QueueName}]}
      MessageRetentionPeriod: 300
      SqsManagedSseEnabled: true

  QueuePolicy:
    Type: AWS::SQS::QueuePolicy
    Properties:
      Queues: [{Ref: Queue}]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          # A message can drain a node, so only the two rules may send one.
          - Effect: Allow
            Action: sqs:SendMessage
            Principal: {Service: events.amazonaws.com}
            Resource: {Fn::GetAtt: [Queue, Arn]}
            Condition:
              ArnEquals:
                aws:SourceArn: [{Fn::GetAtt: [InstanceEvents, Arn]}, {Fn::GetAtt: [HealthEvents, Arn]}]
          - Effect: Deny
            Action: sqs:*
            Principal: "*"
            Resource: {Fn::GetAtt: [Queue, Arn]}
            Condition:
              Bool: {aws:SecureTransport: false}

  InstanceEvents:
    Type: AWS::Events::Rule
    Properties:
      EventPattern:
        source: [aws.ec2]
        detail-type:
          - EC2 Spot Instance Interruption Warning
          - EC2 Instance Rebalance Recommendation
          - EC2 Instance State-change Notification
          - EC2 Capacity Reservation Instance Interruption Warning
      Targets: [{Id: queue, Arn: {Fn::GetAtt: [Queue, Arn]}}]

  HealthEvents:
    Type: AWS::Events::Rule
    Properties:
      EventPattern:
        source: [aws.health]
        detail-type: [AWS Health Event]
      Targets: [{Id: queue, Arn: {Fn::GetAtt: [Queue, Arn]}}]

Outputs:
  ControllerRoleArn:
    Description: With IRSA, the value of the ServiceAccount's eks.amazonaws.com/role-arn annotation.
    Value: {Fn::GetAtt: [ControllerRole, Arn]}
  NodeRoleName:
    Condition: CreatesNodeRole
    Description: The role of an EC2NodeClass.
    Value: {Ref: NodeRole}
  QueueName:
    Description: The chart's settings.interruptionQueue.
    Value: {Fn::GetAtt: [Queue, QueueName]}
