use std::fmt;
use std::os::raw::c_void;

use crate::device::Stream;
use crate::error::Result;
use crate::handle::Handle;
use crate::memory::OwnedMemory;
use crate::options::TransferOptions;
use crate::report::Report;
use crate::sys;

/// A read or write in flight. It owns its memory until [`wait`](Self::wait) gives that back.
///
/// Dropping it waits, and then frees the memory. If a write failed after it had started, the error
/// then comes from [`File::close`](crate::File::close). Leaking it leaks the memory too, so the
/// transfer still has it. Nothing else can use the memory meanwhile:
///
/// ```compile_fail,E0382
/// # use headrace::*;
/// fn alias(file: &File, buffer: Buffer<u8>) {
///     let transfer = file.read_async(buffer, 0, TransferOptions::new());
///     buffer.to_vec();
/// }
/// ```
///
/// or free it:
///
/// ```compile_fail,E0382
/// # use headrace::*;
/// fn outlive(file: &File, bytes: Vec<u8>) {
///     std::mem::forget(file.write_async(bytes, 0, TransferOptions::new()));
///     drop(bytes);
/// }
/// ```
///
/// A leak would end a borrow with the transfer still running, so borrowed memory is refused:
///
/// ```compile_fail,E0277
/// # use headrace::*;
/// fn borrow(file: &File, buffer: &mut Buffer<u8>) {
///     file.read_async(buffer.slice_mut(0..1), 0, TransferOptions::new());
/// }
/// ```
///
/// as is memory that moves with its owner:
///
/// ```compile_fail,E0277
/// # use headrace::*;
/// fn on_the_stack(file: &File) {
///     file.read_async([0_u8; 16], 0, TransferOptions::new());
/// }
/// ```
#[must_use = "dropping a transfer waits for it, and loses its memory and its error"]
pub struct Transfer<M> {
    // Fields are dropped in this order, and dropping the handle waits.
    started: Result<Handle<sys::headrace_transfer>>,
    _stream: Option<Stream>,
    memory: M,
}

impl<M: OwnedMemory> Transfer<M> {
    /// `call` starts a transfer of the address and the size that it is given.
    pub(crate) fn start(
        mut memory: M,
        options: TransferOptions<'_>,
        call: impl FnOnce(
            (*mut c_void, usize),
            &sys::headrace_transfer_options,
            *mut *mut sys::headrace_transfer,
        ) -> sys::Status,
    ) -> Self {
        let _stream = options.stream.cloned();
        let region = memory.region_mut();
        let started = options.lend(|options| Handle::make(|out| call(region, options, out)));
        Self { started, _stream, memory }
    }

    /// Waits, and gives the memory back, whether the transfer was done, failed or was refused.
    /// After a failure the destination's bytes are unspecified.
    pub fn wait(self) -> (Result<Report>, M) {
        let report = self.started.and_then(|handle| {
            // SAFETY: the handle is live and the place is valid.
            Report::make(|out| unsafe { sys::headrace_transfer_wait(handle.get(), out) })
        });
        (report, self.memory)
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        let mut done = true;
        if let Ok(handle) = &self.started {
            // SAFETY: the handle is live and the place is valid.
            let status = unsafe { sys::headrace_transfer_done(handle.get(), &mut done) };
            done |= status != sys::HEADRACE_OK;
        }
        done
    }

    /// Starts no more reads or writes. The wait then fails with `Cancelled`, unless it had ended.
    pub fn cancel(&self) {
        if let Ok(handle) = &self.started {
            // SAFETY: the handle is live. If this fails, so does the wait.
            unsafe { sys::headrace_transfer_cancel(handle.get()) };
        }
    }
}

// Not derived, which would read the memory while the transfer writes it.
impl<M> fmt::Debug for Transfer<M> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Transfer").field("started", &self.started).finish_non_exhaustive()
    }
}
