# Perdure on one host. docs/operations.md has the details.
#
#   umask 077
#   for name in REDIS_PASSWORD RABBITMQ_PASSWORD PERDURE_TOKEN; do
#     echo "$name=$(openssl rand -hex 24)"
#   done > .env
#   docker compose up --scale decider=3 --scale worker=10
#
# To run your own app, add APP_IMAGE and APP to .env.

x-settings: &settings
  PERDURE_REDIS_URL: redis://:${REDIS_PASSWORD:?set it in .env}@redis:6379/0
  PERDURE_AMQP_URL: amqp://perdure:${RABBITMQ_PASSWORD:?set it in .env}@rabbitmq:5672/
  PERDURE_ARCHIVE_URL: ${ARCHIVE_URL:-/archive}
  PERDURE_ARCHIVE_AFTER: ${ARCHIVE_AFTER:-1d}
  PERDURE_LOG_FORMAT: json

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local # Unlike the default driver, it rotates the logs.

x-role: &role
  <<: *confined
  image: ${APP_IMAGE:-perdure}
  init: true
  read_only: true
  tmpfs: [/tmp]
  volumes: ["perdure-archive:/archive"]
  stop_grace_period: 35s # A worker drains for up to 25 s.
  environment:
    <<: *settings
    PERDURE_TELEMETRY_HOST: 0.0.0.0
    PERDURE_TELEMETRY_PORT: "9464"
  depends_on:
    coordinator: { condition: service_healthy }
  healthcheck: &readiness
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/readyz')"]
    interval: 10s
    timeout: 5s
    start_period: 30s

services:
  redis:
    <<: *confined
    image: redis:8
    user: redis
    command: >-
      redis-server
      --requirepass ${REDIS_PASSWORD:?set it in .env}
      --appendonly yes
      --appendfsync always
      --maxmemory ${REDIS_MAXMEMORY:-2gb}
      --maxmemory-policy noeviction
      --save ""
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    volumes: ["perdure-redis:/data"]
    ports: ["127.0.0.1:${REDIS_PORT:-6379}:6379"]
    healthcheck:
      test: [CMD, redis-cli, -e, ping]
      interval: 5s
      start_period: 5m # PING fails until Redis has loaded its data.

  # RabbitMQ needs no volume, because all state is in Redis.
  rabbitmq:
    <<: *confined
    image: rabbitmq:4
    user: rabbitmq
    environment:
      RABBITMQ_DEFAULT_USER: perdure
      RABBITMQ_DEFAULT_PASS: ${RABBITMQ_PASSWORD:?set it in .env}
    ports: ["127.0.0.1:${RABBITMQ_PORT:-5672}:5672"]
    healthcheck:
      test: [CMD, rabbitmq-diagnostics, -q, check_port_connectivity]
      interval: 15s
      start_period: 1m

  coordinator:
    <<: *role
    image: perdure
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: [coordinator]
    depends_on:
      redis: { condition: service_healthy }
      rabbitmq: { condition: service_healthy }

  decider:
    <<: *role
    command: [decider, "${APP:-example/app.py}"]

  worker:
    <<: *role
    command: [worker, "${APP:-example/app.py}"]

  # All three roles in one process. docs/nodes.md has the command that runs it in their place.
  node:
    <<: *role
    command: [node, "${APP:-example/app.py}"]
    scale: 0
    depends_on:
      redis: { condition: service_healthy }
      rabbitmq: { condition: service_healthy }

  console:
    <<: *role
    command: [serve, --host, 0.0.0.0, --port, "8080"]
    environment:
      <<: *settings
      PERDURE_TOKEN: ${PERDURE_TOKEN:?set it in .env}
      PERDURE_TOKENS: "${PERDURE_TOKENS:-}" # NAME:ROLE:SECRET,... where ROLE is viewer or operator
    ports: ["127.0.0.1:${CONSOLE_PORT:-8080}:8080"]
    healthcheck:
      <<: *readiness
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/healthz')"]

volumes:
  perdure-archive:
  perdure-redis:
