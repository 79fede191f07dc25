//! Types, declared as bindgen declares them for `mpi-sys`.

use std::ffi::{c_int, c_void};

use crate::handles::Handle;

macro_rules! handles {
    ($($name:ident, $kind:literal, $class:ident, $can_leak:literal, $null_name:ident = $null:literal, $to_int:ident $from_int:ident;)*) => {$(
        #[doc = concat!("The handle of ", $kind, ".")]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(transparent)]
        pub struct $name(pub(super) usize);

        impl Handle for $name {
            const KIND: &'static str = $kind;
            const NULL: Self = Self($null);
            const NULL_NAME: &'static str = stringify!($null_name);
            const CLASS: u32 = super::$class;
            const CAN_LEAK: bool = $can_leak;

            fn from_number(number: usize) -> Self {
                Self(number)
            }

            fn number(self) -> usize {
                self.0
            }
        }

        /// The handle as an integer, which means nothing to a real MPI.
        ///
        /// # Safety
        ///
        /// Always safe to call. It is `unsafe` only to match `mpi-sys`.
        pub unsafe extern "C" fn $to_int(handle: $name) -> RSMPI_Fint {
            handle.0 as RSMPI_Fint
        }

        #[doc = concat!("The inverse of [`", stringify!($to_int), "`].")]
        ///
        /// # Safety
        ///
        /// Always safe to call. It is `unsafe` only to match `mpi-sys`.
        pub unsafe extern "C" fn $from_int(number: RSMPI_Fint) -> $name {
            $name(number as usize)
        }
    )*};
}

// Each has its kind, its class of error, and whether it can leak.
handles! {
    MPI_Op, "an operator", MPI_ERR_OP, true,
        MPI_OP_NULL = 0x20, RSMPI_Op_c2f RSMPI_Op_f2c;
    MPI_Comm, "a communicator", MPI_ERR_COMM, true,
        MPI_COMM_NULL = 0x100, RSMPI_Comm_c2f RSMPI_Comm_f2c;
    MPI_Group, "a group", MPI_ERR_GROUP, true,
        MPI_GROUP_NULL = 0x108, RSMPI_Group_c2f RSMPI_Group_f2c;
    MPI_Message, "a matched message", MPI_ERR_REQUEST, false,
        MPI_MESSAGE_NULL = 0x128, RSMPI_Message_c2f RSMPI_Message_f2c;
    MPI_Info, "a set of hints", MPI_ERR_INFO, true,
        MPI_INFO_NULL = 0x130, RSMPI_Info_c2f RSMPI_Info_f2c;
    MPI_Errhandler, "an error handler", MPI_ERR_ARG, true,
        MPI_ERRHANDLER_NULL = 0x140, RSMPI_Errhandler_c2f RSMPI_Errhandler_f2c;
    MPI_Request, "a request", MPI_ERR_REQUEST, false,
        MPI_REQUEST_NULL = 0x180, RSMPI_Request_c2f RSMPI_Request_f2c;
    MPI_Datatype, "a datatype", MPI_ERR_TYPE, true,
        MPI_DATATYPE_NULL = 0x200, RSMPI_Type_c2f RSMPI_Type_f2c;
}

impl MPI_Comm {
    pub(crate) const WORLD: Self = Self(0x101);
    pub(crate) const SELF: Self = Self(0x102);
}

impl MPI_Group {
    pub(crate) const EMPTY: Self = Self(0x109);
}

impl MPI_Errhandler {
    pub(crate) const FATAL: Self = Self(0x141);
    pub(crate) const RETURN: Self = Self(0x142);
}

impl MPI_Message {
    pub(crate) const NO_PROC: Self = Self(0x129);
}

/// An address, or the distance between two.
pub type MPI_Aint = isize;

/// Fortran's integer.
pub type RSMPI_Fint = c_int;

/// What a receive or a probe reports.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct MPI_Status {
    /// The sender's rank.
    pub MPI_SOURCE: c_int,
    /// The message's tag.
    pub MPI_TAG: c_int,
    /// Always `MPI_SUCCESS`.
    pub MPI_ERROR: c_int,
    pub(crate) MPI_internal: [c_int; 5],
}

/// A user's operator.
pub type MPI_User_function =
    Option<unsafe extern "C" fn(*mut c_void, *mut c_void, *mut c_int, *mut MPI_Datatype)>;

/// A user's error handler.
pub type MPI_Comm_errhandler_function =
    Option<unsafe extern "C" fn(*mut MPI_Comm, *mut c_int, ...)>;

/// The callback that copies an attribute when its communicator is duplicated.
pub type MPI_Comm_copy_attr_function = Option<
    unsafe extern "C" fn(
        MPI_Comm,
        c_int,
        *mut c_void,
        *mut c_void,
        *mut c_void,
        *mut c_int,
    ) -> c_int,
>;

/// The callback that runs when an attribute is deleted.
pub type MPI_Comm_delete_attr_function =
    Option<unsafe extern "C" fn(MPI_Comm, c_int, *mut c_void, *mut c_void) -> c_int>;
