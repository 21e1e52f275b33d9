//! Ownership of what the C library hands out, and views of what that points to.

use std::ffi::{CStr, CString, OsStr};
use std::fmt;
use std::os::raw::c_char;
use std::os::unix::ffi::OsStrExt;
use std::ptr::{self, NonNull};

use crate::error::{check, Error, ErrorCode, Result};
use crate::sys;

/// A type that the C library allocates.
pub trait Resource {
    const DESTROY: unsafe extern "C" fn(*mut Self) -> sys::Status;
}

macro_rules! resources {
    ($($name:ident => $destroy:ident,)*) => {$(
        impl Resource for sys::$name {
            const DESTROY: unsafe extern "C" fn(*mut Self) -> sys::Status = sys::$destroy;
        }
    )*};
}
resources! {
    headrace_buffer => headrace_buffer_destroy,
    headrace_file => headrace_file_discard,
    headrace_kernel => headrace_kernel_destroy,
    headrace_model => headrace_model_close,
    headrace_module => headrace_module_destroy,
    headrace_report => headrace_report_destroy,
    headrace_stream => headrace_stream_destroy,
    headrace_tensors => headrace_tensors_destroy,
    headrace_transfer => headrace_transfer_destroy,
}

/// The one owner of a live handle.
pub struct Handle<R: Resource>(NonNull<R>);

// SAFETY: no handle is tied to a thread.
unsafe impl<R: Resource> Send for Handle<R> {}
// SAFETY: threads may share a handle for every call but its end, which only `drop` makes.
unsafe impl<R: Resource> Sync for Handle<R> {}

impl<R: Resource> Handle<R> {
    /// `call` is a C function that puts a new handle in the place that it is given.
    pub fn make(call: impl FnOnce(*mut *mut R) -> sys::Status) -> Result<Self> {
        let mut made = ptr::null_mut();
        check(call(&mut made))?;
        // SAFETY: the call has succeeded.
        Ok(unsafe { Self::from_raw(made) })
    }

    /// # Safety
    ///
    /// A successful call has made the handle, and nothing else owns it.
    pub unsafe fn from_raw(made: *mut R) -> Self {
        Self(NonNull::new(made).expect("success makes a handle"))
    }

    pub fn get(&self) -> *const R {
        self.0.as_ptr()
    }

    /// Leaves the handle's end to the caller.
    pub fn into_raw(self) -> *mut R {
        std::mem::ManuallyDrop::new(self).0.as_ptr()
    }
}

impl<R: Resource> Drop for Handle<R> {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and is never used again. Only null could fail.
        unsafe { R::DESTROY(self.0.as_ptr()) };
    }
}

impl<R: Resource> fmt::Debug for Handle<R> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// A path or a name, which C would cut at a zero byte. It is not shown: a URL may hold a secret.
pub fn c_string(text: &[u8]) -> Result<CString> {
    CString::new(text).map_err(|error| {
        let index = error.nul_position();
        let message = format!("cannot use the path or name: it has a zero byte at index {index}.");
        Error::new(ErrorCode::InvalidArgument, message)
    })
}

/// Gives `call` the texts as a list of C strings. Even an empty list is not null.
pub fn with_c_strings<T>(
    texts: impl IntoIterator<Item = impl AsRef<OsStr>>,
    call: impl FnOnce(&[*const c_char]) -> Result<T>,
) -> Result<T> {
    let owned = texts.into_iter().map(|text| c_string(text.as_ref().as_bytes()));
    let owned = owned.collect::<Result<Vec<_>>>()?;
    call(&owned.iter().map(|text| text.as_ptr()).collect::<Vec<_>>())
}

/// # Safety
///
/// `text` is a C string that lasts for `'a`.
pub unsafe fn string_at<'a>(text: *const c_char) -> std::borrow::Cow<'a, str> {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy()
}

/// # Safety
///
/// `count` items at `first` last for `'a`. As in C, an empty list may be null.
pub unsafe fn list_at<'a, T>(first: *const T, count: usize) -> &'a [T] {
    if count == 0 {
        return &[];
    }
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(first, count) }
}
