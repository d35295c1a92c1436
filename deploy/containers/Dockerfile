# From the root of the checkout:
#   docker build -f deploy/containers/Dockerfile -t gpuflow .
# CUDA's compiler comes from wheels and the driver from the host, so no CUDA base image is needed.
FROM python:3.12-slim-bookworm

# cuda13 needs driver 580 and compute capability 7.5. Older machines take cuda12.
ARG CUDA=cuda13

# rasterio's wheel needs libexpat.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends libexpat1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home gpuflow

COPY pyproject.toml README.md /src/
COPY requirements /src/requirements
COPY gpukernels /src/gpukernels
COPY workflows/gpuflow /src/workflows/gpuflow
RUN pip install --no-cache-dir --constraint "/src/requirements/${CUDA}.lock" "/src[all,${CUDA}]"

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
WORKDIR /data
ENTRYPOINT ["gpuflow"]
CMD ["--help"]
