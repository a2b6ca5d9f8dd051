# After the project's own image: docker build --tag gpu-drainer examples/drainer
ARG BASE=node-device-api:0.3.0

FROM $BASE
COPY drainer.py /app/
# The base image would ask NVIDIA's runtime for every GPU.
ENV NVIDIA_VISIBLE_DEVICES=void
USER 65532:65532
CMD ["python", "/app/drainer.py"]
