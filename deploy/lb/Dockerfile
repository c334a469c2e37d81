# From the root of the repository: docker build -f deploy/lb/Dockerfile -t IMAGE .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY Cargo.toml Cargo.lock ./
COPY crates crates
COPY testing testing
RUN cargo build --release --locked -p perkey-lb

FROM debian:bookworm-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/target/release/perkey-lb /usr/local/bin/
USER 65532
ENTRYPOINT ["perkey-lb"]
