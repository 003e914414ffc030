# Two example actors -> a collector -> Arrow files, and NATS JetStream -> a shard stage.
#
#   docker compose up
#   docker compose exec collector collector status --watch
#   docker compose exec shard collector inspect /data/shards

name: collector

x-image: &image
  build:
    context: .
    dockerfile: deploy/Dockerfile
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  # Longer than the collector's drain timeout, and than the 30 s for which an actor flushes.
  stop_grace_period: 45s

services:
  nats:
    image: nats:2.10-alpine
    command: [nats-server, --jetstream, --store_dir=/data, --addr=0.0.0.0, --port=4222, --http_port=8222]
    volumes: ["nats:/data"]
    ports: ["127.0.0.1:4222:4222"]
    restart: unless-stopped
    stop_grace_period: 45s
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:8222/healthz"]
      interval: 2s

  collector:
    <<: *image
    command:
      - serve
      - --listen=tcp://0.0.0.0:7776
      - --insecure  # no keys: only this file's network and loopback can reach it
      - --http=0.0.0.0:9464
      - --spool=/data/spool
      - --sink=arrow:/data/arrow
      - --sink=nats://nats:4222?format=2&reclaim
      - --drain-timeout=30
    volumes: ["collector:/data"]
    ports: ["127.0.0.1:7776:7776", "127.0.0.1:9464:9464"]
    depends_on:
      nats: {condition: service_healthy}

  actor:
    <<: *image
    entrypoint: [python, /examples/actor.py]
    environment:
      COLLECTOR_URL: tcp://collector:7776
    volumes: ["./examples:/examples:ro"]
    deploy: {replicas: 2}
    healthcheck: {disable: true}
    # Compose stops services in the reverse order, so the collector outlives its actors.
    depends_on:
      collector: {condition: service_healthy}

  shard:
    <<: *image
    command: [shard, "nats://nats:4222", --name=shard, --follow, --shard-size=128, --out=/data/shards]
    volumes: ["shards:/data"]
    healthcheck: {disable: true}
    depends_on:
      nats: {condition: service_healthy}

volumes:
  nats:
  collector:
  shards:
