# From the repository's root: docker build --file deploy/Dockerfile --tag node-device-api:0.3.0 .
# The base needs glibc, for the driver's libraries, and python3 (3.11 or later) with venv, sh, grep and coreutils.
ARG BASE=python:3.13-slim

FROM $BASE AS build
COPY . /source
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --constraint /source/constraints.txt '/source[kubernetes]'
COPY deploy/image/ /opt/venv/bin/

FROM $BASE
LABEL org.opencontainers.image.version=0.3.0
COPY --from=build /opt/venv /opt/venv
# The last folder runs the driver's programs from the host's files, unless NVIDIA's runtime has put them into /usr/bin.
ENV PATH=/opt/venv/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/venv/bin/driver-programs
# The operator's pod for feature discovery leaves it to the image to ask NVIDIA's runtime for the driver.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# The GPU Operator's entrypoint writes a file into the working folder.
WORKDIR /tmp
CMD ["nvidia-device-plugin"]
