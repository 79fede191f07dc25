//! Making datatypes, asking about them, and packing.

use std::ffi::{c_int, c_void};
use std::iter::repeat;

use super::*;
use crate::argument::Arg;
use crate::collective::Offsets::{Narrow, Wide};
use crate::datatype::{self, Datatype, Items, Piece};
use crate::entry::calls;
use crate::memory::{self, Buffer, Span};
use crate::{Result, invalid};

calls! { call;
    fn MPI_Type_contiguous(count: c_int, oldtype: MPI_Datatype, newtype: *mut MPI_Datatype) {
        create(newtype, 1, [0], [count], [oldtype])
    }

    fn MPI_Type_vector(
        count: c_int, blocklength: c_int, stride: c_int, oldtype: MPI_Datatype,
        newtype: *mut MPI_Datatype,
    ) {
        let offsets = in_extents((0..).map(|block| block * i128::from(stride.value())), oldtype)?;
        create(newtype, count.count()?, offsets, repeat(blocklength), repeat(oldtype))
    }

    fn MPI_Type_create_hvector(
        count: c_int, blocklength: c_int, stride: MPI_Aint, oldtype: MPI_Datatype,
        newtype: *mut MPI_Datatype,
    ) {
        let offsets = (0..).map(|block| block * stride.value() as i128);
        create(newtype, count.count()?, offsets, repeat(blocklength), repeat(oldtype))
    }

    fn MPI_Type_indexed(
        count: c_int, blocklengths: *const c_int, displacements: *const c_int,
        oldtype: MPI_Datatype, newtype: *mut MPI_Datatype,
    ) {
        let count = count.count()?;
        let offsets = in_extents(Narrow(displacements).list(count)?, oldtype)?;
        create(newtype, count, offsets, blocklengths.list(count)?, repeat(oldtype))
    }

    fn MPI_Type_create_hindexed(
        count: c_int, blocklengths: *const c_int, displacements: *const MPI_Aint,
        oldtype: MPI_Datatype, newtype: *mut MPI_Datatype,
    ) {
        let count = count.count()?;
        let offsets = Wide(displacements).list(count)?;
        create(newtype, count, offsets, blocklengths.list(count)?, repeat(oldtype))
    }

    fn MPI_Type_create_indexed_block(
        count: c_int, blocklength: c_int, displacements: *const c_int, oldtype: MPI_Datatype,
        newtype: *mut MPI_Datatype,
    ) {
        let count = count.count()?;
        let offsets = in_extents(Narrow(displacements).list(count)?, oldtype)?;
        create(newtype, count, offsets, repeat(blocklength), repeat(oldtype))
    }

    fn MPI_Type_create_hindexed_block(
        count: c_int, blocklength: c_int, displacements: *const MPI_Aint, oldtype: MPI_Datatype,
        newtype: *mut MPI_Datatype,
    ) {
        let count = count.count()?;
        create(newtype, count, Wide(displacements).list(count)?, repeat(blocklength), repeat(oldtype))
    }

    fn MPI_Type_create_struct(
        count: c_int, blocklengths: *const c_int, displacements: *const MPI_Aint,
        types: *const MPI_Datatype, newtype: *mut MPI_Datatype,
    ) {
        let count = count.count()?;
        let offsets = Wide(displacements).list(count)?;
        create(newtype, count, offsets, blocklengths.list(count)?, types.list(count)?)
    }

    fn MPI_Type_create_subarray(
        ndims: c_int, sizes: *const c_int, subsizes: *const c_int, starts: *const c_int, order: c_int,
        oldtype: MPI_Datatype, newtype: *mut MPI_Datatype,
    ) {
        let ndims = ndims.count()?;
        let lists = [sizes.list(ndims)?, subsizes.list(ndims)?, starts.list(ndims)?];
        let mut dimensions = Vec::new();
        for axis in 0..ndims {
            let [size, len, start] = lists.each_ref().map(|list| list[axis].count());
            let dimension @ [size, len, start] = [size?, len?, start?];
            if len == 0 || start + len > size {
                let block = start..start + len;
                return Err(invalid(format!("{block:?} is not a block of dimension {axis}, which has {size}")));
            }
            dimensions.push(dimension);
        }
        match order.value() as u32 {
            MPI_ORDER_C => dimensions.reverse(),
            MPI_ORDER_FORTRAN => {}
            _ => return Err(invalid(format!("order {order} is not MPI_ORDER_C or MPI_ORDER_FORTRAN"))),
        }
        newtype.set(oldtype.datatype()?.subarray(&dimensions)?.register())
    }

    fn MPI_Type_create_resized(
        oldtype: MPI_Datatype, lb: MPI_Aint, extent: MPI_Aint, newtype: *mut MPI_Datatype,
    ) {
        newtype.set(oldtype.datatype()?.resized(lb.value(), extent.value()).register())
    }

    fn MPI_Type_dup(oldtype: MPI_Datatype, newtype: *mut MPI_Datatype) {
        newtype.set(oldtype.duplicate()?)
    }

    fn MPI_Type_commit(datatype: *mut MPI_Datatype) {
        datatype.get()?.commit()
    }

    fn MPI_Type_free(datatype: *mut MPI_Datatype) {
        datatype::free(datatype)
    }

    fn MPI_Type_size(datatype: MPI_Datatype, size: *mut c_int) {
        size.set(datatype.datatype()?.size.try_into().unwrap_or(MPI_UNDEFINED))
    }

    fn MPI_Type_get_extent(datatype: MPI_Datatype, lb: *mut MPI_Aint, extent: *mut MPI_Aint) {
        let datatype = datatype.datatype()?;
        lb.set(datatype.lower_bound).and(extent.set(datatype.extent))
    }

    fn MPI_Type_get_true_extent(
        datatype: MPI_Datatype, true_lb: *mut MPI_Aint, true_extent: *mut MPI_Aint,
    ) {
        let bounds = datatype.datatype()?.true_bounds.clone();
        true_lb.set(bounds.start).and(true_extent.set(bounds.len() as MPI_Aint))
    }

    fn MPI_Get_address(location: *const c_void, address: *mut MPI_Aint) {
        address.set(location.value().expose_provenance() as MPI_Aint)
    }

    fn MPI_Pack_size(incount: c_int, datatype: MPI_Datatype, comm: MPI_Comm, size: *mut c_int) {
        comm.communicator()?;
        size.set_count(Items::new(incount.count()?, datatype.datatype()?)?.bytes())
    }

    fn MPI_Pack(
        inbuf: *const c_void, incount: c_int, datatype: MPI_Datatype, outbuf: *mut c_void,
        outsize: c_int, position: *mut c_int, comm: MPI_Comm,
    ) {
        comm.communicator()?;
        let from = Span::of(inbuf, incount, datatype)?;
        copy(&from, &advance(outbuf.into(), outsize, position, from.bytes())?)
    }

    fn MPI_Unpack(
        inbuf: *const c_void, insize: c_int, position: *mut c_int, outbuf: *mut c_void,
        outcount: c_int, datatype: MPI_Datatype, comm: MPI_Comm,
    ) {
        comm.communicator()?;
        let to = Span::of(outbuf, outcount, datatype)?;
        copy(&advance(inbuf.into(), insize, position, to.bytes())?, &to)
    }
}

