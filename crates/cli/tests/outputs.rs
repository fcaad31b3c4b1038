//! The files that commands write: whole or not at all, and never over an input.
#![cfg(test)]
#![cfg(unix)]

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{FileTypeExt, PermissionsExt, symlink};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::thread;

use tempfile::TempDir;

/// Every way to write a file. Each writes `out.csv`, of more than a kilobyte.
const WRITERS: [&str; 5] = [
    "report trace -o out.csv",
    "plan trace -o out.csv",
    "plan problem -o out.csv",
    "replay trace --pool direct --placements out.csv",
    "convert trace -o out.csv",
];

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(TempDir::new().unwrap());
        let rows = |row: fn(u32) -> String| (0..300).map(row).collect::<String>();
        let trace = rows(|id| format!("alloc,{id},4096\n"));
        folder.write("trace", &format!("op,id,size\n{trace}"));
        let problem = rows(|id| format!("{id},{id},{},8\n", id + 1));
        folder.write("problem", &format!("id,lower,upper,size\n{problem}"));
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// The program, after the shell has run `setup`.
    fn command(&self, setup: &str, args: &str) -> Command {
        let mut shell = Command::new("sh");
        shell.arg("-c").arg(format!("{setup}\nexec \"$0\" {args}"));
        shell.arg(env!("CARGO_BIN_EXE_millpond")).current_dir(&self.0);
        shell
    }

    /// Returns standard error.
    #[track_caller]
    fn run(&self, setup: &str, args: &str, status: i32) -> String {
        let output = self.command(setup, args).output().unwrap();
        let err = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(status), "{args}: {err}");
        err
    }

    #[track_caller]
    fn assert_untouched(&self, args: &str) {
        assert!(self.read("out.csv") == b"earlier", "{args} changed the file");
        assert_eq!(fs::read_dir(&self.0).unwrap().count(), 3, "{args} left a draft");
    }
}

/// What `args` writes to a new, plain file.
fn expected(args: &str) -> Vec<u8> {
    let folder = Folder::new();
    folder.run("", args, 0);
    folder.read("out.csv")
}

#[test]
fn a_full_disk_leaves_the_earlier_file_and_no_draft() {
    for args in WRITERS {
        let folder = Folder::new();
        let err = folder.run("printf earlier >out.csv; trap '' XFSZ; ulimit -f 1", args, 2);
        assert!(err.contains("cannot write out.csv"), "{err}");
        folder.assert_untouched(args);
    }
}

/// The signal of `ulimit -f` is the one that is sure to come in the middle of a write.
#[cfg(target_os = "linux")]
#[test]
fn death_in_the_middle_of_a_write_leaves_the_earlier_file_and_no_draft() {
    for args in WRITERS {
        let folder = Folder::new();
        let mut command = folder.command("printf earlier >out.csv; ulimit -c 0; ulimit -f 1", args);
        assert!(command.output().unwrap().status.signal().is_some(), "{args}");
        folder.assert_untouched(args);
    }
}

