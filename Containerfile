# One target for each program:
#
#   docker build -f Containerfile --target perkey-lb -t IMAGE .
ARG WEAVE_IMAGE=weaveworks/weave-kube:2.8.1

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN scripts/build-static perkey-cli perkey-lb perkey-reclaimer perkey-snapshotter >programs \
    && mkdir /out && xargs -a programs cp -t /out

# Weave Net's image, with perkey-reclaimer as its kube-utils.
FROM ${WEAVE_IMAGE} AS perkey-reclaimer
COPY --from=build /out/perkey-reclaimer /home/weave/kube-utils
# Fails the build if the program cannot run in this image.
RUN ["/home/weave/kube-utils", "-h"]

FROM debian:bookworm-slim AS base
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/

FROM base AS perkey-lb
COPY --from=build /out/perkey-lb /usr/local/bin/
USER 65532
ENTRYPOINT ["perkey-lb"]

# It stays root, as the sockets of containerd and Firecracker require.
FROM base AS perkey-snapshotter
COPY --from=build /out/perkey-snapshotter /usr/local/bin/
ENTRYPOINT ["perkey-snapshotter"]

# To copy from: COPY --from=IMAGE /perkey /usr/local/bin/
FROM scratch AS perkey
COPY --from=build /out/perkey /perkey
ENTRYPOINT ["/perkey"]
