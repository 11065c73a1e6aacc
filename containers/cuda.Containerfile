# For NVIDIA GPUs. The base has torch, vLLM, NCCL and a compiler. It is built for CUDA 13; for an older driver, give
# vLLM's CUDA 12 variant as BASE.
ARG BASE=docker.io/vllm/vllm-openai:v0.35.0
FROM ${BASE}

ARG PIP_INDEX_URL
ARG UV_DEFAULT_INDEX

# Without the verbs libraries, NCCL falls back from InfiniBand to sockets.
RUN apt-get update -qq \
    && apt-get install -y -qq --no-install-recommends ibverbs-providers libibverbs1 >/dev/null \
    && rm -rf /var/lib/apt/lists/*

COPY . /opt/baton-build
RUN /opt/baton-build/containers/add-packages

# The base's starts an API server.
ENTRYPOINT []
