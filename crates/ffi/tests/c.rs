//! Compiles `program.c` against the header and the library, and runs it on the CUDA test driver.

use std::io::Write;
use std::process::Output;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// Writes past libtest's capture.
fn skip(scenario: &str, why: &str) -> Outcome<Option<Output>> {
    std::io::stderr().write_all(format!("SKIPPED C scenario {scenario}: {why}\n").as_bytes())?;
    Ok(None)
}

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
fn run(scenario: &str, _settings: &str) -> Outcome<Option<Output>> {
    skip(scenario, "the CUDA test driver needs 64-bit Linux")
}

#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
fn run(scenario: &str, settings: &str) -> Outcome<Option<Output>> {
    use std::io::ErrorKind;
    use std::os::unix::fs::symlink;
    use std::process::Command;

    let temporary = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let (folder, name) = (temporary.path(), "libmillpond_ffi.so");
    symlink(millpond_cuda_test_driver::harness::library(), folder.join("libcuda.so"))?;
    symlink(std::env::current_exe()?.with_file_name(name), folder.join(name))?;
    let compiled = Command::new("cc")
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .args(["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-Iinclude"])
        .args((scenario == "built_per_thread").then_some("-DCUDA_API_PER_THREAD_DEFAULT_STREAM"))
        .args(["-pthread", "tests/program.c", "-L"])
        .arg(folder)
        .args(["-lmillpond_ffi", "-lcuda", "-o"])
        .arg(folder.join("program"))
        .output();
    let compiled = match compiled {
        Err(why) if why.kind() == ErrorKind::NotFound => return skip(scenario, "there is no `cc`"),
        compiled => compiled?,
    };
    assert!(compiled.status.success(), "{}", String::from_utf8_lossy(&compiled.stderr));
    let mut program = Command::new(folder.join("program"));
    program.arg(scenario).current_dir(folder).env_remove("MILLPOND_CUDA_TEST_SETUP");
    Ok(Some(program.env("LD_LIBRARY_PATH", folder).env("MILLPOND_CONF", settings).output()?))
}

fn passes(scenario: &str, settings: &str) -> Outcome {
    if let Some(Output { status, stderr, .. }) = run(scenario, settings)? {
        assert!(status.success(), "{status}: {}", String::from_utf8_lossy(&stderr));
    }
    Ok(())
}

#[test]
fn blocks_are_reused_counted_and_trimmed() -> Outcome {
    passes("statistics", "")
}

#[test]
fn a_mistake_gets_a_status_and_a_message() -> Outcome {
    passes("mistakes", "limit=64MiB")
}

#[test]
fn a_closed_stream_may_be_destroyed_before_its_blocks_are_freed() -> Outcome {
    passes("streams", "")
}

#[test]
fn another_devices_stream_holds_a_block_back_with_no_wait_in_its_free() -> Outcome {
    passes("two_devices", "")
}

#[test]
fn marked_steps_let_a_pool_plan() -> Outcome {
    passes("steps", "pool=planned")
}

#[test]
fn an_unknown_answer_of_the_driver_is_an_error_with_its_number() -> Outcome {
    passes("unknown_codes", "")
}

#[test]
fn blocks_are_stitched_unless_the_settings_say_otherwise() -> Outcome {
    passes("stitch", "")?;
    passes("move", "paging=move")?;
    passes("off", "paging=off")
}

#[test]
fn open_streams_share_idle_memory_with_no_wait_and_a_hit_makes_no_driver_call() -> Outcome {
    passes("open_streams", "")
}

#[test]
fn a_stream_may_vanish_and_another_get_its_handle() -> Outcome {
    passes("vanishing", "limit=64MiB")
}

#[test]
fn each_thread_has_its_own_default_stream_by_either_spelling() -> Outcome {
    passes("per_thread", "")?;
    passes("built_per_thread", "")
}

#[test]
fn a_green_contexts_stream_is_served_and_may_go_with_its_context() -> Outcome {
    passes("green", "")
}

#[test]
fn graphs_of_a_group_share_scratch_that_a_forked_stream_allocates() -> Outcome {
    passes("groups", "")
}

#[test]
fn a_mistake_with_a_group_gets_a_status_and_spoils_no_capture() -> Outcome {
    passes("group_mistakes", "")
}

#[test]
fn a_forked_child_is_told_that_the_device_is_lost() -> Outcome {
    passes("forked", "")
}

#[test]
fn a_bad_setting_is_named() -> Outcome {
    passes("bad_settings", "limt=1GiB")
}

#[test]
fn a_peer_reaches_old_and_new_pages_and_its_default_stream_can_be_recorded() -> Outcome {
    passes("peers", "")
}

#[test]
fn a_pinned_block_outlasts_its_copy_and_is_not_under_the_devices_limit() -> Outcome {
    passes("pinned", "limit=2MiB")
}

#[test]
fn host_blocks_are_aligned_and_a_hopeless_one_is_refused() -> Outcome {
    passes("host", "")
}

#[test]
fn a_limit_can_be_moved_and_each_change_of_reserved_bytes_is_told() -> Outcome {
    passes("limits", "")?;
    passes("limits", "paging=off")
}

#[test]
fn a_group_lends_its_scratch_for_warming_up_and_by_address() -> Outcome {
    passes("warm_up", "")
}

#[test]
fn tags_share_a_limit_and_a_handler_and_pause_with_or_without_their_bytes() -> Outcome {
    passes("tags", "limit=64MiB")
}

#[test]
fn a_tags_group_is_paused_with_it_and_holds_another_pools_block() -> Outcome {
    passes("tagged_groups", "")
}

#[test]
fn a_growable_block_grows_forks_and_shrinks() -> Outcome {
    passes("growable", "")
}

#[test]
fn a_block_passes_to_another_process_and_returns_at_its_free() -> Outcome {
    passes("sharing", "").and(passes("host_sharing", ""))
}

#[test]
fn without_paging_only_shareable_blocks_are_exported_and_no_import_is_freed_in_a_capture() -> Outcome
{
    passes("sharing_mistakes", "paging=off")
}
