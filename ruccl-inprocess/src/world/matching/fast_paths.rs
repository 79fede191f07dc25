//! The ways around the general path of a call. Tests check here that each is taken.

/// A path that avoids a queue, a lock or a leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FastPath {
    /// A blocking collective meets at its seats, and has a leader.
    Seats,
    InputsInSlots,
    CountsInSlots,
    Stripes,
    ChannelSlot,
    ChannelStripes,
    /// A queued send and receive are copied without a leader.
    QueuedCopy,
}

impl FastPath {
    /// Notes that this thread has taken it. Outside this crate's tests it does nothing.
    #[inline(always)]
    pub(super) fn note(self) {
        #[cfg(all(test, not(ruccl_loom)))]
        tests::LAST_TAKEN.set(Some(self));
    }
}

#[cfg(all(test, not(ruccl_loom)))]
mod tests {
    use std::cell::Cell;

    use ruccl_core::{Comm, Communicator, ReduceOp, Result};

    use super::FastPath;
    use crate::World;

    thread_local! {
        pub(super) static LAST_TAKEN: Cell<Option<FastPath>> = const { Cell::new(None) };
    }

    type Call = fn(&Comm) -> Result<()>;

    /// Whether a rank takes `path` in one of so many `rounds` of `call`.
    fn is_taken(world: &World, rounds: usize, (path, call): (FastPath, Call)) -> bool {
        let taken = world.run(|comm| {
            let round = |_| call(&comm).map(|()| LAST_TAKEN.take() == Some(path));
            (0..rounds).map(round).try_fold(false, |any, taken| Ok(any | taken?))
        });
        taken.unwrap().contains(&true)
    }

    fn add_up<const LEN: usize>(comm: &Comm) -> Result<()> {
        comm.all_reduce(&mut [1u8; LEN], ReduceOp::Sum).map(drop)
    }

    #[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
    #[repr(C)]
    struct Pair([u8; 2]);
    impl ruccl_core::Plain for Pair {}

    fn swap_labelled_structs<const LEN: usize>(comm: &Comm) -> Result<()> {
        let (peer, mut received) = (1 - comm.rank(), [Pair::default(); LEN]);
        comm.with_label("pairs").send_recv(&[Pair([1, 2]); LEN], &mut received, peer, peer, 0)?;
        assert!(received == [Pair([1, 2]); LEN]);
        Ok(())
    }

    fn swap<const LEN: usize>(comm: &Comm) -> Result<()> {
        let peer = 1 - comm.rank();
        comm.send_recv(&[1u8; LEN], &mut [0u8; LEN], peer, peer, 0).map(drop)
    }

    #[test]
    fn free_threads_and_seeds_take_the_paths_of_collectives_and_of_queued_messages() {
        let paths: [(FastPath, Call); 5] = [
            (FastPath::InputsInSlots, |comm| comm.broadcast(&mut [Pair::default()], 0).map(drop)),
            (FastPath::InputsInSlots, add_up::<8>),
            (FastPath::Stripes, add_up::<8192>),
            (FastPath::CountsInSlots, |comm| {
                comm.all_to_all_v(&[1u8; 2], &mut [0; 2], &[1, 1], &[1, 1]).map(drop)
            }),
            (FastPath::QueuedCopy, |comm| {
                let send = comm.nonblocking().send([1u8], comm.rank(), 0);
                comm.nonblocking().recv([0u8], comm.rank(), 0).finish().and(send.finish()).map(drop)
            }),
        ];
        for world in [World::cpu(2), World::cpu(2).with_seed(1)] {
            paths.iter().for_each(|&case| assert!(is_taken(&world, 1, case), "{:?}", case.0));
        }
        for world in [World::cpu(17), World::cpu(17).with_seed(1)] {
            assert!(is_taken(&world, 1, (FastPath::Seats, add_up::<8>)));
        }
    }

    #[test]
    fn a_call_in_a_slot_knows_its_struct_from_one_of_another_size_or_name() {
        #[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(transparent)]
        struct Bytes<T>(T);
        impl ruccl_core::Plain for Bytes<u16> {}
        impl ruccl_core::Plain for Bytes<u64> {}

        let program = |comm: Comm| {
            let (mut short, mut long) =
                ([Bytes(comm.rank() as u16)], [Bytes(u64::MAX * comm.rank() as u64)]);
            comm.broadcast(&mut short, 1)?;
            comm.broadcast(&mut long, 1)?;
            assert_eq!((short, long), ([Bytes(1)], [Bytes(u64::MAX)]));
            for _ in 0..100 {
                let results = match comm.rank() {
                    0 => [comm.broadcast(&mut short, 0), comm.send(&short, 1, 0)],
                    _ => [
                        comm.broadcast(&mut [Pair::default()], 0),
                        comm.recv(&mut [Pair::default()], 0, 0),
                    ],
                };
                assert!(results.iter().all(Result::is_err));
            }
            Ok(())
        };
        World::cpu(2).run(program).unwrap();
    }

    #[test]
    fn ranks_that_run_at_once_take_the_channels() {
        if std::thread::available_parallelism().is_ok_and(|cores| cores.get() < 2) {
            return eprintln!("not checked: a channel needs two cores");
        }
        let paths: [(FastPath, Call); 4] = [
            (FastPath::ChannelSlot, swap::<8>),
            (FastPath::ChannelStripes, swap::<8192>),
            (FastPath::ChannelSlot, swap_labelled_structs::<8>),
            (FastPath::ChannelStripes, swap_labelled_structs::<8192>),
        ];
        for case in paths {
            // On a busy machine, the two ranks may not be running together for a while.
            assert!((0..1000).any(|_| is_taken(&World::cpu(2), 200, case)), "{:?}", case.0);
        }
    }
}
