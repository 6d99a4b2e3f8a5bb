# The service on CPUs, with PostgreSQL and an S3 server. Put the three secrets in deploy/.env, and then:
#   docker compose -f deploy/compose.yaml up --build
name: pissa

services:
  pissa:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: cpu
    command: [pissa, serve, --host, 0.0.0.0, --model, "${MODEL:-HuggingFaceTB/SmolLM2-135M}"]
    environment:
      PISSA_API_KEY: ${PISSA_API_KEY:?the administrator's key, which should begin with tml-}
      PISSA_DATABASE_URL: postgresql://pissa@postgres/pissa
      PGPASSWORD: ${POSTGRES_PASSWORD:?the database's password}
      PISSA_STORE: s3://pissa/store
      AWS_ENDPOINT_URL: http://s3:9000
      AWS_DEFAULT_REGION: us-east-1
      AWS_ACCESS_KEY_ID: pissa
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?the S3 server's secret, of at least 8 characters}
      HF_TOKEN:
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["home:/home/pissa"]
    shm_size: 1gb
    init: true
    restart: unless-stopped
    stop_grace_period: 90s
    healthcheck:
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:8000/readyz').raise_for_status()"]
      interval: 15s
      start_period: 10m
    depends_on:
      postgres: { condition: service_healthy }
      s3: { condition: service_healthy }

  postgres:
    image: postgres:15
    environment:
      POSTGRES_USER: pissa
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?the database's password}
    volumes: ["records:/var/lib/postgresql/data"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, pissa]
      interval: 2s
      retries: 30

  s3:
    # conda-forge's MinIO, which is the build that the tests run on.
    build:
      dockerfile_inline: |
        FROM mambaorg/micromamba:2
        RUN micromamba install --yes --name base --channel conda-forge minio-server curl && mkdir -p /home/mambauser/data/pissa
    command: [minio, server, /home/mambauser/data]
    environment:
      MINIO_ROOT_USER: pissa
      MINIO_ROOT_PASSWORD: ${S3_SECRET:?the S3 server's secret, of at least 8 characters}
      MINIO_UPDATE: "off"
      MINIO_BROWSER: "off"
    volumes: ["objects:/home/mambauser/data"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, /opt/conda/bin/curl, --fail, --silent, "http://127.0.0.1:9000/minio/health/cluster"]
      interval: 2s
      retries: 30

volumes:
  home:
  records:
  objects:
