//! Error handlers and error codes.

use std::ffi::{c_char, c_int};

use super::*;
use crate::argument::Arg;
use crate::entry::calls;
use crate::handler::{self, Handler};
use crate::handles::lock;
use crate::{Error, Result, invalid};

calls! { call;
    fn MPI_Comm_create_errhandler(function: MPI_Comm_errhandler_function, errhandler: *mut MPI_Errhandler) {
        errhandler.set(Handler::of_function(function)?.to_handle())
    }

    fn MPI_Comm_set_errhandler(comm: MPI_Comm, errhandler: MPI_Errhandler) {
        let (comm, handler) = (comm.communicator()?, errhandler.handler()?);
        *lock(&comm.handler) = handler;
        Ok(())
    }

    fn MPI_Comm_get_errhandler(comm: MPI_Comm, errhandler: *mut MPI_Errhandler) {
        let handler = *lock(&comm.communicator()?.handler);
        errhandler.set(handler.to_handle())
    }

    fn MPI_Comm_call_errhandler(comm: MPI_Comm, errorcode: c_int) {
        comm.communicator()?;
        let problem = format!("the program raised error {errorcode}");
        handler::raise(call.name, Error::of_class(errorcode.value() as u32, problem));
        Ok(())
    }

    fn MPI_Errhandler_free(errhandler: *mut MPI_Errhandler) {
        handler::free(errhandler)
    }

    // Every code is a class.
    fn MPI_Error_class(errorcode: c_int, errorclass: *mut c_int) {
        meaning(errorcode).and_then(|_| errorclass.set(errorcode.value()))
    }

    fn MPI_Error_string(errorcode: c_int, string: *mut c_char, resultlen: *mut c_int) {
        string.set_text(meaning(errorcode)?, MPI_MAX_ERROR_STRING, resultlen)
    }
}

macro_rules! classes {
    ($($name:ident = $value:literal, $meaning:literal;)*) => {
        $(#[doc = concat!("The error class for: ", $meaning, ".")] pub const $name: u32 = $value;)*

        fn meaning(code: Arg<c_int>) -> Result<&'static str> {
            match code.value() {
                $($value => Ok(concat!(stringify!($name), ": ", $meaning)),)*
                _ => Err(invalid(format!("{code} is not an error code"))),
            }
        }
    };
}

classes! {
    MPI_SUCCESS = 0, "no error";
    MPI_ERR_BUFFER = 1, "invalid buffer";
    MPI_ERR_COUNT = 2, "invalid count";
    MPI_ERR_TYPE = 3, "invalid datatype";
    MPI_ERR_TAG = 4, "invalid tag";
    MPI_ERR_COMM = 5, "invalid communicator";
    MPI_ERR_RANK = 6, "invalid rank";
    MPI_ERR_REQUEST = 7, "invalid request";
    MPI_ERR_ROOT = 8, "invalid root";
    MPI_ERR_GROUP = 9, "invalid group";
    MPI_ERR_OP = 10, "invalid operator";
    MPI_ERR_TOPOLOGY = 11, "invalid topology";
    MPI_ERR_DIMS = 12, "invalid dimensions";
    MPI_ERR_ARG = 13, "invalid argument";
    MPI_ERR_UNKNOWN = 14, "unknown error";
    MPI_ERR_TRUNCATE = 15, "the message did not fit";
    MPI_ERR_OTHER = 16, "another kind of error";
    MPI_ERR_INTERN = 17, "an error inside MPI";
    MPI_ERR_PENDING = 18, "the request is pending";
    MPI_ERR_IN_STATUS = 19, "the error is in a status";
    MPI_ERR_INFO_KEY = 31, "invalid key of a hint";
    MPI_ERR_INFO_NOKEY = 32, "no such hint";
    MPI_ERR_INFO_VALUE = 33, "invalid value of a hint";
    MPI_ERR_INFO = 34, "invalid set of hints";
}
