fn main() -> std::process::ExitCode {
    sgpu::main()
}
