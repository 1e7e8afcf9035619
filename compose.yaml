# The dev stack: a server, a producer of tokenised sentences, and two trainers that share its queue.
name: batchfeed

x-build: &build
  context: .
  args:
    BASE_IMAGE: ${BASE_IMAGE:-python:3.13-slim}

x-worker: &worker
  build: *build
  init: true
  environment:
    BATCHFEED_URL: http://server:8750
  depends_on:
    server:
      condition: service_healthy
  healthcheck:
    disable: true

services:
  server:
    build: *build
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

volumes:
  data:
