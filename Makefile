GO       ?= go
GO_IMAGE ?= golang:1.26
BUILD    ?= build
ARCHES   ?= amd64 arm64
TAG      ?= v1

COMMIT  := $(shell git rev-parse HEAD 2>/dev/null)
VERSION ?= $(shell scripts/version.sh)
GOBUILD  = CGO_ENABLED=0 GOOS=linux $(GO) build -trimpath -buildvcs=false \
	-ldflags '-s -w -X main.version=$(VERSION) -X main.commit=$(COMMIT)'

# $(call compile,DIR) makes DIR/safe-ipam, with the Dockerfile where there is no Go.
ifneq ($(shell command -v $(GO)),)
compile = $(GOBUILD) -o $(1)/safe-ipam ./cmd/safe-ipam
else
compile = scripts/build-in-docker.sh '$(GO_IMAGE)' '$(VERSION)' '$(COMMIT)' $(1)
endif

export GO

.PHONY: build plugin install uninstall demo test bench lint plugins dist push clean

# The command line, which is also the plugin.
build:
	$(call compile,$(BUILD))

# The directory that `docker plugin create` takes, for the engine's architecture.
plugin:
	@rm -rf $(BUILD)/plugin && mkdir -p $(BUILD)/plugin/rootfs && cp config.json $(BUILD)/plugin/
	GOARCH=$$(docker version --format '{{.Server.Arch}}') $(call compile,$(BUILD)/plugin/rootfs)

# Installs or upgrades. Settings can follow: make install POOLS=10.200.0.0/16
install: plugin
	@scripts/install.sh $(BUILD)/plugin $(foreach s,POOLS EXCLUDE IGNORE_ROUTES ALLOW_OVERLAP LOG_LEVEL,$(if $(filter command line,$(origin $(s))),$(s)))

uninstall:
	@scripts/uninstall.sh

demo:
	@scripts/packages.sh demo
	@$(GO) run ./test/demo

test:
	@scripts/test.sh

bench:
	@scripts/packages.sh demo
	@$(GO) run ./test/bench $(ONLY)

lint:
	$(GO) vet ./...
	golangci-lint run ./...
	actionlint

plugins:
	for arch in $(ARCHES); do \
		install -D -m 644 config.json dist/plugin-$$arch/config.json && \
		GOARCH=$$arch $(GOBUILD) -o dist/plugin-$$arch/rootfs/safe-ipam ./cmd/safe-ipam || exit; \
	done

dist: plugins
	scripts/dist.sh '$(VERSION)' $(ARCHES)

push: $(if $(REGISTRY),plugins)
	$(if $(REGISTRY),,$(error Say where to: make push REGISTRY=HOST/NAMESPACE))
	scripts/push.sh '$(REGISTRY)/safe-ipam:$(TAG)' $(ARCHES)

clean:
	rm -rf $(BUILD) dist
