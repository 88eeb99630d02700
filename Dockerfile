# docker buildx build --platform linux/amd64,linux/arm64 --tag REPOSITORY:0.1.0 --push .

# Any Debian image with Rust 1.100 and rustup, such as a copy of this one in a private registry.
ARG BUILDER=docker.io/library/rust:1.100-bookworm

# Cross-compiles on the builder's own platform: under emulation the AWS SDK would take hours.
FROM --platform=$BUILDPLATFORM $BUILDER AS build
ARG TARGETARCH
WORKDIR /src
RUN case "$TARGETARCH" in amd64) machine=x86_64 ;; arm64) machine=aarch64 ;; *) exit 1 ;; esac \
    && rustup target add "$machine-unknown-linux-gnu" \
    && if [ "$machine" != "$(uname -m)" ]; then \
        apt-get update && apt-get install --yes --no-install-recommends "crossbuild-essential-$TARGETARCH"; fi \
    && mkdir .cargo \
    && printf '[build]\ntarget = "%s"\n[target.%s]\nlinker = "%s"\nrustflags = ["-Ctarget-feature=+crt-static"]\n' \
        "$machine-unknown-linux-gnu" "$machine-unknown-linux-gnu" "$machine-linux-gnu-gcc" >.cargo/config.toml

# The dependencies get a layer of their own, which only a change to these two files invalidates.
COPY Cargo.toml Cargo.lock ./
RUN mkdir src benches && touch src/lib.rs benches/planner.rs \
    && cargo build --release --locked --no-default-features --features controller --lib

COPY src src
RUN touch src/lib.rs \
    && cargo build --release --locked --no-default-features --features controller \
    && cp target/*/release/dovetail /dovetail

# A static binary and the CA certificates; no shell.
FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /dovetail /usr/local/bin/dovetail
COPY LICENSE NOTICE /usr/share/doc/dovetail/
ENV PATH=/usr/local/bin
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/dovetail"]
CMD ["run"]
