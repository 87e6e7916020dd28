# A front end to CMake. Each target first installs the Debian packages that it needs.
BUILD ?= build
PREFIX ?= /usr/local
CMAKE_FLAGS ?=
PYTEST_FLAGS ?=
FUZZ_SECONDS ?= 600
SOAK_SECONDS ?= 1800
STRESS_RUNS ?= 10
TSAN_SECONDS ?= 60
SEEDS ?= 100000
BENCH_FLAGS ?=
JOBS ?= $(shell nproc)
MAKEFLAGS += --no-print-directory

build = cmake -S . -B $(BUILD) --log-level=WARNING $(1) $(CMAKE_FLAGS) && cmake --build $(BUILD) -j $(JOBS)
slow_tests = UROCE_TEST_SLOW=1 scripts/system-tests $(BUILD) tests/system/$(1) -k '$(2)' $(PYTEST_FLAGS)

.PHONY: all demo install deb test-programs test lint bench coverage mutants seeds fuzz soak soak-tsan stress test-aarch64 \
	test-debian-13 test-adapters test-ceph test-examples test-mpi test-lab-vm clean
.NOTPARALLEL:

all:
	@scripts/install-packages build
	@$(call build,-DUROCE_TESTS=OFF)

demo: all
	@$(BUILD)/bin/uroce demo

# Not every shell expands the tilde in PREFIX=~/folder.
install: all
	@cmake --install $(BUILD) --prefix "$(patsubst ~/%,$(HOME)/%,$(PREFIX))"

deb: all
	@scripts/install-packages deb
	@cd $(BUILD) && cpack

test-programs:
	@scripts/install-packages build test
	-@scripts/fetch-newer-rdma-core $(BUILD)
	@$(call build,-DUROCE_TESTS=ON)
	@scripts/build-old-release $(BUILD)

test: test-programs
	@scripts/run-tests $(BUILD) $(PYTEST_FLAGS)

stress: test-programs
	@scripts/stress $(BUILD) $(STRESS_RUNS) $(PYTEST_FLAGS)

lint:
	@scripts/install-packages build test bench lint
	@cmake -S . -B $(BUILD) --log-level=WARNING -DUROCE_TESTS=ON -DUROCE_BENCH=ON $(CMAKE_FLAGS)
	@cmake --build $(BUILD) -j $(JOBS) --target uroce preload
	@scripts/lint $(BUILD)

bench:
	@scripts/install-packages build bench
	@$(call build,-DUROCE_TESTS=OFF -DUROCE_BENCH=ON)
	@/usr/bin/python3 bench/run.py --build $(BUILD) $(BENCH_FLAGS)

coverage:
	@scripts/install-packages build test coverage
	@scripts/coverage $(BUILD)-coverage

mutants:
	@scripts/install-packages build test
	@tests/sim/mutants

seeds: test-programs
	@$(BUILD)/tests/sim/sim_paths 1 $(SEEDS)

fuzz:
	@scripts/install-packages build test ci
	@scripts/fuzz $(BUILD)-fuzz $(FUZZ_SECONDS) $(FUZZERS)

soak:
	@scripts/install-packages build test
	@scripts/soak $(BUILD) $(SOAK_SECONDS)

soak-tsan:
	@scripts/install-packages build test
	@scripts/soak $(BUILD)-tsan $(TSAN_SECONDS) -DCMAKE_C_COMPILER=gcc -DUROCE_SANITIZE=thread

test-aarch64:
	@scripts/install-packages build test aarch64
	@scripts/test-aarch64 $(BUILD)-aarch64

test-debian-13: test-programs
	@scripts/install-packages debian-13
	@scripts/fetch-debian-13
	@scripts/system-tests $(BUILD) tests/system/test_rdma_core.py -k debian_13 $(PYTEST_FLAGS)

test-adapters: test-programs
	@UROCE_TEST_ALL_ADAPTERS=1 scripts/system-tests $(BUILD) tests/system/test_adapter_software.py $(PYTEST_FLAGS)

test-ceph: test-programs
	@scripts/install-packages ceph
	@$(call slow_tests,test_recipes_slow.py,ceph)

test-examples: test-programs
	@scripts/fetch-conda $(BUILD)/checkers actionlint docker-compose
	@$(call slow_tests,test_recipes_slow.py,action or compose)

test-mpi: test-programs
	@scripts/fetch-conda $(BUILD)/mpich mpich=5
	@scripts/fetch-conda $(BUILD)/openmpi openmpi=5
	@$(call slow_tests,test_recipes_slow.py,mpi)

test-lab-vm: test-programs
	@$(call slow_tests,test_stock_kernels.py,test_lab)

clean:
	rm -rf $(BUILD) $(addprefix $(BUILD)-,coverage sanitize fuzz tsan aarch64)
