# From the repository's root:
#   docker build -f deploy/Dockerfile --target cpu -t pissa-serve:cpu .
#   docker build -f deploy/Dockerfile --target gpu --build-arg GPU_BASE=IMAGE -t pissa-serve:gpu .
# Python packages are pinned in deploy/constraints.txt.

# NVIDIA's PyTorch image, which has torch and a Transformer Engine built for it. The gpu target needs this.
# Name one release, whose torch is newer than 2.10.0a0: that of 25.12 and earlier is too old.
ARG GPU_BASE=scratch

FROM python:3.12.12-slim-bookworm AS wheel
WORKDIR /source
COPY pyproject.toml README.md ./
COPY clients clients
COPY service service
COPY actors actors
COPY deploy/constraints.txt /wheel/constraints.txt
RUN pip install --no-cache-dir --constraint /wheel/constraints.txt hatchling \
    && pip wheel --no-cache-dir --no-deps --no-build-isolation --wheel-dir /wheel .

FROM ${GPU_BASE} AS gpu
# The base's own packages were built together, so our pins leave them out. Its torch must never be replaced.
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip list --format=freeze >/tmp/base.txt \
    && sed 's/==.*/==/; s/[-_]/./g; s/^/^/' /tmp/base.txt | grep -vif - /wheel/constraints.txt >/tmp/constraints.txt \
    && grep '^torch==' /tmp/base.txt >>/tmp/constraints.txt \
    && pip install --no-cache-dir --constraint /tmp/constraints.txt "$(echo /wheel/*.whl)[postgres]" \
    && useradd --create-home --uid 10001 pissa
USER 10001
WORKDIR /home/pissa
ENV HOME=/home/pissa RAY_USAGE_STATS_ENABLED=0
EXPOSE 8000
CMD ["pissa", "serve", "--host", "0.0.0.0"]

FROM python:3.12.12-slim-bookworm AS cpu
# PyTorch's index of CPU builds. Without it, the image also holds several gigabytes of CUDA libraries.
ARG TORCH_INDEX
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir --no-deps --constraint /wheel/constraints.txt torch ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} \
    && pip install --no-cache-dir --constraint /wheel/constraints.txt "$(echo /wheel/*.whl)[postgres]" \
    && useradd --create-home --uid 10001 pissa
USER 10001
WORKDIR /home/pissa
ENV HOME=/home/pissa RAY_USAGE_STATS_ENABLED=0
EXPOSE 8000
CMD ["pissa", "serve", "--host", "0.0.0.0"]
