//! The guest's half of `yagura bpf`: one small supervisor, and one worker for each host process.

mod announce;
mod calibration;
mod clock;
mod cpus;
mod execute;
mod frames;
mod holds;
mod init;
mod lane;
mod launch;
mod listeners;
mod mapping;
mod mounts;
mod namespaces;
mod operations;
mod options;
mod park;
mod queue_pages;
mod relay;
mod stat;
mod stubs;
mod supervisor;
mod sys;
mod transport;
mod watch;
mod worker;

use std::process::ExitCode;

use options::{Options, USAGE};

/// `prepare` runs first, and returns whether this process should serve.
fn serve(args: Vec<String>, prepare: fn() -> std::io::Result<bool>) -> Result<(), String> {
    let options = Options::parse(args).map_err(|problem| format!("{problem}\n\n{USAGE}"))?;
    let served = prepare()
        .and_then(|should_serve| if should_serve { supervisor::run(&options) } else { Ok(()) });
    served.map_err(|error| error.to_string())
}

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    if args.iter().any(|arg| arg == "--help") {
        println!("{USAGE}");
        return ExitCode::SUCCESS;
    }
    let outcome = match &args[..] {
        [verb, pid] if verb == "announce" => announce::announce(pid),
        _ if std::process::id() == 1 && std::env::var_os("yagura_init").is_some() => {
            Err(format!("cannot run init: {}", init::run()))
        }
        [verb, rest @ ..] if verb == "detach" => {
            serve([rest, &["--transient".into()]].concat(), launch::detach)
        }
        _ => serve(args, || Ok(true)),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(problem) => {
            eprintln!("yagura-proxy: {problem}");
            ExitCode::FAILURE
        }
    }
}
