LAB := build-essential haproxy openssh-client openssh-server procps socat
TEST := $(LAB) ansible-core busybox etcd-server fish netcat-openbsd openssl prometheus prometheus-alertmanager sudo tcsh util-linux
FUZZ_SECONDS ?= 120
SIM ?= run --seeds 10000 --faults 1000000

.PHONY: demo test test-units test-fleet lint bench sim plants soak fuzz deb neighbours reference picture

demo:
	scripts/install-packages $(LAB)
	scripts/with-progress "still building" cargo build --locked
	cargo run --locked --quiet -- demo

test:
	scripts/install-packages $(TEST)
	scripts/with-progress "still building" cargo test --locked --no-run
	scripts/with-progress "still testing" $(MAKE) --no-print-directory --jobs=2 test-units test-fleet

# These only compute, so they take the time that the others leave.
test-units:
	nice cargo test --locked --quiet --lib --bins --test layers

# Most of these wait on other processes, so more of them run at once than there are cores.
test-fleet:
	cargo test --locked --test fleet -- --test-threads=8

lint:
	scripts/install-packages build-essential shellcheck
	cargo fmt --check
	cargo clippy --locked --all-targets --all-features -- -D warnings
	shellcheck .ci/run scripts/* packaging/debian/* tests/neighbours/boot
	for plant in benches/sim/plants/*.patch; do patch --dry-run --silent -p1 --input $$plant || exit 1; done

bench:
	scripts/install-packages $(TEST) ansible pdsh time
	cargo bench --locked --bench micro
	cargo bench --locked --bench fleet

sim:
	cargo run --locked --quiet --release --features sim --example sim \
		--config profile.release.package.hafleet.overflow-checks=true -- $(SIM)

plants:
	scripts/install-packages build-essential
	scripts/plants 300 $(PLANTS)

soak:
	scripts/install-packages $(LAB)
	cargo bench --locked --bench fleet -- soak long-watch

fuzz:
	scripts/fuzz $(FUZZ_SECONDS) $(FUZZ_PARSERS)

deb:
	cargo deb --version || cargo install --locked cargo-deb
	cargo run --locked --release --quiet -- manuals target/assets
	cargo deb --no-build

# Needs root. The stock machine takes its usual ports, so the tests get a network of their own and run one at a time.
neighbours: deb
	scripts/install-packages $(LAB) debootstrap etcd-server iproute2 openssh-tests openssl softhsm2
	scripts/neighbours target/neighbours
	cargo test --locked --features neighbours --test neighbours --no-run
	unshare --net sh -c 'ip link set lo up && cargo test --locked --features neighbours --test neighbours -- --test-threads=1'

reference:
	cargo run --locked --quiet -- manuals target/assets
	cp target/assets/commands.md target/assets/keys.md docs/reference
	cp target/assets/inventory.json target/assets/runbook.json schemas

picture:
	scripts/install-packages $(LAB)
	cargo bench --locked --bench picture
