GO       ?= go
GO_IMAGE ?= golang:1.26
BUILD    ?= build

COMMIT  := $(shell git rev-parse HEAD 2>/dev/null)
VERSION ?= $(shell scripts/version.sh)
GOBUILD  = CGO_ENABLED=0 GOOS=linux $(GO) build -trimpath -buildvcs=false \
	-ldflags '-s -w -X main.version=$(VERSION) -X main.commit=$(COMMIT)'

export GO

.PHONY: build plugin install uninstall demo test lint clean

# The command line, which is also the plugin.
build:
	$(GOBUILD) -o $(BUILD)/safe-ipam ./cmd/safe-ipam

# The directory that `docker plugin create` takes, for the engine's architecture.
plugin:
	@rm -rf $(BUILD)/plugin && mkdir -p $(BUILD)/plugin/rootfs && cp config.json $(BUILD)/plugin/
ifneq ($(shell command -v $(GO)),)
	GOARCH=$$(docker version --format '{{.Server.Arch}}') $(GOBUILD) -o $(BUILD)/plugin/rootfs/safe-ipam ./cmd/safe-ipam
else
	scripts/build-in-docker.sh '$(GO_IMAGE)' '$(VERSION)' '$(COMMIT)' $(BUILD)/plugin/rootfs
endif

# Installs or upgrades. Settings can follow: make install POOLS=10.200.0.0/16
install: plugin
	@scripts/install.sh $(BUILD)/plugin $(foreach s,POOLS EXCLUDE IGNORE_ROUTES ALLOW_OVERLAP LOG_LEVEL,$(if $(filter command line,$(origin $(s))),$(s)))

uninstall:
	@scripts/uninstall.sh

demo:
	@scripts/packages.sh demo
	@$(GO) run ./internal/cmd/demo

test:
	@scripts/test.sh

lint:
	$(GO) vet ./...
	golangci-lint run ./...

clean:
	rm -rf $(BUILD) dist
