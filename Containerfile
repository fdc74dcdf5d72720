# eragate as an image. In a clone:
#
#     docker build --file Containerfile --tag eragate .
#     docker run --rm --stop-timeout 35 --publish 127.0.0.1:8080:8080 eragate serve --upstream URL
#
# Podman and Buildah keep the health check only if they build with `--format docker`.
# config/compose.yaml runs two replicas of this image.

# Any Debian or Ubuntu image with Python 3.11 or newer, and its venv module.
ARG BASE=docker.io/library/python:3.13-slim
FROM ${BASE}

RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home --home-dir /var/lib/eragate eragate

ARG EXTRAS=redis
COPY . /usr/src/eragate
RUN python3 -m venv /opt/eragate \
    && /opt/eragate/bin/pip install --no-cache-dir --disable-pip-version-check "/usr/src/eragate[${EXTRAS}]" \
    && ln -s /opt/eragate/bin/eragate /usr/local/bin/eragate

# Kubernetes accepts only a number as proof that the user is not root.
USER 10001:10001
WORKDIR /var/lib/eragate

# A published port does not reach the container's loopback. To change the port, set this variable and not
# --listen, since the health check reads it.
ENV ERAGATE_LISTEN=0.0.0.0:8080
EXPOSE 8080

# /readyz also fails while the store is down, which a restart would not mend.
# The check speaks plain HTTP: replace it if you set http.tls_cert_file.
HEALTHCHECK --interval=10s --timeout=5s --start-period=20s CMD ["python3", "-c", "\
import http.client, os, sys; \
gateway = http.client.HTTPConnection('127.0.0.1:' + os.environ['ERAGATE_LISTEN'].rpartition(':')[2]); \
gateway.request('GET', '/healthz'); \
sys.exit(gateway.getresponse().status != 200)"]

# tini passes signals to eragate alone, which drains before it stops its stdio servers.
# tini also reaps the processes that those servers leave behind: with -s, even if it is not process 1.
ENTRYPOINT ["tini", "-s", "--", "eragate"]
CMD ["serve"]
