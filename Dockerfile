FROM python:3.12-slim AS build
COPY pyproject.toml README.md /src/
COPY client /src/client
COPY collector /src/collector
COPY migrations /src/migrations
RUN python -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir "/src[server]"

FROM python:3.12-slim
COPY --from=build /opt/venv /opt/venv
RUN install -d -o 10001 -g 10001 /data
USER 10001:10001
WORKDIR /data
ENV PATH=/opt/venv/bin:$PATH
ENV TRACE_HOST=0.0.0.0
EXPOSE 8470
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s CMD ["python", "-c", "import httpx, os; httpx.get('http://127.0.0.1:%s/healthz' % os.getenv('TRACE_PORT', 8470), trust_env=False).raise_for_status()"]
CMD ["trace-collector", "serve"]
