apiVersion: 1
providers:
  - name: splitwire
    type: file
    options:
      path: /etc/grafana/dashboards
