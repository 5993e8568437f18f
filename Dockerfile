# Builds the plugin's root file system where Go is not installed.
ARG GO_IMAGE=golang:1.26

FROM ${GO_IMAGE} AS build
ARG VERSION
ARG COMMIT
WORKDIR /src
COPY . .
RUN CGO_ENABLED=0 go build -trimpath -buildvcs=false \
    -ldflags "-s -w -X main.version=${VERSION} -X main.commit=${COMMIT}" \
    -o /safe-ipam ./cmd/safe-ipam

FROM scratch
COPY --from=build /safe-ipam /safe-ipam
ENTRYPOINT ["/safe-ipam"]
