//! The memory limit of this process's control group, in versions 1 and 2.

use std::fs;
use std::path::Path;

pub(super) fn limit() -> Option<u64> {
    // One mount point whose name is not UTF-8 must not hide the rest.
    let read = |path| fs::read(path).ok().map(|text| String::from_utf8_lossy(&text).into_owned());
    limit_in(&read("/proc/self/cgroup")?, &read("/proc/self/mountinfo")?)
}

fn limit_in(groups: &str, mounts: &str) -> Option<u64> {
    mounts.lines().filter_map(|mount| limit_under(mount, groups)).min()
}

/// The least limit of our group and its ancestors, as far as this mount shows them.
fn limit_under(mount: &str, groups: &str) -> Option<u64> {
    let has_memory = |list: &str| list.split(',').any(|name| name == "memory");
    let (place, kind) = mount.split_once(" - ")?;
    let (mut place, mut kind) = (place.split(' '), kind.split(' '));
    let (unified, file) = match (kind.next()?, kind.nth(1)?) {
        ("cgroup2", _) => (true, "memory.max"),
        ("cgroup", options) if has_memory(options) => (false, "memory.limit_in_bytes"),
        _ => return None,
    };
    let (root, point) = (unescape(place.nth(3)?), unescape(place.next()?));
    let group = groups.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        (if unified { controllers.is_empty() } else { has_memory(controllers) }).then_some(path)
    })?;
    let below = Path::new(group).strip_prefix(root).ok()?;
    let read = |folder| fs::read_to_string(Path::new(&point).join(folder).join(file)).ok();
    below.ancestors().filter_map(|folder| read(folder)?.trim().parse().ok()).min()
}

fn unescape(field: &str) -> String {
    [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")]
        .iter()
        .fold(field.to_owned(), |text, (code, plain)| text.replace(code, plain))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit_of(groups: &str, root: &str, kind: &str, files: &[(&str, &str)]) -> Option<u64> {
        let folder = tempfile::tempdir().expect("a temporary folder");
        let point = folder.path().join("c group");
        for (name, text) in files {
            let path = point.join(name);
            fs::create_dir_all(path.parent().expect("a parent")).expect("folders");
            fs::write(path, text).expect("a file");
        }
        let point = point.display().to_string().replace(' ', "\\040");
        limit_in(groups, &format!("junk\n40 36 0:36 {root} {point} rw shared:9 - {kind}\n"))
    }

    const V1: &str = "cgroup cgroup rw,memory";
    const V2: &str = "cgroup2 cgroup2 rw";

    #[test]
    fn the_tightest_ancestor_sets_the_limit() {
        let files =
            [("a/b/c/memory.max", "max\n"), ("a/b/memory.max", "900\n"), ("a/memory.max", "700\n")];
        assert_eq!(limit_of("0::/a/b/c\n", "/", V2, &files), Some(700));
    }

    #[test]
    fn an_unlimited_group_has_no_limit() {
        assert_eq!(limit_of("0::/a\n", "/", V2, &[("a/memory.max", "max\n")]), None);
    }

    #[test]
    fn version_one_follows_the_memory_controller() {
        let files = [("m/memory.limit_in_bytes", "500\n"), ("c/memory.limit_in_bytes", "1\n")];
        assert_eq!(limit_of("5:cpu:/c\n4:memory:/m\n0::/c\n", "/", V1, &files), Some(500));
    }

    #[test]
    fn a_container_sees_its_group_at_the_mount_point() {
        let files = [("memory.limit_in_bytes", "300\n")];
        assert_eq!(limit_of("4:memory:/docker/1f\n", "/docker/1f", V1, &files), Some(300));
        assert_eq!(limit_of("0::/\n", "/", V2, &[("memory.max", "200\n")]), Some(200));
    }
}
