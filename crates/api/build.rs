fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    // These are also the CLI's JSON.
    let reported = [
        "Vm",
        "Paging",
        "Proxy",
        "Clocks",
        "Process",
        "Thread",
        "Memory",
        "LogLine",
        "Job",
        "SchedStatus",
        "Scheduled",
        "Watch",
        "Finding",
        "Store",
        "Holding",
        "Adoption",
        "Check",
        "Coverage",
        "Gap",
        "Evacuation",
        "Destination",
        "EvacuatedVm",
    ];
    let builder = reported.into_iter().fold(tonic_prost_build::configure(), |builder, name| {
        builder.type_attribute(format!(".yagura.v1.{name}"), "#[derive(serde::Serialize)]")
    });
    let builder = builder.field_attribute(".yagura.v1.Proxy.tool_user_id", "#[serde(skip)]");
    let builder = builder.field_attribute(".yagura.v1.EvacuatedVm.request", "#[serde(skip)]");
    let builder = builder.boxed(".yagura.peer.Request.request.offer");
    // The daemon stores these.
    let builder = ["Members", "Member"].into_iter().fold(builder, |builder, name| {
        let serde = "#[derive(serde::Serialize, serde::Deserialize)] #[serde(default)]";
        builder.type_attribute(format!(".yagura.setup.{name}"), serde)
    });
    let files = ["control.proto", "peer.proto", "setup.proto"];
    builder.compile_fds(protox::compile(files, ["proto"])?)?;
    Ok(())
}
