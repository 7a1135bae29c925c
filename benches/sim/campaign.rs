//! The simulation's long run, for `make sim`.

fn main() -> std::process::ExitCode {
    hafleet::unstable::simulate()
}
