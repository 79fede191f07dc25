//! Third parties' buffers, and calls whose types are left to inference.

use std::sync::Arc;

use ndarray::{Array2, array};
use ruccl_core::ReduceOp::Sum;
use ruccl_core::{
    Buffer, BufferMut, Communicator, CpuDevice, DeviceBuffer, Element, ElementType, Error,
    ErrorKind, InProcessDevice, Loan, LoanMut, Result,
};
use ruccl_inprocess::World;

use crate::failure;

/// Lends what it holds, with a shape.
struct Shaped<B>(B, [usize; 2]);

impl<D: InProcessDevice, B: Buffer<D>> Buffer<D> for Shaped<B> {
    type Element = B::Element;

    fn lend<'a>(&'a self, device: &'a D) -> Result<Loan<'a, B::Element>> {
        Ok(self.0.lend(device)?.with_shape(&self.1))
    }
}

impl<D: InProcessDevice, B: BufferMut<D>> BufferMut<D> for Shaped<B> {
    fn lend_mut<'a>(&'a mut self, device: &'a D) -> Result<LoanMut<'a, B::Element>> {
        Ok(self.0.lend_mut(device)?.with_shape(&self.1))
    }
}

/// Lends a copy of every other element.
struct Strided<T>(Vec<T>);

impl<T: Element> Buffer<CpuDevice> for Strided<T> {
    type Element = T;

    fn lend<'a>(&'a self, _: &'a CpuDevice) -> Result<Loan<'a, T>> {
        Ok(Loan::staged(self.0.iter().copied().step_by(2).collect()))
    }
}

impl<T: Element> BufferMut<CpuDevice> for Strided<T> {
    fn lend_mut<'a>(&'a mut self, _: &'a CpuDevice) -> Result<LoanMut<'a, T>> {
        Ok(LoanMut::staged(self.0.iter().copied().step_by(2).collect(), |values| {
            self.0.iter_mut().step_by(2).zip(values).for_each(|(to, from)| *to = *from);
            Ok(())
        }))
    }
}

/// Refuses to be lent while it is empty. It is neither `Send` nor `Sync`.
struct Lazy(Option<std::rc::Rc<[u8]>>);

impl<D: InProcessDevice> Buffer<D> for Lazy {
    type Element = u8;

    fn lend<'a>(&'a self, _: &'a D) -> Result<Loan<'a, u8>> {
        self.0.as_deref().map(Loan::host).ok_or_else(|| Error::other("not loaded"))
    }
}

/// Relies on what `Element` implies.
fn describe<B: Buffer<CpuDevice> + ?Sized>(buffer: &B) -> (ElementType, usize, String) {
    fn is_plain<T: Copy + PartialEq + Send + Sync + 'static>(value: T) -> bool {
        value == value
    }
    let zero = B::Element::default();
    assert!(is_plain(zero));
    let len = buffer.lend(&CpuDevice::default()).unwrap().len();
    (<B::Element as Element>::TYPE, len, format!("{zero:?}"))
}

#[test]
fn third_parties_buffers_are_lent() -> Result<()> {
    World::cpu(2).run(|comm| {
        let mut strided = Shaped(Strided(vec![1, 2, 3, 4]), [1, 2]);
        comm.all_reduce(&mut strided, Sum)?;
        let (strided, _) = comm.nonblocking().all_reduce(strided, Sum).wait()?;
        assert_eq!(strided.0.0, [4, 2, 12, 4]);

        let mut transposed = Shaped([0; 6], [[2, 3], [3, 2]][comm.rank()]);
        assert_eq!(failure(comm.all_reduce(&mut transposed, Sum)).0, ErrorKind::Mismatch);
        let lazy = Lazy((comm.rank() == 0).then(|| [1].into()));
        assert_eq!(failure(comm.all_gather(&lazy, &mut [0; 2])), (ErrorKind::Other, vec![1]));
        Ok(())
    })?;
    Ok(())
}

#[test]
fn pointers_and_arrays_are_buffers() -> Result<()> {
    World::cpu(2).run(|comm| {
        let (shared, mut boxed): (Arc<[u8]>, Box<[u8]>) = (Arc::new([2]), Box::new([0]));
        comm.all_reduce_into(&shared, &mut boxed, Sum)?;
        comm.all_reduce_into(&&*boxed.clone(), &mut &mut boxed, Sum)?;
        assert_eq!(*boxed, [8]);

        let mut matrix: Array2<f32> = array![[1.0, 2.0], [3.0, 4.0]];
        comm.all_reduce(&mut matrix, Sum)?;
        comm.all_reduce(&mut matrix.column_mut(0), Sum)?;
        assert_eq!(matrix, array![[4.0, 4.0], [12.0, 8.0]]);

        let mut resident: DeviceBuffer<i64> = comm.allocate(2)?;
        resident.overwrite(&[1, 2])?;
        comm.all_reduce(&mut resident, Sum)?;
        assert_eq!((resident.len(), resident.download()?), (2, vec![2, 4]));
        Ok(())
    })?;
    Ok(())
}

#[test]
fn types_are_inferred() -> Result<()> {
    assert_eq!(describe(&[1, 2]), (ElementType::I32, 2, "0".into()));
    assert_eq!(describe(&vec![1.0]), (ElementType::F64, 1, "0.0".into()));
    World::cpu(1).run(|comm| {
        let mut output = Vec::new();
        comm.all_gather(&[0u16; 0], &mut output)?;
        assert_eq!(describe(&output).0, ElementType::U16);
        let mut output = [Default::default()];
        comm.all_reduce_into(&(4..5).collect::<Vec<_>>(), &mut output, "sum".parse()?)?;
        assert_eq!(output, [4]);
        comm.all_reduce::<[f32]>(vec![1.0].as_mut(), Sum)?;

        let mut buffer = comm.allocate(1)?;
        comm.send_recv(&[7u8], &mut buffer, 0, 0, "1".parse().unwrap())?;
        comm.batch().send(&buffer, 0, 1u8.into()).recv(&mut [0u8], Default::default(), 1).run()?;
        let values: Vec<u8> = buffer.download()?;
        assert_eq!(comm.broadcast_vec(&values, 0u8.into())?, [7]);
        let group = comm.split(true.into(), "0".parse().unwrap())?;
        assert_eq!(group.exchange_counts(&vec![3])?, [3]);
        Ok(())
    })?;
    Ok(())
}
