use std::os::raw::c_int;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::error::{check, Result};
use crate::handle::{c_string, Handle};
use crate::memory::{Memory, MemoryMut, OwnedMemory};
use crate::options::TransferOptions;
use crate::report::Report;
use crate::sys;
use crate::transfer::Transfer;

/// How a file is opened.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub enum Mode {
    /// An existing file, for reading.
    Read = 0,
    /// An existing file, for reading and writing.
    Update = 1,
    /// Creates the file, or empties it.
    Write = 2,
    /// An unseen new file that [`File::commit`] puts in the path's place.
    Replace = 3,
}

/// An open regular file, or an http, https or s3 URL. Offsets and lengths are in bytes. Its
/// transfers may outlive it.
#[derive(Debug)]
pub struct File(Handle<sys::headrace_file>);

impl File {
    /// Opens an existing file or a URL for reading.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::with_mode(path, Mode::Read)
    }

    /// Opens or creates a file.
    pub fn with_mode(path: impl AsRef<Path>, mode: Mode) -> Result<Self> {
        let path = c_string(path.as_ref().as_os_str().as_bytes())?;
        // SAFETY: the path and the place are valid.
        Handle::make(|out| unsafe { sys::headrace_file_open(path.as_ptr(), mode as c_int, out) })
            .map(Self)
    }

    /// The size now.
    pub fn size(&self) -> Result<u64> {
        let mut size = 0;
        // SAFETY: the handle is live and the place is valid.
        check(unsafe { sys::headrace_file_size(self.0.get(), &mut size) })?;
        Ok(size)
    }

    /// Fills `memory` from `offset`. At the end of the file it stops short, as the report shows.
    ///
    /// Memory that others can see is refused:
    ///
    /// ```compile_fail,E0277
    /// # use headrace::*;
    /// fn shared(file: &File, buffer: &Buffer<u8>) {
    ///     file.read(&mut buffer.slice(0..1), 0, TransferOptions::new());
    /// }
    /// ```
    pub fn read(
        &self,
        memory: &mut (impl MemoryMut + ?Sized),
        offset: u64,
        options: TransferOptions<'_>,
    ) -> Result<Report> {
        let (start, size) = memory.region_mut();
        options.lend(|options| {
            // SAFETY: all is borrowed until the call returns, when nothing touches it any more.
            Report::make(|out| unsafe {
                sys::headrace_file_read(self.0.get(), start, size, offset, options, out)
            })
        })
    }

    /// Writes all of `memory` at `offset`, growing the file as needed.
    pub fn write(
        &self,
        memory: &(impl Memory + ?Sized),
        offset: u64,
        options: TransferOptions<'_>,
    ) -> Result<Report> {
        let (start, size) = memory.region();
        options.lend(|options| {
            // SAFETY: as in `read`.
            Report::make(|out| unsafe {
                sys::headrace_file_write(self.0.get(), start, size, offset, options, out)
            })
        })
    }

    /// Reads many ranges, packed in order at the start of `memory`. Give one length for all, or one
    /// for each. A range that passes the end of the file is refused.
    pub fn gather(
        &self,
        memory: &mut (impl MemoryMut + ?Sized),
        offsets: &[u64],
        lengths: &[u64],
        options: TransferOptions<'_>,
    ) -> Result<Report> {
        let (start, size) = memory.region_mut();
        options.lend(|options| {
            // SAFETY: as in `read`.
            Report::make(|out| unsafe {
                sys::headrace_file_gather(
                    self.0.get(),
                    start,
                    size,
                    offsets.as_ptr(),
                    offsets.len(),
                    lengths.as_ptr(),
                    lengths.len(),
                    options,
                    out,
                )
            })
        })
    }

    /// Starts a [`read`](Self::read). Even a refusal comes from the wait, with the memory.
    pub fn read_async<M: OwnedMemory>(
        &self,
        memory: M,
        offset: u64,
        options: TransferOptions<'_>,
    ) -> Transfer<M> {
        // SAFETY: the transfer owns the memory and the stream. The rest may go after the call.
        Transfer::start(memory, options, |(start, size), options, out| unsafe {
            sys::headrace_file_read_async(self.0.get(), start, size, offset, options, out)
        })
    }

    /// Starts a [`write`](Self::write).
    pub fn write_async<M: OwnedMemory>(
        &self,
        memory: M,
        offset: u64,
        options: TransferOptions<'_>,
    ) -> Transfer<M> {
        // SAFETY: as in `read_async`.
        Transfer::start(memory, options, |(start, size), options, out| unsafe {
            sys::headrace_file_write_async(self.0.get(), start, size, offset, options, out)
        })
    }

    /// Starts a [`gather`](Self::gather).
    pub fn gather_async<M: OwnedMemory>(
        &self,
        memory: M,
        offsets: &[u64],
        lengths: &[u64],
        options: TransferOptions<'_>,
    ) -> Transfer<M> {
        // SAFETY: as in `read_async`.
        Transfer::start(memory, options, |(start, size), options, out| unsafe {
            sys::headrace_file_gather_async(
                self.0.get(),
                start,
                size,
                offsets.as_ptr(),
                offsets.len(),
                lengths.as_ptr(),
                lengths.len(),
                options,
                out,
            )
        })
    }

    /// For [`Mode::Replace`]: makes the new file durable, and puts it in place in one step. Without
    /// a commit, the new file is dropped.
    pub fn commit(&self) -> Result<()> {
        // SAFETY: the handle is live.
        check(unsafe { sys::headrace_file_commit(self.0.get()) })
    }

    /// Closes the file, and gives what dropping it would lose: the error of a write whose
    /// [`Transfer`] was dropped, or for [`Mode::Replace`] that there was no commit.
    pub fn close(self) -> Result<()> {
        // SAFETY: the handle is live, and this call ends it whatever it gives.
        check(unsafe { sys::headrace_file_close(self.0.into_raw()) })
    }

    /// Closes the file and reports nothing, as dropping it does. A new file that has not been
    /// committed is removed.
    pub fn discard(self) {}
}
