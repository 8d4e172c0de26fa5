# The serving image. It holds no torch, and no bundle: mount those at /bundles.
FROM python:3.14-slim

# serve-cuda adds CUDA and cuDNN as wheels. The host supplies only the driver.
ARG GROUP=serve-cuda
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
WORKDIR /opt/src

COPY pyproject.toml ./
RUN python -m venv /opt/venv
RUN /opt/venv/bin/pip install --group "$GROUP"

COPY . ./
RUN /opt/venv/bin/pip install --no-deps .

ENV HOME=/tmp NVIDIA_DRIVER_CAPABILITIES=compute
USER 10001:10001
EXPOSE 3000
ENTRYPOINT ["sh", "/opt/src/deploy/serve-folder", "/bundles", "--host", "0.0.0.0"]
