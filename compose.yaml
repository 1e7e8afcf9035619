# The dev stack: a server, a producer of tokenised sentences, and two trainers that share its queue.
# `--profile cluster` adds two servers on Valkey behind a load balancer; `--profile monitoring` adds dashboards.
name: batchfeed

x-build: &build
  context: .
  args:
    BASE_IMAGE: ${BASE_IMAGE:-python:3.13-slim}

# Ports are published on loopback only. If BATCHFEED_TOKEN is set, callers must send it all the same.
x-access: &access
  BATCHFEED_TOKEN: ${BATCHFEED_TOKEN:-}
  BATCHFEED_ALLOW_ANONYMOUS: "true"

x-worker: &worker
  build: *build
  init: true
  environment:
    BATCHFEED_URL: http://server:8750
    BATCHFEED_TOKEN: ${BATCHFEED_TOKEN:-}
  depends_on:
    server:
      condition: service_healthy
  healthcheck:
    disable: true

x-cluster-server: &cluster-server
  profiles: [cluster]
  build: *build
  restart: unless-stopped
  environment:
    <<: *access
    BATCHFEED_STORE: valkey://valkey:6379
  depends_on:
    valkey:
      condition: service_healthy

services:
  server:
    build: *build
    environment: *access
    ports:
      - 127.0.0.1:${BATCHFEED_PORT:-8750}:8750
    volumes:
      - data:/data

  producer:
    <<: *worker
    command: [python, examples/text_producer.py, examples/sentences.csv, --epochs, "5000"]

  trainer:
    <<: *worker
    command: [python, examples/text_trainer.py]
    deploy:
      replicas: 2

  valkey:
    profiles: [cluster]
    image: valkey/valkey:8.1
    command: [valkey-server, /etc/valkey.conf]
    restart: unless-stopped
    healthcheck:
      test: [CMD-SHELL, valkey-cli ping | grep -q PONG]
      interval: 2s
      start_period: 120s
    volumes:
      - ./docker/cluster/valkey.conf:/etc/valkey.conf:ro
      - valkey:/data

  server-a: *cluster-server
  server-b: *cluster-server

  balancer:
    profiles: [cluster]
    image: haproxy:3.0
    restart: unless-stopped
    environment:
      LISTEN: :8750
      SERVER_A: server-a:8750
      SERVER_B: server-b:8750
    ports:
      - 127.0.0.1:${BATCHFEED_CLUSTER_PORT:-8751}:8750
    volumes:
      - ./docker/cluster/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
    depends_on: [server-a, server-b]

volumes:
  data:
  valkey:
