# docs/serving.md describes this image. With a base that has no Triton, such as
# debian:bookworm-slim, the embedded one is installed.
ARG BASE=nvcr.io/nvidia/tritonserver:26.07-py3

FROM ${BASE} AS system
# NVIDIA's image names DALI's packages here, and their older versions would outrank ours.
ENV PYTHONPATH=
# GPU kernels compile at the first start, so gcc and Python.h stay. Versions follow the base.
# hadolint ignore=DL3008
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates curl gcc libc6-dev python3 python3-dev tini \
    && rm -rf /var/lib/apt/lists/*


FROM system AS dependencies
# hadolint ignore=DL3008
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        g++ python3-venv \
    && rm -rf /var/lib/apt/lists/*
# pip's own settings, for a mirror or another build of torch. PyPI's is the CUDA build.
ARG PIP_CERT
ARG PIP_EXTRA_INDEX_URL
ARG PIP_FIND_LINKS
ARG PIP_INDEX_URL
WORKDIR /source
COPY pyproject.toml constraints.txt deploy/image/requirements.py ./
# The system's Python is the one that Triton's Python backend is linked with.
RUN /usr/bin/python3 -m venv /opt/headrace \
    && /usr/bin/python3 requirements.py > requirements.txt \
    && /opt/headrace/bin/pip install --no-cache-dir \
        --constraint constraints.txt --requirement requirements.txt


# Apart from the dependencies, so that a change to the source leaves their gigabytes as they are.
FROM dependencies AS package
ARG PIP_CERT
ARG PIP_EXTRA_INDEX_URL
ARG PIP_FIND_LINKS
ARG PIP_INDEX_URL
COPY CMakeLists.txt README.md ./
COPY backend backend
COPY client client
RUN /opt/headrace/bin/pip install --no-cache-dir --no-deps --root /installed .


FROM system
RUN useradd --uid 10001 --user-group --no-log-init --home-dir /tmp headrace \
    && install --directory --owner headrace --group headrace /data
COPY --from=dependencies /opt/headrace /opt/headrace
COPY --from=package /installed/opt/headrace /opt/headrace
COPY deploy/image/entrypoint.sh /usr/local/bin/headrace-entrypoint
# 8080 is where SageMaker looks for the gateway.
ENV PATH=/opt/headrace/bin:${PATH} \
    HEADRACE_HOST=0.0.0.0 \
    HEADRACE_OPENAI_PORT=8080 \
    HF_HOME=/data/huggingface \
    HF_MODULES_CACHE=/tmp/huggingface-modules \
    TRITON_CACHE_DIR=/data/kernels
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8000 8001 8002 8080
# The start may include a download.
HEALTHCHECK --interval=15s --timeout=15s --start-period=30m \
    CMD ["sh", "-c", "curl --silent --show-error --fail-with-body --noproxy '*' http://127.0.0.1:${SAGEMAKER_BIND_TO_PORT:-$HEADRACE_OPENAI_PORT}/health || exit 1"]
ENTRYPOINT ["tini", "-s", "--", "headrace-entrypoint"]
CMD ["serve"]
