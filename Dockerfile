ARG PYTHON_IMAGE=python:3.11-slim

FROM ${PYTHON_IMAGE} AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY gateway gateway
# The environment has no pip of its own. Bytecode is written now, since the container cannot write it later.
RUN python -m venv --without-pip /opt/pacelane \
    && python -m pip --python /opt/pacelane/bin/python install --no-cache-dir --constraint constraints.txt .

FROM ${PYTHON_IMAGE}
LABEL org.opencontainers.image.title="Pacelane" org.opencontainers.image.licenses="Apache-2.0"
RUN install -d /etc/pacelane && install -d -o 10001 -g 10001 /var/lib/pacelane
COPY --from=build /opt/pacelane /opt/pacelane
ENV PATH=/opt/pacelane/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    PACELANE_LISTEN_HOST=0.0.0.0 \
    PACELANE_AGENT_HOST=0.0.0.0 \
    PACELANE_STATE_DIR=/var/lib/pacelane
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
# Where `pacelane` looks for routes.yaml.
WORKDIR /etc/pacelane
EXPOSE 8400
# No shell in between, so SIGTERM reaches the gateway and streams finish.
ENTRYPOINT ["pacelane"]
CMD ["serve"]