#[test]
fn a_signal_during_the_work_leaves_the_earlier_file_and_no_draft() {
    for args in WRITERS.map(|args| args.replace("trace", "-").replace("problem", "-")) {
        let folder = Folder::new();
        let mut command = folder.command("printf earlier >out.csv", &args);
        let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
        // More than a pipe holds, so the program has started to read.
        let rows = format!("op,id,size\n{}", "step,,\n".repeat(300_000));
        child.stdin.as_ref().unwrap().write_all(rows.as_bytes()).unwrap();
        let kill = format!("kill -TERM {}", child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        assert_eq!(child.wait().unwrap().signal(), Some(15));
        folder.assert_untouched(&args);
    }
}

/// Each command gets more and more memory, so it runs out while it reads, and then while it works.
#[cfg(target_os = "linux")]
#[test]
fn too_little_memory_is_an_error_that_leaves_the_earlier_file() {
    const BLOCKS: u32 = 140_000;
    let folder = Folder::new();
    let rows = |row: fn(u32) -> String| (0..BLOCKS).map(row).collect::<String>();
    folder.write("trace", &format!("op,id,size\n{}", rows(|id| format!("alloc,{id},8\n"))));
    let problem = rows(|id| format!("{id},{id},{},8\n", id + 1));
    folder.write("problem", &format!("id,lower,upper,size\n{problem}"));
    let limited = |mib: u32, args| {
        let setup = format!("printf earlier >out.csv; ulimit -c 0; ulimit -v {}", mib << 10);
        folder.command(&setup, args).output().unwrap()
    };
    let starts = (8..4096).step_by(4).find(|&mib| limited(mib, "--help").status.success()).unwrap();
    // `convert` needs no more than it took to read.
    for args in &WRITERS[..4] {
        for mib in (starts + 8..).step_by(4) {
            let output = limited(mib, args);
            let err = String::from_utf8(output.stderr).unwrap();
            assert!(output.status.code() == Some(2) && err.contains("memory"), "{args}: {err}");
            folder.assert_untouched(args);
            if err.contains("the work on it") {
                break;
            }
        }
    }
}

#[test]
fn a_replay_that_fails_leaves_the_earlier_placements() {
    let (folder, args) = (Folder::new(), format!("{} --limit 8KiB", WRITERS[3]));
    folder.run("printf earlier >out.csv", &args, 3);
    folder.assert_untouched(&args);
}

#[test]
fn no_input_can_be_the_output() {
    for args in WRITERS {
        let input = args.split(' ').nth(1).unwrap();
        for link in ["ln", "ln -s"] {
            for args in [args.to_owned(), format!("{} <{input}", args.replace(input, "-"))] {
                let folder = Folder::new();
                let before = folder.read(input);
                let err = folder.run(&format!("{link} {input} out.csv"), &args, 2);
                assert!(err.contains("would overwrite") && folder.read(input) == before, "{err}");
            }
        }
    }
}

#[test]
fn placements_cannot_overwrite_the_plan() {
    let folder = Folder::new();
    folder.run("", "plan trace -o p", 0);
    let plan = folder.read("p");
    for args in ["trace --plan p --placements p", "--plan /dev/stdin --placements ./p <p"] {
        let err = folder.run("", &format!("replay {args}"), 2);
        assert!(err.contains("would overwrite") && folder.read("p") == plan, "{err}");
    }
}

#[test]
fn links_are_written_through_even_if_they_dangle() {
    for args in WRITERS {
        let (folder, expected) = (Folder::new(), expected(args));
        fs::create_dir(folder.path("sub")).unwrap();
        symlink("sub/link", folder.path("out.csv")).unwrap();
        symlink("real", folder.path("sub/link")).unwrap();
        for setup in ["", "printf earlier >sub/real"] {
            folder.run(setup, args, 0);
            assert!(folder.path("out.csv").is_symlink() && folder.path("sub/link").is_symlink());
            assert!(folder.read("sub/real") == expected, "{args}");
        }
    }
}

#[test]
fn a_named_pipe_is_written_through() {
    for args in WRITERS {
        let folder = Folder::new();
        let pipe = folder.path("out.csv");
        assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
        let reader = thread::spawn(move || fs::read(pipe).unwrap());
        folder.run("", args, 0);
        assert!(folder.path("out.csv").metadata().unwrap().file_type().is_fifo(), "{args}");
        assert!(reader.join().unwrap() == expected(args), "{args}");
    }
}

#[test]
fn standard_output_gets_the_file_alone_after_what_it_holds() {
    for args in WRITERS {
        let (folder, expected) = (Folder::new(), expected(args));
        symlink("/dev/stdout", folder.path("out.csv")).unwrap();
        assert!(folder.command("", args).output().unwrap().stdout == expected, "{args}");
        folder.run("printf earlier >log", &format!("{args} >>log"), 0);
        assert!(folder.read("log") == [b"earlier", &*expected].concat(), "{args}");
        folder.run(&format!("exec >log; \"$0\" {args}"), "--version", 0);
        assert!(folder.read("log").starts_with(&expected), "the next command overwrote {args}");
    }
}

#[test]
fn an_earlier_mode_stays_and_a_new_file_obeys_the_umask() {
    for args in WRITERS {
        let folder = Folder::new();
        for (setup, mode) in [("umask 027", 0o640), ("chmod 600 out.csv", 0o600)] {
            folder.run(setup, args, 0);
            let found = folder.path("out.csv").metadata().unwrap().permissions().mode();
            assert_eq!(found & 0o777, mode, "{args}");
        }
    }
}

#[test]
fn a_read_only_file_is_refused() {
    for args in WRITERS {
        let folder = Folder::new();
        folder.write("out.csv", "earlier");
        fs::set_permissions(folder.path("out.csv"), Permissions::from_mode(0o444)).unwrap();
        assert!(folder.run("", args, 2).contains("out.csv: it is read-only"));
        folder.assert_untouched(args);
    }
}

#[test]
fn an_output_that_cannot_be_written_is_found_before_the_input_is_read() {
    for args in WRITERS {
        for (setup, cause) in [
            ("ln -s no/file out.csv", "its folder does not exist"),
            ("mkdir out.csv", "it is a folder"),
            ("ln -s out.csv out.csv", "symbolic links"),
        ] {
            let err = Folder::new().run(&format!("rm trace problem; {setup}"), args, 2);
            assert!(err.contains("cannot write out.csv") && err.contains(cause), "{err}");
        }
    }
}
