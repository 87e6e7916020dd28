# Two containers that talk RDMA, with no privilege and no device.
services:
  server:
    build: &image
      context: ../..
      dockerfile: examples/containers/Dockerfile
    command: [rping, -s, -C, "10", -V]
  client:
    build: *image
    command: [rping, -c, -a, server, -C, "10", -V, -v]
    depends_on: [server]
    restart: on-failure # the server may not be listening yet
