# docs/deployment.md has the targets and the arguments. It needs BuildKit.
ARG BASE=debian:bookworm-slim
ARG ROCM_BASE=rocm/dev-ubuntu-24.04:7.1.1
ARG BUILDER=rust:1.93-bookworm
# With `prebuilt`, what `make dist` has left in dist/ is used.
ARG DIST=source
# What the target `with-python` adds to: `cpu` or `rocm`.
ARG VARIANT=cpu

FROM ${BUILDER} AS builder
RUN apt-get update && apt-get install --yes --no-install-recommends g++ make python3-venv
WORKDIR /source
COPY . .
RUN make packages

FROM scratch AS dist-source
COPY --from=builder /source/dist /

FROM scratch AS dist-prebuilt
COPY dist /

FROM dist-${DIST} AS dist

FROM ${BASE} AS python
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv \
    && rm -rf /var/lib/apt/lists/* && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1

# All that the daemon's images add to their bases.
FROM python AS files
COPY requirements.txt /
RUN pip install --no-deps --target /wheel "$(grep ^onnxruntime== /requirements.txt)" \
    && install -D /wheel/onnxruntime/capi/libonnxruntime.so.* /files/opt/pillion/lib/libonnxruntime.so.1 \
    && install -D -m 644 -t /files/opt/pillion/share/doc/onnxruntime \
        /wheel/onnxruntime/LICENSE /wheel/onnxruntime/ThirdPartyNotices.txt
COPY --from=dist /*.tar.gz /pillion.tar.gz
RUN tar -xf /pillion.tar.gz -C /files/opt/pillion --strip-components=1 \
        --wildcards '*/bin' '*/lib/pillion' '*/share/doc' \
    && install -d -o 65532 -g 65532 /files/run/pillion /files/var/cache/pillion
COPY deploy/pillion.toml /files/etc/pillion/

FROM ${ROCM_BASE} AS rocm
# Debian's name for it is libmigraphx-c3.
ARG MIGRAPHX=migraphx
RUN apt-get update && apt-get install --yes --no-install-recommends ${MIGRAPHX} \
    && rm -rf /var/lib/apt/lists/*
COPY --from=files /files /
ENV PATH=/opt/pillion/bin:$PATH ORT_DYLIB_PATH=/opt/pillion/lib/libonnxruntime.so.1 \
    PILLION_SOCKET=/run/pillion/pillion.sock PILLION_CACHE_DIR=/var/cache/pillion
# ROCm's compilers keep caches of their own there.
ENV HOME=/var/cache/pillion
# Whoever mounts a configuration there has named it on purpose.
ENV PILLION_SAFE_DIRECTORY=/etc/pillion
WORKDIR /etc/pillion
USER 65532:65532
VOLUME /run/pillion /var/cache/pillion /tmp
HEALTHCHECK --interval=5s --start-period=1h CMD ["pillion", "status", "--ready"]
ENTRYPOINT ["pillion"]
CMD ["serve"]

# The two applications of deploy/compose.
FROM python AS example-python
COPY --from=dist /pillion-*.whl /wheels/
RUN pip install /wheels/*.whl
COPY deploy/compose/app.py /
CMD ["python3", "-u", "/app.py"]

FROM ${BASE} AS compiler
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
COPY --from=dist /*.tar.gz /pillion.tar.gz
COPY deploy/compose/app.c /
RUN tar -xf /pillion.tar.gz -C /usr/local --strip-components=1 \
    && gcc -O2 -Wall -Wextra -Werror -o /app /app.c -l:libpillion.a -lpthread -ldl

FROM ${BASE} AS example-c
COPY --from=compiler /app /
CMD ["/app"]

# It copies what `pillion run` needs to a volume, for an image that is not to be rebuilt.
FROM python AS client
COPY --from=dist /pillion-*.whl /*.tar.gz /dist/
RUN pip install --no-deps --no-compile --target /opt/pillion/python /dist/*.whl \
    && tar -xf /dist/*.tar.gz -C /opt/pillion --strip-components=1 --no-same-owner
CMD ["cp", "--recursive", "--remove-destination", "/opt/pillion/.", "/client"]

FROM ${BASE} AS cpu
COPY --from=files /files /
ENV PATH=/opt/pillion/bin:$PATH ORT_DYLIB_PATH=/opt/pillion/lib/libonnxruntime.so.1 \
    PILLION_SOCKET=/run/pillion/pillion.sock PILLION_CACHE_DIR=/var/cache/pillion
# Whoever mounts a configuration there has named it on purpose.
ENV PILLION_SAFE_DIRECTORY=/etc/pillion
WORKDIR /etc/pillion
USER 65532:65532
VOLUME /run/pillion /var/cache/pillion /tmp
HEALTHCHECK --interval=5s --start-period=1h CMD ["pillion", "status", "--ready"]
ENTRYPOINT ["pillion"]
CMD ["serve"]

# For a model.py, and for providers in Python.
FROM ${VARIANT} AS with-python
ARG PACKAGES=
USER root
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv \
    && rm -rf /var/lib/apt/lists/* && python3 -m venv /opt/venv
ENV VIRTUAL_ENV=/opt/venv PATH=/opt/venv/bin:$PATH
RUN --mount=from=dist,target=/dist pip install --no-cache-dir /dist/pillion-*.whl ${PACKAGES}
USER 65532:65532

# The last stage is the default.
FROM cpu
