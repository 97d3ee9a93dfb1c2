# This file has never been built: no Docker engine was at hand. The make target that it calls has run.
#
#   docker build --tag bitflock .                   the command, as an image
#   docker build --target dist --output dist .      the wheel and the source package
FROM debian:12 AS build
COPY --from=mambaorg/micromamba:2 /bin/micromamba /usr/local/bin/
WORKDIR /src
COPY . .
RUN tools/install-packages.sh make && make dist

FROM scratch AS dist
COPY --from=build /src/dist/ /

FROM python:3.13-slim
RUN --mount=from=dist,target=/dist pip install --no-cache-dir "$(ls /dist/*.whl)[torch]"
WORKDIR /work
ENTRYPOINT ["bitflock"]
