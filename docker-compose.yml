# docs/deployment.md says how to let other nodes reach this.
services:
  collector:
    build: .
    environment:
      TRACE_DATABASE_URL: postgresql://trace@postgres/trace
      PGPASSWORD: ${POSTGRES_PASSWORD:-trace}
      TRACE_COLLECTOR_TOKEN: ${TRACE_COLLECTOR_TOKEN:-}
      TRACE_PERFETTO_URL: ${TRACE_PERFETTO_URL:-}
      TRACE_AUTO_CAPTURE: ${TRACE_AUTO_CAPTURE:-}
      TRACE_WEBHOOK_URL: ${TRACE_WEBHOOK_URL:-}
      TRACE_PUBLIC_URL: ${TRACE_PUBLIC_URL:-}
      TRACE_ALLOWED_HOSTS: ${TRACE_ALLOWED_HOSTS:-}
    ports:
      - ${TRACE_PUBLISH:-127.0.0.1:8470}:8470
    depends_on:
      postgres:
        condition: service_healthy
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import httpx; httpx.get('http://127.0.0.1:8470/healthz', trust_env=False).raise_for_status()
      interval: 10s
      timeout: 5s
      start_period: 30s
    init: true
    restart: unless-stopped

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: trace
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-trace}
    volumes:
      - traces:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, because during its first start Postgres answers on the socket too early.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=trace]
      interval: 3s
      timeout: 5s
      retries: 20
    restart: unless-stopped

volumes:
  traces:
