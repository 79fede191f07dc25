//! Installing plans, and choosing among them.

use std::sync::Barrier;
use std::time::SystemTime;
use std::{fs, thread};

use ruccl_plan::{Collective, MscclppCache, Plan, PlanStore, Query, algorithms};

use crate::{executor, read};

fn ring(name: &str, ranks: usize) -> Plan {
    let mut schedule = algorithms::ring(Collective::AllReduce, ranks).unwrap().into_schedule();
    schedule.spec.name = name.to_owned();
    schedule.verify().unwrap()
}

fn store() -> (tempfile::TempDir, PlanStore) {
    let parent = tempfile::tempdir().unwrap();
    let store = PlanStore::new(parent.path().join("not/there/yet"));
    (parent, store)
}

#[test]
fn the_default_set_serves_the_calls_that_it_is_for() {
    let (_parent, store) = store();
    assert!(store.registry().unwrap().plans().is_empty());
    store.install(&PlanStore::default_plans().unwrap()).unwrap();
    let registry = store.registry().unwrap();
    let best = |ranks, bytes, in_place| {
        let mut query = Query::new(Collective::AllReduce, ranks, bytes);
        (query.ranks_per_node, query.in_place) = (Some(8), in_place);
        registry.best(&query).map(|plan| plan.spec().name.as_str())
    };
    for (ranks, least, most, name) in [
        (16, 1 << 10, 64 << 10, "all-reduce 2x8 1K-64K"),
        (16, 128 << 10, 2 << 20, "all-reduce 2x8 128K-2M"),
        (32, 1 << 10, 8 << 20, "all-reduce 4x8 1K-8M"),
        (64, 1 << 10, 8 << 20, "all-reduce 8x8 1K-8M"),
    ] {
        let chosen = [least - 1, least, most, most + 1].map(|bytes| best(ranks, bytes, true));
        assert_eq!(chosen, [None, Some(name), Some(name), None]);
        assert_eq!(best(ranks, least, false), None);
    }
}

#[test]
fn only_an_installed_plan_for_the_same_calls_is_replaced() {
    let (_parent, store) = store();
    let path = store.install(&[ring("mine", 4)]).unwrap().remove(0);
    let newer = ring("mine", 4).replicate(2).unwrap();
    store.install(std::slice::from_ref(&newer)).unwrap();
    assert_eq!(store.registry().unwrap().plans(), [newer]);

    let error = store.install(&[ring("mine", 5)]).unwrap_err();
    assert!(error.message().starts_with("a plan for other calls is also called \"mine\""));
    store.install(&[ring("twin", 2), ring("twin", 3)]).unwrap_err();

    fs::write(&path, "somebody's notes").unwrap();
    let error = store.install(&[ring("first", 4), ring("mine", 4)]).unwrap_err();
    assert!(error.message().contains("not installed by ruccl"));
    assert_eq!(fs::read_to_string(&path).unwrap(), "somebody's notes");
    assert_eq!(fs::read_dir(store.folder()).unwrap().count(), 1, "a failure writes nothing");
    assert_eq!(store.registry().unwrap_err().path(), Some(&*path));
}

#[test]
fn any_name_stays_inside_the_folder() {
    let (_parent, store) = store();
    let long = "x".repeat(1000);
    let plans = ["../up", "/root", "a b", "A B", "", "名", "NUL", &long].map(|name| ring(name, 2));
    for path in store.install(&plans).unwrap() {
        assert_eq!(path.parent(), Some(store.folder()));
    }
    fs::write(store.folder().join("notes.txt"), "other files are passed over").unwrap();
    assert_eq!(store.registry().unwrap().plans().len(), plans.len());
}

#[test]
fn of_concurrent_installs_under_one_name_one_succeeds() {
    let plans = [2, 3, 4, 5].map(|ranks| [ring("mine", ranks)]);
    for _ in 0..10 {
        let ((_parent, store), start) = (store(), Barrier::new(plans.len()));
        let install = |plan| {
            start.wait();
            store.install(plan).ok().map(|_| plan)
        };
        let winners: Vec<_> = thread::scope(|scope| {
            let threads = plans.each_ref().map(|plan| scope.spawn(|| install(&plan[..])));
            threads.into_iter().filter_map(|thread| thread.join().unwrap()).collect()
        });
        assert_eq!(winners, [store.registry().unwrap().plans()]);
    }
}

#[test]
fn the_lock_of_a_killed_install_is_named() {
    let (_parent, store) = store();
    store.install(&[]).unwrap();
    let lock = store.folder().join(".ruccl-install.lock");
    fs::File::create(&lock).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    assert_eq!(store.install(&[ring("mine", 2)]).unwrap_err().path(), Some(&*lock));
    assert!(lock.exists() && store.files().unwrap().is_empty());
}

#[test]
fn the_default_set_is_installed_for_mscclpp_beside_its_own_files() {
    let root = tempfile::tempdir().unwrap();
    let cache = MscclppCache::new(root.path());
    let installed = cache.install_default_plans().unwrap();
    for (path, plan) in &installed {
        let nodes = format!("allreduce_{}nodes_", plan.spec().ranks / 8);
        assert!(path.to_str().unwrap().contains(&nodes));
        let report = read(fs::read(path).unwrap()).unwrap();
        assert_eq!((report.plan().unwrap().spec(), &report.warnings[..]), (plan.spec(), &[][..]));
    }
    let (path, plan) = &installed[0];
    executor::check(&fs::read_to_string(path).unwrap(), plan, 0);

    // The error is about the last file, so the others could have been replaced.
    let last = &installed[3].0;
    fs::write(last, "{\"name\": \"from MSCCL++\"}").unwrap();
    assert_eq!(cache.install_default_plans().unwrap_err().path(), Some(&**last));
    assert!(fs::read_to_string(last).unwrap().contains("from MSCCL++"));
}
