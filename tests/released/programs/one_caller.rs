//! Programs for an `InProcessCollective`, with a glob import.

use ruccl_inprocess::*;

use crate::failure;

#[test]
fn calls_that_allocate_their_outputs() -> Result<()> {
    let group: InProcessCollective = InProcessCollective::cpu(2)?.with_strategy(Strategy::Ring);
    let mut buffer: DistributedBuffer<f32> = group.upload(&[[1.0, 2.0], [3.0, 4.0]])?;
    assert_eq!(group.download(&group.all_to_all(&buffer)?.0)?, [[1.0, 3.0], [2.0, 4.0]]);
    assert_eq!(group.download(&group.reduce_scatter(&buffer, ReduceOp::Max)?.0)?, [[3.0], [4.0]]);
    assert_eq!(group.download_rank(&group.all_gather(&buffer)?.0, 1)?, [1.0, 2.0, 3.0, 4.0]);

    let (gathered, _): (RootedBuffer<DeviceBuffer<f32>>, _) = group.gather(&buffer, 1)?;
    assert_eq!((gathered.root(), gathered.len()), (1, 4));
    assert_eq!(group.download(&group.scatter(&gathered)?.0)?, group.download(&buffer)?);
    assert_eq!(group.reduce(&buffer, ReduceOp::Sum, 0)?.0.into_inner().download()?, [4.0, 6.0]);
    let (shares, _) = group.scatter_v(&group.upload_rooted(&[1u8, 2, 3], 0)?, &[1, 2])?;
    assert_eq!(group.download(&group.all_gather_v(&shares, &[1, 2])?.0)?, [[1, 2, 3]; 2]);

    let CollectiveStats { algorithm, steps, transferred_bytes, inter_node_bytes, .. } =
        group.all_reduce(&mut buffer, ReduceOp::Sum)?;
    assert_eq!(algorithm, CollectiveAlgorithm::Ring);
    assert_eq!((steps, transferred_bytes, inter_node_bytes), (2, 16, 0));
    let each = buffer.into_iter().map(|buffer| buffer.download());
    assert_eq!(each.collect::<Result<Vec<_>>>()?, [[4.0, 6.0]; 2]);
    Ok(())
}

#[test]
fn calls_on_the_callers_own_memory() -> Result<()> {
    let group = InProcessCollective::new([CpuDevice::default(); 2])?.with_ranks_per_node(1);
    let (mut values, mut outputs) = (vec![vec![1, 2], vec![3, 4]], [[0; 2]; 2]);
    group.scan(&mut values, ReduceOp::Sum)?;
    assert_eq!(values, [[1, 2], [4, 6]]);
    assert!(group.all_reduce_into(&values, &mut outputs, ReduceOp::Product)?.inter_node_bytes > 0);
    assert_eq!(outputs, [[4, 12]; 2]);
    group.all_to_all_v_into(&values, &mut outputs, &[vec![0, 2], vec![2, 0]])?;
    assert_eq!(outputs, [[4, 6], [1, 2]]);
    let mut all = RootedBuffer::new([0; 4], 0);
    group.gather_into(&values, &mut all)?;
    assert_eq!(*all, [1, 2, 4, 6]);

    let mut transfer = PointToPointTransfer::new(0, 0..1, 1, 0).with_tag(5);
    transfer.destination_offset = 1;
    group.send_recv_within(&mut values, &transfer)?;
    group.broadcast(&mut values, transfer.destination_rank)?;
    assert_eq!(values, [[4, 1]; 2]);

    values[1].pop();
    assert_eq!(failure(group.all_reduce(&mut values, ReduceOp::Sum)).0, ErrorKind::Mismatch);
    assert_eq!(failure(group.broadcast(&mut outputs, 2)).0, ErrorKind::OutOfBounds);
    assert_eq!(failure(InProcessCollective::cpu(MAX_RANKS + 1)).0, ErrorKind::TooLarge);
    Ok(())
}
