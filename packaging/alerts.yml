groups:
  - name: hafleet
    rules:
      - alert: HafleetHoldBroken
        expr: hafleet_rows_drifted > 0
        for: 30s
        labels: {severity: page}
        annotations:
          summary: "{{ $value }} held rows on {{ $labels.node }} are taking traffic"
      - alert: HafleetEntryBroken
        expr: hafleet_entries_drifted > 0
        for: 30s
        labels: {severity: page}
        annotations:
          summary: "{{ $value }} held entries of maps or ACLs on {{ $labels.node }} are not as held"
      - alert: HafleetNodeUnseen
        expr: hafleet_rows_unknown > 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.node }} cannot be seen, so a reload there would not be repaired"
      - alert: HafleetNodeTrouble
        expr: hafleet_node_trouble > 0
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.node }} is not as its change wants it; see the watcher's log"
      - alert: HafleetStoreDown
        expr: hafleet_store_up == 0
        for: 30s
        labels: {severity: page}
        annotations:
          summary: "The watcher of {{ $labels.fleet }} cannot use its store, and is not repairing"
      - alert: HafleetWatcherGone
        expr: absent(hafleet_store_up)
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "No hafleet watcher is being scraped"
      - alert: HafleetExposure
        expr: increase(hafleet_exposure_seconds_total[10m]) > 5
        labels: {severity: ticket}
        annotations:
          summary: "Holds on {{ $labels.node }} lapsed for up to {{ $value }}s in ten minutes"
      - alert: HafleetNoHeadroom
        expr: hafleet_headroom_ratio <= 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "What stands in for the holds in {{ $labels.fleet }} is at its limit; see the watcher's log"
      - alert: HafleetChangeOverdue
        expr: hafleet_change_overdue == 1
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.change }} is still open past its expiry"