/// Makes a datatype of `count` pieces, each from the next of the three lists.
fn create(
    newtype: Arg<*mut MPI_Datatype>,
    count: usize,
    offsets: impl IntoIterator<Item = i128>,
    lengths: impl IntoIterator<Item = Arg<c_int>>,
    types: impl IntoIterator<Item = Arg<MPI_Datatype>>,
) -> Result<()> {
    let pieces = offsets.into_iter().zip(lengths).zip(types).take(count);
    let piece = |((offset, length), datatype): ((_, Arg<c_int>), Arg<MPI_Datatype>)| {
        Ok(Piece { offset, count: length.count()?, datatype: datatype.datatype()? })
    };
    newtype.set(Datatype::build(count, pieces.map(piece))?.register())
}

/// `offsets`, which count extents of `datatype`, in bytes.
fn in_extents(
    offsets: impl IntoIterator<Item = i128>,
    datatype: Arg<MPI_Datatype>,
) -> Result<impl Iterator<Item = i128>> {
    let extent = datatype.datatype()?.extent as i128;
    Ok(offsets.into_iter().map(move |offset| offset * extent))
}

/// The next `bytes` of a packed buffer.
fn advance(
    buffer: Buffer,
    size: Arg<c_int>,
    position: Arg<*mut c_int>,
    bytes: usize,
) -> Result<Span> {
    let start = position.get()?.count()?;
    if start + bytes > size.count()? {
        return Err(invalid(format!(
            "{bytes} bytes from position {start} are beyond {} {size}",
            size.name()
        )));
    }
    position.set_count(start + bytes)?;
    buffer.span(start as i128, Items::predefined(bytes, "MPI_PACKED"))
}

fn copy(from: &Span, to: &Span) -> Result<()> {
    to.check_writable()?;
    to.unpack(&memory::pack(std::slice::from_ref(from)));
    Ok(())
}
