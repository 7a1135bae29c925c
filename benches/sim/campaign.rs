//! The simulation's long run, for `make sim`.

/// A quarter of its time goes to allocation otherwise.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    hafleet::unstable::simulate()
}
