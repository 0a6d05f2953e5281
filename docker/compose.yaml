# A coordinator, a worker, Prometheus and Grafana on one machine. Run docker/init first.
# The worker offers CPUs; add `-f compose.gpu.yaml` for GPUs.
name: dsv

x-dsv: &dsv
  user: ${DSV_USER:?run docker/init}
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  tmpfs: [/tmp]
  environment: {HOME: /tmp, USER: dsv}
  # At the same path as on the host, so that a job's paths mean the same everywhere.
  volumes: ["${DSV_STORAGE:?run docker/init}:${DSV_STORAGE}"]

services:
  coordinator:
    <<: *dsv
    image: dsv-coordinator:${DSV_VERSION:-latest}
    build: {context: .., dockerfile: docker/Dockerfile, target: coordinator}
    command:
      - dsv-coordinator
      - --state-dir=${DSV_STORAGE}/coordinator
      - --root=${DSV_STORAGE}
      - --listen=0.0.0.0:7470
      - --http-listen=0.0.0.0:7471
      - --tokens-file=/run/secrets/tokens
      - --tls-cert=/run/secrets/tls.crt
      - --tls-key=/run/secrets/tls.key
    secrets: [tokens, tls.crt, tls.key]
    ports: ["127.0.0.1:7470:7470", "127.0.0.1:7471:7471"]

  worker:
    <<: *dsv
    image: dsv-worker:${DSV_VERSION:-latest}
    build: {context: .., dockerfile: docker/Dockerfile, target: worker}
    command:
      - dsv-worker
      - --coordinator=coordinator:7470
      - --worker-id=worker
      - --address=127.0.0.1
      - --cpu-slots=2
      - --token-file=/run/secrets/worker-token
      - --tls-ca=/run/secrets/tls.crt
      # Metrics alone, on a port that is not published.
      - --http-listen=0.0.0.0:7472
      - --http-insecure
      - --grace-seconds=280
    # The last two are passed on if they are set.
    environment: [HOME=/tmp, USER=dsv, HF_TOKEN, WANDB_API_KEY]
    secrets: [worker-token, tls.crt]
    shm_size: 8gb
    stop_grace_period: 5m
    depends_on: [coordinator]

  prometheus:
    image: docker.io/prom/prometheus:v2.53.0
    restart: unless-stopped
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../deploy/prometheus/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    secrets: [viewer-token, tls.crt]

  grafana:
    image: docker.io/grafana/grafana:11.1.0
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/viewer-token
    volumes:
      - ./grafana-datasource.yaml:/etc/grafana/provisioning/datasources/dsv.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/dsv.yaml:ro
      - ../deploy/grafana:/etc/grafana/dashboards:ro
    secrets: [viewer-token]
    ports: ["127.0.0.1:3000:3000"]

volumes:
  prometheus:

secrets:
  tokens: {file: secrets/tokens}
  viewer-token: {file: secrets/viewer-token}
  worker-token: {file: secrets/worker-token}
  tls.crt: {file: secrets/tls.crt}
  tls.key: {file: secrets/tls.key}
