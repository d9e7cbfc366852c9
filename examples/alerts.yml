# Prometheus alert rules for the metrics of `kubexm status --prometheus`.
#
# They expect that every few minutes something runs
#   kubexm status -f cluster.yaml --prometheus -o /var/lib/prometheus/node-exporter/kubexm.prom
# and that node_exporter serves that folder. A run that cannot look leaves the file as it was, which
# KubexmStatusStale notices.
groups:
  - name: kubexm
    rules:
      - alert: KubexmClusterUnhealthy
        expr: kubexm_healthy == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.cluster }} is not healthy; `kubexm status` says why"

      - alert: KubexmStatusStale
        expr: time() - kubexm_status_timestamp_seconds > 30 * 60
        labels: {severity: warning}
        annotations:
          summary: "The status of {{ $labels.cluster }} is over 30 minutes old"

      # With several clusters, repeat this rule with each one's {cluster="NAME"}.
      - alert: KubexmStatusAbsent
        expr: absent(kubexm_status_timestamp_seconds)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "No metrics of kubexm arrive"

      # Twice the default etcd.backupPeriod, and an hour.
      - alert: KubexmBackupOld
        expr: time() - kubexm_backup_timestamp_seconds > 49 * 3600
        labels: {severity: critical}
        annotations:
          summary: "The last good backup of {{ $labels.cluster }} is over 49 hours old"

      # kubexm neither backs up nor reports an external etcd, so such a cluster is left out.
      - alert: KubexmBackupAbsent
        expr: count by (cluster) (kubexm_etcd_healthy) unless on (cluster) kubexm_backup_timestamp_seconds
        for: 2h
        labels: {severity: critical}
        annotations:
          summary: "No host of {{ $labels.cluster }} knows of a backup"

      - alert: KubexmTimerDisabled
        expr: kubexm_timer_enabled == 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.timer }} is off on {{ $labels.host }}; `kubexm create` starts it"

      - alert: KubexmTimerFailed
        expr: kubexm_timer_failed == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.timer }} failed on {{ $labels.host }}; its journal says why"

      - alert: KubexmCertificateExpiring
        expr: kubexm_certificate_expiry_timestamp_seconds{kind="leaf"} - time() < 30 * 86400
        labels: {severity: critical}
        annotations:
          summary: "A certificate on {{ $labels.host }} has under 30 days left; run `kubexm certs renew`"

      - alert: KubexmCAExpiring
        expr: min by (cluster) (kubexm_certificate_expiry_timestamp_seconds{kind="ca"}) - time() < 90 * 86400
        labels: {severity: warning}
        annotations:
          summary: "A CA of {{ $labels.cluster }} has under 90 days left; reissue or rotate it"

      - alert: KubexmNodeNotReady
        expr: kubexm_node_ready == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }} is not Ready"

      - alert: KubexmNodeLeftCordoned
        expr: kubexm_node_cordoned == 1
        for: 12h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }} has been cordoned for 12 hours"

      - alert: KubexmNodeUnderPressure
        expr: kubexm_node_pressures > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }} is short of memory, disk or process IDs"

      - alert: KubexmChangesPending
        expr: kubexm_pending_changes > 0
        for: 24h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.cluster }} has differed from its file for a day"

      - alert: KubexmEtcdNearQuota
        expr: kubexm_etcd_size_bytes / kubexm_etcd_quota_bytes > 0.8
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "etcd on {{ $labels.host }} is over 80% of its quota; run `kubexm etcd defrag`"
