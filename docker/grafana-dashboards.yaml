apiVersion: 1
providers:
  - {name: dsv, type: file, options: {path: /etc/grafana/dashboards}}
