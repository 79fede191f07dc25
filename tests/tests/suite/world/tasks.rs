//! Ranks as tasks of a tokio runtime with one thread, which any call that blocks would hang.

use std::sync::Arc;
use std::time::Duration;

use ruccl_inprocess::{Comm, Communicator, ReduceOp, Result, World};
use tokio::sync::Barrier;
use tokio::time::timeout;

const BRIEFLY: Duration = Duration::from_millis(5);

/// Runs four ranks, with a barrier that ruccl cannot see.
fn as_tasks<T: Send + 'static, F>(program: impl Fn(Comm, Arc<Barrier>) -> F) -> Vec<T>
where
    F: Future<Output = Result<T>> + Send + 'static,
{
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let (handles, barrier) = (World::cpu(4).handles().unwrap(), Arc::new(Barrier::new(4)));
    let spawn = |comm| runtime.spawn(program(comm, Arc::clone(&barrier)));
    let tasks = Vec::from_iter(handles.into_iter().map(spawn));
    tasks.into_iter().map(|task| runtime.block_on(task).unwrap().unwrap()).collect()
}

#[test]
fn a_collective_that_times_out_still_meets_the_late_rank() {
    let sums = as_tasks(|comm, barrier| async move {
        let sum = |value: u32| comm.nonblocking().all_reduce(vec![value], ReduceOp::Sum);
        if comm.rank() != 3 {
            assert!(timeout(BRIEFLY, sum(1)).await.is_err());
        }
        barrier.wait().await;
        if comm.rank() == 3 {
            assert_eq!(sum(1).await?.0, [4]);
        }
        Ok(timeout(Duration::MAX, sum(10)).await.unwrap()?.0)
    });
    assert_eq!(sums, [[40]; 4]);
}

#[test]
fn a_message_that_times_out_is_withdrawn() {
    let received = as_tasks(|comm, barrier| async move {
        let (calls, next, previous) =
            (comm.nonblocking(), (comm.rank() + 1) % 4, (comm.rank() + 3) % 4);
        assert!(timeout(BRIEFLY, calls.recv(vec![0usize], previous, 0)).await.is_err());
        barrier.wait().await;
        assert!(timeout(BRIEFLY, calls.send(vec![99usize], next, 0)).await.is_err());
        barrier.wait().await;
        let send = calls.send(vec![comm.rank()], next, 0);
        let (received, _) = calls.recv(vec![0usize], previous, 0).await?;
        send.await?;
        Ok(received[0])
    });
    assert_eq!(received, [3, 0, 1, 2]);
}
