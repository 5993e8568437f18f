GO       ?= go
GO_IMAGE ?= golang:1.26
BUILD    ?= build
ARCHES   ?= amd64 arm64
TAG      ?= v1
AGENT    ?= yes
SUITES   ?= bookworm trixie

COMMIT  := $(shell git rev-parse HEAD 2>/dev/null)
VERSION ?= $(shell scripts/version.sh)
GOBUILD  = CGO_ENABLED=0 GOOS=linux $(GO) build -trimpath -buildvcs=false \
	-ldflags '-s -w -X main.version=$(VERSION) -X main.commit=$(COMMIT)'

# $(call compile,DIR) makes DIR/safe-ipam, with the Dockerfile where there is no Go.
ifneq ($(shell command -v $(GO)),)
compile = $(GOBUILD) -o $(1)/safe-ipam ./cmd/safe-ipam
native  = $(call compile,$(BUILD))
else
compile = scripts/build-in-docker.sh '$(GO_IMAGE)' '$(VERSION)' '$(COMMIT)' $(1)
native  = install $(BUILD)/plugin/rootfs/safe-ipam $(BUILD)/
endif

OWN_VARIABLES = GO GO_IMAGE BUILD ARCHES TAG AGENT SUITES COMMIT VERSION REGISTRY MAKE% SHELL

export GO

.PHONY: build plugin install uninstall demo test test-all vm-images test-vm bench lint plugins dist push clean

# The command line, which is also the plugin.
build:
	$(call compile,$(BUILD))

# The directory that `docker plugin create` takes, for the engine's architecture.
plugin:
	@rm -rf $(BUILD)/plugin && mkdir -p $(BUILD)/plugin/rootfs && cp config.json $(BUILD)/plugin/config.json
	GOARCH=$$(docker version --format '{{.Server.Arch}}') $(call compile,$(BUILD)/plugin/rootfs)

# Installs or upgrades. Settings can follow: make install POOLS=10.200.0.0/16
# They are POOLS, EXCLUDE, EXCLUDE_FROM, EXCLUDE_EXCEPT, IGNORE_ROUTES, ALLOW_OVERLAP, MODE,
# LOG_LEVEL, METRICS, AUTO_MOVE and PROTECT_HOST.
# AGENT=no leaves out the agent.
install: plugin
	$(if $(filter-out yes no,$(AGENT)),$(error AGENT is yes or no))
	$(native)
	@$(BUILD)/safe-ipam install --binary $(BUILD)/plugin/rootfs/safe-ipam $(if $(filter no,$(AGENT)),--no-agent) \
		$(foreach name,$(filter-out $(OWN_VARIABLES),$(.VARIABLES)),$(if $(filter command line,$(origin $(name))),--from-make '$(name)'))

uninstall:
	@test -x $(BUILD)/safe-ipam || $(MAKE) build
	@$(BUILD)/safe-ipam uninstall

demo:
	@scripts/packages.sh demo
	@$(GO) run ./test/demo

# Needs neither Docker nor root.
test:
	@scripts/test.sh

# Adds the tests on a real kernel and a real daemon, and takes root.
test-all:
	@scripts/test.sh all

images = $${XDG_CACHE_HOME:-$$HOME/.cache}/safe-ipam-vm

vm-images:
	@scripts/packages.sh vm
	@for suite in $(SUITES); do \
		[ -d "$(images)/$$suite" ] || scripts/vm-image.sh $$suite "$(images)/$$suite" || exit; \
	done

# Boots Debian under qemu, and takes root. ONLY is a pattern for the tests' names.
test-vm: vm-images
	@for suite in $(SUITES); do \
		$(GO) test -count=1 -v -parallel 2 -timeout 4h -run '$(ONLY)' ./test/vm -vm.image "$(images)/$$suite" || exit; \
	done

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
		install -D -m 644 internal/install/agent.json dist/agent-$$arch/config.json && \
		GOARCH=$$arch $(GOBUILD) -o dist/plugin-$$arch/rootfs/safe-ipam ./cmd/safe-ipam && \
		install -D dist/plugin-$$arch/rootfs/safe-ipam dist/agent-$$arch/rootfs/safe-ipam || exit; \
	done

dist: plugins
	scripts/dist.sh '$(VERSION)' $(ARCHES)

push: $(if $(REGISTRY),plugins)
	$(if $(REGISTRY),,$(error Say where to: make push REGISTRY=HOST/NAMESPACE))
	scripts/push.sh '$(REGISTRY)' '$(TAG)' $(ARCHES)

clean:
	rm -rf $(BUILD) dist
