fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = ["link.proto", "session.proto", "lease.proto", "sandbox.proto", "shell.proto"];
    prost_build::compile_fds(protox::compile(files, ["proto"])?)?;
    Ok(())
}
