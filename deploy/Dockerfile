# From the repository's root:
#   docker build -f deploy/Dockerfile -t rl-collector .
#   docker run --read-only --stop-timeout 45 -v collector:/data -p 127.0.0.1:7776:7776 rl-collector

# Any image with Python 3.11 or newer, and its venv module.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
# Extras, by commas: torch, video, rerun, gym, sb3, pettingzoo, minari, s3, nkeys.
# The `video` wheel has GPL encoders.
ARG EXTRAS=""
WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY collector collector
# Both secrets are optional. They are for a package mirror, and reach no layer.
RUN --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    --mount=type=secret,id=pip-cert \
    python3 -m venv /opt/collector \
    && /opt/collector/bin/pip install --no-cache-dir --constraint constraints.txt ".${EXTRAS:+[$EXTRAS]}" \
    && /opt/collector/bin/pip uninstall --yes pip

FROM ${BASE}
COPY --from=build /opt/collector /opt/collector
RUN groupadd --gid 10001 collector \
    && useradd --uid 10001 --gid 10001 --no-create-home --home-dir /data collector \
    && install --directory --owner 10001 --group 10001 /data
# Numeric, so that Kubernetes can check runAsNonRoot.
USER 10001:10001
# From here, the default spool and sink are /data/spool and /data/arrow. They are not set as
# variables, which would override a settings file.
WORKDIR /
# `serve` writes nothing else, so the root file system can be read-only.
VOLUME /data
ENV PATH=/opt/collector/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    COLLECTOR_HTTP=0.0.0.0:9464
EXPOSE 7776 9464
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["collector", "status", "--ready"]
# The default, but unless it is stated, Docker takes any `docker kill --signal` for a stop, and
# turns the restart policy off.
STOPSIGNAL SIGTERM
# No shell in front: the collector is PID 1, and gets SIGTERM and SIGHUP itself.
ENTRYPOINT ["collector"]
# Whoever can reach the port can publish: keep it on loopback or a private network, or use keys.
CMD ["serve", "--listen=tcp://0.0.0.0:7776", "--insecure"]
