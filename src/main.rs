fn main() -> std::process::ExitCode {
    hafleet::main()
}
