//! hafleet beside the real systemd, Puppet, FIDO and PKCS#11 providers, kubectl and API server. `make neighbours` runs these.

mod config_management;
mod debian;
mod keys;
mod kubernetes;
mod machine;
#[allow(dead_code)]
#[path = "../fleet/support/mod.rs"]
mod support;
