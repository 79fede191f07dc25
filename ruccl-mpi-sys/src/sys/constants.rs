//! Constants, with the values of the standard ABI and the types that bindgen gives them.

use std::ffi::c_int;

use super::{
    MPI_Comm, MPI_Datatype, MPI_Errhandler, MPI_Group, MPI_Info, MPI_Message, MPI_Op, MPI_Request,
    MPI_Status,
};
use crate::handles::Handle;

macro_rules! constants {
    ($($type:ty: $($name:ident = $value:expr),*;)*) => {$($(
        /// As in the MPI standard.
        pub const $name: $type = $value;
    )*)*};
}

constants! {
    u32: MPI_VERSION = 5, MPI_SUBVERSION = 0, MPI_BSEND_OVERHEAD = 512;
    u32: MPI_MAX_LIBRARY_VERSION_STRING = 8192, MPI_MAX_OBJECT_NAME = 128, MPI_MAX_PROCESSOR_NAME = 256;
    u32: MPI_MAX_ERROR_STRING = 512, MPI_MAX_INFO_KEY = 256, MPI_MAX_INFO_VAL = 1024;
    u32: MPI_ORDER_C = 12, MPI_ORDER_FORTRAN = 15;
    u32: MPI_THREAD_SINGLE = 0, MPI_THREAD_FUNNELED = 1024, MPI_THREAD_SERIALIZED = 2048;
    u32: MPI_THREAD_MULTIPLE = 4096;
    u32: MPI_IDENT = 201, MPI_CONGRUENT = 202, MPI_SIMILAR = 203, MPI_UNEQUAL = 204;
    u32: MPI_CART = 211, MPI_GRAPH = 212, MPI_DIST_GRAPH = 213, MPI_COMM_TYPE_SHARED = 221;
    u32: MPI_TAG_UB = 501, MPI_IO = 502, MPI_HOST = 503, MPI_WTIME_IS_GLOBAL = 504;
    u32: MPI_APPNUM = 505, MPI_UNIVERSE_SIZE = 507;
    i32: MPI_ANY_SOURCE = -1, MPI_ANY_TAG = -2, MPI_PROC_NULL = -3, MPI_ROOT = -4;
    i32: MPI_UNDEFINED = -32766;
}

/// Declares foreign statics, as `mpi-sys` does, and defines them too. Around a `const`, a program's
/// `unsafe` block would draw a warning, and so would a reference to a `static mut`.
macro_rules! statics {
    ($($type:ty: $($name:ident = $value:expr),*;)*) => {$($(
        const _: () = {
            #[unsafe(export_name = concat!("ruccl_", stringify!($name)))]
            static mut DEFINITION: $type = $value;
        };
        unsafe extern "C" {
            /// The MPI standard's constant of this name, without the leading `RS`.
            #[link_name = concat!("ruccl_", stringify!($name))]
            pub static $name: $type;
        }
    )*)*};
}

statics! {
    MPI_Datatype: RSMPI_DATATYPE_NULL = Handle::NULL, RSMPI_C_BOOL = MPI_Datatype(0x238);
    MPI_Datatype: RSMPI_FLOAT = MPI_Datatype(0x210), RSMPI_FLOAT_COMPLEX = MPI_Datatype(0x212);
    MPI_Datatype: RSMPI_DOUBLE = MPI_Datatype(0x214), RSMPI_DOUBLE_COMPLEX = MPI_Datatype(0x216);
    MPI_Datatype: RSMPI_INT8_T = MPI_Datatype(0x240), RSMPI_UINT8_T = MPI_Datatype(0x241);
    MPI_Datatype: RSMPI_INT16_T = MPI_Datatype(0x248), RSMPI_UINT16_T = MPI_Datatype(0x249);
    MPI_Datatype: RSMPI_INT32_T = MPI_Datatype(0x250), RSMPI_UINT32_T = MPI_Datatype(0x251);
    MPI_Datatype: RSMPI_INT64_T = MPI_Datatype(0x258), RSMPI_UINT64_T = MPI_Datatype(0x259);
    MPI_Op: RSMPI_SUM = MPI_Op(0x21), RSMPI_MIN = MPI_Op(0x22), RSMPI_MAX = MPI_Op(0x23);
    MPI_Op: RSMPI_PROD = MPI_Op(0x24);
    MPI_Op: RSMPI_BAND = MPI_Op(0x28), RSMPI_BOR = MPI_Op(0x29), RSMPI_BXOR = MPI_Op(0x2a);
    MPI_Op: RSMPI_LAND = MPI_Op(0x30), RSMPI_LOR = MPI_Op(0x31), RSMPI_LXOR = MPI_Op(0x32);
    MPI_Comm: RSMPI_COMM_NULL = Handle::NULL, RSMPI_COMM_WORLD = MPI_Comm::WORLD;
    MPI_Comm: RSMPI_COMM_SELF = MPI_Comm::SELF;
    MPI_Group: RSMPI_GROUP_NULL = Handle::NULL, RSMPI_GROUP_EMPTY = MPI_Group::EMPTY;
    MPI_Message: RSMPI_MESSAGE_NULL = Handle::NULL, RSMPI_MESSAGE_NO_PROC = MPI_Message::NO_PROC;
    MPI_Request: RSMPI_REQUEST_NULL = Handle::NULL;
    MPI_Errhandler: RSMPI_ERRORS_ARE_FATAL = MPI_Errhandler::FATAL;
    MPI_Errhandler: RSMPI_ERRORS_RETURN = MPI_Errhandler::RETURN;
    MPI_Info: RSMPI_INFO_NULL = Handle::NULL;
    *mut MPI_Status: RSMPI_STATUS_IGNORE = std::ptr::null_mut();
    *mut MPI_Status: RSMPI_STATUSES_IGNORE = std::ptr::null_mut();
    c_int: RSMPI_UNDEFINED = MPI_UNDEFINED, RSMPI_PROC_NULL = MPI_PROC_NULL;
    c_int: RSMPI_ANY_SOURCE = MPI_ANY_SOURCE, RSMPI_ANY_TAG = MPI_ANY_TAG;
    c_int: RSMPI_IDENT = MPI_IDENT as _, RSMPI_CONGRUENT = MPI_CONGRUENT as _;
    c_int: RSMPI_SIMILAR = MPI_SIMILAR as _, RSMPI_UNEQUAL = MPI_UNEQUAL as _;
    c_int: RSMPI_THREAD_SINGLE = MPI_THREAD_SINGLE as _;
    c_int: RSMPI_THREAD_FUNNELED = MPI_THREAD_FUNNELED as _;
    c_int: RSMPI_THREAD_SERIALIZED = MPI_THREAD_SERIALIZED as _;
    c_int: RSMPI_THREAD_MULTIPLE = MPI_THREAD_MULTIPLE as _;
    c_int: RSMPI_CART = MPI_CART as _, RSMPI_GRAPH = MPI_GRAPH as _;
    c_int: RSMPI_DIST_GRAPH = MPI_DIST_GRAPH as _;
    c_int: RSMPI_COMM_TYPE_SHARED = MPI_COMM_TYPE_SHARED as _;
    c_int: RSMPI_MAX_LIBRARY_VERSION_STRING = MPI_MAX_LIBRARY_VERSION_STRING as _;
    c_int: RSMPI_MAX_PROCESSOR_NAME = MPI_MAX_PROCESSOR_NAME as _;
}
