DOCKER ?= docker
TAG ?= $(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
image = $(if $(REGISTRY),$(REGISTRY:/=)/)eta-$(1):$(TAG)
build = $(DOCKER) build --file docker/Dockerfile --target $(1) --tag $(call image,$(1)) $(BUILD_FLAGS) .

.PHONY: images push dashboards test-deploy test-images

images: ## Build the eta-gateway and eta-models images
	$(call build,gateway)
	$(call build,models)

push: ## Build both images and push them: make push REGISTRY=registry.example.com/team
	$(if $(REGISTRY),,$(error Say where to push: make push REGISTRY=registry.example.com/team))
	$(MAKE) images
	$(DOCKER) push $(call image,gateway)
	$(DOCKER) push $(call image,models)

dashboards: .venv/installed ## Write the Grafana dashboards' JSON from helm/dashboards
	$(BIN)/python -m helm.dashboards

.tools/deploy/done: tests/deploy/install-tools.sh
	$<
	touch $@

test-deploy: .venv/installed .tools/deploy/done .tools/valkey/done ## Test Compose, Helm, dashboards and alerts (needs micromamba, apt)
	$(BIN)/pytest -m tools tests/deploy $(ARGS)

test-images: .venv/installed ## Build and run both images (needs root, buildah, debootstrap, 30 GB)
	$(BIN)/pytest -m tools tests/deploy/check_images.py $(ARGS)
