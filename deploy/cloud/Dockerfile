# The server for x86-64 CPUs, with MXNet and ONNX Runtime. Build it from the repository's root.
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS build

WORKDIR /source
COPY . ./
RUN python -m venv /opt/splitwire \
    && /opt/splitwire/bin/pip install --no-cache-dir --constraint constraints.txt --only-binary :all: \
        ".[cloud,mxnet]"

FROM ${BASE_IMAGE}

# MXNet's wheel needs these two. Debian keeps only the newest builds, so a pinned version would soon be gone.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 libquadmath0 \
    && rm -rf /var/lib/apt/lists/*

COPY --from=build /opt/splitwire /opt/splitwire
# All writes go to /tmp, so the root can be read-only.
ENV PATH=/opt/splitwire/bin:${PATH} \
    HOME=/tmp \
    NUMBA_CACHE_DIR=/tmp/numba

# The check must leave nothing of root's in /tmp.
RUN useradd --uid 1000 --home-dir /tmp splitwire && HOME=/root NUMBA_CACHE_DIR=/root/numba splitwire doctor

USER 1000:1000
EXPOSE 50051 9464
ENTRYPOINT ["splitwire"]
CMD ["serve", "/models", "--listen=0.0.0.0:50051", "--metrics-listen=0.0.0.0:9464", "--log-format=json", \
    "--tls-cert=/etc/splitwire/tls/tls.crt", "--tls-key=/etc/splitwire/tls/tls.key", \
    "--tokens=/etc/splitwire/tokens/tokens"]
