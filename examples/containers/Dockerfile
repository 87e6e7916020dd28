# The build context is the top of uroce's source.
FROM debian:12 AS build
RUN apt-get update && apt-get install -y --no-install-recommends make
COPY . /uroce
RUN make -C /uroce deb BUILD=/build

FROM debian:12
COPY --from=build /build/uroce_*.deb /tmp/
RUN apt-get update && apt-get install -y --no-install-recommends /tmp/uroce_*.deb rdmacm-utils
ENTRYPOINT ["uroce", "run", "--netdev", "auto", "--"]
