//! How much memory Linux would let this process use.

use std::fs;
use std::path::Path;

/// The machine's available memory or the lowest limit of the process's control groups, plus the
/// free swap. It reads the `proc` and `sys` under `root`, which other systems lack.
pub(super) fn bytes(root: &Path) -> Option<usize> {
    let machine = fs::read_to_string(root.join("proc/meminfo")).ok()?;
    let field = |name| {
        let kib = machine.lines().find_map(|line| line.strip_prefix(name)?.strip_suffix("kB"))?;
        kib.trim().parse::<usize>().ok()?.checked_mul(1024)
    };
    let groups = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let limits = groups.lines().filter_map(|line| group_limit(root, line));
    limits.fold(field("MemAvailable:")?, usize::min).checked_add(field("SwapFree:")?)
}

/// The lowest limit of the group on a line of `/proc/self/cgroup`, and of the groups above it.
fn group_limit(root: &Path, line: &str) -> Option<usize> {
    let (mount, file, group) = match line.split_once(':')?.1.split_once(":/")? {
        ("", group) => ("sys/fs/cgroup", "memory.max", group),
        ("memory", group) => ("sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
        _ => return None,
    };
    let limit = |group| fs::read_to_string(root.join(mount).join(group).join(file)).ok();
    Path::new(group).ancestors().filter_map(|group| limit(group)?.trim().parse().ok()).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_counts() {
        let root = tempfile::tempdir().unwrap();
        let after_writing = |name: &str, text: &str| {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
            bytes(root.path())
        };
        assert_eq!(after_writing("proc/self/cgroup", "4:memory:/job\n0::/job/step\n"), None);
        for (name, text, expected) in [
            ("proc/meminfo", "MemAvailable:   8 kB\nSwapFree:   1 kB\n", 8192),
            ("sys/fs/cgroup/job/step/memory.max", "max\n", 8192),
            ("sys/fs/cgroup/job/memory.max", "4000\n", 4000),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "3000\n", 3000),
        ] {
            assert_eq!(after_writing(name, text), Some(expected + 1024));
        }
    }
}
