# docker build -t gpueval .                              for the GTX 1080 Ti, and every card up to the H100
# docker build -t gpueval --build-arg STACK=current .    for Turing and newer
FROM python:3.11-slim-bookworm

# Triton builds its launcher at run time. The base image has Python's headers already.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*

# Triton 3.3 links with -lcuda, but the container toolkit may mount only libcuda.so.1. This linker script leads there.
RUN mkdir /opt/libcuda && echo 'INPUT(libcuda.so.1)' > /opt/libcuda/libcuda.so
ENV LIBRARY_PATH=/opt/libcuda

# torch has a layer of its own, so that an edit of the source does not fetch its gigabytes again.
ARG STACK=pascal
COPY docker/$STACK.txt /opt/gpueval/docker/
RUN python -m pip install --quiet --no-cache-dir -r "/opt/gpueval/docker/$STACK.txt"

COPY . /opt/gpueval
RUN PIP_NO_CACHE_DIR=1 TRITON_CACHE_DIR=/tmp/build /opt/gpueval/docker/install.sh "$STACK" && rm -rf /tmp/build

# Any --user can write here, and every cache lies below HOME. torch asks for a user name, which an unknown uid lacks.
RUN install -d -m 1777 /cache /out /data
ENV HOME=/cache USER=gpueval GPUEVAL_DATA=/data NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /out
CMD ["gpueval", "doctor"]
