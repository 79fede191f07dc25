//! A model served by four ranks, which are tasks of a tokio runtime with one thread.
//!
//! Each rank holds some columns of a matrix. Rank 0 takes queries from a channel and passes them on,
//! and the ranks sum their products. A query that takes too long gets an error, and the next works.

use std::time::Duration;

use ruccl_inprocess::{Comm, Communicator, Error, ReduceOp, Result, World};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::timeout;

const INPUTS: usize = 4;
const MATRIX: [[i64; INPUTS]; 3] = [[3, -1, 4, 1], [5, 9, -2, 6], [-5, 3, 5, 8]];
/// The tag of rank 0's messages: an input, or no elements to stop.
const COMMAND: u32 = 0;

type Input = [i64; INPUTS];
type Output = [i64; 3];

struct Query {
    input: Input,
    limit: Duration,
    /// Gets `None` if the limit passes.
    reply: oneshot::Sender<Option<Output>>,
}

/// The product of this rank's columns.
fn partial_product(comm: &Comm, input: &Input) -> Output {
    let columns = || (comm.rank()..INPUTS).step_by(comm.world_size());
    MATRIX.map(|row| columns().map(|column| row[column] * input[column]).sum())
}

async fn command(comm: &Comm, input: &[i64]) -> Result<()> {
    let send = |worker| comm.nonblocking().send(input.to_vec(), worker, COMMAND);
    for request in Vec::from_iter((1..comm.world_size()).map(send)) {
        request.await?;
    }
    Ok(())
}

async fn front(comm: Comm, mut queries: mpsc::Receiver<Query>) -> Result<()> {
    while let Some(Query { input, limit, reply }) = queries.recv().await {
        command(&comm, &input).await?;
        let sum =
            comm.nonblocking().reduce_in_place(partial_product(&comm, &input), ReduceOp::Sum, 0);
        // A collective that is given up finishes in the background, so the ranks stay in step.
        let answer = timeout(limit, sum).await.ok().transpose()?;
        // The client may have left.
        let _ = reply.send(answer.map(|(output, _)| output));
    }
    command(&comm, &[]).await
}

/// `accelerator` stands for something that a worker must wait its turn for.
async fn worker(comm: Comm, accelerator: &Semaphore) -> Result<()> {
    let calls = comm.nonblocking();
    loop {
        let ((input, status), _) = calls.recv_up_to([0; INPUTS], Some(0), Some(COMMAND)).await?;
        if status.len == 0 {
            return Ok(());
        }
        let product = {
            let _turn = accelerator.acquire().await.map_err(Error::other)?;
            partial_product(&comm, &input)
        };
        calls.reduce_in_place(product, ReduceOp::Sum, 0).await?;
    }
}

async fn ask(
    server: &mpsc::Sender<Query>,
    input: Input,
    limit: Duration,
) -> Result<Option<Output>> {
    let (reply, answer) = oneshot::channel();
    server
        .send(Query { input, limit, reply })
        .await
        .map_err(|_| Error::other("the server is gone"))?;
    answer.await.map_err(Error::other)
}

/// Starts a server, and returns its answers to three queries. The second comes while it is busy.
async fn serve(ranks: usize) -> Result<[Option<Output>; 3]> {
    static ACCELERATOR: Semaphore = Semaphore::const_new(1);
    let (server, queries) = mpsc::channel(8);
    let mut handles = World::cpu(ranks).handles()?.into_iter();
    let mut tasks = vec![tokio::spawn(front(handles.next().expect("there is a rank 0"), queries))];
    tasks.extend(handles.map(|comm| tokio::spawn(worker(comm, &ACCELERATOR))));

    let first = ask(&server, [1, 2, 3, 4], Duration::MAX).await?;
    let busy = ACCELERATOR.acquire().await.map_err(Error::other)?;
    let second = ask(&server, [1, 1, 1, 1], Duration::from_millis(20)).await?;
    drop(busy);
    let third = ask(&server, [-7, 0, 2, 5], Duration::MAX).await?;

    drop(server);
    for task in tasks {
        task.await.map_err(Error::other)??;
    }
    Ok([first, second, third])
}

fn main() -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
    let runtime = runtime.map_err(Error::other)?;
    let (alone, sharded) = (runtime.block_on(serve(1))?, runtime.block_on(serve(4))?);
    println!("one rank:   {alone:?}\nfour ranks: {sharded:?}");
    // One rank has no workers to wait for.
    assert!(alone.iter().all(Option::is_some));
    assert_eq!(sharded, [alone[0], None, alone[2]]);
    Ok(())
}
