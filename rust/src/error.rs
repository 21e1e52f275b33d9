use std::{fmt, io};

use crate::handle::string_at;
use crate::sys;

/// What a call that can fail gives.
pub type Result<T> = std::result::Result<T, Error>;

/// The kind of a failure.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub enum ErrorCode {
    /// The request makes no sense. No byte has moved.
    InvalidArgument,
    /// A range leaves the file or the memory. No byte has moved.
    OutOfRange,
    /// The path does not exist.
    NotFound,
    /// The file may not be read, or may not be written.
    PermissionDenied,
    /// Host or GPU memory ran out.
    OutOfMemory,
    /// The disk is full, or a quota or size limit was reached.
    NoSpace,
    /// The operating system failed otherwise.
    Io,
    /// Someone else changed the file while it was being read.
    FileChanged,
    /// The GPU that was asked for cannot be used.
    NoDevice,
    /// The CUDA driver or cuFile failed.
    Device,
    /// A forced route, a type or a cast cannot work here, or a value overflows in a cast.
    Unsupported,
    /// The transfer was cancelled.
    Cancelled,
    /// The file is not what it should be, is damaged, or passes a limit.
    BadFormat,
    /// The model has no tensor of that name.
    NoTensor,
    /// A tensor's bytes are not those that were saved.
    BadChecksum,
    /// A fault in Headrace itself, or a kind that only a later library has.
    Other,
}

impl ErrorCode {
    fn of(status: sys::Status) -> Self {
        match status {
            1 => Self::InvalidArgument,
            2 => Self::OutOfRange,
            3 => Self::NotFound,
            4 => Self::PermissionDenied,
            5 => Self::OutOfMemory,
            6 => Self::NoSpace,
            7 => Self::Io,
            8 => Self::FileChanged,
            9 => Self::NoDevice,
            10 => Self::Device,
            11 => Self::Unsupported,
            12 => Self::Cancelled,
            13 => Self::BadFormat,
            14 => Self::NoTensor,
            15 => Self::BadChecksum,
            _ => Self::Other,
        }
    }
}

/// A failure. It shows as one line: what was tried, the cause, and what to try instead.
#[derive(Clone, Debug)]
pub struct Error {
    code: ErrorCode,
    message: String,
    errno: i32,
}

impl Error {
    pub(crate) fn new(code: ErrorCode, message: String) -> Self {
        Self { code, message, errno: 0 }
    }

    /// Its kind.
    pub fn code(&self) -> ErrorCode {
        self.code
    }

    /// The errno behind it, if there is one.
    pub fn raw_os_error(&self) -> Option<i32> {
        (self.errno != 0).then_some(self.errno)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match (error.raw_os_error(), error.code) {
            (Some(errno), _) => Self::from_raw_os_error(errno).kind(),
            (_, ErrorCode::InvalidArgument | ErrorCode::OutOfRange) => io::ErrorKind::InvalidInput,
            (_, ErrorCode::NotFound | ErrorCode::NoTensor) => io::ErrorKind::NotFound,
            (_, ErrorCode::PermissionDenied) => io::ErrorKind::PermissionDenied,
            (_, ErrorCode::OutOfMemory) => io::ErrorKind::OutOfMemory,
            (_, ErrorCode::Unsupported) => io::ErrorKind::Unsupported,
            (_, ErrorCode::BadFormat | ErrorCode::BadChecksum) => io::ErrorKind::InvalidData,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

/// `status` is that of this thread's last call.
pub(crate) fn check(status: sys::Status) -> Result<()> {
    if status == sys::HEADRACE_OK {
        return Ok(());
    }
    // SAFETY: the message lasts until this thread's next call, and is copied before that.
    let (message, errno) = unsafe {
        (string_at(sys::headrace_error_message()).into_owned(), sys::headrace_error_errno())
    };
    Err(Error { code: ErrorCode::of(status), message, errno })
}
