# From the repository's root:
#   docker build -f deploy/Dockerfile --target cpu -t pissa-serve:cpu .
#   docker build -f deploy/Dockerfile --target gpu --build-arg GPU_BASE=IMAGE -t pissa-serve:gpu .

# NVIDIA's PyTorch image, which has torch and a Transformer Engine built for it. The gpu target needs this.
ARG GPU_BASE=scratch

FROM python:3.12-slim AS wheel
WORKDIR /source
COPY pyproject.toml README.md ./
COPY clients clients
COPY service service
COPY actors actors
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel .

FROM ${GPU_BASE} AS gpu
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir "$(echo /wheel/*.whl)[postgres]" \
    && useradd --create-home --uid 10001 pissa
USER 10001
WORKDIR /home/pissa
ENV HOME=/home/pissa RAY_USAGE_STATS_ENABLED=0
EXPOSE 8000
CMD ["pissa", "serve", "--host", "0.0.0.0"]

FROM python:3.12-slim AS cpu
# PyTorch's index of CPU builds. Without it, the image also holds several gigabytes of CUDA libraries.
ARG TORCH_INDEX
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir torch==2.13.0 ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} \
    && pip install --no-cache-dir "$(echo /wheel/*.whl)[postgres]" \
    && useradd --create-home --uid 10001 pissa
USER 10001
WORKDIR /home/pissa
ENV HOME=/home/pissa RAY_USAGE_STATS_ENABLED=0
EXPOSE 8000
CMD ["pissa", "serve", "--host", "0.0.0.0"]
