//! A trainer hands new weights to a server in another process, which sleeps while it trains.
//!
//! Usage: `handover [DEVICE]`, which is `cpu` or a CUDA device. It needs Linux.

#[cfg(target_os = "linux")]
mod program {
    use std::io::{BufRead, BufReader, Write};
    use std::os::fd::{AsFd, OwnedFd};
    use std::os::unix::net::UnixStream;
    use std::process::Command;

    use millpond::{DType, Device, Keep, Storage};

    pub(super) type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

    const WEIGHTS: usize = 4 << 20;
    const SERVER: &str = "HANDOVER_SERVER";

    /// Answers each line of the trainer's with one.
    fn serve(device: &Device) -> Result {
        let mut trainer = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
        let pool = device.tag("weights")?;
        let mut weights = Storage::zeros(&pool, &[WEIGHTS], DType::F32)?;
        for line in BufReader::new(trainer.try_clone()?).lines() {
            match line?.as_str() {
                "sleep" => {
                    // SAFETY: no other thread uses the weights, and we hold no slice of them.
                    unsafe { pool.pause(Keep::Nothing) }?;
                    writeln!(trainer, "asleep, with {} bytes", device.budget()?.reserved())?;
                }
                handle => {
                    pool.resume()?;
                    // The one copy is to the address that the server's graphs know.
                    weights.copy_from(&Storage::import(device, handle, DType::F32)?)?;
                    let last = weights.view(WEIGHTS - 1..)?.to_vec::<f32>()?[0];
                    writeln!(trainer, "awake, serving {last}")?;
                }
            }
        }
        Ok(())
    }

    /// Returns what the server said.
    fn train(name: &str) -> Result<Vec<String>> {
        let (mut server, theirs) = UnixStream::pair()?;
        let mut command = Command::new(std::env::current_exe()?);
        let mut child = command.env(SERVER, name).stdin(OwnedFd::from(theirs));
        if cfg!(test) {
            child = child.stdout(std::process::Stdio::null());
        }
        let (mut child, mut answers) =
            (child.spawn()?, BufReader::new(server.try_clone()?).lines());
        drop(command);
        let mut ask = |line: &str| -> Result<String> {
            writeln!(server, "{line}")?;
            Ok(answers.next().ok_or("the server has ended")??)
        };

        // Pages of their own, so that the server can reach nothing else of ours.
        let pool = Device::open(name)?.shareable_pool()?;
        let (mut weights, mut said) = (Storage::zeros(&pool, &[WEIGHTS], DType::F32)?, Vec::new());
        for step in 1..=3u8 {
            said.push(ask("sleep")?);
            weights.fill(f32::from(step))?;
            // The server's import waits for that fill, so we need not.
            said.push(ask(weights.export()?.handle())?);
        }
        server.shutdown(std::net::Shutdown::Both)?;
        Ok(child.wait().map(|_| said)?)
    }

    pub(super) fn run(name: &str) -> Result<Vec<String>> {
        match std::env::var(SERVER) {
            Ok(name) => serve(&Device::open(&name)?).map(|()| std::process::exit(0)),
            Err(_) => train(name),
        }
    }

    #[test]
    fn the_server_gives_up_its_memory_and_wakes_with_each_steps_weights() -> Result {
        let round = |step| ["asleep, with 0 bytes".into(), format!("awake, serving {step}")];
        assert_eq!(run("cpu")?, [1, 2, 3].map(round).concat());
        Ok(())
    }
}

#[cfg(target_os = "linux")]
fn main() -> program::Result {
    let said = program::run(&std::env::args().nth(1).unwrap_or_else(|| "cpu".into()))?;
    said.iter().for_each(|line| println!("server: {line}"));
    Ok(())
}

#[cfg(not(target_os = "linux"))]
fn main() {
    eprintln!("sharing memory between processes needs Linux");
}
