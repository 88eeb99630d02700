# Prometheus alert rules for Dovetail. docs/troubleshooting.md says what to do about each.
groups:
  - name: dovetail
    rules:
      - alert: DovetailHasNoLeader
        expr: absent(leader_election_master_status == 1 and on (job, instance) dovetail_build_info)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No Dovetail replica is acting, so no node is launched or removed.
      - alert: DovetailIsNotSynced
        expr: karpenter_cluster_state_synced == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not finished reading the cluster."
      - alert: DovetailPodsAreWaiting
        expr: max by (reason) (dovetail_pods_waiting{reason!="node_starting"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} pods get no node ({{ $labels.reason }}). Run `dovetail explain pod NAME`."
      - alert: DovetailNodesAreNotJoining
        expr: sum by (nodepool) (increase(karpenter_nodeclaims_disrupted_total{reason=~"launch_timeout|registration_timeout"}[30m])) > 1
        labels: {severity: critical}
        annotations:
          summary: "Instances of NodePool {{ $labels.nodepool }} fail to launch or to join."
      - alert: DovetailPoolIsNotReady
        expr: max by (name) (operator_nodepool_status_condition_count{type="Ready", status!="True"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "NodePool {{ $labels.name }} is not Ready, and launches nothing."
      - alert: DovetailPoolIsNearItsLimit
        expr: max by (nodepool, resource_type) (karpenter_nodepools_usage / (karpenter_nodepools_limit > 0)) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "NodePool {{ $labels.nodepool }} uses {{ $value | humanizePercentage }} of its {{ $labels.resource_type }} limit."
      - alert: DovetailDrainIsStuck
        expr: max by (name) (operator_nodeclaim_termination_current_time_seconds) > 3600
        labels: {severity: warning}
        annotations:
          summary: "NodeClaim {{ $labels.name }} has been terminating for {{ $value | humanizeDuration }}."
      - alert: DovetailLoopIsFailing
        expr: |
          sum by (controller) (rate(controller_runtime_reconcile_errors_total[10m]) and on (job, instance) dovetail_build_info)
            / sum by (controller) (rate(controller_runtime_reconcile_total[10m]) and on (job, instance) dovetail_build_info) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Most steps of the {{ $labels.controller }} loop fail. Its log says why."
