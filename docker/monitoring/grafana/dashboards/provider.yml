apiVersion: 1

providers:
  - name: batchfeed
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
