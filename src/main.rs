fn main() -> std::process::ExitCode {
    kube_splice::main()
}
