# From the repository's root:
#   docker build -f docker/Dockerfile --target coordinator -t dsv-coordinator:$(scripts/version) .
#   docker build -f docker/Dockerfile --target worker -t dsv-worker:$(scripts/version) .

# Any image of Debian 12. It needs no CUDA: the libraries come with PyTorch, and
# the container runtime supplies the driver.
ARG BASE=docker.io/library/debian:12-slim

FROM ${BASE} AS build
ARG DSV_CUDA=1
WORKDIR /src
COPY requirements requirements
COPY scripts/setup scripts/
COPY scripts/lib/environment.sh scripts/lib/
RUN scripts/setup package
COPY . .
RUN scripts/package

# `--build-context packages=dist` takes what scripts/package has already built, and skips the above.
FROM scratch AS packages
COPY --from=build /src/dist /

# dsv-coordinator and dsv.
FROM ${BASE} AS coordinator
COPY --from=packages /dsv_*.deb /tmp/
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates /tmp/dsv_*.deb \
 && rm -r /var/lib/apt/lists/* /tmp/*.deb \
 && useradd --uid 10001 --user-group --create-home --home-dir /var/lib/dsv dsv
USER 10001:10001
WORKDIR /var/lib/dsv
EXPOSE 7470 7471
CMD ["dsv-coordinator", "--state-dir", "/var/lib/dsv"]

# Adds dsv-worker, dsv-trainer and Python, so `dsv prepare` and `dsv train` run here too. Without
# libibverbs, NCCL would fall back from RDMA to TCP.
FROM coordinator AS worker
USER 0:0
COPY --from=packages /dsv-worker_*.deb /tmp/
RUN apt-get update \
 && PIP_NO_CACHE_DIR=1 apt-get install -y --no-install-recommends /tmp/dsv-worker_*.deb \
      libibverbs1 ibverbs-providers \
 && rm -r /var/lib/apt/lists/* /tmp/*.deb
# NVIDIA_VISIBLE_DEVICES stays unset, so that a pod that asks for no GPU gets none.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# Python's libraries ask for the user's name, which `docker run --user` need not have.
ENV USER=dsv
USER 10001:10001
EXPOSE 7472
CMD ["dsv-worker"]
